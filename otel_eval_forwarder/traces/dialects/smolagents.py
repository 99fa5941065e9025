"""smolagents under OpenInference. It answers through a tool, and records earlier calls as prose."""

from typing import Any

from otel_eval_forwarder.traces.conversation import Message, Part, Text, ToolCall, ToolResult, calls_in
from otel_eval_forwarder.traces.dialects.openinference import OpenInferenceSpan
from otel_eval_forwarder.traces.dialects.parts import tool_call
from otel_eval_forwarder.traces.values import as_text, leniently

_TASK, _CALLS, _RESULT = "New task:\n", "Calling tools:\n", "Observation:\n"
_ANSWER = "final_answer"


class SmolagentsSpan(OpenInferenceSpan):
    SCOPE = "openinference.instrumentation.smolagents"
    CONTENT = ("smolagents.task", "smolagents.additional_args")

    def listed(self, name: str) -> list[Message]:
        messages: list[Message] = []
        for message in super().listed(name):
            if message.role != "tool-response":
                role = "assistant" if message.role == "tool-call" else message.role
                messages.append(Message.of(role, [_plain(part) for part in _parts(message)]))
            elif calls := calls_in(messages[-1:]):
                result = ToolResult(
                    calls[0].id, message.text.removeprefix(_RESULT), "Error:\n" in message.text
                )
                messages.append(Message.of("tool", [result]))
        return messages

    def given(self) -> Any:
        given = super().given()
        return given.get("task", given) if isinstance(given, dict) and "reset" in given else given

    def returned(self) -> Any:
        """A step's output is a tool's, and no answer."""
        return None if self.view.name.startswith("Step ") else super().returned()

    def tool_name(self) -> str:
        return "" if (name := super().tool_name()) == _ANSWER else name

    def definitions(self) -> list[dict[str, Any]]:
        return [tool for tool in super().definitions() if tool["name"] != _ANSWER]


def _parts(message: Message) -> tuple[Part, ...]:
    calls = leniently(message.text.removeprefix(_CALLS)) if message.role == "tool-call" else None
    return tuple(map(tool_call, calls)) if isinstance(calls, list) else message.parts


def _plain(part: Part) -> Part:
    match part:
        case Text(content):
            return Text(content.removeprefix(_TASK))
        case ToolCall(name="final_answer", arguments={"answer": answer} | answer):
            return Text(as_text(answer))
    return part

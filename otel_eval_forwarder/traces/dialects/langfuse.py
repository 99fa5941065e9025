"""Langfuse's SDK: its decorator, its wrapper of OpenAI's client and its handler for LangChain."""

from typing import Any, ClassVar

from otel_eval_forwarder.traces.dialects.function_span import FunctionSpan
from otel_eval_forwarder.traces.dialects.span import Span
from otel_eval_forwarder.traces.kinds import AGENT, MODEL, TOOL, WORKFLOW

_OBSERVATION = "langfuse.observation."


class LangfuseSpan(FunctionSpan):
    TYPE, GIVEN, RETURNED = _OBSERVATION + "type", _OBSERVATION + "input", _OBSERVATION + "output"
    KINDS: ClassVar = {"agent": AGENT, "generation": MODEL, "tool": TOOL}
    KINDS |= dict.fromkeys(("chain", "span"), WORKFLOW)
    MARKS = (TYPE,)
    CONTENT = (GIVEN, RETURNED, "langfuse.trace.input", "langfuse.trace.output")
    LIBRARY = "langfuse"
    METADATA = _OBSERVATION + "metadata."
    SESSIONS = (*Span.SESSIONS, "langfuse.session.id")
    USERS = (*Span.USERS, "langfuse.user.id")

    def given(self) -> Any:
        """The handler for LangChain appends each tool's definition to the messages, as if it were one."""
        given = self._of_trace("input") if (given := super().given()) is None else given
        if self.kind is not MODEL or not isinstance(given, list):
            return given
        tools = [message["content"] for message in given if _is_definition(message)]
        return {"messages": [message for message in given if not _is_definition(message)], "tools": tools}

    def returned(self) -> Any:
        return self._of_trace("output") if (returned := super().returned()) is None else returned

    def _of_trace(self, side: str) -> Any:
        """An application may set its input and output on the trace, and none on the span."""
        return self.payload(f"langfuse.trace.{side}") if self.kind in (AGENT, WORKFLOW) else None

    @property
    def failed(self) -> bool:
        return super().failed or self.text(_OBSERVATION + "level") == "ERROR"

    def error_message(self) -> str:
        return super().error_message() or self.text(_OBSERVATION + "status_message")


def _is_definition(message: Any) -> bool:
    match message:
        case {"role": "tool", "content": dict()}:
            return "tool_call_id" not in message
    return False

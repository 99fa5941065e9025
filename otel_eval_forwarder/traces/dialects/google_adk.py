"""Google's ADK, in its first schema, keeps Gemini's request and response on `call_llm` spans."""

from typing import Any

from otel_eval_forwarder.traces.conversation import Message
from otel_eval_forwarder.traces.dialects.messages import messages_from
from otel_eval_forwarder.traces.dialects.span import Kind, Span, ToolRun
from otel_eval_forwarder.traces.values import UnreadableError, is_placeholder, parsed, text_of

REQUEST = "gcp.vertex.agent.llm_request"
RESPONSE = "gcp.vertex.agent.llm_response"
ARGUMENTS = "gcp.vertex.agent.tool_call_args"
RESULT = "gcp.vertex.agent.tool_response"
MERGED_TOOLS = "(merged tools)"
"""The name of a tool span that it adds beside those of parallel calls."""


def inputs(span: Span) -> list[Message]:
    match _payload(span, REQUEST):
        case {"contents": list(contents)} as request:
            system = _config(request).get("system_instruction")
            opening = messages_from({"role": "system", "content": system}) if isinstance(system, str) else []
            return opening + [message for content in contents for message in _content(content, "user")]
    return []


def outputs(span: Span) -> list[Message]:
    content = _payload(span, RESPONSE).get("content")
    return _content(content, "assistant") if content else []


def definitions(span: Span) -> Any:
    return _config(_payload(span, REQUEST)).get("tools")


def _payload(span: Span, key: str) -> dict[str, Any]:
    text = text_of(span.attributes, key)
    payload = parsed(text) if text.startswith("{") and not is_placeholder(text) else {}
    return payload if isinstance(payload, dict) else {}


def _config(request: dict[str, Any]) -> dict[str, Any]:
    config = request.get("config")
    return config if isinstance(config, dict) else {}


def _content(content: Any, role: str) -> list[Message]:
    if not isinstance(content, dict):
        raise UnreadableError
    return messages_from({"role": role} | content)


class AdkSpan(Span):
    MARKS = (REQUEST, ARGUMENTS)

    def classify(self) -> Kind:
        return super().classify() if self.text("gen_ai.operation.name") else Kind.MODEL

    def own_inputs(self) -> list[Message]:
        return inputs(self)

    def own_outputs(self) -> list[Message]:
        return outputs(self)

    def own_tools(self) -> Any:
        return definitions(self)

    def tool_name(self) -> str:
        return "" if (name := super().tool_name()) == MERGED_TOOLS else name

    def tool_run(self) -> ToolRun:
        run = super().tool_run()
        result = self.content(RESULT)
        return ToolRun(
            run.id,
            run.arguments or _payload(self, ARGUMENTS) or None,
            run.result or (None if result == "{}" else result),
        )

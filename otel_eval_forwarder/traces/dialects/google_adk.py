"""Google's ADK, in its first schema, keeps Gemini's request and response on `call_llm` spans."""

from typing import Any

from otel_eval_forwarder.traces.conversation import Message
from otel_eval_forwarder.traces.dialects.messages import messages_from
from otel_eval_forwarder.traces.dialects.openinference import OpenInferenceSpan
from otel_eval_forwarder.traces.dialects.span import Span, ToolRun
from otel_eval_forwarder.traces.kinds import MODEL, GenAiKind
from otel_eval_forwarder.traces.values import UnreadableError, leniently, parsed

_REQUEST, _RESPONSE = "gcp.vertex.agent.llm_request", "gcp.vertex.agent.llm_response"
_ARGUMENTS, _RESULT = "gcp.vertex.agent.tool_call_args", "gcp.vertex.agent.tool_response"


class AdkSpan(Span):
    MARKS = (_REQUEST, _ARGUMENTS)
    CONTENT = (_REQUEST, _RESPONSE, _ARGUMENTS, _RESULT, "gcp.vertex.agent.data")

    def classify(self) -> GenAiKind:
        return super().classify() if self.operation else MODEL

    def own_inputs(self) -> list[Message]:
        match self._payload(_REQUEST):
            case {"contents": list(contents)} as request:
                system = _config(request).get("system_instruction")
                opening = (
                    messages_from({"role": "system", "content": system}) if isinstance(system, str) else []
                )
                return opening + [message for content in contents for message in _content(content, "user")]
        return []

    def own_outputs(self) -> list[Message]:
        content = self._payload(_RESPONSE).get("content")
        return _content(content, "assistant") if content else []

    def own_tools(self) -> Any:
        return _config(self._payload(_REQUEST)).get("tools")

    def tool_run(self) -> ToolRun:
        run = super().tool_run()
        arguments = leniently(self._recorded(_ARGUMENTS)) if run.arguments is None else run.arguments
        return ToolRun(run.id, arguments, self._recorded(_RESULT) if run.result is None else run.result)

    def _recorded(self, key: str) -> Any:
        """With content off, ADK writes an empty object."""
        return None if (value := self.content(key)) == "{}" else value

    def _payload(self, key: str) -> dict[str, Any]:
        text = self.text(key)
        payload = parsed(text) if text.startswith("{") else {}
        return payload if isinstance(payload, dict) else {}


class AdkOpenInferenceSpan(OpenInferenceSpan):
    SCOPE = "openinference.instrumentation.google_adk"

    def returned(self) -> Any:
        match returned := super().returned():
            case {"name": _, "response": response}:  # A tool's.
                return response
        return returned


def _config(request: dict[str, Any]) -> dict[str, Any]:
    config = request.get("config")
    return config if isinstance(config, dict) else {}


def _content(content: Any, role: str) -> list[Message]:
    if not isinstance(content, dict):
        raise UnreadableError
    return messages_from({"role": role} | content)

"""Logfire's spans for OpenAI's Agents SDK, which are known by the templates of their names."""

from typing import Any, ClassVar

from otel_eval_forwarder.traces.dialects.function_span import FunctionSpan
from otel_eval_forwarder.traces.kinds import AGENT, MODEL, TOOL
from otel_eval_forwarder.traces.values import as_text


class LogfireAgentsSpan(FunctionSpan):
    TYPE, GIVEN, RETURNED = "logfire.msg_template", "input", "output"
    KINDS: ClassVar = {
        "agent run: {name!r}": AGENT,
        "function: {name}": TOOL,
        "responses api with {gen_ai.request.model!r}": MODEL,
        "chat completion with {gen_ai.request.model!r}": MODEL,
    }
    MARKS = ("handoffs", "mcp_data", "raw_input", "request_data")
    SCOPE = "logfire.openai_agents"
    CONTENT = (GIVEN, RETURNED, "raw_input", "request_data", "response")

    def function_name(self) -> str:
        return self.text("name")

    def given(self) -> Any:
        return self.payload("raw_input") or super().given()

    def returned(self) -> Any:
        return self._of_response("output") or super().returned()

    def instructions(self) -> str:
        return as_text(self._of_response("instructions"))

    def own_tools(self) -> Any:
        return self._of_response("tools")

    def _of_response(self, field: str) -> Any:
        response = self.payload("response")
        return response.get(field) if isinstance(response, dict) else None

"""DSPy under OpenInference. A module takes and gives named fields, and its prompts are made from those."""

from typing import Any

from otel_eval_forwarder.traces.conversation import Message
from otel_eval_forwarder.traces.dialects.openinference import OpenInferenceSpan
from otel_eval_forwarder.traces.dialects.payloads import request_in, response_in
from otel_eval_forwarder.traces.kinds import WORKFLOW

_ENDINGS = ("finish", "submit")  # The tools with which ReAct leaves its loop.


class DspySpan(OpenInferenceSpan):
    SCOPE = "openinference.instrumentation.dspy"

    def is_step(self) -> bool:
        return self.function_name().endswith("Adapter")

    def given(self) -> Any:
        given = super().given()
        return given.get("input_args", given) if isinstance(given, dict) else given

    def own_inputs(self) -> list[Message]:
        return super().own_inputs() or request_in(self._last_text(self.given()))

    def own_outputs(self) -> list[Message]:
        return super().own_outputs() or response_in(self._last_text(self.returned()))

    def _last_text(self, fields: Any) -> str | None:
        """Fields have any names, but context goes before a request, and reasoning before an answer."""
        values = fields.values() if self.kind is WORKFLOW and isinstance(fields, dict) else ()
        return next((value for value in reversed(list(values)) if isinstance(value, str)), None)

    def tool_name(self) -> str:
        return "" if (name := super().tool_name()) in _ENDINGS else name

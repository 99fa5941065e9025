"""Google's GenAI client under OpenInference. It may run a whole tool loop within one call."""

from otel_eval_forwarder.traces.conversation import Message
from otel_eval_forwarder.traces.dialects.openinference import OpenInferenceSpan
from otel_eval_forwarder.traces.dialects.payloads import response_in

_LOOP = "automatic_function_calling_history"


class GoogleGenAiSpan(OpenInferenceSpan):
    SCOPE = "openinference.instrumentation.google_genai"
    CONTENT = ("message.tool_calls.",)

    def own_outputs(self) -> list[Message]:
        returned = self.returned() if _LOOP in self.text(self.RETURNED) else None
        loop = returned.get(_LOOP) if isinstance(returned, dict) else None
        contents = [{"role": "user"} | c for c in loop if isinstance(c, dict)] if type(loop) is list else []
        return response_in(contents) + super().own_outputs()

"""Agno under OpenInference. A paused run gives a notice in place of its answer."""

from typing import Any

from otel_eval_forwarder.traces.dialects.openinference import OpenInferenceSpan

_PAUSED = "I have tools to execute, but "


class AgnoSpan(OpenInferenceSpan):
    SCOPE = "openinference.instrumentation.agno"

    def returned(self) -> Any:
        return None if self.paused() else super().returned()

    def paused(self) -> bool:
        return self.text(self.RETURNED).startswith(_PAUSED)

"""LlamaIndex under OpenInference. Its steps hold reprs, cut short, so the model calls tell the turn."""

import re
from typing import Any

from otel_eval_forwarder.traces.dialects.openinference import OpenInferenceSpan
from otel_eval_forwarder.traces.kinds import AGENT, MODEL, OTHER, TOOL, GenAiKind

_AGENT_NAME = re.compile(r"current_agent_name='([^'\\]+)'\)")


class LlamaIndexSpan(OpenInferenceSpan):
    SCOPE = "openinference.instrumentation.llama_index"

    def classify(self) -> GenAiKind:
        if self.view.name.endswith(".run_agent_step"):  # The step that calls the model names its agent.
            return AGENT
        return OTHER if "._prepare_" in self.view.name else super().classify()

    def is_step(self) -> bool:
        owner, _, method = self.view.name.partition(".")
        return owner.endswith(("Agent", "AgentWorkflow")) and method not in ("run", "chat", "achat", "")

    def title(self) -> str:
        if self.kind is not AGENT:
            return super().title()
        return next(reversed(_AGENT_NAME.findall(self.text(self.GIVEN))), "")

    def returned(self) -> Any:
        match output := super().returned():
            case {"tool_name": _, "blocks": [{"text": str(text)}]} | {"tool_name": _, "content": str(text)}:
                return text
            case str() if self.kind is MODEL:
                return output.removeprefix("assistant: ")
        return output

    @property
    def failed(self) -> bool:
        output = super().returned() if self.kind is TOOL else None
        return super().failed or (isinstance(output, dict) and output.get("is_error") is True)

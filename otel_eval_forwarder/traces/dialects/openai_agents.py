"""OpenAI's Agents SDK under OpenInference. An empty workflow holds one span for each agent that took over."""

from otel_eval_forwarder.traces.dialects.openinference import OpenInferenceSpan
from otel_eval_forwarder.traces.kinds import AGENT, WORKFLOW, GenAiKind


class OpenAiAgentsSpan(OpenInferenceSpan):
    SCOPE = "openinference.instrumentation.openai_agents"

    def classify(self) -> GenAiKind:
        kind = super().classify()
        return WORKFLOW if kind is AGENT and not self.title() else kind

    def is_step(self) -> bool:
        return self.text(self.TYPE) == "CHAIN"

    def title(self) -> str:
        return self.text("agent.name", "graph.node.id")

    def tool_name(self) -> str:
        """A handoff's span has none. The model's own call says more."""
        return self.text("tool.name")

"""CrewAI under OpenInference. A crew's span is above one span for each task, named for the agent's role."""

from typing import Any

from otel_eval_forwarder.traces.dialects.openinference import OpenInferenceSpan


class CrewAiSpan(OpenInferenceSpan):
    SCOPE = "openinference.instrumentation.crewai"
    CONTENT = ("crew_inputs", "crew_tasks", "crew_agents", "flow_inputs", "task_name", "agent.backstory")

    def title(self) -> str:
        return self.text("graph.node.id") or super().title()

    def given(self) -> Any:
        """A task's span is given the agent and its tools, and the task itself shows only in its output."""
        if "task_id" not in self.names:
            return super().given()
        task = super().returned()
        return task.get("description") if isinstance(task, dict) else None

    def returned(self) -> Any:
        output = super().returned()
        return output.get("raw", output) if isinstance(output, dict) else output

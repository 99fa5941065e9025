"""OpenLLMetry's decorators and spans for frameworks. Its model calls follow the conventions, old or new."""

from typing import Any, ClassVar

from otel_eval_forwarder.traces.dialects.conventions import AGENT_NAME
from otel_eval_forwarder.traces.dialects.function_span import FunctionSpan
from otel_eval_forwarder.traces.kinds import AGENT, OTHER, TOOL, WORKFLOW

_CREW_RESULT = "crewai.crew.result"


class OpenLlmetrySpan(FunctionSpan):
    TYPE, GIVEN, RETURNED = "traceloop.span.kind", "traceloop.entity.input", "traceloop.entity.output"
    KINDS: ClassVar = {"agent": AGENT, "workflow": WORKFLOW, "tool": TOOL, "task": OTHER}
    MARKS = (TYPE, "gen_ai.workflow.nodes", _CREW_RESULT)
    CONTENT = (GIVEN, RETURNED, "gen_ai.task.input", "gen_ai.task.output", "crewai.", "traceloop.prompt.")
    LIBRARY = "traceloop"
    METADATA = "traceloop.association.properties."

    def title(self) -> str:
        return self.function_name() or self.text(AGENT_NAME)

    def function_name(self) -> str:
        return self.text("traceloop.entity.name").rpartition("<locals>.")[2]

    def agent_id(self) -> str:
        """It writes the ID of the run."""
        return ""

    def given(self) -> Any:
        match given := super().given():
            case {"inputs": inputs, "tags": _} if self.kind is not TOOL:
                return inputs
        return given

    def returned(self) -> Any:
        match returned := super().returned():
            case {"outputs": output, "kwargs": _} | {"output": output, "kwargs": _}:
                return output
        return self.content(_CREW_RESULT) if returned is None else returned

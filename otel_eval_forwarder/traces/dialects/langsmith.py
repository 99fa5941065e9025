"""LangSmith's OTLP export. Every span has a run's inputs and outputs, which are `{}` when hidden."""

from typing import Any, ClassVar

from otel_eval_forwarder.traces.conversation import WITHHELD, Message
from otel_eval_forwarder.traces.dialects import langchain
from otel_eval_forwarder.traces.dialects.function_span import FunctionSpan
from otel_eval_forwarder.traces.dialects.older import COMPLETION, PROMPT
from otel_eval_forwarder.traces.kinds import MODEL, OTHER, TOOL, WORKFLOW


class LangSmithSpan(FunctionSpan):
    TYPE, GIVEN, RETURNED = "langsmith.span.kind", PROMPT, COMPLETION
    KINDS: ClassVar = {"chain": WORKFLOW, "llm": MODEL, "tool": TOOL}
    KINDS |= dict.fromkeys(("prompt", "parser", "retriever", "embedding"), OTHER)
    MARKS = (TYPE,)
    CONTENT = ()
    LIBRARY = "langsmith"
    METADATA = "langsmith.metadata."

    @property
    def failed(self) -> bool:
        """The status of a run that raised may still be OK."""
        raised = bool(self.exception("exception.type")) and not self.raised(langchain.CONTROL_FLOW)
        return raised or super().failed

    def error_type(self) -> str:
        """Every error is recorded as an `Exception`, whose message is the repr of the real one."""
        name = self.error_message().partition("(")[0]
        return name if name.isidentifier() and name.endswith("Error") else super().error_type()

    def is_recorded(self, key: str) -> bool:
        return super().is_recorded(key) and self.text(key) != "{}"

    def own_outputs(self) -> list[Message]:
        is_hidden = self.kind is MODEL and self.text(self.RETURNED) == "{}" and not self.failed
        return [Message.of("assistant", [WITHHELD])] if is_hidden else super().own_outputs()

    def returned(self) -> Any:
        returned = super().returned()
        return (
            returned["output"] if isinstance(returned, dict) and returned.keys() == {"output"} else returned
        )

"""LangSmith's OTLP export. Every span has a run's inputs and outputs, which are `{}` when hidden."""

from typing import Any, ClassVar

from otel_eval_forwarder.traces.dialects.function_span import FunctionSpan
from otel_eval_forwarder.traces.dialects.older import COMPLETION, PROMPT
from otel_eval_forwarder.traces.dialects.span import Kind, Span

_METADATA = "langsmith.metadata."


class LangSmithSpan(FunctionSpan):
    TYPE, GIVEN, RETURNED = "langsmith.span.kind", PROMPT, COMPLETION
    KINDS: ClassVar = {"chain": Kind.WORKFLOW, "llm": Kind.MODEL, "tool": Kind.TOOL}
    KINDS |= dict.fromkeys(("prompt", "parser", "retriever", "embedding"), Kind.OTHER)
    MARKS = (TYPE,)
    CONTENT = ()
    LIBRARY = "langsmith"
    SESSIONS = (*(_METADATA + key for key in ("session_id", "thread_id", "conversation_id")), *Span.SESSIONS)
    USERS = (_METADATA + "user_id", *Span.USERS)

    def is_step(self) -> bool:
        return _METADATA + "langgraph_node" in self.attributes

    def is_recorded(self, key: str) -> bool:
        return super().is_recorded(key) and self.text(key) != "{}"

    def returned(self) -> Any:
        returned = super().returned()
        return (
            returned["output"] if isinstance(returned, dict) and returned.keys() == {"output"} else returned
        )

"""What the dialects share that record a span as a function's call: one input and one output."""

import re
from typing import Any, ClassVar

from otel_eval_forwarder.model.outcomes import Hint, Outcome
from otel_eval_forwarder.turns.dialects import conventions, langchain, span_events
from otel_eval_forwarder.turns.dialects.conventions import (
    AGENT,
    MODEL,
    OTHER,
    RERANKER,
    RETRIEVER,
    TOOL,
    WORKFLOW,
    GenAiKind,
)
from otel_eval_forwarder.turns.dialects.parts import tool_result
from otel_eval_forwarder.turns.dialects.payloads import arguments_in, passages_in, request_in, response_in
from otel_eval_forwarder.turns.dialects.span import UNNAMED, Span, ToolExecution
from otel_eval_forwarder.turns.messages import Message
from otel_eval_forwarder.turns.values import (
    UnreadableError,
    as_text,
    decoded,
    first_of,
    leniently,
    plain,
    shallow,
)

_METHOD = re.compile(
    r"\.(a?run|a?continue_run|run_async\w*|kickoff|a?forward|a?call|__call__|a?query|a?chat"
    r"|on_messages\w*|run_stream)$"
)


class FunctionSpan(Span):
    TYPE: ClassVar[str]
    """The attribute that says what kind of span it is."""
    KINDS: ClassVar[dict[str, GenAiKind]]
    """The kind for each value of `TYPE`, in lower case."""
    GIVEN: ClassVar[str]
    RETURNED: ClassVar[str]
    """The attributes that hold the function's input and output."""
    METADATA: ClassVar[str] = ""
    """The prefix of the metadata's attributes. Without one, the attribute `metadata` has it as JSON."""

    def classify(self) -> GenAiKind:
        kind = self.KINDS.get(self.text(self.TYPE).strip('"').lower()) or super().classify()
        return OTHER if kind in (AGENT, WORKFLOW) and self.is_step() else kind

    def is_step(self) -> bool:
        """Whether the span is surely part of a larger turn, as a graph's node is, whatever its type says."""
        return bool(self.metadata("langgraph_node")) or self.view.name.endswith("OutputParser")

    def metadata(self, *keys: str) -> str:
        if self.METADATA:
            return self.text(*(self.METADATA + key for key in keys)).strip('"')
        text = self.text("metadata")
        fields = leniently(text) if any(map(text.__contains__, keys)) else None
        return as_text(first_of(fields, *keys)) if isinstance(fields, dict) else ""

    def agent_name(self) -> str:
        name = super().agent_name() if self.invokes_agent else self.workflow_name()
        name = name or (self.title() if self.kind in (AGENT, WORKFLOW) else "")
        return "" if UNNAMED.fullmatch(name) else name

    def title(self) -> str:
        """What the library calls the agent."""
        return self.function_name()

    def function_name(self) -> str:
        return _METHOD.sub("", self.view.name).strip()

    def session(self) -> str:
        return super().session().strip('"') or self.metadata("session_id", "thread_id", "conversation_id")

    def user(self) -> str:
        return super().user().strip('"') or self.metadata("user_id")

    def given(self) -> Any:
        return self.payload(self.GIVEN)

    def returned(self) -> Any:
        return self.payload(self.RETURNED)

    def recorded(self, key: str) -> Any:
        if key in self.names or not self.logs or key not in (self.GIVEN, self.RETURNED) or self.kind is MODEL:
            return plain(self.attributes.get(key))
        return span_events.moved_value(self.logs, "input" if key == self.GIVEN else "output")

    def payload(self, key: str) -> Any:
        value = self.recorded(key)
        try:
            return None if value == "null" else shallow(decoded(value))
        except UnreadableError as error:
            if error.outcome is Outcome.TRUNCATED and self.kind not in (TOOL, RETRIEVER, RERANKER):
                raise
            return value if isinstance(value, str) else None

    def own_inputs(self) -> list[Message]:
        return request_in(self.given())

    def own_outputs(self) -> list[Message]:
        if self.failed:  # A failed span's output, if any, is the error.
            return []
        returned = self.returned()
        if isinstance(returned, dict) and self.kind is not MODEL and isinstance(given := self.given(), dict):
            # A graph's state comes back with all that it was given.
            returned = {key: value for key, value in returned.items() if given.get(key) != value}
        return response_in(returned)

    def own_tools(self) -> Any:
        given = self.given() if self.kind is MODEL else None
        return given.get("tools") if isinstance(given, dict) else super().own_tools()

    def own_passages(self) -> list[str]:
        return passages_in(self.returned()) if self.kind in (RETRIEVER, RERANKER) else []

    def tool_name(self) -> str:
        return super().tool_name() if conventions.TOOL_NAME in self.names else self.function_name()

    def tool_execution(self) -> ToolExecution:
        call_id, result = self.text(conventions.CALL_ID), self.returned()
        if message := langchain.tool_message(result):
            call_id, result = call_id or as_text(message["tool_call_id"]), tool_result(message).response
        arguments = leniently(arguments_in(self.given())) if self.is_recorded(self.GIVEN) else None
        return ToolExecution(call_id, arguments, result if self.is_recorded(self.RETURNED) else None)

    def is_recorded(self, key: str) -> bool:
        return (self.content(key) if key in self.names else self.recorded(key)) is not None

    @property
    def failed(self) -> bool:
        may_be = self.kind is TOOL and "error" in self.text(self.RETURNED)
        message = langchain.tool_message(self.returned()) if may_be else None
        return super().failed or (message is not None and message.get("status") == "error")

    def paused(self) -> bool:
        return self.raised(langchain.INTERRUPTS) or '"__interrupt__"' in self.text(self.RETURNED)

    def content_hint(self) -> tuple[Hint, str]:
        is_on = self.is_recorded(self.GIVEN) and (self.failed or self.is_recorded(self.RETURNED))
        return (Hint.UNRECOGNISED_INPUT, "") if is_on else super().content_hint()

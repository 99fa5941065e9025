"""One span, and every question about it alone. The answers here follow OpenTelemetry's GenAI conventions.

A dialect is a subclass that overrides what its library records in another way.
"""

from collections.abc import Iterator
from enum import Enum
from typing import Any, ClassVar

import msgspec
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope

from otel_eval_forwarder.records.v1.bundle_pb2 import ResourceGroup, ScopeGroup
from otel_eval_forwarder.records.v1.span_view_pb2 import LogView, SpanView
from otel_eval_forwarder.traces import frameworks
from otel_eval_forwarder.traces.conversation import WITHHELD, Message
from otel_eval_forwarder.traces.dialects import conventions, events, wrapped
from otel_eval_forwarder.traces.dialects.conventions import INPUT, INVOKE_AGENT, OPERATION, OUTPUT
from otel_eval_forwarder.traces.dialects.definitions import definitions_from
from otel_eval_forwarder.traces.dialects.messages import messages_from, messages_in
from otel_eval_forwarder.traces.values import (
    Attributes,
    UnreadableError,
    is_placeholder,
    parsed,
    plain,
    shallow,
    text_of,
)

_STATUS_ERROR = 2


class Kind(Enum):
    AGENT = "agent"
    WORKFLOW = "workflow"
    """A chain, graph or crew. The outermost stands for a turn, and the others are its steps."""
    MODEL = "model call"
    TOOL = "tool"
    OTHER = "other"


class ToolRun(msgspec.Struct, frozen=True, gc=False):
    """What a tool's span recorded. None stands for what it didn't."""

    id: str
    arguments: Any
    result: Any


_KINDS = {
    INVOKE_AGENT: Kind.AGENT,
    "invoke_workflow": Kind.WORKFLOW,
    "execute_tool": Kind.TOOL,
    **dict.fromkeys(("chat", "generate_content", "text_completion", "call_llm"), Kind.MODEL),
}


class Span(msgspec.Struct, gc=False, eq=False):
    MARKS: ClassVar[tuple[str, ...]] = (OPERATION,)
    """A span with one of these attributes is of this dialect."""

    id: bytes
    parent_id: bytes
    attributes: Attributes
    view: SpanView
    item: bytes
    """The span as it was sent."""
    group: ResourceGroup
    scope: ScopeGroup
    kind: Kind = Kind.OTHER
    logs: list[LogView] | None = None
    """Its log records, in order of time."""

    def classify(self) -> Kind:
        return _KINDS.get(text_of(self.attributes, OPERATION), self.kind)

    @property
    def invokes_agent(self) -> bool:
        """Whether Foundry takes it for an agent's span as it is."""
        return text_of(self.attributes, OPERATION) == INVOKE_AGENT

    @property
    def has_messages(self) -> bool:
        return INPUT in self.attributes or OUTPUT in self.attributes

    def agent_name(self) -> str:
        return text_of(self.attributes, conventions.AGENT_NAME).strip()

    def agent_id(self) -> str:
        return text_of(self.attributes, conventions.AGENT_ID).strip()

    def agent_version(self) -> str:
        return text_of(self.attributes, conventions.AGENT_VERSION).strip()

    def session(self) -> str:
        return self.text(conventions.CONVERSATION_ID, "session.id")

    def user(self) -> str:
        return self.text("user.id", "enduser.id")

    def inputs(self) -> tuple[list[Message], bool]:
        """What the span was given, and whether Foundry can read that as it was sent."""
        if messages := messages_in(self.attributes, INPUT, "user"):
            if not _is_blank(messages):
                return messages, self.invokes_agent
        return wrapped.inputs(self) or self.own_inputs() or events.inputs(self) or messages, False

    def outputs(self) -> tuple[list[Message], bool]:
        """What the span produced, and whether Foundry can read that as it was sent."""
        if messages := messages_in(self.attributes, OUTPUT, "assistant"):
            if not _is_blank(messages):
                return messages, self.invokes_agent
        return wrapped.outputs(self) or self.own_outputs() or events.outputs(self) or messages, False

    def own_inputs(self) -> list[Message]:
        return []

    def own_outputs(self) -> list[Message]:
        return []

    def may_call_tools(self) -> bool:
        """False spares parsing the outputs. Every spelling of a call has one of these words."""
        text = text_of(self.attributes, OUTPUT)
        return not text or "tool" in text or "Tool" in text or "function" in text

    def tool_name(self) -> str:
        return text_of(self.attributes, "gen_ai.tool.name").strip()

    def tool_run(self) -> ToolRun:
        arguments = self.content(conventions.ARGUMENTS)
        try:
            arguments = shallow(parsed(arguments))
        except UnreadableError:
            pass
        return ToolRun(self.text("gen_ai.tool.call.id"), arguments, self.content(conventions.RESULT))

    @property
    def failed(self) -> bool:
        return (
            self.view.status.code == _STATUS_ERROR
            or "error.type" in self.attributes
            or text_of(self.attributes, "gen_ai.tool.status") == "error"
        )

    def error_message(self) -> str:
        raised = (text_of(event.attributes, "exception.message") for event in self.view.events)
        return next(filter(None, raised), "")

    def error_type(self) -> str:
        raised = (text_of(event.attributes, "exception.type") for event in self.view.events)
        return self.text("error.type") or next(filter(None, raised), "")

    def paused(self) -> bool:
        """Whether the run stopped to wait for a person or an outside tool."""
        return False

    def cut_off(self) -> bool:
        """Whether the model stopped at its limit of output tokens."""
        reasons = self.text("gen_ai.response.finish_reasons").lower()
        return "length" in reasons or "max_" in reasons

    def instructions(self) -> str:
        content = self.content(conventions.INSTRUCTIONS)
        try:
            if isinstance(content, str) and content.startswith("[{"):
                content = parsed(content)
            return "\n\n".join(m.text for m in messages_from({"role": "system", "content": content}))
        except UnreadableError:
            return ""

    def definitions(self) -> list[dict[str, Any]]:
        """The tools on offer, in the conventions' flat form."""
        return list(
            definitions_from(shallow(parsed(self.content(conventions.DEFINITIONS)) or self.own_tools()))
        )

    def own_tools(self) -> Any:
        return None

    def content_hint(self) -> str:
        """What to do when no message of the user's can be read."""
        return frameworks.switch_for(self.library())

    def library(self) -> str:
        """The name of its instrumentation scope."""
        try:
            return InstrumentationScope.FromString(self.scope.scope).name
        except DecodeError:
            return ""

    def text(self, *keys: str) -> str:
        """The first of these attributes that isn't empty."""
        for key in keys:
            if key in self.attributes and (text := text_of(self.attributes, key).strip()):
                return text
        return ""

    def content(self, key: str) -> Any:
        """An attribute of the span, its events or its log records. None if it is absent or withheld."""
        value = next((plain(found[key]) for found in self._attribute_sets() if key in found), None)
        return None if isinstance(value, str) and is_placeholder(value) else value

    def _attribute_sets(self) -> Iterator[Attributes]:
        return events.attribute_sets(self)


def _is_blank(messages: list[Message]) -> bool:
    return not messages[-1].text and all(part is WITHHELD for message in messages for part in message.parts)

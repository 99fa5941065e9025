"""One span, and every question about it alone. The answers here follow OpenTelemetry's GenAI conventions.

A dialect is a subclass that overrides what its library records in another way.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar

import msgspec
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope

from otel_eval_forwarder.model.outcomes import Hint
from otel_eval_forwarder.records.v1.bundle_pb2 import ResourceGroup, ScopeGroup
from otel_eval_forwarder.records.v1.span_view_pb2 import LogView, SpanView
from otel_eval_forwarder.turns.dialects import conventions, langchain, span_events
from otel_eval_forwarder.turns.dialects.chat_formats import definitions_from, messages_from, messages_in
from otel_eval_forwarder.turns.dialects.conventions import (
    AGENT,
    INPUT,
    INVOKE_AGENT,
    MODEL,
    OPERATION,
    OTHER,
    OUTPUT,
    RERANKER,
    RETRIEVER,
    TOOL,
    WORKFLOW,
    GenAiKind,
)
from otel_eval_forwarder.turns.dialects.parts import reports_error
from otel_eval_forwarder.turns.dialects.payloads import passages_in
from otel_eval_forwarder.turns.dialects.text_calls import with_text_calls
from otel_eval_forwarder.turns.hints import switch_key
from otel_eval_forwarder.turns.messages import WITHHELD, Message
from otel_eval_forwarder.turns.values import (
    Attributes,
    as_text,
    decoded,
    first_of,
    is_placeholder,
    leniently,
    plain,
    shallow,
    text_of,
)

_STATUS_ERROR = 2
_TOOL_STATUS = "gen_ai.tool.status"
_QUERY_RESULTS = ("db.query.result", "db.search.result")  # OpenLLMetry's events for a vector store's matches.
_FINISH_REASONS = "gen_ai.response.finish_reasons"
_MERGED_TOOLS = "(merged tools)"  # A span that Google's ADK adds beside those of parallel calls.
# The percentage of traces that Azure Monitor's samplers keep, in Python and in the other languages.
_SAMPLE_RATES = ("_MS.sampleRate", "microsoft.sample_rate")
# OpenTelemetry's samplers keep a trace whose 56 random bits are at least this threshold, given in hex.
_THRESHOLD = re.compile(rb"(?:^|,)\s*ot=(?:[^,;]*;)*th:([0-9a-f]{1,14})\s*(?:[;,]|$)")
# What libraries call an agent that was given no name.
UNNAMED = re.compile(
    r"LangGraph|Runnable\w+(<.*>)?|Agent(Executor|Runner| ?[wW]orkflow)?|Team|[wW]orkflow|(Async)?Pipeline"
    r"|[cC]rew|(Crew|Flow)_[-\w]{36}|(Code|CodeAct|ToolCalling|Function|ReAct)Agent|Step \d+"
    r"|ReAct|Predict(\(.*\))?|ChainOfThought|invocation( \[.*\])?"
)
# How the name ends of a span that stands for one event of a step, as in `tool.search.success-1`.
EVENT = re.compile(
    r"\.(start(ed)?|success|error|retry|finish(ed)?|end|completed?|(partial_?)?[uU]pdate)(-\d+)?$"
)
_MOST_WEIGHT = 1e6  # No application keeps fewer traces, and sums of weights must stay exact.
_MOST_TOKENS = 10**9


class ToolExecution(msgspec.Struct, frozen=True, gc=False):
    """What a tool's span recorded. None stands for what it didn't."""

    id: str
    arguments: Any
    result: Any


_OPERATIONS = {
    "invoke_workflow": WORKFLOW,
    "execute_tool": TOOL,
    **dict.fromkeys(("chat", "generate_content", "text_completion", "call_llm"), MODEL),
    **dict.fromkeys(("retrieval", "retrieve", "vector_db_retrieve"), RETRIEVER),
    "rerank": RERANKER,
}


class Span(msgspec.Struct, gc=False, eq=False):
    MARKS: ClassVar[tuple[str, ...]] = (OPERATION,)
    """A span with one of these attributes is of this dialect."""
    SCOPE: ClassVar[str] = ""
    """The instrumentation scope to which a dialect is limited, if it refines another."""
    CONTENT: ClassVar[tuple[str, ...]] = (
        *(f"{INPUT}.", f"{OUTPUT}.", "gen_ai.tool.args", "gen_ai.retrieval.", *span_events.NAMES),
        *_QUERY_RESULTS,
    )
    """The prefixes of the attributes and events that hold content, beside the conventions' own six."""
    LIBRARY: ClassVar[str] = ""
    """The library's key in `hints.SWITCHES`, if the instrumentation scope can't be relied on."""
    SESSIONS: ClassVar[tuple[str, ...]] = (conventions.CONVERSATION_ID, "session.id")
    USERS: ClassVar[tuple[str, ...]] = ("user.id", "enduser.id")
    MODELS: ClassVar[tuple[str, ...]] = ("gen_ai.request.model", "gen_ai.response.model")
    """The requested model comes first, since a call that fails has no other."""
    TOKENS: ClassVar[tuple[tuple[str, str], ...]] = (
        ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"),
        ("gen_ai.usage.prompt_tokens", "gen_ai.usage.completion_tokens"),
    )
    """Pairs of attributes that count the tokens of the input and of the output."""
    USAGE: ClassVar[str] = ""
    """An attribute that has both counts in one object."""

    id: bytes
    parent_id: bytes
    attributes: Attributes
    names: frozenset[str]
    """The names of the attributes. Asking protobuf for an absent attribute takes five times as long."""
    view: SpanView
    item: bytes
    """The span as it was sent."""
    group: ResourceGroup
    scope: ScopeGroup
    operation: str = ""
    kind: GenAiKind = OTHER
    logs: list[LogView] | None = None
    """The span's log records, in order of time."""
    _inputs: tuple[list[Message], bool] | None = None
    """The inputs are cached, since dividing a trace into turns reads them too."""

    def classify(self) -> GenAiKind:
        """The span's kind. An `invoke_agent` span is an agent's in every dialect, and is not asked."""
        return _OPERATIONS.get(self.operation, self.kind)

    @property
    def invokes_agent(self) -> bool:
        """Whether Foundry takes this for an agent's span as it is."""
        return self.operation == INVOKE_AGENT

    def is_event(self) -> bool:
        return EVENT.search(self.view.name) is not None

    @property
    def has_messages(self) -> bool:
        return INPUT in self.names or OUTPUT in self.names

    def agent_name(self) -> str:
        if conventions.WORKFLOW_NAME not in self.names:
            return self.text(conventions.AGENT_NAME)
        return self.workflow_name() or self.text(conventions.AGENT_NAME)

    def workflow_name(self) -> str:
        """The name of the workflow that the span stands for. Its steps may repeat the attribute."""
        is_own = self.kind is WORKFLOW or (self.kind is AGENT and not self.text(conventions.AGENT_NAME))
        name = self.text(conventions.WORKFLOW_NAME) if is_own else ""
        return "" if UNNAMED.fullmatch(name) else name

    def agent_id(self) -> str:
        return self.text(conventions.AGENT_ID)

    def agent_version(self) -> str:
        return self.text(conventions.AGENT_VERSION)

    def session(self) -> str:
        return "" if self.names.isdisjoint(self.SESSIONS) else self.text(*self.SESSIONS)

    def user(self) -> str:
        return "" if self.names.isdisjoint(self.USERS) else self.text(*self.USERS)

    def metadata(self, *keys: str) -> str:
        """The first of these keys in the metadata that the application gave the library."""
        return ""

    def model(self) -> str:
        return self.text(*self.MODELS).strip('"')

    def environment(self) -> str:
        return self.text(*conventions.ENVIRONMENTS)

    def tokens(self) -> tuple[int, int]:
        """The counts of input and output tokens. A count that wasn't recorded is 0."""
        for given, made in self.TOKENS:
            if given in self.names or made in self.names:
                return _count(self.number(given)), _count(self.number(made))
        return tokens_in(leniently(self.text(self.USAGE))) if self.USAGE in self.names else (0, 0)

    def weight(self) -> float:
        """How many spans this one stands for, or 0 if it doesn't say that it was sampled."""
        kept = 1.0
        if self.view.trace_state and (threshold := _THRESHOLD.search(self.view.trace_state)):
            kept -= int(threshold[1], 16) / 16 ** len(threshold[1])
        elif self.names.isdisjoint(_SAMPLE_RATES):
            return 0.0
        percentage = self.number(_SAMPLE_RATES[0]) or self.number(_SAMPLE_RATES[1])
        if 0 < percentage < 100:
            kept *= percentage / 100
        return 1 / max(kept, 1 / _MOST_WEIGHT)

    def inputs(self) -> tuple[list[Message], bool]:
        """What the span was given, and whether Foundry can read that as it was sent."""
        if self._inputs is None:
            messages, in_place = self._messages(INPUT, "user", self.own_inputs)
            self._inputs = (
                with_text_calls(messages, results=True) if len(messages) > 1 else messages,
                in_place,
            )
        return self._inputs

    def outputs(self) -> tuple[list[Message], bool]:
        """What the span produced, and whether Foundry can read that as it was sent."""
        messages, in_place = self._messages(OUTPUT, "assistant", self.own_outputs)
        # An agent's own output is what its user got, whatever it looks like.
        return with_text_calls(messages, results=False) if self.kind is MODEL else messages, in_place

    def own_inputs(self) -> list[Message]:
        return []

    def own_outputs(self) -> list[Message]:
        return []

    def _messages(self, key: str, role: str, own: Callable[[], list[Message]]) -> tuple[list[Message], bool]:
        standard: list[Message] = []
        if key in self.names:
            value = self.attributes[key]
            standard, is_array = messages_in(value.text or plain(value), role)
            if standard and (standard[-1].text or not _is_blank(standard)):
                return standard, is_array and self.operation == INVOKE_AGENT
        if not _is_blank(found := own()):
            return found, False
        logged = span_events.messages_of(self.view, self.logs, key, self.text(*span_events.LISTS))
        return (standard or found or logged) if _is_blank(logged) else logged, False

    def may_call_tools(self) -> bool:
        """Whether the outputs are worth parsing for calls. Every spelling of one has one of these words."""
        text = self.attributes[OUTPUT].text if OUTPUT in self.names else ""
        return (
            not text
            or "tool" in text
            or "_call" in text
            or "Call" in text
            or "Action" in text
            or "Thought" in text
        )

    def tool_name(self) -> str:
        """The tool's name, or empty for a span that only looks like a tool's."""
        return "" if (name := self.text(conventions.TOOL_NAME)) == _MERGED_TOOLS else name

    def tool_execution(self) -> ToolExecution:
        arguments, result = self.content(conventions.ARGUMENTS), self.content(conventions.RESULT)
        if self.logs and arguments is None and result is None:
            arguments, result = (span_events.moved_value(self.logs, side) for side in ("input", "output"))
        if isinstance(result, str) and result.startswith('"'):
            result = leniently(result)
        return ToolExecution(self.text(conventions.CALL_ID), leniently(arguments), result)

    def passages(self) -> list[str]:
        """The texts of the documents that the span retrieved."""
        found = passages_in(leniently(self.content(conventions.DOCUMENTS))) or self.own_passages()
        rows = (event.attributes for event in self.view.events if event.name in _QUERY_RESULTS)
        return found or passages_in([{k.rpartition(".")[2]: leniently(plain(r[k])) for k in r} for r in rows])

    def own_passages(self) -> list[str]:
        return []

    @property
    def failed(self) -> bool:
        if self.view.status.code == _STATUS_ERROR or "error.type" in self.names:
            return not self.raised(langchain.CONTROL_FLOW)
        if self.kind is TOOL and b"rror" in self.item and reports_error(self.tool_execution().result):
            return True
        return _TOOL_STATUS in self.names and self.text(_TOOL_STATUS) == "error"

    def error_type(self) -> str:
        return self.text("error.type") or self.exception("exception.type")

    def error_message(self) -> str:
        return self.text("error.message") or self.exception("exception.message") or self.view.status.message

    def raised(self, openings: tuple[str, ...]) -> bool:
        return self.error_type().rpartition(".")[2].startswith(openings) or self.error_message().startswith(
            openings
        )

    def exception(self, key: str) -> str:
        for event in self.view.events:
            if text := text_of(event.attributes, key):
                return text
        return ""

    def paused(self) -> bool:
        """Whether the turn stopped here to wait for a person or an outside tool."""
        return bool(self.view.events or self.view.status.message) and self.raised(langchain.INTERRUPTS)

    def cut_off(self) -> bool:
        """Whether the span stopped at a limit: a model's of output tokens, or an agent's of steps."""
        reason = self.finish_reason().lower()
        return "length" in reason or "max_" in reason

    def finish_reason(self) -> str:
        """The last of the finish reasons that the span lists."""
        if _FINISH_REASONS not in self.names:
            return ""
        value = self.attributes[_FINISH_REASONS]
        listed = value.items.values
        return listed[-1].text if listed else value.text.rpartition(",")[2].strip("[]\"' ")

    def instructions(self) -> str:
        content = self.content(conventions.INSTRUCTIONS)
        if isinstance(content, str) and content.startswith("[{"):
            content = leniently(content)
        return "\n\n".join(m.text for m in messages_from({"role": "system", "content": content}))

    def definitions(self) -> list[dict[str, Any]]:
        """The tools on offer, in the conventions' flat form. A tool's span may give its own."""
        declared = decoded(self.content(conventions.DEFINITIONS)) or self.own_tools()
        return list(definitions_from(shallow(declared)))

    def own_tools(self) -> Any:
        description = self.kind is TOOL and self.text("gen_ai.tool.description")
        return (
            {"name": self.tool_name(), "description": description}
            if description and self.tool_name()
            else None
        )

    def content_hint(self) -> tuple[Hint, str]:
        """What to do when no message of the user's can be read, with the hint's detail."""
        if self.content(f"{INPUT}_ref"):
            return Hint.UPLOADED, ""
        return Hint.CONTENT_OFF, switch_key(self.LIBRARY or self.library())

    def library(self) -> str:
        return library_of(self.scope.scope)

    def text(self, *keys: str) -> str:
        """The first of these attributes that isn't empty."""
        for key in keys:
            if key in self.names:
                value = self.attributes[key]
                if text := (value.text or as_text(plain(value))).strip():
                    return text
        return ""

    def number(self, key: str) -> float:
        """An attribute as a number, also where it was sent as text. 0 if it is absent or no number."""
        if key not in self.names:
            return 0
        value = self.attributes[key]
        try:
            return value.integer or value.number or float(value.text or 0)
        except ValueError:
            return 0

    def content(self, key: str) -> Any:
        """An attribute of the span, its events or its log records. None if it is absent or withheld."""
        if key in self.names:
            value = plain(self.attributes[key])
        else:
            value = (
                span_events.attribute_of(self.view, self.logs, key) if self.logs or self.view.events else None
            )
        return None if isinstance(value, str) and is_placeholder(value) else value


@lru_cache(maxsize=64)
def library_of(scope: bytes) -> str:
    """The name of an instrumentation scope."""
    try:
        return InstrumentationScope.FromString(scope).name
    except DecodeError:
        return ""


def tokens_in(usage: Any) -> tuple[int, int]:
    """The counts of input and output tokens in a model API's object of usage."""
    if not isinstance(usage, dict):
        return 0, 0
    return (
        _count(first_of(usage, "input_tokens", "prompt_tokens", "input", "promptTokens")),
        _count(first_of(usage, "output_tokens", "completion_tokens", "output", "completionTokens")),
    )


def _count(value: Any) -> int:
    return int(value) if isinstance(value, (int, float)) and 0 < value < _MOST_TOKENS else 0


def _is_blank(messages: list[Message]) -> bool:
    return not messages or all(part is WITHHELD for message in messages for part in message.parts)


_MOST_STEPS = 12  # The longest key that a library writes has eight steps.


def numbered(span: Span, name: str) -> list[dict[str, Any]]:
    """The objects of a list that was flattened into attributes such as `llm.input_messages.0.message.role`.

    Numbers may be missing, since a span's attributes are limited.
    """
    prefix = name + "."
    tree: dict[str, Any] = {}
    for key in sorted(key for key in span.names if key.startswith(prefix)):
        *steps, last = key.removeprefix(prefix).split(".", _MOST_STEPS)
        node = tree
        for step in steps:
            if type(node.get(step)) is not dict:
                node[step] = {}
            node = node[step]
        node[last] = plain(span.attributes[key])
    return [_with_lists(entry) for entry in _in_order(tree) if isinstance(entry, dict)]


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(map(str.isdecimal, node)):
        return [_with_lists(entry) for entry in _in_order(node)]
    return {key: _with_lists(value) for key, value in node.items()}


def _in_order(node: dict[str, Any]) -> list[Any]:
    return [node[key] for key in sorted(filter(str.isdecimal, node), key=lambda key: (len(key), key))]

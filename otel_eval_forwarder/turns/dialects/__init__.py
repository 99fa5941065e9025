"""Reads one span, whichever library wrote it. Only this package knows the libraries' names for things.

To add a library:

1. Record it with a new function in `tests/fixtures/instrumentations/record.py`, and raise the counts in
   `tests/turns/test_instrumentations.py`, whose tests then cover the new folder.
2. Write a class, list it in `DIALECTS`, and override only what differs. Subclass `Span` if the library keeps
   messages in attributes of its own, `FunctionSpan` if it records each span's input and output, and
   `OpenInferenceSpan` with a `SCOPE` for one of those packages. List the attributes that hold prompts in
   `CONTENT`, so that delivery leaves them out. A new spelling of a message's part only needs `parts.py`.
3. Add its switch for content to `hints.SWITCHES`, and a row to `docs/frameworks.md`.
"""

import re
from functools import lru_cache

from otel_eval_forwarder.otlp.bundles import MESSAGES_KEY
from otel_eval_forwarder.records.v1.bundle_pb2 import ResourceGroup, ScopeGroup
from otel_eval_forwarder.records.v1.span_view_pb2 import SpanView
from otel_eval_forwarder.turns.dialects.conventions import AGENT, INVOKE_AGENT, OPERATION
from otel_eval_forwarder.turns.dialects.frameworks import (
    AdkOpenInferenceSpan,
    AdkSpan,
    AutoGenRuntimeSpan,
    ClaudeCodeSpan,
    MastraSpan,
    PipecatSpan,
    PydanticAiSpan,
    VercelAiSpan,
)
from otel_eval_forwarder.turns.dialects.older import COMPLETION, PROMPT, LiteLlmSpan, OlderSpan
from otel_eval_forwarder.turns.dialects.openinference import (
    AgnoSpan,
    BeeAiSpan,
    CrewAiSpan,
    DspySpan,
    GoogleGenAiSpan,
    HaystackSpan,
    LlamaIndexSpan,
    OpenAiAgentsSpan,
    OpenInferenceSpan,
    SmolagentsSpan,
)
from otel_eval_forwarder.turns.dialects.platforms import (
    LangfuseSpan,
    LangSmithSpan,
    LogfireAgentsSpan,
    MlflowSpan,
    MonocleSpan,
    OpenLitChainSpan,
    OpenLitGraphSpan,
    OpenLlmetrySpan,
)
from otel_eval_forwarder.turns.dialects.span import Span, ToolExecution, library_of

__all__ = ["Span", "ToolExecution", "is_content", "may_matter", "read_span"]

DIALECTS: tuple[type[Span], ...] = (
    PydanticAiSpan,
    VercelAiSpan,
    AdkOpenInferenceSpan,
    AgnoSpan,
    BeeAiSpan,
    CrewAiSpan,
    DspySpan,
    GoogleGenAiSpan,
    HaystackSpan,
    LlamaIndexSpan,
    OpenAiAgentsSpan,
    SmolagentsSpan,
    OpenInferenceSpan,
    AdkSpan,
    OpenLlmetrySpan,
    LangSmithSpan,
    LangfuseSpan,
    MlflowSpan,
    MastraSpan,
    LiteLlmSpan,
    AutoGenRuntimeSpan,
    LogfireAgentsSpan,
    OpenLitGraphSpan,
    OpenLitChainSpan,
    MonocleSpan,
    OlderSpan,
    ClaudeCodeSpan,
    PipecatSpan,
    Span,
)
"""A span's dialect is the first that it has a mark of."""

_MARKS = frozenset(mark for dialect in DIALECTS for mark in dialect.MARKS)
_CONTENT = tuple(start for dialect in DIALECTS if not dialect.SCOPE for start in dialect.CONTENT)


def _any_of(names: list[str]) -> re.Pattern[bytes]:
    """Each name is looked for from its first dot, since one literal byte is what `re` scans for fastest."""
    tails = (f"{re.escape(name.partition('.')[2])}(?<={re.escape(name)})" for name in names if "." in name)
    return re.compile(rf"\.(?:{'|'.join(tails)})".encode())


_NAMESPACES = ("gen_ai.", "llm.", "claude_code.")
# Tracers that have nothing to do with agents write `span.type` too.
_TELLING = sorted(mark for mark in _MARKS - {"span.type"} if not mark.startswith(_NAMESPACES))
_ANY_MARK = _any_of([*_NAMESPACES, *_TELLING])
# The names of content attributes that are too common to be taken as prefixes.
_WHOLE_NAMES = frozenset({PROMPT, COMPLETION, "gen_ai.output", "instructions", "events", "input", "output"})
_SPOKEN = frozenset({"transcript", "text", "text_output", "tools"})  # On a voice pipeline's spans.


def may_matter(raw: bytes) -> bool:
    """False if these undecoded spans or log records surely have nothing to do with an agent or a model."""
    return _ANY_MARK.search(raw) is not None or MESSAGES_KEY in raw


def is_content(name: str, span: Span) -> bool:
    """Whether an attribute or event may hold what was said, though it is none of the conventions' own."""
    return (
        name.startswith(_CONTENT + span.CONTENT)
        or name in _WHOLE_NAMES
        or (name in _SPOKEN and bool(span.operation))
    )


def read_span(item: bytes, group: ResourceGroup, scope: ScopeGroup) -> Span:
    """Raises `DecodeError` if the bytes are no span."""
    view = SpanView.FromString(item)
    attributes = view.attributes
    names = frozenset(attributes)
    if not (marks := _MARKS & names):
        return Span(view.span_id, view.parent_span_id, attributes, names, view, item, group, scope)
    operation = attributes[OPERATION].text if OPERATION in marks else ""
    dialect = _dialect(marks, scope.scope)
    span = dialect(view.span_id, view.parent_span_id, attributes, names, view, item, group, scope, operation)
    span.kind = AGENT if operation == INVOKE_AGENT else span.classify()
    return span


@lru_cache(maxsize=256)
def _dialect(marks: frozenset[str], scope: bytes) -> type[Span]:
    library = library_of(scope)
    return next((d for d in DIALECTS if not marks.isdisjoint(d.MARKS) and d.SCOPE in ("", library)), Span)

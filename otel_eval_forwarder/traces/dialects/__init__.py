"""Reads one span, whichever library wrote it. Only this package knows the libraries' names for things."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from otel_eval_forwarder.records.v1.bundle_pb2 import ResourceGroup, ScopeGroup
from otel_eval_forwarder.records.v1.span_view_pb2 import SpanView
from otel_eval_forwarder.traces.conversation import WITHHELD, Message
from otel_eval_forwarder.traces.dialects import conventions, events, google_adk, pydantic_ai, wrapped
from otel_eval_forwarder.traces.dialects.span import Kind, Span, ToolRun

__all__ = ["Kind", "Span", "ToolRun", "is_content", "may_matter", "read_span"]

DIALECTS = (pydantic_ai.PydanticAiSpan, google_adk.AdkSpan, Span)
"""Of a span with the marks of several, the first is its dialect."""

_RANKS = {mark: rank for rank, dialect in enumerate(DIALECTS) for mark in dialect.MARKS}
_marks_among = frozenset(_RANKS).intersection


def _pattern(names: Iterable[str]) -> re.Pattern[bytes]:
    """Each name is looked for from its first dot, since one literal byte is what `re` scans for fastest."""
    tails = (f"{re.escape(name.partition('.')[2])}(?<={re.escape(name)})" for name in names)
    return re.compile(rf"\.(?:{'|'.join(tails)})".encode())


_find_mark = _pattern(["gen_ai.", *(mark for mark in _RANKS if not mark.startswith("gen_ai."))]).search


def may_matter(raw: bytes) -> bool:
    """False if these undecoded spans or log records are surely nothing to do with an agent or a model."""
    return _find_mark(raw) is not None


def is_content(name: str) -> bool:
    """Whether an attribute or an event of this name may hold what a user, a model or a tool said."""
    return name in (pydantic_ai.MESSAGES, google_adk.REQUEST, google_adk.RESPONSE)


def read_span(item: bytes, group: ResourceGroup, scope: ScopeGroup) -> Span:
    """Raises `DecodeError` if the bytes are no span."""
    view = SpanView.FromString(item)
    attributes = view.attributes
    if not (marks := _marks_among(attributes)):
        return Span(view.span_id, view.parent_span_id, attributes, view, item, group, scope)
    dialect = DIALECTS[min(map(_RANKS.__getitem__, marks))]
    span = dialect(view.span_id, view.parent_span_id, attributes, view, item, group, scope)
    span.kind = span.classify()
    return span


Reader = Callable[[Any], list[Message]]

_OTHERS = (wrapped, pydantic_ai, google_adk, events)
_INPUTS: list[Reader] = [dialect.inputs for dialect in _OTHERS]
_OUTPUTS: list[Reader] = [dialect.outputs for dialect in _OTHERS]


def inputs(span: Any) -> tuple[list[Message], bool]:
    """What the span was given, and whether that stands in the attribute that Foundry reads."""
    return _first(span, conventions.inputs(span), _INPUTS)


def outputs(span: Any) -> tuple[list[Message], bool]:
    """What the span produced, and whether that stands in the attribute that Foundry reads."""
    return _first(span, conventions.outputs(span), _OUTPUTS)


def _first(span: Any, standard: list[Message], others: Iterable[Reader]) -> tuple[list[Message], bool]:
    if standard and (standard[-1].text or not _is_blank(standard)):
        return standard, True
    for reader in others:
        if not _is_blank(messages := reader(span)):
            return messages, False
        standard = standard or messages
    return standard, False


def _is_blank(messages: list[Message]) -> bool:
    return all(part is WITHHELD for message in messages for part in message.parts)

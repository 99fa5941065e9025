"""Turns an OTLP export into the SDK's spans, which are what the Azure Monitor exporter takes."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, StatusCode
from opentelemetry.trace import Status as SdkStatus

from otel_eval_forwarder.appinsights.connection import CONTENT_COLUMNS, DELIVERED
from otel_eval_forwarder.otlp.bundles import digest
from otel_eval_forwarder.records.v1.span_view_pb2 import ValueView
from otel_eval_forwarder.turns.dialects.conventions import INPUT, INVOKE_AGENT, OPERATION
from otel_eval_forwarder.turns.repair import REPAIRED
from otel_eval_forwarder.turns.values import MAX_CONTENT, plain

SHORTENED = "eval_forwarder.shortened"
"""Names the attributes that were over their limit."""

_PROPERTY_LIMIT = 8192
_STACK_LIMIT = 32_768
_STACKS = ("exception.message", "exception.stacktrace")
_MARK = "…[cut]"
_SHORTEST_TEXT = 64  # Roles, types and IDs stay whole.

Scalar = str | bool | int | float

_KINDS = {
    Span.SPAN_KIND_SERVER: SpanKind.SERVER,
    Span.SPAN_KIND_CLIENT: SpanKind.CLIENT,
    Span.SPAN_KIND_PRODUCER: SpanKind.PRODUCER,
    Span.SPAN_KIND_CONSUMER: SpanKind.CONSUMER,
}
_ORIGINAL_KIND = "eval_forwarder.original_span_kind"
_ENVELOPE_BYTES = 700  # The fields and tags that the exporter puts around each span and event.


@dataclass(frozen=True)
class Outgoing:
    digest: int
    """A hash of the trace ID and span ID."""
    is_agent: bool
    size: int
    """About how many bytes it takes in a request."""
    span: ReadableSpan


def outgoing(export: ExportTraceServiceRequest, max_content: int) -> list[Outgoing]:
    """Convert one trace. Agent spans come last, so that the trace is whole once a query can find it."""
    return sorted(_spans(export, max_content), key=lambda item: item.is_agent)


def _spans(export: ExportTraceServiceRequest, max_content: int) -> Iterator[Outgoing]:
    moved = _out_of_reach(export)
    for group in export.resource_spans:
        described = properties(group.resource.attributes)
        resource = Resource({key: str(value) for key, value in described.items()})
        for scoped in group.scope_spans:
            scope = InstrumentationScope(scoped.scope.name, scoped.scope.version)
            for span in scoped.spans:
                attributes = properties(span.attributes, max_content)
                kind = _KINDS.get(span.kind, SpanKind.INTERNAL)
                if span.span_id in moved:
                    attributes[_ORIGINAL_KIND], kind = kind.name, SpanKind.INTERNAL
                if is_agent := _is_agent(span):
                    # The exporter itself keeps only a resource's role, instance and version.
                    attributes = described | attributes | {DELIVERED: "true"}
                failed = span.status.code == Status.STATUS_CODE_ERROR
                readable = ReadableSpan(
                    name=span.name,
                    context=_context(span.trace_id, span.span_id),
                    parent=_context(span.trace_id, span.parent_span_id[:8]),
                    resource=resource,
                    attributes=attributes,
                    events=[Event(e.name, properties(e.attributes), e.time_unix_nano) for e in span.events],
                    links=[
                        Link(_context(k.trace_id, k.span_id), properties(k.attributes)) for k in span.links
                    ],
                    kind=kind,
                    status=SdkStatus(StatusCode.ERROR if failed else StatusCode.UNSET),
                    start_time=span.start_time_unix_nano,
                    end_time=max(span.start_time_unix_nano, span.end_time_unix_nano),
                    instrumentation_scope=scope,
                )
                size = span.ByteSize() + _ENVELOPE_BYTES * (1 + len(span.events))
                yield Outgoing(digest(span.trace_id + span.span_id), is_agent, size, readable)


def _out_of_reach(export: ExportTraceServiceRequest) -> set[bytes]:
    """The spans to be scored that would land in `requests`. Foundry documents only `dependencies`."""
    spans = (span for group in export.resource_spans for scoped in group.scope_spans for span in scoped.spans)
    agents = list(filter(_is_agent, spans))
    scorable = [span for span in agents if _has(span, REPAIRED)] or [s for s in agents if _has(s, INPUT)]
    if all(span.kind in (Span.SPAN_KIND_SERVER, Span.SPAN_KIND_CONSUMER) for span in scorable):
        return {span.span_id for span in scorable}
    return set()


def _is_agent(span: Span) -> bool:
    return any(a.key == OPERATION and a.value.string_value == INVOKE_AGENT for a in span.attributes)


def _has(span: Span, key: str) -> bool:
    return any(attribute.key == key for attribute in span.attributes)


def _context(trace_id: bytes, span_id: bytes) -> SpanContext:
    return SpanContext(int.from_bytes(trace_id), int.from_bytes(span_id), is_remote=False)


def properties(attributes: Iterable[KeyValue], max_content: int = MAX_CONTENT) -> dict[str, Scalar]:
    """Attribute values that the Azure Monitor exporter will neither `repr` nor cut."""
    values: dict[str, Scalar] = {}
    shortened = []
    for attribute in attributes:
        key, value = attribute.key, plain(ValueView.FromString(attribute.value.SerializeToString()))
        if isinstance(value, list | dict):
            value = _dump(value)
        limit = max_content if key in CONTENT_COLUMNS else _STACK_LIMIT if key in _STACKS else _PROPERTY_LIMIT
        if isinstance(value, str) and len(value) > limit:
            value = _shorten(value, limit)
            shortened.append(key)
        if value is not None:
            values[key] = value
    if shortened:
        values[SHORTENED] = _cut(",".join(shortened), _PROPERTY_LIMIT)
    return values


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _shorten(text: str, limit: int) -> str:
    """JSON stays JSON: its longest texts are cut, all to one length, until it fits."""
    try:
        value = json.loads(text)
        if len(_dump(_cut(value, _SHORTEST_TEXT))) > limit:
            return _dump(f"{len(text)} characters of JSON {_MARK}")
        lengths = range(_SHORTEST_TEXT, limit + 1)
        fitting = bisect_right(lengths, limit, key=lambda length: len(_dump(_cut(value, length))))
        return _dump(_cut(value, lengths[fitting - 1]))
    except (ValueError, RecursionError):
        return str(_cut(text, limit))


def _cut(value: Any, length: int) -> Any:
    if isinstance(value, list):
        return [_cut(item, length) for item in value]
    if isinstance(value, dict):
        return {key: _cut(item, length) for key, item in value.items()}
    if isinstance(value, str) and len(value) > length:
        return value[: length - len(_MARK)] + _MARK
    return value

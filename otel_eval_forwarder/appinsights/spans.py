"""Turns an OTLP export into the SDK's spans, which are what the Azure Monitor exporter takes."""

from collections.abc import Iterator
from dataclasses import dataclass

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, StatusCode
from opentelemetry.trace import Status as SdkStatus

from otel_eval_forwarder.appinsights.values import DELIVERED, properties
from otel_eval_forwarder.otlp.bundles import digest
from otel_eval_forwarder.turns.dialects.conventions import INPUT, INVOKE_AGENT, OPERATION
from otel_eval_forwarder.turns.repair import REPAIRED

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
    """Of its trace ID and span ID."""
    is_agent: bool
    size: int
    """About how many bytes it takes in a request."""
    span: ReadableSpan


def outgoing(export: ExportTraceServiceRequest, max_content: int) -> list[Outgoing]:
    """Takes one trace. Agent spans come last, so that it is whole by the time that it can be found."""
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
                    # Of a resource, the exporter itself keeps only the role, instance and version.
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

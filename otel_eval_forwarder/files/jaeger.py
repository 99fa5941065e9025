"""One trace of Jaeger's JSON, as its interface downloads it and its API returns it."""

from collections.abc import Sequence
from typing import Any

import msgspec
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, Span, Status

from otel_eval_forwarder.files.spans import MISTYPED, Export, key_values, read_id, span_kind
from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.json_encoding import Fields
from otel_eval_forwarder.otlp.signals import Signal

_NANOSECONDS = 1000  # In Jaeger's unit of time.


class _Tag(msgspec.Struct):
    key: str
    value: Any = None


class _Process(msgspec.Struct, rename="camel"):
    service_name: str = ""
    tags: list[_Tag] | None = None


class _Reference(msgspec.Struct):
    trace_id: str = msgspec.field(name="traceID")
    span_id: str = msgspec.field(name="spanID")
    kind: str = msgspec.field(name="refType", default="CHILD_OF")


class _JaegerLog(msgspec.Struct):
    timestamp: float = 0
    fields: list[_Tag] | None = None


class _JaegerSpan(msgspec.Struct, rename="camel"):
    trace_id: str = msgspec.field(name="traceID")
    span_id: str = msgspec.field(name="spanID")
    parent_span_id: str | None = msgspec.field(name="parentSpanID", default=None)
    process_id: str | None = msgspec.field(name="processID", default=None)
    process: _Process | None = None
    operation_name: str = ""
    start_time: float = 0
    duration: float = 0
    references: list[_Reference] | None = None
    tags: list[_Tag] | None = None
    logs: list[_JaegerLog] | None = None


def read_jaeger(trace: Fields, rejections: Rejections) -> Export:
    processes = msgspec.json.decode(trace.get("processes", b"null"), type=dict[str, _Process] | None) or {}
    export = ExportTraceServiceRequest()
    for raw in msgspec.json.decode(trace["spans"], type=list[msgspec.Raw] | None) or ():
        try:
            span = msgspec.json.decode(raw, type=_JaegerSpan)
            process = span.process or processes.get(span.process_id or "") or _Process()
            export.resource_spans.append(_with_origin(span, process))
        except MISTYPED:
            rejections.add("A Jaeger span has a missing or mistyped field, or an ID that is not hex.")
    return Signal.TRACES, export.SerializeToString()


def _with_origin(span: _JaegerSpan, process: _Process) -> ResourceSpans:
    """Jaeger keeps as tags what OTLP has fields for."""
    tags, group = _values(span.tags), ResourceSpans()
    service = {"service.name": process.service_name} if process.service_name else {}
    group.resource.attributes.extend(key_values(service | _values(process.tags)))
    scope = group.scope_spans.add()
    for field in ("name", "version"):
        given = [tags.pop(f"otel.{word}.{field}", "") for word in ("scope", "library")]
        setattr(scope.scope, field, str(given[0] or given[1]))
    code, flagged = tags.pop("otel.status_code", ""), tags.pop("error", False) in (True, "true")
    status = Status(message=str(tags.pop("otel.status_description", "")))
    if flagged or code in ("ERROR", "OK"):
        status.code = Status.STATUS_CODE_OK if code == "OK" else Status.STATUS_CODE_ERROR
    start = round(span.start_time) * _NANOSECONDS
    scope.spans.add(
        trace_id=read_id(span.trace_id, 16),
        span_id=read_id(span.span_id, 8),
        parent_span_id=_parent(span),
        name=span.operation_name,
        kind=span_kind(str(tags.pop("span.kind", ""))),
        start_time_unix_nano=start,
        end_time_unix_nano=start + round(span.duration) * _NANOSECONDS,
        attributes=key_values(tags),
        events=map(_event, span.logs or ()),
        status=status,
    )
    return group


def _parent(span: _JaegerSpan) -> bytes:
    """As Jaeger has it: a span of the same trace that it is a child of, or else one that it follows from."""
    own = [each for each in span.references or () if read_id(each.trace_id, 16) == read_id(span.trace_id, 16)]
    first = min(own, key=lambda each: each.kind != "CHILD_OF", default=None)
    return read_id(first.span_id if first else span.parent_span_id or "", 8)


def _event(log: _JaegerLog) -> Span.Event:
    values = _values(log.fields)
    name = str(values.pop("event", ""))
    return Span.Event(
        time_unix_nano=round(log.timestamp) * _NANOSECONDS, name=name, attributes=key_values(values)
    )


def _values(tags: Sequence[_Tag] | None) -> dict[str, Any]:
    return {tag.key: tag.value for tag in tags or ()}

"""Rebuilds other tools' formats of spans as OTLP: Python's console exporter and Jaeger."""

import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import (
    AnyValue,
    ArrayValue,
    InstrumentationScope,
    KeyValue,
    KeyValueList,
)
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, Span, Status

from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.json_encoding import Fields
from otel_eval_forwarder.otlp.signals import Signal

Export = tuple[Signal, bytes]
"""A binary OTLP export."""

MISTYPED = (ValueError, TypeError, OverflowError, RecursionError)
"""What rebuilding an item may raise. The message may quote a prompt."""

_HEX = re.compile(r"(?:0x)?([0-9a-fA-F]*)")
_KINDS = dict(Span.SpanKind.items())


def read_id(text: str, size: int) -> bytes:
    """An ID from hex that may have lost its leading zeros, or from base64. An ID of zeros is empty."""
    digits = _HEX.fullmatch(text)
    value = bytes.fromhex(digits[1].zfill(2 * size)) if digits else b64decode(text, validate=True)
    if len(value) != size:
        raise ValueError
    return value if any(value) else b""


def span_kind(name: str) -> "Span.SpanKind.ValueType":
    """The kind that `server` or `SpanKind.SERVER` names."""
    return _KINDS.get(f"SPAN_KIND_{name.rpartition('.')[2].upper()}", Span.SPAN_KIND_INTERNAL)


def key_values(values: Mapping[str, Any] | None) -> list[KeyValue]:
    return [KeyValue(key=key, value=any_value(value)) for key, value in (values or {}).items()]


def any_value(value: Any) -> AnyValue:
    match value:
        case bool():
            return AnyValue(bool_value=value)
        case int() if -(2**63) <= value < 2**63:
            return AnyValue(int_value=value)
        case float():
            return AnyValue(double_value=value)
        case list():
            return AnyValue(array_value=ArrayValue(values=map(any_value, value)))
        case dict():
            return AnyValue(kvlist_value=KeyValueList(values=key_values(value)))
        case None:
            return AnyValue()
    return AnyValue(string_value=str(value))


_EPOCH = datetime.fromtimestamp(0, UTC)
_CODES = {"OK": Status.STATUS_CODE_OK, "ERROR": Status.STATUS_CODE_ERROR}


class _Context(msgspec.Struct):
    trace_id: str
    span_id: str


class _Link(msgspec.Struct):
    context: _Context


class _ConsoleEvent(msgspec.Struct):
    name: str = ""
    timestamp: datetime | None = None
    attributes: dict[str, Any] | None = None


class _Printed(msgspec.Struct, kw_only=True):
    """What a console exporter of OpenTelemetry's Python SDK prints for a span or a log record."""

    attributes: dict[str, Any] | None = None
    resource: dict[str, Any] = {}

    def otlp_resource(self) -> Resource:
        """Older versions print the attributes alone."""
        nested = self.resource.get("attributes")
        return Resource(attributes=key_values(nested if isinstance(nested, dict) else self.resource))


class _ConsoleSpan(_Printed):
    name: str
    context: _Context
    kind: str = ""
    parent_id: str | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None
    status: dict[str, str | None] = {}
    events: list[_ConsoleEvent] = []
    links: list[_Link] = []
    instrumentation_scope: dict[str, Any] | None = None


class _ConsoleLog(_Printed):
    body: Any = None
    timestamp: datetime | None = None
    observed_timestamp: datetime | None = None
    trace_id: str | None = None
    span_id: str | None = None
    event_name: str | None = None


def read_console_span(text: msgspec.Raw) -> Export:
    span, export = msgspec.json.decode(text, type=_ConsoleSpan), ExportTraceServiceRequest()
    scope = InstrumentationScope(name=(span.instrumentation_scope or {}).get("name", ""))
    export.resource_spans.add(resource=span.otlp_resource()).scope_spans.add(scope=scope).spans.add(
        **_ids(span.context),
        parent_span_id=read_id(span.parent_id or "", 8),
        name=span.name,
        kind=span_kind(span.kind),
        start_time_unix_nano=_nanoseconds(span.start_time),
        end_time_unix_nano=_nanoseconds(span.end_time),
        attributes=key_values(span.attributes),
        events=[
            Span.Event(
                time_unix_nano=_nanoseconds(e.timestamp), name=e.name, attributes=key_values(e.attributes)
            )
            for e in span.events
        ],
        links=[Span.Link(**_ids(link.context)) for link in span.links],
        status=Status(
            code=_CODES.get(span.status.get("status_code") or "", Status.STATUS_CODE_UNSET),
            message=span.status.get("description") or "",
        ),
    )
    return Signal.TRACES, export.SerializeToString()


def read_console_log(text: msgspec.Raw) -> Export:
    record, export = msgspec.json.decode(text, type=_ConsoleLog), ExportLogsServiceRequest()
    export.resource_logs.add(resource=record.otlp_resource()).scope_logs.add().log_records.add(
        **_ids(_Context(record.trace_id or "", record.span_id or "")),
        time_unix_nano=_nanoseconds(record.timestamp),
        observed_time_unix_nano=_nanoseconds(record.observed_timestamp),
        event_name=record.event_name,
        body=any_value(record.body),
        attributes=key_values(record.attributes),
    )
    return Signal.LOGS, export.SerializeToString()


def _ids(context: _Context) -> dict[str, Any]:
    return {"trace_id": read_id(context.trace_id, 16), "span_id": read_id(context.span_id, 8)}


def _nanoseconds(time: datetime | None) -> int:
    if time is None:
        return 0
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000


_NANOSECONDS = 1000  # Jaeger counts in microseconds.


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
    """One trace of Jaeger's JSON, as its interface downloads it and its API returns it."""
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
    """A span's parent is the span of the same trace that it is a child of, or else that it follows from."""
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

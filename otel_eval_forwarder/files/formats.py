"""Rebuilds other formats of spans as OTLP: Python's console exporter, Jaeger, CloudWatch, Langfuse."""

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
from xxhash import xxh3_128_digest

from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.json_encoding import Fields
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.turns.values import as_text, leniently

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


class _Attributed(msgspec.Struct):
    attributes: dict[str, Any] | None = None


class _Printed(msgspec.Struct, kw_only=True):
    """What a console exporter of OpenTelemetry's Python SDK prints for a span or a log record."""

    attributes: dict[str, Any] | None = None
    resource: _Attributed = msgspec.field(default_factory=_Attributed)

    def otlp_resource(self) -> Resource:
        return Resource(attributes=key_values(self.resource.attributes))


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


class _FlatEvent(msgspec.Struct, rename="camel"):
    name: str = ""
    time_unix_nano: int = 0
    attributes: dict[str, Any] | None = None


class _FlatRecord(_Printed, rename="camel", kw_only=True):
    """A span or a log record as CloudWatch keeps it: one object, with its resource and scope inside."""

    trace_id: str
    span_id: str
    scope: dict[str, Any] | None = None
    parent_span_id: str | None = None
    trace_state: str | None = None
    flags: int = 0
    name: str = ""
    kind: str = ""
    start_time_unix_nano: int | None = None
    end_time_unix_nano: int = 0
    status: dict[str, str | None] = {}
    events: list[_FlatEvent] | None = None
    time_unix_nano: int = 0
    event_name: str | None = None
    body: Any = None


def read_cloudwatch(text: msgspec.Raw) -> Export:
    record = msgspec.json.decode(text, type=_FlatRecord, strict=False)
    resource, scope = record.otlp_resource(), InstrumentationScope(name=(record.scope or {}).get("name", ""))
    shared = _ids(_Context(record.trace_id, record.span_id)) | {"attributes": key_values(record.attributes)}
    if record.start_time_unix_nano is None:
        logs = ExportLogsServiceRequest()
        logs.resource_logs.add(resource=resource).scope_logs.add(scope=scope).log_records.add(
            **shared,
            time_unix_nano=record.time_unix_nano,
            event_name=record.event_name,
            body=any_value(record.body),
        )
        return Signal.LOGS, logs.SerializeToString()
    export = ExportTraceServiceRequest()
    export.resource_spans.add(resource=resource).scope_spans.add(scope=scope).spans.add(
        **shared,
        parent_span_id=read_id(record.parent_span_id or "", 8),
        trace_state=record.trace_state,
        flags=record.flags,
        name=record.name,
        kind=span_kind(record.kind),
        start_time_unix_nano=record.start_time_unix_nano,
        end_time_unix_nano=record.end_time_unix_nano,
        events=[
            Span.Event(time_unix_nano=e.time_unix_nano, name=e.name, attributes=key_values(e.attributes))
            for e in record.events or ()
        ],
        status=Status(
            code=_CODES.get(record.status.get("code") or "", Status.STATUS_CODE_UNSET),
            message=record.status.get("message") or "",
        ),
    )
    return Signal.TRACES, export.SerializeToString()


class _LangfuseRecord(msgspec.Struct, rename="camel", kw_only=True):
    """A trace of Langfuse's, or one of its observations."""

    id: str
    trace_id: str | None = None
    parent_observation_id: str | None = None
    type: str = "AGENT"
    name: str | None = None
    timestamp: datetime | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None
    input: Any = None
    output: Any = None
    metadata: Any = None
    level: str | None = None
    status_message: str | None = None
    model: str | None = None
    usage_details: Any = None
    session_id: str | None = None
    user_id: str | None = None
    environment: str | None = None
    release: str | None = None


def read_langfuse(fields: Fields, document: msgspec.Raw) -> Export:
    """A trace with its observations, as Langfuse's interface and API give it, or a row of either table."""
    record = msgspec.json.decode(fields.get("trace", document), type=_LangfuseRecord)
    listed = msgspec.json.decode(fields.get("observations", b"null"), type=list[_LangfuseRecord | str] | None)
    observations = [record] if record.trace_id else [one for one in listed or () if not isinstance(one, str)]
    roots = [one for one in observations if not one.parent_observation_id]
    # A trace that came by OTLP repeats its root span. One from an earlier SDK is itself the root.
    if not record.trace_id and not (len(roots) == 1 and roots[0].name == record.name):
        record.type, record.start_time = "SPAN" if observations else "AGENT", record.timestamp
        record.end_time = max(filter(None, (one.end_time for one in observations)), default=None)
        for root in roots:
            root.parent_observation_id = record.id
        observations.append(record)
    export = ExportTraceServiceRequest(resource_spans=[_observed(one, record) for one in observations])
    return Signal.TRACES, export.SerializeToString()


def _observed(observation: _LangfuseRecord, trace: _LangfuseRecord) -> ResourceSpans:
    """The span that Langfuse's SDK would have sent."""
    metadata = found if isinstance(found := _unquoted(observation.metadata), dict) else {}
    resource = found if isinstance(found := metadata.get("resourceAttributes"), dict) else {}
    own = {
        "type": observation.type.lower(),
        "input": _unquoted(observation.input),
        "output": _unquoted(observation.output),
        "level": observation.level,
        "status_message": observation.status_message,
        "model.name": observation.model,
        "usage_details": observation.usage_details,
    } | {f"metadata.{key}": value for key, value in metadata.items() if isinstance(value, str)}
    attributes = {f"langfuse.observation.{key}": value for key, value in own.items()}
    attributes |= {
        "session.id": trace.session_id,
        "user.id": trace.user_id,
        "langfuse.environment": trace.environment,
    }
    if not observation.parent_observation_id and not trace.trace_id:
        attributes |= {
            "langfuse.trace.input": _unquoted(trace.input),
            "langfuse.trace.output": _unquoted(trace.output),
        }
    service = {"service.name": None if trace.trace_id else trace.name, "service.version": trace.release}
    group = ResourceSpans(resource=Resource(attributes=key_values(_as_texts(service | resource))))
    parent = observation.parent_observation_id
    group.scope_spans.add(scope=InstrumentationScope(name="langfuse-sdk")).spans.add(
        trace_id=_langfuse_id(trace.trace_id or trace.id, 16),
        span_id=_langfuse_id(observation.id, 8),
        parent_span_id=_langfuse_id(parent, 8) if parent else b"",
        name=observation.name,
        start_time_unix_nano=_nanoseconds(observation.start_time),
        end_time_unix_nano=_nanoseconds(observation.end_time or observation.start_time),
        attributes=key_values(_as_texts(attributes)),
    )
    return group


def _as_texts(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: as_text(value) for key, value in values.items() if value is not None}


def _unquoted(value: Any) -> Any:
    """Langfuse's download may have a value as JSON within JSON."""
    return leniently(leniently(value))


def _langfuse_id(text: str, size: int) -> bytes:
    """Langfuse takes any text for an ID. One that is no OTLP ID is hashed."""
    digits = text.replace("-", "")
    is_otlp = len(digits) == 2 * size and _HEX.fullmatch(digits)
    return read_id(digits, size) if is_otlp else xxh3_128_digest(text.encode())[:size]

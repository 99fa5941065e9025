"""What the console exporters of OpenTelemetry's Python SDK print: one object for each span or log record."""

from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from otel_eval_forwarder.files.spans import Export, any_value, key_values, read_id, span_kind
from otel_eval_forwarder.otlp.signals import Signal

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

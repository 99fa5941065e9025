"""Rebuilds a trace from its rows in Application Insights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from xxhash import xxh64_digest

from otel_eval_forwarder.appinsights.values import CONTENT_COLUMNS, DELIVERED
from otel_eval_forwarder.traces.dialects.conventions import INPUT, OUTPUT

Record = Mapping[str, Any]

_POINTER = "_MS.GenAIContentId"
_MESSAGES = (INPUT, OUTPUT)


def bundle_of(trace_id: bytes, spans: Sequence[Record], contents: Sequence[Record]) -> bytes:
    """Of two copies of a span, the sidecar's repaired one is kept."""
    copies = {row.get("id"): row for row in sorted(spans, key=lambda row: DELIVERED in _dimensions(row))}
    held: defaultdict[object, list[Record]] = defaultdict(list)
    for content in contents:
        columns = {name.lower(): value for name, value in content.items()}
        held[columns.get("spanid") or columns.get("id")].append(columns)
    by_role: defaultdict[str, list[Span]] = defaultdict(list)
    for span_id, row in copies.items():
        by_role[row.get("cloud_RoleName") or ""].append(_span(trace_id, row, held[span_id]))
    export = ExportTraceServiceRequest()
    for role, members in by_role.items():
        group = export.resource_spans.add()
        group.resource.attributes.extend(_attributes({"service.name": role} if role else {}))
        group.scope_spans.add(spans=members)
    return export.SerializeToString()


def has_pointer(span: Record) -> bool:
    """Whether its messages were moved to the content table."""
    values = _dimensions(span)
    return any(_is_pointer(values.get(key, "")) for key in _MESSAGES)


def _span(trace_id: bytes, row: Record, contents: Sequence[Record]) -> Span:
    values = _dimensions(row)
    if pointer := values.get(_POINTER):
        contents = [content for content in contents if content.get("id") == pointer] or contents
    for key, column in CONTENT_COLUMNS.items():
        if whole := max(
            (_text(content.get(column.lower()) or "") for content in contents), key=len, default=""
        ):
            values[key] = whole
        elif key in _MESSAGES and _is_pointer(values.get(key, "")):
            del values[key]
    time, parent = row.get("timestamp"), row.get("operation_ParentId")
    start = max(0, round(time.timestamp() * 1e6) * 1000) if isinstance(time, datetime) else 0
    failed = str(row.get("success")).lower() == "false"
    return Span(
        trace_id=trace_id,
        span_id=_span_id(row.get("id") or ""),
        # A root's parent is stored as the trace's own ID.
        parent_span_id=_span_id(parent) if parent and parent != trace_id.hex() else b"",
        name=row.get("name") or "",
        kind=Span.SPAN_KIND_SERVER if "request" in str(row.get("tbl")).lower() else Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=start,
        end_time_unix_nano=start + max(0, round((row.get("duration") or 0) * 1e6)),
        attributes=_attributes(values),
        status=Status(code=Status.STATUS_CODE_ERROR) if failed else None,
    )


def _span_id(text: str) -> bytes:
    """Older SDKs write IDs of other forms."""
    is_hex = len(text) == 16 and not text.strip("0123456789abcdefABCDEF")
    return bytes.fromhex(text) if is_hex else xxh64_digest(text.encode())


def _is_pointer(messages: str) -> bool:
    """The pointer's form is not documented. Messages, even cut ones, start a list."""
    return bool(messages) and not messages.lstrip().startswith("[")


def _dimensions(row: Record) -> dict[str, str]:
    """A dynamic column comes as JSON text."""
    try:
        values = msgspec.json.decode(_text(row.get("customDimensions") or {}), type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return {}
    return {key: _text(value) for key, value in values.items()}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _attributes(values: Mapping[str, str]) -> list[KeyValue]:
    return [
        KeyValue(key=k, value=AnyValue(string_value=v.encode(errors="replace").decode()))
        for k, v in values.items()
    ]

"""OTLP's JSON, which differs from protobuf's own mapping: its IDs are hex, not base64."""

import re
from base64 import b64encode
from dataclasses import dataclass
from typing import Any

import msgspec
from google.protobuf import json_format
from google.protobuf.message import Message
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.metrics.v1.metrics_pb2 import Metric
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.otlp.bundles import Rejections, UndecodableError
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle

_ID_FIELDS = ("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id")
_METRIC_DATA = ("gauge", "sum", "histogram", "exponentialHistogram")
_NESTED = ("links", "dataPoints", "exemplars", *_METRIC_DATA)  # Where IDs occur below an item.

# Items stay undecoded until their turn, so that one bad text fails one item and memory stays small.
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])
_objects = msgspec.json.Decoder(list[dict[str, msgspec.Raw]] | None)
_elements = msgspec.json.Decoder(list[msgspec.Raw] | None)
_NULL = msgspec.Raw(b"null")
_BAD_JSON = (msgspec.MsgspecError, UnicodeError, RecursionError)
# An escaped backslash and a surrogate pair are matched only so as to be passed over.
_HALF_CHARACTER = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)


class _NotHexError(Exception):
    pass


@dataclass(frozen=True)
class _Layout:
    resources: tuple[str, str]
    scopes: tuple[str, str]
    items: tuple[str, str]
    item_type: type[Message]


_LAYOUTS = {
    Signal.TRACES: _Layout(
        ("resourceSpans", "resource_spans"), ("scopeSpans", "scope_spans"), ("spans", "spans"), Span
    ),
    Signal.LOGS: _Layout(
        ("resourceLogs", "resource_logs"),
        ("scopeLogs", "scope_logs"),
        ("logRecords", "log_records"),
        LogRecord,
    ),
    Signal.METRICS: _Layout(
        ("resourceMetrics", "resource_metrics"),
        ("scopeMetrics", "scope_metrics"),
        ("metrics", "metrics"),
        Metric,
    ),
}


def signal_of(document: bytes) -> Signal | None:
    """Which signal a JSON export holds, if any."""
    try:
        fields = _top_level(document)
    except _BAD_JSON as error:
        raise _undecodable(error) from None
    return next(
        (s for s, layout in _LAYOUTS.items() if any(name in fields for name in layout.resources)), None
    )


def to_protobuf(signal: Signal, document: bytes, rejections: Rejections) -> bytes:
    """The same export in OTLP's binary encoding, less the items that are not valid."""
    layout, export = _LAYOUTS[signal], Bundle()
    try:
        for resource in _objects.decode(_get(_top_level(document or b"{}"), layout.resources)) or ():
            group = export.spans.add(schema_url=_schema_url(resource))
            group.resource = _encode(resource.get("resource", _NULL), Resource)
            for scope in _objects.decode(_get(resource, layout.scopes)) or ():
                target = group.scopes.add(schema_url=_schema_url(scope))
                target.scope = _encode(scope.get("scope", _NULL), InstrumentationScope)
                for item in _elements.decode(_get(scope, layout.items)) or ():
                    try:
                        target.items.append(_encode(item, layout.item_type))
                    except UndecodableError as error:
                        rejections.add(str(error))
    except _BAD_JSON as error:
        raise _undecodable(error) from None
    return export.SerializeToString()


def _top_level(document: bytes) -> dict[str, msgspec.Raw]:
    """JavaScript writes half a surrogate pair where a length limit cut an emoji. It would fail the export."""
    return _fields.decode(_HALF_CHARACTER.sub(lambda found: rb"\ufffd" if found[1] else found[0], document))


def _undecodable(error: Exception) -> UndecodableError:
    cause = error if isinstance(error, msgspec.MsgspecError) else "it is not UTF-8, or nests too deep"
    return UndecodableError(f"This is not an OTLP JSON export: {cause}.")


def _get(fields: dict[str, msgspec.Raw], names: tuple[str, str]) -> msgspec.Raw:
    return fields.get(names[0]) or fields.get(names[1], _NULL)


def _schema_url(fields: dict[str, msgspec.Raw]) -> bytes:
    url: str | None = msgspec.json.decode(_get(fields, ("schemaUrl", "schema_url")), type=str | None)
    return (url or "").encode()


def _encode(raw: msgspec.Raw, kind: type[Message]) -> bytes:
    try:
        value = msgspec.json.decode(raw, type=dict[str, Any] | None) or {}
        _rewrite_ids(value)
        return json_format.ParseDict(value, kind(), ignore_unknown_fields=True).SerializeToString()
    except _NotHexError as error:
        raise UndecodableError(f"`{error}` is not hex. OTLP's JSON writes IDs in hex, not base64.") from None
    except (*_BAD_JSON, json_format.Error, TypeError, ValueError, OverflowError):
        # The library's own message quotes the value, which may be a prompt.
        raise UndecodableError(
            f"A {kind.__name__} has a mistyped field or text that is not Unicode, or nests too deep."
        ) from None


def _rewrite_ids(value: Any) -> None:
    if isinstance(value, list):
        for element in value:
            _rewrite_ids(element)
    elif isinstance(value, dict):
        for name, field in value.items():
            if name in _NESTED:
                _rewrite_ids(field)
            elif name in _ID_FIELDS and field:
                try:
                    value[name] = b64encode(bytes.fromhex(field)).decode()
                except (TypeError, ValueError):
                    raise _NotHexError(name) from None

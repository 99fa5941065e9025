"""OTLP's JSON, which differs from protobuf's own mapping: its IDs are hex, not base64."""

import re
from base64 import b64encode
from collections.abc import Callable, Mapping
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
from otel_eval_forwarder.otlp.costs import MAX_JSON_ITEM_VALUES, check_json, check_json_item
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle

Fields = Mapping[str, msgspec.Raw]
"""A JSON object, with its values still undecoded."""
IdReader = Callable[[str, int], bytes]
"""Reads an ID that should have so many bytes. Raises ValueError."""

_ID_BYTES = {"traceId": 16, "trace_id": 16, "spanId": 8, "span_id": 8, "parentSpanId": 8, "parent_span_id": 8}
_METRIC_DATA = ("gauge", "sum", "histogram", "exponentialHistogram")
_NESTED = ("links", "dataPoints", "exemplars", *_METRIC_DATA)  # Where IDs occur below an item.

# Items stay undecoded until their turn, so that one bad text fails one item and memory stays small.
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])
_objects = msgspec.json.Decoder(list[dict[str, msgspec.Raw]] | None)
_elements = msgspec.json.Decoder(list[msgspec.Raw] | None)
_value = msgspec.json.Decoder(msgspec.Raw)
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_NULL = msgspec.Raw(b"null")
BAD_JSON = (msgspec.MsgspecError, UnicodeError, RecursionError)
# An escaped backslash and a surrogate pair are matched only so as to be passed over.
_HALF_CHARACTER = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)


class _NotHexError(Exception):
    pass


@dataclass(frozen=True)
class _Layout:
    resources: tuple[str, ...]
    scopes: tuple[str, ...]
    items: tuple[str, ...]
    item_type: type[Message]


_LAYOUTS = {
    Signal.TRACES: _Layout(
        ("resourceSpans", "resource_spans"),
        ("scopeSpans", "scope_spans", "instrumentationLibrarySpans"),  # The last is from before OTLP 0.15.
        ("spans",),
        Span,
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
        ("metrics",),
        Metric,
    ),
}


def signal_of(export: Fields) -> Signal | None:
    """The signal that an export holds, or None if the object is no export."""
    return next(
        (s for s, layout in _LAYOUTS.items() if any(map(export.__contains__, layout.resources))), None
    )


def to_protobuf(signal: Signal, document: bytes, rejections: Rejections) -> bytes:
    """The same export in OTLP's binary encoding, less the items that are not valid."""
    check_json(document)
    try:
        export = _fields.decode(whole_characters(document or b"{}"))
    except BAD_JSON as error:
        raise _undecodable(error) from None
    return fields_to_protobuf(signal, export, rejections)


def fields_to_protobuf(
    signal: Signal,
    export: Fields,
    rejections: Rejections,
    read_id: IdReader = lambda text, _: bytes.fromhex(text),
) -> bytes:
    layout, bundle = _LAYOUTS[signal], Bundle()
    try:
        for resource in _objects.decode(_get(export, layout.resources)) or ():
            group = bundle.spans.add(schema_url=_schema_url(resource))
            group.resource = _encode(resource.get("resource", _NULL), Resource, read_id)
            for scope in _objects.decode(_get(resource, layout.scopes)) or ():
                target = group.scopes.add(schema_url=_schema_url(scope))
                library = _get(scope, ("scope", "instrumentationLibrary"))
                target.scope = _encode(library, InstrumentationScope, read_id)
                for item in _elements.decode(_get(scope, layout.items)) or ():
                    try:
                        target.items.append(_encode(item, layout.item_type, read_id))
                    except UndecodableError as error:
                        rejections.add(str(error))
    except BAD_JSON as error:
        raise _undecodable(error) from None
    return bundle.SerializeToString()


def whole_characters(text: bytes) -> bytes:
    """JavaScript writes half a surrogate pair where a length limit cut an emoji. It would fail the export."""
    mended = None
    for found in _HALF_CHARACTER.finditer(text) if _SURROGATE.search(text) else ():
        if found[1]:
            mended = mended or bytearray(text)
            mended[found.start(1) : found.end(1)] = b"ufffd"
    return bytes(mended) if mended else text


def leading_value(text: memoryview) -> msgspec.Raw:
    """The JSON value that a text starts with. Only the decoder's error says where it ends."""
    try:
        return _value.decode(text)
    except msgspec.DecodeError as error:
        if trailing := _TRAILING.search(str(error)):
            return msgspec.Raw(bytes(text[: int(trailing[1]) - 1]))
        raise


def _undecodable(error: Exception) -> UndecodableError:
    cause = error if isinstance(error, msgspec.MsgspecError) else "it is not UTF-8, or nests too deep"
    return UndecodableError(f"This is not an OTLP JSON export: {cause}.")


def _get(fields: Fields, names: tuple[str, ...]) -> msgspec.Raw:
    return next((fields[name] for name in names if name in fields), _NULL)


def _schema_url(fields: Fields) -> bytes:
    url: str | None = msgspec.json.decode(_get(fields, ("schemaUrl", "schema_url")), type=str | None)
    return (url or "").encode()


def _encode(raw: msgspec.Raw, kind: type[Message], read_id: IdReader) -> bytes:
    if len(raw) > MAX_JSON_ITEM_VALUES:
        check_json_item(bytes(raw))
    try:
        value = msgspec.json.decode(raw, type=dict[str, Any] | None) or {}
        _rewrite_ids(value, read_id)
        return json_format.ParseDict(value, kind(), ignore_unknown_fields=True).SerializeToString()
    except _NotHexError as error:
        raise UndecodableError(f"`{error}` is not hex. OTLP's JSON writes IDs in hex, not base64.") from None
    except (*BAD_JSON, json_format.Error, TypeError, ValueError, OverflowError):
        # The library's own message quotes the value, which may be a prompt.
        raise UndecodableError(
            f"A {kind.__name__} has a mistyped field or text that is not Unicode, or nests too deep."
        ) from None


def _rewrite_ids(value: Any, read_id: IdReader) -> None:
    if isinstance(value, list):
        for element in value:
            _rewrite_ids(element, read_id)
    elif isinstance(value, dict):
        for name, field in value.items():
            if name in _NESTED:
                _rewrite_ids(field, read_id)
            elif name in _ID_BYTES and field:
                try:
                    value[name] = b64encode(read_id(field, _ID_BYTES[name])).decode()
                except (TypeError, ValueError):
                    raise _NotHexError(name) from None

"""The pieces from which other formats' spans are rebuilt as OTLP."""

import re
from base64 import b64decode
from collections.abc import Mapping
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue, KeyValueList
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.otlp.signals import Signal

Export = tuple[Signal, bytes]
"""A binary OTLP export."""

MISTYPED = (ValueError, TypeError, OverflowError, RecursionError)
"""What rebuilding an item may raise. The message may quote a prompt."""

_HEX = re.compile(r"(?:0x)?([0-9a-fA-F]*)")
_KINDS = dict(Span.SpanKind.items())


def read_id(text: str, size: int) -> bytes:
    """Hex that may have lost its leading zeros, or base64, which for an ID ends in `=`. Zero is no ID."""
    digits = _HEX.fullmatch(text)
    value = bytes.fromhex(digits[1].zfill(2 * size)) if digits else b64decode(text, validate=True)
    if len(value) != size:
        raise ValueError
    return value if any(value) else b""


def span_kind(name: str) -> "Span.SpanKind.ValueType":
    """From `server`, or `SpanKind.SERVER`."""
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

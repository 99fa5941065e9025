"""Attribute values that the Azure Monitor exporter will neither `repr` nor cut."""

import json
from base64 import b64encode
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

# The seven attributes that have the larger limit, and the column of AppGenAIContent that holds each.
CONTENT_COLUMNS = {
    "gen_ai.input.messages": "InputMessages",
    "gen_ai.output.messages": "OutputMessages",
    "gen_ai.system_instructions": "SystemInstructions",
    "gen_ai.tool.definitions": "ToolDefinitions",
    "gen_ai.tool.call.arguments": "ToolCallArguments",
    "gen_ai.tool.call.result": "ToolCallResult",
    "gen_ai.evaluation.explanation": "EvaluationExplanation",
}
DELIVERED = "eval_forwarder.delivered"
"""On each agent span that the sidecar sent, which tells it from the application's own copy."""
SHORTENED = "eval_forwarder.shortened"
"""Names the attributes that were over their limit."""

_CONTENT_LIMIT = 262_144
_PROPERTY_LIMIT = 8192
_STACK_LIMIT = 32_768
_LIMITS = dict.fromkeys(CONTENT_COLUMNS, _CONTENT_LIMIT) | dict.fromkeys(
    ("exception.message", "exception.stacktrace"), _STACK_LIMIT
)
_MARK = "…[cut]"
_SHORTEST_TEXT = 64  # Roles, types and IDs stay whole.

Scalar = str | bool | int | float


def properties(attributes: Iterable[KeyValue]) -> dict[str, Scalar]:
    values: dict[str, Scalar] = {}
    shortened = []
    for attribute in attributes:
        key, value = attribute.key, _plain(attribute.value)
        if isinstance(value, list | dict):
            value = _dump(value)
        if isinstance(value, str) and len(value) > (limit := _LIMITS.get(key, _PROPERTY_LIMIT)):
            value = _shorten(value, limit)
            shortened.append(key)
        if value is not None:
            values[key] = value
    if shortened:
        values[SHORTENED] = _cut(",".join(shortened), _PROPERTY_LIMIT)
    return values


def _plain(value: AnyValue) -> Any:
    match kind := value.WhichOneof("value"):
        case "array_value":
            return [_plain(item) for item in value.array_value.values]
        case "kvlist_value":
            return {item.key: _plain(item.value) for item in value.kvlist_value.values}
        case "bytes_value":
            return b64encode(value.bytes_value).decode()
        case _:
            return kind and getattr(value, kind)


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

"""Attribute values that the Azure Monitor exporter will neither `repr` nor cut."""

import json
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import KeyValue

from otel_eval_forwarder.records.v1.span_view_pb2 import ValueView
from otel_eval_forwarder.turns.values import MAX_CONTENT, plain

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

_PROPERTY_LIMIT = 8192
_STACK_LIMIT = 32_768
_STACKS = ("exception.message", "exception.stacktrace")
_MARK = "…[cut]"
_SHORTEST_TEXT = 64  # Roles, types and IDs stay whole.

Scalar = str | bool | int | float


def properties(attributes: Iterable[KeyValue], max_content: int = MAX_CONTENT) -> dict[str, Scalar]:
    values: dict[str, Scalar] = {}
    shortened = []
    for attribute in attributes:
        key, value = attribute.key, plain(ValueView.FromString(attribute.value.SerializeToString()))
        if isinstance(value, list | dict):
            value = _dump(value)
        limit = max_content if key in CONTENT_COLUMNS else _STACK_LIMIT if key in _STACKS else _PROPERTY_LIMIT
        if isinstance(value, str) and len(value) > limit:
            value = _shorten(value, limit)
            shortened.append(key)
        if value is not None:
            values[key] = value
    if shortened:
        values[SHORTENED] = _cut(",".join(shortened), _PROPERTY_LIMIT)
    return values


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

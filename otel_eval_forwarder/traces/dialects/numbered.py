"""Lists that were flattened into attributes, as `llm.input_messages.0.message.role` is."""

from typing import Any

from otel_eval_forwarder.traces.dialects.span import Span
from otel_eval_forwarder.traces.values import plain

_MOST_STEPS = 12  # The longest key that a library writes has eight.


def numbered(span: Span, name: str) -> list[dict[str, Any]]:
    """The objects under `name`, in order. Numbers may be missing, since a span's attributes are limited."""
    prefix = name + "."
    tree: dict[str, Any] = {}
    for key in sorted(key for key in span.names if key.startswith(prefix)):
        *steps, last = key.removeprefix(prefix).split(".", _MOST_STEPS)
        node = tree
        for step in steps:
            if type(node.get(step)) is not dict:
                node[step] = {}
            node = node[step]
        node[last] = plain(span.attributes[key])
    return [_with_lists(entry) for entry in _in_order(tree) if isinstance(entry, dict)]


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(map(str.isdecimal, node)):
        return [_with_lists(entry) for entry in _in_order(node)]
    return {key: _with_lists(value) for key, value in node.items()}


def _in_order(node: dict[str, Any]) -> list[Any]:
    return [node[key] for key in sorted(filter(str.isdecimal, node), key=lambda key: (len(key), key))]

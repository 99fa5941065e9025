"""Haystack under OpenInference. An agent's model calls have no spans, and its messages are Python reprs."""

import ast
import json
import re
from typing import Any

from otel_eval_forwarder.traces.dialects.openinference import OpenInferenceSpan
from otel_eval_forwarder.traces.dialects.span import Kind
from otel_eval_forwarder.traces.values import MOST_LITERALS, parsed

_MESSAGE = re.compile(r"ChatMessage\(_role=<ChatRole\.(\w+): '\w+'>, _content=(\[.*\]), _name=", re.DOTALL)


class HaystackSpan(OpenInferenceSpan):
    SCOPE = "openinference.instrumentation.haystack"

    def classify(self) -> Kind:
        return Kind.AGENT if self.function_name() == "Agent" else super().classify()

    def given(self) -> Any:
        return _decoded(super().given())

    def returned(self) -> Any:
        """A pipeline returns each of its last components' outputs, by name."""
        output = _decoded(super().returned())
        if "Pipeline" in self.view.name and isinstance(output, dict) and output:
            output = list(output.values())[-1]
        match output:
            case {"replies": [reply, *_]} | {"answers": [{"data": reply}, *_]}:
                return reply
        return output


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _decoded(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_decoded(inner) for inner in value]
    if not isinstance(value, str) or value.count(",") > MOST_LITERALS or not (found := _MESSAGE.match(value)):
        return value
    try:
        contents = _fields(ast.parse(found[2], mode="eval").body)
        return parsed(json.dumps({"role": found[1], "parts": list(map(_block, contents))}))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def _fields(node: ast.expr) -> Any:
    if isinstance(node, ast.List):
        return list(map(_fields, node.elts))
    if isinstance(node, ast.Call):
        return {keyword.arg: _fields(keyword.value) for keyword in node.keywords}
    return ast.literal_eval(node)


def _block(content: Any) -> Any:
    match content:
        case {"origin": {"id": call_id}, "result": result, "error": failed}:
            return {"type": "tool_result", "id": call_id, "result": result, "is_error": failed}
        case {"tool_name": _}:
            return content | {"type": "tool_call"}
        case {"base64_image": _}:
            return {"type": "image"}
    return content

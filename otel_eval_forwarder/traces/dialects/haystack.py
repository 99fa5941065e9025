"""Haystack under OpenInference. An agent's model calls have no spans, and its messages are Python reprs."""

import re
from typing import Any

from otel_eval_forwarder.traces.dialects.openinference import OpenInferenceSpan
from otel_eval_forwarder.traces.kinds import AGENT, GenAiKind
from otel_eval_forwarder.traces.values import from_repr

_MESSAGE = re.compile(r"ChatMessage\(_role=<ChatRole\.(\w+): '\w+'>, _content=(\[.*\]), _name=", re.DOTALL)


class HaystackSpan(OpenInferenceSpan):
    SCOPE = "openinference.instrumentation.haystack"

    def classify(self) -> GenAiKind:
        return AGENT if self.function_name() == "Agent" else super().classify()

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
    found = _MESSAGE.match(value) if isinstance(value, str) else None
    if found and isinstance(contents := from_repr(found[2]), list):
        return {"role": found[1], "parts": list(map(_block, contents))}
    return value


def _block(content: Any) -> Any:
    match content:
        case {"origin": {"id": call_id}, "result": result, "error": failed}:
            return {"type": "tool_result", "id": call_id, "result": result, "is_error": failed}
        case {"tool_name": _}:
            return content | {"type": "tool_call"}
        case {"base64_image": _}:
            return {"type": "image"}
    return content

"""The parts of a message: the conventions' own, and the blocks of OpenAI, Anthropic, Gemini and Bedrock."""

from typing import Any

from otel_eval_forwarder.traces.conversation import WITHHELD, Other, Part, Text, ToolCall, ToolResult
from otel_eval_forwarder.traces.dialects import openai_reprs
from otel_eval_forwarder.traces.values import UnreadableError, as_text, is_placeholder, parsed, shallow

_TEXTS = frozenset({"text", "input_text", "output_text", "refusal", "transcription"})
_CALLS = frozenset({"tool_call", "tool-call", "tool_use", "function_call"})
_RESULTS = frozenset(
    {"tool_call_response", "tool_call_output", "tool_result", "tool-result", "function_call_output"}
)
# Gemini's and Bedrock's blocks have no type, but one field that names their kind.
_CALL_FIELDS = ("function_call", "functionCall", "toolUse")
_RESULT_FIELDS = ("function_response", "functionResponse", "toolResult")
_IDS = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "id")


def part_from(block: Any, role: str) -> Part:
    if not isinstance(block, dict):
        return _text(block, role)
    kind = block.get("type")
    if type(kind) is not str:
        return _untyped(block, role)
    if kind in _TEXTS:
        return _text(block["content"] if "content" in block else _first(block, "text", "refusal"), role)
    if kind in _CALLS:
        return tool_call(block)
    if kind in _RESULTS:
        return _tool_result(block)
    return Other(shallow(block))


def tool_call(block: Any) -> ToolCall:
    if not isinstance(block, dict):
        return ToolCall("", "", malformed=True)
    name = None
    if isinstance(inner := block.get("content"), dict):
        # Azure's SDKs nest the call, and know a hosted tool by its type alone.
        block = block | inner
        name = None if as_text(block.get("type")) in (*_CALLS, "function") else block.get("type")
    call_id = as_text(_first(block, *_IDS))
    if isinstance(function := block.get("function"), dict):
        block = function
    name = _first(block, "name", "toolName") or name
    name = name.strip() if isinstance(name, str) else ""
    arguments = _first(block, "arguments", "args", "input")
    if isinstance(arguments, str) and (not arguments.strip() or is_placeholder(arguments)):
        arguments = None
    try:
        return ToolCall(call_id, name, shallow(parsed(arguments)), malformed=not name)
    except UnreadableError:
        return ToolCall(call_id, name, arguments if isinstance(arguments, str) else None, malformed=True)


def _tool_result(block: Any) -> ToolResult:
    if not isinstance(block, dict):
        raise UnreadableError
    response = _first(block, "response", "result", "output", "content")
    match response:
        case [{"text": str(text)} as only] if only.keys() <= {"text", "type"}:
            response = text
    return ToolResult(as_text(_first(block, *_IDS)), response if type(response) is str else shallow(response))


def _text(content: Any, role: str) -> Part:
    if content is None:
        return WITHHELD
    text = content if type(content) is str else as_text(shallow(content))
    if is_placeholder(text):
        return WITHHELD
    if role == "assistant" and text.startswith(openai_reprs.OPENINGS) and (block := openai_reprs.block(text)):
        return part_from(block, "")
    return Text(text)


def _untyped(block: dict[str, Any], role: str) -> Part:
    block = {key: value for key, value in block.items() if value is not None}
    if (call := _first(block, *_CALL_FIELDS)) is not None:
        return tool_call(call)
    if (result := _first(block, *_RESULT_FIELDS)) is not None:
        return _tool_result(result)
    if (text := _first(block, "text", "content")) is not None:
        thought = block.get("thought")
        return Other({"type": "reasoning", "content": shallow(text)}) if thought else _text(text, role)
    return Other(shallow(block) | {"type": next(iter(block), "unknown")})


def _first(block: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if (value := block.get(key)) is not None:
            return value
    return None

"""The parts of a message: the conventions' own, and the blocks of OpenAI, Anthropic, Gemini and Bedrock."""

import ast
import re
from typing import Any

from otel_eval_forwarder.turns.messages import (
    APPROVAL_REQUEST,
    WITHHELD,
    Other,
    Part,
    Text,
    ToolCall,
    ToolResult,
)
from otel_eval_forwarder.turns.values import (
    UnreadableError,
    as_text,
    decoded,
    first_of,
    is_placeholder,
    leniently,
    shallow,
)

# The v2 instrumentation of OpenAI's Agents SDK writes Python reprs of response items into text parts.
_CALL, _REASONING, _TEXT = "ResponseFunctionToolCall(", "ResponseReasoningItem(", "{'annotations': "
_REPR_OPENINGS = (_CALL, _REASONING, _TEXT)

_ESCAPE = r"""\\(?:[\\'nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})"""
_STRING = rf"""'(?:[^'\\\0\r\n]|{_ESCAPE})*+'|"(?:[^"\\\0\r\n]|{_ESCAPE})*+\""""
_FIELD = re.compile(rf"""\b(arguments|call_id|name|text)(?:=|': )({_STRING})""")


def _repr_block(text: str) -> dict[str, str] | None:
    """The item that a repr stands for, as the Responses API spells it."""
    if text.startswith(_REASONING):
        return {"type": "reasoning"}
    fields = {
        name: ast.literal_eval(literal).encode(errors="replace").decode()
        for name, literal in _FIELD.findall(text)
    }
    if text.startswith(_CALL):
        return {"type": "function_call", **fields}
    return {"type": "output_text", **fields} if "text" in fields else None


_TEXTS = frozenset({"text", "input_text", "output_text", "refusal", "transcription"})
_CALLS = frozenset(
    {"tool_call", "tool-call", "tool_use", "function_call", "custom_tool_call"}
    | {"server_tool_call", "server_tool_use", "mcp_tool_use"}
)
_RESULT_ENDS = ("tool_call_response", "_call_output", "tool_result", "tool-result")
_APPROVAL_ENDS = ("approval_response", "approval-response")
_ASKING_ENDS = ("approval_request", "approval-request")
_MEDIA = {
    spelling.format(word): kind
    for kind, words in {
        "image": ["image"],
        "audio": ["audio"],
        "file": ["file", "document", "video", "hosted_file"],
        "blob": ["blob", "binary", "inline", "media"],
        "uri": ["uri"],
    }.items()
    for word in words
    for spelling in ("{}", "input_{}", "output_{}", "{}_url", "{}-url", "{}_file", "{}_data", "{}Data")
}
_MEDIA_TYPES = ("mime_type", "media_type", "mimeType", "mediaType")
# Gemini's and Bedrock's blocks have no type, but one field that names their kind.
_CALL_FIELDS = ("function_call", "functionCall", "toolUse")
_RESULT_FIELDS = ("function_response", "functionResponse", "toolResult")
_IDS = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "id")
_HOSTED_RESULTS = ("output", "outputs", "results", "result")
_ENVELOPE = frozenset(
    {*_IDS, "type", "name", "tool_name", "status", "error", "container_id", "server_tool_call"}
)
# The tools through which frameworks have a model give its answer.
_FINAL_TOOL = re.compile(
    r"(final|submit_final)_?(answer|result|output|response)\w*|(submit|return)_answer|attempt_completion"
    r"|set_model_response|structured_?output|json(_tool_call)?",
    re.IGNORECASE,
)
_PRINTED_ERROR, _FLAG_REACH = (
    re.compile(r" is(Error|_error)=True\b"),
    80,
)  # The flag is among the last fields.
_PAINTER, _PICTURE = "image_generation", Other({"type": "blob", "modality": "image"})
_BLOCK_OPENINGS = ("[{", "[ {", "[\n", '{"type"')
_OPENINGS = (*_BLOCK_OPENINGS, *_REPR_OPENINGS)


def parts_from(block: Any, role: str) -> list[Part]:
    """The parts of a block. There is one, unless a hosted tool has its call and its result in the block."""
    if type(block) is not dict:
        return _text(block, role)
    kind = block.get("type")
    if type(kind) is not str:
        return _untyped(block, role)
    if kind in _TEXTS:
        return _text(block["content"] if "content" in block else first_of(block, "text", "refusal"), role)
    if type(block.get(kind)) is dict and kind.startswith("server_tool_call"):
        block, kind = _server_tool(block, kind)
    if kind in _CALLS:
        return _call(block)
    if kind.endswith(_RESULT_ENDS):
        result = tool_result(block)
        is_picture = as_text(block.get("name") or kind).startswith(_PAINTER) and not result.failed
        return [_PICTURE] if is_picture and role == "assistant" else [result]
    if kind.endswith(_ASKING_ENDS):  # Only MCP's request stands for its call too.
        return [tool_call(block), APPROVAL_REQUEST] if kind.startswith("mcp") else [APPROVAL_REQUEST]
    if kind.endswith("_call"):
        return _hosted(block, kind.removesuffix("_call"))
    return [_other(block, "approval" if kind.endswith(_APPROVAL_ENDS) else kind)]


def _server_tool(block: dict[str, Any], kind: str) -> tuple[dict[str, Any], str]:
    """The conventions nest a hosted tool's own block. Gives the two as one, and its kind of part."""
    details = block[kind]
    tool = as_text(details.get("type"))
    block = {"name": tool} | details | {key: value for key, value in block.items() if value is not None}
    if tool.endswith(_APPROVAL_ENDS + _ASKING_ENDS):
        return block, tool
    if kind == "server_tool_call":
        return block, "hosted_call"
    has_result = first_of(block, "response", "result", "output", "content") is not None
    return block if has_result else block | {"response": _substance(details) or None}, kind


def _call(block: dict[str, Any]) -> list[Part]:
    """Azure's SDKs nest a call, and know a hosted tool by its type alone."""
    inner = block.get("content")
    if type(inner) is not dict or (tool := as_text(inner.get("type"))) in (*_CALLS, "function", ""):
        return [tool_call(block)]
    details = first_of(inner, "details", tool)
    rest = {key: value for key, value in inner.items() if value is not details}
    return _hosted(rest | details if type(details) is dict else inner, tool)


def _other(block: dict[str, Any], kind: str) -> Other:
    kind = _MEDIA.get(kind) or ("blob" if first_of(block, *_MEDIA_TYPES) else kind)
    return Other(shallow(block) | {"type": kind})


def tool_call(block: Any) -> ToolCall:
    if not isinstance(block, dict):
        return ToolCall("", "", malformed=True)
    if isinstance(inner := block.get("content"), dict):
        block = block | inner
    call_id = as_text(first_of(block, *_IDS))
    is_free_text = "custom" in block or block.get("type") == "custom_tool_call"
    if isinstance(function := first_of(block, "function", "custom"), dict):
        block = function
    name = first_of(block, "name", "toolName", "tool_name")
    name = name.strip() if isinstance(name, str) else ""
    arguments = first_of(block, "arguments", "args", "input")
    if isinstance(arguments, str) and (not arguments.strip() or is_placeholder(arguments)):
        arguments = None
    try:
        arguments = shallow(arguments if is_free_text else decoded(arguments))
    except UnreadableError:
        return ToolCall(call_id, name, arguments if isinstance(arguments, str) else None, malformed=True)
    return ToolCall(call_id, name, arguments, malformed=not name, final=bool(_FINAL_TOOL.fullmatch(name)))


def tool_result(block: Any) -> ToolResult:
    if not isinstance(block, dict):
        raise UnreadableError
    response = first_of(block, "response", "result", "output", "content")
    failed = bool(first_of(block, "is_error", "isError", "tool_call_error")) or block.get("status") == "error"
    match response:
        case [{"text": str(text)} as only] if only.keys() <= {"text", "type"}:
            response = text
        case {"type": "text" | "json" | "content" | "error-text" | "error-json" as kind, "value": value}:
            response, failed = value, kind.startswith("error")  # Vercel's AI SDK.
    return ToolResult(as_text(first_of(block, *_IDS)), shallow(response), failed or reports_error(response))


def reports_error(result: Any) -> bool:
    """Whether a tool's result has MCP's error flag: as an object, as JSON or as Python prints it."""
    if type(result) is str and ("isError" in result or "is_error" in result):
        result = leniently(result)
        if type(result) is str:
            return _PRINTED_ERROR.search(result[-_FLAG_REACH:]) is not None
    return type(result) is dict and first_of(result, "isError", "is_error") is True


def _hosted(item: dict[str, Any], tool: str) -> list[Part]:
    """A call that the model's provider ran. Each such tool has its own keys for its input and its results."""
    call_id, error = as_text(first_of(item, *_IDS)), as_text(item.get("error"))
    arguments = leniently(first_of(item, "arguments", "args", "input", "action"))
    result = shallow(first_of(item, *_HOSTED_RESULTS))
    if arguments is None:
        arguments = {
            key: value for key, value in _substance(item).items() if key not in _HOSTED_RESULTS
        } or None
    elif result is None and isinstance(arguments, dict) and arguments.get("sources"):  # A web search's.
        result, arguments = arguments["sources"], {k: v for k, v in arguments.items() if k != "sources"}
    parts: list[Part] = [ToolCall(call_id, as_text(first_of(item, "name", "tool_name")) or tool, arguments)]
    if tool == _PAINTER and (result or item.get("status") == "completed"):
        return [*parts, _PICTURE]
    failed = bool(error) or item.get("status") == "failed" or reports_error(result)
    return [*parts, ToolResult(call_id, result, failed, error)] if result is not None or failed else parts


def _substance(block: dict[str, Any]) -> dict[str, Any]:
    """A hosted tool's block, without the fields that only say which call it is and how it went."""
    return {key: shallow(value) for key, value in block.items() if value is not None and key not in _ENVELOPE}


def _text(content: Any, role: str) -> list[Part]:
    if content is None:
        return [WITHHELD]
    text = content if type(content) is str else as_text(shallow(content))
    if text.startswith(_OPENINGS) and (blocks := _blocks_in(text, role)):
        return [part for block in blocks for part in parts_from(block, "")]
    return [WITHHELD if is_placeholder(text) else Text(text)]


def _blocks_in(text: str, role: str) -> list[dict[str, Any]]:
    """Blocks that were turned into a string. Any other JSON is somebody's own text."""
    if not text.startswith(_BLOCK_OPENINGS):
        return [block] if role == "assistant" and (block := _repr_block(text)) else []
    blocks = leniently(text) if role else None
    blocks = [blocks] if isinstance(blocks, dict) and blocks.keys() == {"type", "text"} else blocks
    return blocks if isinstance(blocks, list) and all(map(_is_block, blocks)) else []


def _is_block(block: Any) -> bool:
    match block:
        case {"type": str(kind)} if kind in _TEXTS:
            return isinstance(first_of(block, "text", "content"), str)
        case {"type": str(kind)}:
            return kind in _MEDIA or kind in _CALLS or kind in ("thinking", "reasoning", "tool_result")
    return False


def _untyped(block: dict[str, Any], role: str) -> list[Part]:
    block = {key: value for key, value in block.items() if value is not None}
    if (call := first_of(block, *_CALL_FIELDS)) is not None:
        return [tool_call(call)]
    if (result := first_of(block, *_RESULT_FIELDS)) is not None:
        return [tool_result(result)]
    if (text := first_of(block, "text", "content")) is not None:
        return (
            [Other({"type": "reasoning", "content": shallow(text)})]
            if block.get("thought")
            else _text(text, role)
        )
    if (code := first_of(block, "executable_code", "executableCode")) is not None:
        return [ToolCall("", "code_execution", shallow(code))]
    if (result := first_of(block, "code_execution_result", "codeExecutionResult")) is not None:
        return [tool_result(result)]
    return [_other(block, next(iter(block), "unknown"))]

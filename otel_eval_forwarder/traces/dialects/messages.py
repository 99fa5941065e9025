"""Messages as the conventions spell them, and as the model APIs do whose payloads frameworks copy."""

from itertools import groupby
from typing import Any

from otel_eval_forwarder.traces.conversation import WITHHELD, Message, Part, Text, ToolResult
from otel_eval_forwarder.traces.dialects.parts import part_from, tool_call
from otel_eval_forwarder.traces.values import (
    Attributes,
    UnreadableError,
    as_text,
    is_placeholder,
    parsed,
    plain,
    shallow,
)

_USUAL_ROLES = frozenset({"system", "user", "assistant", "tool"})
_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "developer": "system", "function": "tool"}


def messages_in(attributes: Attributes, key: str, role: str) -> list[Message]:
    """An attribute's array of messages. If all of it is redacted: one withheld message of this role."""
    if key not in attributes:
        return []
    value = attributes[key]
    content = value.text or plain(value)
    if isinstance(content, str):
        if not content or content.isspace():
            return []
        if is_placeholder(content):
            return [Message.of(role, [WITHHELD])]
        content = parsed(content)
    if type(content) is not list:
        return []
    messages: list[Message] = []
    for element in content:
        messages += messages_from(element if type(element) is dict else parsed(element))
    return messages


def messages_from(fields: Any) -> list[Message]:
    """One recorded message. It becomes several where it mixes tool results with other parts."""
    if not isinstance(fields, dict):
        raise UnreadableError
    role, content = fields.get("role"), fields.get("parts")
    if type(role) is not str:
        return _roleless(fields)
    if role not in _USUAL_ROLES:
        role = role.lower().rpartition(".")[2]  # An enum may have been written as `AuthorRole.USER`.
        role = _ROLES.get(role, role)
    if type(content) is list:
        parts = [part_from(content[0], role)] if len(content) == 1 else [part_from(p, role) for p in content]
    elif content is None:
        parts = _chat_parts(fields, role)
    else:
        raise UnreadableError
    reason = as_text(fields["finish_reason"]) if "finish_reason" in fields else ""
    if len(parts) == 1 and type(only := parts[0]) is Text:  # Nearly every message.
        return [Message(role, (only,), only.content.strip(), reason)]
    runs = [(is_result, list(run)) for is_result, run in groupby(parts, lambda p: type(p) is ToolResult)]
    return [
        Message.of("tool" if is_result else role, run, reason if run is runs[-1][1] else "")
        for is_result, run in runs
    ]


def _roleless(fields: dict[str, Any]) -> list[Message]:
    """An item of OpenAI's Responses API, or a LangChain message, whose type gives its role."""
    kind = as_text(fields.get("type"))
    if kind in ("function_call", "function_call_output", "reasoning"):
        return messages_from({"role": "assistant", "parts": [fields]})
    if kind in _USUAL_ROLES or kind in _ROLES:
        return messages_from(fields | {"role": kind})
    raise UnreadableError


def _chat_parts(fields: dict[str, Any], role: str) -> list[Part]:
    """The form of OpenAI's Chat Completions: `content` and `tool_calls`."""
    content, calls = fields.get("content"), fields.get("tool_calls") or []
    if not isinstance(calls, list):
        raise UnreadableError
    if content is None:
        content = fields.get("refusal")
    blocks = content if isinstance(content, list) else [] if content is None else [content]
    parts = [part_from(block, role) for block in blocks if role != "tool" or isinstance(block, dict)]
    if role == "tool" and not any(type(part) is ToolResult for part in parts):
        return [ToolResult(as_text(fields.get("tool_call_id") or fields.get("id")), shallow(content))]
    return parts + [tool_call(call) for call in calls]

"""The normal form as the conventions spell it, in JSON that fits a content attribute.

What doesn't fit is given up in the order in which a judge misses it least: the oldest history, the
ends of long tool data and attachments, the earliest steps, and last the ends of long texts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from otel_eval_forwarder.traces.conversation import Message, Other, Part, Text, ToolCall, ToolResult, Turn
from otel_eval_forwarder.traces.values import MAX_CONTENT, as_text

CUT_MARK = " [cut by otel-eval-forwarder]"
_SHORTEST_DATA = 256  # Characters. Below this a tool's data says nothing, and steps go instead.

_Json = dict[str, Any]


def input_messages(turn: Turn) -> str:
    system = [Message.of("system", [Text(turn.instructions)])] if turn.instructions else []
    return _fitted(system, turn.history, [turn.request], shorten_first=False)


def output_messages(turn: Turn) -> str:
    end = max((i for i, message in enumerate(turn.response) if message.is_reply), default=0)
    return _fitted([], turn.response[:end], turn.response[end:], shorten_first=True)


def tool_definitions(turn: Turn) -> str:
    """If not all fit, those of the tools that were called come first."""
    if len(text := as_text(turn.definitions)) <= MAX_CONTENT:
        return text
    called = set(turn.tools)
    ordered = sorted(turn.definitions, key=lambda definition: definition["name"] not in called)
    return as_text(ordered[: _fitting(ordered, MAX_CONTENT - 2)])


def _fitted(
    opening: Sequence[Message], spare: Sequence[Message], closing: Sequence[Message], *, shorten_first: bool
) -> str:
    """The three in a row, less as many of the first `spare` messages as it takes."""

    def write(messages: Sequence[Message], data: int | None = None, text: int | None = None) -> list[_Json]:
        return [_message(message, data, text) for message in messages]

    whole = [*opening, *spare, *closing]
    if len(written := as_text(write(whole))) <= MAX_CONTENT:
        return written
    if shorten_first and (written := _halving(lambda limit: write(whole, limit), _SHORTEST_DATA)):
        return written
    data = _SHORTEST_DATA if shorten_first else None
    room = MAX_CONTENT - len(as_text(write([*opening, *closing], data)))
    if room >= 0:
        kept = list(spare[len(spare) - _fitting(write(spare[::-1], data), room) :])
        while kept and kept[0].role == "tool":  # Its call is gone.
            del kept[0]
        return as_text(write([*opening, *kept, *closing], data))
    core = [Message.of(closing[0].role, [Text(closing[0].text)])]
    return (
        _halving(lambda limit: write([*opening, *closing], limit), _SHORTEST_DATA)
        or _halving(lambda limit: write([*opening, *core], text=limit), 1)
        or ""
    )


def _halving(write: Callable[[int], list[_Json]], least: int) -> str:
    limit = MAX_CONTENT
    while (limit := limit * 3 // 4) >= least:
        if len(written := as_text(write(limit))) <= MAX_CONTENT:
            return written
    return ""


def _fitting(elements: Sequence[_Json], room: int) -> int:
    """How many of the first elements fit, with their commas."""
    for count, element in enumerate(elements):
        room -= len(as_text(element)) + 1
        if room < 0:
            return count
    return len(elements)


def _message(message: Message, data: int | None, text: int | None) -> _Json:
    fields: _Json = {"role": message.role, "parts": [_part(part, data, text) for part in message.parts]}
    return fields | {"finish_reason": message.finish_reason} if message.finish_reason else fields


def _part(part: Part, data: int | None, text: int | None) -> _Json:
    fields: _Json
    match part:
        case Text(content):
            return {"type": "text", "content": _cut(content, text)}
        case Other():
            return {key: _cut(value, data) for key, value in part.fields.items()}
        case ToolCall(call_id, name, arguments, malformed):
            fields = {"type": "tool_call", "id": call_id or None, "name": name}
            fields["arguments"] = (
                {key: _cut(value, data) for key, value in arguments.items()}
                if isinstance(arguments, dict)
                else _cut(arguments, data)
            )
            if isinstance(fields["arguments"], str) and not malformed:  # A reader parses a string as JSON.
                fields["arguments"] = msgspec.json.encode(fields["arguments"]).decode()
        case ToolResult(call_id, response):
            fields = {"type": "tool_call_response", "id": call_id or None, "response": _cut(response, data)}
    return {key: value for key, value in fields.items() if value is not None or key == "response"}


def _cut(value: Any, limit: int | None) -> Any:
    if limit is None or len(text := as_text(value)) <= limit:
        return value
    return text[:limit] + CUT_MARK

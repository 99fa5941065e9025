"""A stored trace's conversation, cut to what a page can hold."""

import msgspec

from otel_eval_forwarder.traces.conversation import Message, Other, Part, Text, ToolCall, ToolResult, Turn
from otel_eval_forwarder.traces.values import as_text

# A trace may hold megabytes. With these, its page stays under half of one.
_MAX_CHARACTERS = 4000
_MAX_HISTORY = 20
_MAX_RESPONSE = 80


class Line(msgspec.Struct, frozen=True):
    role: str
    """A message's role, `tool call`, or `omitted` for a note of what is left out."""
    text: str


def transcript(turn: Turn) -> list[Line]:
    instructions = [Line("system", _cut(turn.instructions))] if turn.instructions else []
    return [
        *instructions,
        *_last(turn.history, _MAX_HISTORY),
        *_last((turn.request,), _MAX_HISTORY),
        *_last(turn.response, _MAX_RESPONSE),
    ]


def _last(messages: tuple[Message, ...], most: int) -> list[Line]:
    parts = [(message.role, part) for message in messages for part in message.parts]
    omitted = [Line("omitted", f"{len(parts) - most:,} more are left out here.")] if len(parts) > most else []
    return omitted + [_line(role, part) for role, part in parts[-most:]]


def _line(role: str, part: Part) -> Line:
    match part:
        case Text(content):
            return Line(role, _cut(content))
        case ToolCall(_, name, arguments):
            return Line("tool call", _cut(f"{name}({as_text(arguments)})"))
        case ToolResult(_, response):
            return Line("tool", _cut(as_text(response)))
        case Other(fields):
            return Line(role, _cut(f"[{fields['type']}]"))


def _cut(text: str) -> str:
    extra = len(text) - _MAX_CHARACTERS
    return f"{text[:_MAX_CHARACTERS]}… ({extra:,} more characters)" if extra > 0 else text

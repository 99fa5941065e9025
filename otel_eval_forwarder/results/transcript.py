"""A stored turn's whole conversation, laid out for a person who checks the judge."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from otel_eval_forwarder.turns.messages import MEDIA, Message, Other, Text, ToolCall, ToolResult, Turn
from otel_eval_forwarder.turns.values import as_text

Section = Literal["instructions", "history", "request", "response"]

# One character, which may take a surrogate pair. JSON inside JSON has more backslashes.
_ESCAPE = re.compile(r"(?<!\\)\\+u(?:(d[89ab][0-9a-f]{2})\\+u)?([0-9a-f]{4})", re.IGNORECASE)
_JSON_START = re.compile(r'\A\s*["{[]|[{[]\s*"')  # A tool may put words before its JSON.


class Line(msgspec.Struct, frozen=True, omit_defaults=True):
    role: str
    """A message's role, `tool call`, `tool` for a result, or `error` for what ended the run."""
    text: str
    section: Section
    tool: str = ""
    """On a call and on its result, which is the next line."""
    failed: bool = False
    error: str = ""

    @property
    def arguments(self) -> str:
        """Of a call."""
        return self.text[len(self.tool) + 1 : -1]


def transcript(turn: Turn) -> list[Line]:
    return [
        *([Line("system", turn.instructions, "instructions")] if turn.instructions else []),
        *_lines(turn.history, "history"),
        *_lines([turn.request], "request"),
        *_lines(turn.response, "response"),
        *([Line("error", turn.error, "response", failed=True)] if turn.error else []),
    ]


def _lines(messages: Sequence[Message], section: Section) -> Iterator[Line]:
    parts = [(message.role, part) for message in messages for part in message.parts]
    results: dict[int, ToolResult] = {}
    waiting: defaultdict[str, deque[int]] = defaultdict(deque)
    paired = set()
    for place, (_, part) in enumerate(parts):
        if isinstance(part, ToolCall):
            waiting[part.id].append(place)
        elif isinstance(part, ToolResult) and waiting[part.id]:
            results[waiting[part.id].popleft()] = part
            paired.add(place)
    for place, (role, part) in enumerate(parts):
        match part:
            case Text(content):
                yield Line(role, content, section)
            case ToolCall(_, name, arguments):
                result = results.get(place)
                failed = bool(result and result.failed)
                yield Line("tool call", f"{name}({_legible(arguments)})", section, name, failed)
                if result:
                    yield _result(result, section, name)
            case ToolResult() if place not in paired:
                yield _result(part, section, "")
            case Other(fields):
                yield Line(role, _other(fields), section)


def _result(result: ToolResult, section: Section, tool: str) -> Line:
    return Line("tool", _legible(result.response), section, tool, result.failed, result.error)


def _other(fields: dict[str, Any]) -> str:
    """Reasoning and the like come with their words, and media by their kind alone."""
    words = "" if fields["type"] in MEDIA else as_text(fields.get("content"))
    return f"[{fields['type']}] {words}".rstrip()


def _legible(value: Any) -> str:
    """JSON with its letters unescaped. Parsing it would also change its numbers, and fail where it is cut."""
    text = as_text(value)
    start = found.start() if (found := _JSON_START.search(text)) else len(text)
    return text[:start] + _ESCAPE.sub(_letter, text[start:])


def _letter(escape: re.Match[str]) -> str:
    try:
        letter = bytes.fromhex("".join(escape.groups(""))).decode("utf-16-be")
    except UnicodeDecodeError:
        return escape[0]
    return escape[0] if letter.isascii() else letter

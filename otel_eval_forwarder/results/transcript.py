"""A stored turn's whole conversation, laid out for a person who checks the judge."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from otel_eval_forwarder.model.text import shortened
from otel_eval_forwarder.turns.messages import MEDIA, Message, Other, Text, ToolCall, ToolResult, Turn
from otel_eval_forwarder.turns.values import as_text, first_of

Section = Literal["instructions", "history", "passages", "request", "response"]

_JSON_START = re.compile(r'\A\s*["{[]|[{[]\s*"')  # A tool may put words before its JSON.
# The content of a JSON string. Where the text was cut, the string ends with it, perhaps within an escape.
_JSON_STRING = re.compile(r'"((?:[^"\\]|\\u[0-9a-fA-F]{4}|\\(?!u\w{0,3}\Z).)*+)("?)', re.DOTALL)
_MEDIA_NAMES = {"image": "A picture", "audio": "A sound", "video": "A video"}


class Line(msgspec.Struct, frozen=True, omit_defaults=True):
    role: str
    """A message's role, `passage`, `tool call`, `tool` for a result, or `error` for what ended the turn."""
    text: str
    section: Section
    tool: str = ""
    """The tool's name, on a call and on its result, which is the next line."""
    failed: bool = False
    error: str = ""

    @property
    def arguments(self) -> str:
        """A tool call's arguments."""
        return self.text[len(self.tool) + 1 : -1]


def transcript(turn: Turn) -> list[Line]:
    return [
        *([Line("system", turn.instructions, "instructions")] if turn.instructions else []),
        *_lines(turn.history, "history"),
        *_lines([turn.request], "request"),
        *(Line("passage", passage, "passages") for passage in turn.passages),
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
    """Reasoning and the like are shown with their words."""
    if fields["type"] in MEDIA:
        return _media(fields)
    return f"[{fields['type']}] {as_text(fields.get('content'))}".rstrip()


def _media(fields: dict[str, Any]) -> str:
    """Says what was attached. Its bytes are left out, since no masking can look into them."""
    mime_type = as_text(first_of(fields, "mime_type", "media_type"))
    kinds = (as_text(fields.get("modality")), mime_type.partition("/")[0], fields["type"])
    name = next((_MEDIA_NAMES[kind] for kind in kinds if kind in _MEDIA_NAMES), "A file")
    source = as_text(first_of(fields, "uri", "url", "file_id"))
    facts = (name, mime_type, "" if source.startswith("data:") else source)
    return f"[{', '.join(shortened(fact, 200) for fact in facts if fact)}: not shown]"


def _legible(value: Any) -> str:
    """JSON with its letters unescaped. Parsing it would also change its numbers, and fail where it is cut."""
    text = as_text(value)
    if "\\u" not in text or not (found := _JSON_START.search(text)):
        return text
    return text[: found.start()] + _JSON_STRING.sub(_legible_string, text[found.start() :])


def _legible_string(string: re.Match[str]) -> str:
    try:
        content = msgspec.json.decode(f'"{string[1]}"')
    except msgspec.DecodeError:
        return string[0]
    # The string may hold JSON in turn.
    return msgspec.json.encode(_legible(content)).decode()[:-1] + string[2]

"""Finds the JSON documents in a text: one, one on each line, or several pretty-printed among other lines."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from otel_eval_forwarder.otlp.json_encoding import BAD_JSON

_BLANK = re.compile(
    rb"(?:[\s\x1e]|\xef\xbb\xbf)*+"
)  # Files that were joined may each have a byte order mark.
# After a stretch that is not JSON. The console exporter may follow a program's own unfinished line.
_NEXT = re.compile(rb'(?<=\n)(?:\{\s*"|\[\s*\{)|\{\r?\n {4}"(?:name|body)"')
_OPENING = re.compile(rb'\{\s*["}]|\[\s*[]{]')
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")
_value = msgspec.json.Decoder(msgspec.Raw)


@dataclass(frozen=True)
class Stretch:
    line: int
    """Where it starts."""
    document: msgspec.Raw | None
    problem: str = ""
    """Why it is no document. Empty for text that never looked like one."""
    lines: int = 1


def stretches(text: bytes) -> Iterator[Stretch]:
    view, line, counted, end = memoryview(text), 1, 0, 0
    while (blank := _BLANK.match(text, end)) and (start := blank.end()) < len(text):
        line, counted = line + text.count(b"\n", counted, start), start
        found = _document(view[start:]) if _OPENING.match(text, start) else ""
        if isinstance(found, msgspec.Raw):
            end = start + len(found)
            yield Stretch(line, found)
        else:
            end = following.start() if (following := _NEXT.search(text, start + 1)) else len(text)
            yield Stretch(line, None, found, text[start:end].rstrip().count(b"\n") + 1)


def _document(text: memoryview) -> msgspec.Raw | str:
    """The one that the text starts with, or what is wrong. Only the decoder's error says where it ends."""
    try:
        return _value.decode(text)
    except BAD_JSON as error:
        if trailing := _TRAILING.search(str(error)):
            return msgspec.Raw(bytes(text[: int(trailing[1]) - 1]))
        cause = error if isinstance(error, msgspec.MsgspecError) else "it nests too deep"
        return f"Its JSON is broken or cut short ({cause})."

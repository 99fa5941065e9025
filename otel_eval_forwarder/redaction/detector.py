"""What a detector is, and the quick search of raw bytes that spares most text from the detectors.

Both use RE2, whose time is linear in the text.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import re2

from otel_eval_forwarder.otlp.bundles import TooLargeError

_MAX_PATTERN_SECONDS = 2  # Each search is linear, but a text can hold as many matches as characters.
_HARMLESS_REACH = 40  # A UUID, and the bytes that tell whether a number goes on.
_MAX_AUTOMATON_BYTES = 8 * 2**20

Match = tuple[int, int, str]
"""A value's start and end, and a form of it that is the same however it was written."""


@dataclass(frozen=True)
class Detector:
    kind: str
    sign: str
    """An RE2 pattern over bytes that matches in every text, or label, that holds such a value."""
    find: Callable[[str, str], Iterator[Match]]
    """Takes a text and its label, which is empty if it has none."""
    is_label: Callable[[str], object] = lambda _: False
    """Whether a name says that its value is of this kind."""
    harmless: str = ""
    """A pattern for common text that has the sign and can hold no value."""


class Signs:
    """Searches raw bytes for many patterns in one pass."""

    def __init__(self, patterns: Sequence[str], *, harmless: str = "", utf8: bool = False) -> None:
        options = _options(utf8=utf8, capture=False)
        self._any = re2.compile("|".join(f"(?:{one})" for one in patterns).encode(), options)
        self._harmless = re.compile(rf"{harmless}(?![-./:]?\d)".encode() if harmless else b"(?!)")
        self._each = re2.Set.SearchSet(options)
        for pattern in patterns:
            self._each.Add(pattern.encode())
        self._each.Compile()

    def found_in(self, data: bytes) -> Sequence[int]:
        """The indices of the patterns that match."""
        return self._each.Match(data) or ()

    def next_place(self, data: bytes, place: int) -> int:
        """Where the first sign from this place on starts, or the length of the data if there is none."""
        while place < len(data) and (match := self._any.search(data, place)):
            start: int = match.start()
            nearby = self._harmless.finditer(
                data, max(place, start - _HARMLESS_REACH), start + _HARMLESS_REACH
            )
            around = next((one for one in nearby if one.end() > start), None)
            if not around or around.start() > start:
                return start
            place = around.end()
        return len(data)


class SignCursor:
    """Tells for consecutive parts of some bytes whether each may hold a sign, in one pass over them all."""

    def __init__(self, signs: Sequence[Signs], data: bytes) -> None:
        self._signs, self._data = signs, data
        self._places = [one.next_place(data, 0) for one in signs]
        self.place = min(self._places)

    def passes_sign(self, end: int) -> bool:
        """Move on to `end`. Returns whether a sign starts in the bytes that were passed."""
        if self.place >= end:
            return False
        self._places = [
            place if place >= end else signs.next_place(self._data, end)
            for signs, place in zip(self._signs, self._places, strict=True)
        ]
        self.place = min(self._places)
        return True


def sign_of(word: str) -> str:
    """A pattern for a word in raw bytes, where it is UTF-8 or is written in JSON's escapes."""
    if word.isascii():
        return word
    escaped = "".join(one if one.isascii() else rf"\\+u(?i:{ord(one):04x})" for one in word)
    return "".join(rf"\x{byte:02x}" for byte in word.encode()) + "|" + escaped


def compile_re2(pattern: str) -> Any:
    return re2.compile(pattern, _options(utf8=True, capture=True))


def _options(*, utf8: bool, capture: bool) -> Any:
    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, not capture, _MAX_AUTOMATON_BYTES
    options.encoding = re2.Options.Encoding.UTF8 if utf8 else re2.Options.Encoding.LATIN1
    return options


def matches_of(regex: Any, text: str, kind: str) -> Iterator[Match]:
    """Yield each match of an RE2 pattern, or only its group `value` if it has one."""
    group, deadline = regex.groupindex.get("value", 0), time.thread_time() + _MAX_PATTERN_SECONDS
    for match in regex.finditer(text):
        if time.thread_time() > deadline:
            raise TooLargeError(f"Masking `{kind}` took over {_MAX_PATTERN_SECONDS} s for one text.")
        if value := match.group(group):
            yield *match.span(group), value

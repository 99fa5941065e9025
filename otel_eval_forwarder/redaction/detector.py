"""What every detector is, and the two ways in which they use RE2, whose time is linear in the text."""

import re
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import re2

from otel_eval_forwarder.otlp.bundles import TooLargeError

_LABEL_REACH = 64  # Characters before a value in which a word may say what it is.
_MAX_PATTERN_SECONDS = 2  # Each search is linear, but a text can hold as many matches as characters.
_MAX_AUTOMATON_BYTES = 32 * 2**20
_NUMBER = re.compile(r"\d\d")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[_.-]")

Match = tuple[int, int, str]
"""A value's start and end, and a form of it that is the same however it was written."""


class Signs:
    """Quick tests of raw bytes, all made in one pass. They rule most bytes out."""

    def __init__(self, patterns: Sequence[str], *, harmless: str = "", utf8: bool = False) -> None:
        """What is `harmless` is passed over, though it has a sign."""
        options = _options(utf8=utf8, capture=False)
        self._any = re2.compile(
            "|".join(f"(?:{one})" for one in (harmless, *patterns) if one).encode(), options
        )
        self._harmless = re.compile(rf"{harmless}(?![-./:]?\d)".encode() if harmless else b"(?!)")
        self._each = re2.Set.SearchSet(options)
        for pattern in patterns:
            self._each.Add(pattern.encode())
        self._each.Compile()

    def found_in(self, data: bytes) -> Sequence[int]:
        """The indices of the patterns."""
        return self._each.Match(data) or ()

    def among(self, parts: Sequence[bytes]) -> Iterator[int]:
        """The indices of the parts that may have one. One search passes over all that don't."""
        joined, ends, place = b"".join(parts), list(accumulate(map(len, parts))), 0
        while place < len(joined) and (match := self._any.search(joined, place)):
            index = min(bisect_right(ends, start := match.start()), len(parts) - 1)
            if harmless := self._harmless.match(joined, start, ends[index]):
                place = harmless.end()
            else:
                place = ends[index]
                yield index


@dataclass(frozen=True)
class Detector:
    kind: str
    sign: str
    """An RE2 pattern over bytes, found wherever there is such a value, taken with its key."""
    find: Callable[[str, str], Iterator[Match]]
    """Takes a text and the key that it is the value of, in lower-case words."""


def compile_re2(pattern: str) -> Any:
    return re2.compile(pattern, _options(utf8=True, capture=True))


def _options(*, utf8: bool, capture: bool) -> Any:
    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, not capture, _MAX_AUTOMATON_BYTES
    options.encoding = re2.Options.Encoding.UTF8 if utf8 else re2.Options.Encoding.LATIN1
    return options


def matches_of(regex: Any, text: str, kind: str) -> Iterator[Match]:
    """Of each match, the group `value` if the pattern has one."""
    group, deadline = regex.groupindex.get("value", 0), time.thread_time() + _MAX_PATTERN_SECONDS
    for match in regex.finditer(text):
        if time.thread_time() > deadline:
            raise TooLargeError(f"Masking `{kind}` took over {_MAX_PATTERN_SECONDS} s for one text.")
        if value := match.group(group):
            yield *match.span(group), value


def is_labelled(label: re.Pattern[str], text: str, start: int, key: str) -> bool:
    """Whether its key, or the words since the last number, say what the value at `start` is."""
    before = _NUMBER.split(text[max(0, start - _LABEL_REACH) : start])[-1]
    return bool(label.search(key) or label.search(words(before)))


def words(name: str) -> str:
    """`homePhone` and `home_phone` both give `home phone`."""
    return _WORD_BREAK.sub(" ", name).lower()

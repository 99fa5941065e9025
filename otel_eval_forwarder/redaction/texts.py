"""Masks the values in one text. JSON stays valid, however deep it is nested in strings."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache

import msgspec

from otel_eval_forwarder.redaction.detector import Detector, Signs, words
from otel_eval_forwarder.redaction.disguises import (
    ANY_DISGUISE_SIGN,
    DISGUISE_SIGN,
    ESCAPED,
    ESCAPED_OR_ENCODED,
    Undisguised,
)
from otel_eval_forwarder.redaction.numbers import HARMLESS
from otel_eval_forwarder.redaction.placeholders import PLACEHOLDER, Placeholders

_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_JSON_TOKEN = re.compile(rf"{_STRING}(?=(?P<key>\s*:)?)|-?[0-9][0-9.eE+-]*|(?P<end>[\]{{}}])")
_JSON_MEMBER = re.compile(rf'(?:{_STRING})?(?:[^"]++|{_STRING}(?!\s*:))*+')  # From one key to the next.
_MEASURE = re.compile(r"\b(?:time\w*|duration|latency|count|total|size|bytes|tokens|[mnu]s|nanos?|at)$")
_MAX_KEY = 64  # Of a longer key, only the end says what its value is.
_BLANK = "\0"

_Found = tuple[int, int, str, str]
"""Start, end, kind and normalised value."""


class Finder:
    def __init__(
        self, built_in: Sequence[Detector], own: Sequence[Detector], other_signs: Sequence[str]
    ) -> None:
        """`own` are a team's, whose signs are written for text and can be hidden by any escape."""
        self._built_in, self._own = built_in, own
        disguises = [DISGUISE_SIGN, ANY_DISGUISE_SIGN] if own else [DISGUISE_SIGN]
        self._signs = [
            Signs([*(detector.sign for detector in built_in), *disguises, *other_signs], harmless=HARMLESS)
        ]
        if own:
            self._signs.append(Signs([detector.sign for detector in own], utf8=True))

    def is_suspect(self, data: bytes) -> bool:
        """Whether protobuf or text may hold something to mask."""
        return any(signs.found_in(data) for signs in self._signs)

    def suspects(self, parts: Sequence[bytes]) -> list[int]:
        """Their indices."""
        return sorted({index for signs in self._signs for index in signs.among(parts)})

    def find(self, text: str, key: str) -> list[_Found]:
        text = PLACEHOLDER.sub(_blanked, text)  # Masking twice changes nothing.
        found = list(self._find_in(Undisguised(text, ESCAPED_OR_ENCODED), key))
        if "%" in text:  # It may encode nothing, as in `LIKE '%4111...'`.
            taken = {place for start, end, _, _ in found for place in range(start, end)}
            literal = self._find_in(Undisguised(text, ESCAPED), key)
            found += [one for one in literal if taken.isdisjoint(range(one[0], one[1]))]
        return sorted(found, key=lambda one: (one[0], -one[1]))

    def _find_in(self, view: Undisguised, key: str) -> Iterator[_Found]:
        with_key = _encode(f"{key}:{view.text}")
        called_for = [
            detectors[index]
            for detectors, signs in zip((self._built_in, self._own), self._signs, strict=False)
            for index in sorted(signs.found_in(with_key))
            if index < len(detectors)
        ]
        for detector in called_for:
            for start, end, value in detector.find(view.text, key):
                if value.strip(_BLANK):
                    yield *view.written_range(start, end), detector.kind, value
                    if end - start == len(view.text):
                        return


class TextMasker:
    """It remembers each text, since spans repeat messages and prompts. So it should last for one export."""

    def __init__(self, finder: Finder, placeholders: Placeholders) -> None:
        self._suspects, self._find, self._placeholders = finder.suspects, cache(finder.find), placeholders
        self._masked: dict[tuple[str, str, bytes], str] = {}
        self._clean_members: set[str] = set()

    def mask(self, text: str, key: str, trace_id: bytes) -> str:
        """`key` names the attribute or member that the text is the value of."""
        if (masked := self._masked.get(place := (text, key, trace_id))) is None:
            how = self._mask_json if _is_json(text) else self._mask_plain
            masked = self._masked[place] = how(text, key, trace_id)
        return masked

    def _mask_plain(self, text: str, key: str, trace_id: bytes) -> str:
        pieces, done = [], 0
        for start, end, kind, value in self._find(text, _key_words(key[-_MAX_KEY:])):
            if start >= done:
                pieces += [text[done:start], self._placeholders.of(kind, value, trace_id)]
            done = max(done, end)  # Values that overlap go together.
        return "".join(pieces) + text[done:]

    def mask_number(self, number: str, key: str, trace_id: bytes) -> str:
        is_measure = not number.isdigit() or _MEASURE.search(_key_words(key[-_MAX_KEY:]))
        return number if is_measure else self.mask(number, key, trace_id)

    def _mask_json(self, text: str, key: str, trace_id: bytes) -> str:
        first, *members = _JSON_MEMBER.findall(text)
        new = list(set(members) - self._clean_members)
        suspects = {new[index] for index in self._suspects(list(map(_encode, new)))}
        self._clean_members.update(set(new) - suspects)
        rest = [self._mask_member(one, "", trace_id) if one in suspects else one for one in members]
        return self._mask_member(first, key, trace_id) + "".join(rest)

    def _mask_member(self, text: str, key: str, trace_id: bytes) -> str:
        pieces, done = [], 0
        for name, token in _tokens(text, key):
            if token[0][0] == '"':
                masked = self.mask(value := json.loads(token[0]), name, trace_id)
            else:
                masked = self.mask_number(value := token[0], name, trace_id)
            if masked != value:
                written = json.dumps(masked, ensure_ascii=token[0].isascii())
                pieces += [text[done : token.start()], written.encode(errors="backslashreplace").decode()]
                done = token.end()
        return "".join(pieces) + text[done:]


_key_words = lru_cache(maxsize=1024)(words)


def _blanked(match: re.Match[str]) -> str:
    return _BLANK * len(match[0])


def _encode(text: str) -> bytes:
    return text.encode(errors="replace")


def _is_json(text: str) -> bool:
    if not text.lstrip().startswith(("{", "[", '"')):
        return False
    try:
        msgspec.json.decode(_encode(text), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _tokens(document: str, key: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Each string and number, with the key that it is the value of, alone or in a list."""
    for token in _JSON_TOKEN.finditer(document):
        if token.lastgroup == "end":
            key = ""
        elif token.lastgroup == "key":
            yield "", token
            key = token[0][1:-1][-_MAX_KEY:]
        else:
            yield key, token

"""Masks the values in one text, given as UTF-8. JSON stays valid, however deep it is nested in strings.

A text is first masked without regard to its trace, and the result is cached. So a message that each later
turn of a conversation repeats is searched once. The placeholders are made particular to the trace last.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import msgspec
from xxhash import xxh3_128_intdigest

from otel_eval_forwarder.redaction.detector import Detector, SignCursor, Signs
from otel_eval_forwarder.redaction.disguises import (
    ANY_DISGUISE_SIGN,
    DISGUISE_SIGN,
    ESCAPED,
    ESCAPED_OR_ENCODED,
    Undisguised,
)
from otel_eval_forwarder.redaction.labels import MAX_LABEL, json_values, key_words, table_cells
from otel_eval_forwarder.redaction.placeholders import BLANK, PLACEHOLDER, Placeholders

_MEASURE = re.compile(r"\b(?:time\w*|duration|latency|count|total|size|bytes|tokens|[mnu]s|nanos?|at)$")
_JSON_START, _LIST_OF_OBJECTS = re.compile(rb'\s*+[\[{"]'), re.compile(rb"\s*+\[\s*+\{")
_MAX_ELEMENT_COMMAS = 50_000  # A longer list is not taken apart, since each element costs memory.
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode

_NEW = "~new~"  # Marks a placeholder that is not yet particular to its trace.
_NEW_PLACEHOLDER = re.compile(rf"{_NEW}({PLACEHOLDER.pattern})".encode())
_ANY_PLACEHOLDER = re.compile(rf"(?:{_NEW})?{PLACEHOLDER.pattern}")

# A long text is decoded a window at a time. The margin holds a label before it, or a private key after it.
_WINDOW_BYTES, _MARGIN_BYTES = 2**18, 2**14
_MAX_JSON_BYTES = (
    8 * 2**20
)  # Taking JSON apart makes a dozen copies, so a longer text is searched as it stands.
_MEDIA = re.compile(rb"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{%d,}+" % _MARGIN_BYTES)  # Base64 longer than any key.
_CACHE_BYTES, _ENTRY_BYTES = 4 * 2**20, 120  # For each of the cache's two generations.

_Found = tuple[int, int, str, str]
"""Start, end, kind and normalised value."""
_Edit = tuple[int, int, bytes]
"""Start, end and replacement."""


class Finder:
    """Runs the detectors whose signs a text has."""

    def __init__(
        self, built_in: Sequence[Detector], own: Sequence[Detector], other_signs: Sequence[str]
    ) -> None:
        """`own` are a team's detectors, whose signs are written for text and can be hidden by any escape."""
        self._built_in, self._own = built_in, own
        disguises = [DISGUISE_SIGN, ANY_DISGUISE_SIGN] if own else [DISGUISE_SIGN]
        harmless = max((detector.harmless for detector in built_in), default="")
        self._signs = [Signs([*(one.sign for one in built_in), *disguises, *other_signs], harmless=harmless)]
        if own:
            self._signs.append(Signs([detector.sign for detector in own], utf8=True))
        self.is_label = lru_cache(maxsize=4096)(self._is_label)

    def has_sign(self, data: bytes) -> bool:
        """Whether protobuf or text may hold something to mask."""
        return bool(self._signs[0].found_in(data) or (self._own and self._signs[1].found_in(data)))

    def cursor(self, data: bytes) -> SignCursor:
        return SignCursor(self._signs, data)

    def find(self, text: str, label: str) -> list[_Found]:
        text = _ANY_PLACEHOLDER.sub(lambda match: BLANK * len(match[0]), text)  # Masking twice is harmless.
        found = list(self._find_in(Undisguised(text, ESCAPED_OR_ENCODED), label))
        if "%" in text:  # It may encode nothing, as in `LIKE '%4111...'`, or encode a part of a password.
            starts = {one[0] for one in found}
            taken = {place for start, end, _, _ in found for place in range(start, end)}
            literal = self._find_in(Undisguised(text, ESCAPED), label)
            found += [one for one in literal if one[0] in starts or taken.isdisjoint(range(one[0], one[1]))]
        return sorted(found, key=lambda one: (one[0], -one[1]))

    def _is_label(self, name: str) -> bool:
        return any(detector.is_label(name) for detector in self._built_in)

    def _find_in(self, view: Undisguised, label: str) -> Iterator[_Found]:
        data, is_labelled = view.text.encode(errors="replace"), self.is_label(label)
        for detectors, signs in zip((self._built_in, self._own), self._signs, strict=False):
            with_sign = signs.found_in(data)
            for index, detector in enumerate(detectors):
                if index not in with_sign and not (is_labelled and detector.is_label(label)):
                    continue
                for start, end, value in detector.find(view.text, label):
                    if value.strip(BLANK):
                        yield *view.written_range(start, end), detector.kind, value
                        if end - start == len(view.text):
                            return


class _Cache:
    """Masked texts by the digest of the original, so it holds no masked value. Any thread may use it."""

    def __init__(self) -> None:
        self._young: dict[int, bytes] = {}
        self._old: dict[int, bytes] = {}
        self._size = 0

    def get(self, digest: int) -> bytes | None:
        if (found := self._young.get(digest)) is None and (found := self._old.get(digest)) is not None:
            self.put(digest, found)
        return found

    def put(self, digest: int, masked: bytes) -> None:
        if len(masked) > _WINDOW_BYTES:
            return
        if self._size > _CACHE_BYTES:
            self._old, self._young, self._size = self._young, {}, 0
        self._young[digest] = masked
        self._size += _ENTRY_BYTES + len(masked)


class TextMasker:
    """Any thread may use it. Its methods return None for a text with nothing to mask."""

    def __init__(self, finder: Finder, placeholders: Placeholders) -> None:
        self._finder, self._placeholders, self._cache = finder, placeholders, _Cache()

    def mask(self, text: bytes, label: str, trace_id: bytes) -> bytes | None:
        if not (masked := self._mask(text, label)):
            return None
        in_trace = self._placeholders.in_trace
        return _edited(
            masked,
            (
                (*m.span(), in_trace(m[1].decode(), trace_id).encode())
                for m in _NEW_PLACEHOLDER.finditer(masked)
            ),
        )

    def mask_number(self, number: bytes, label: str, trace_id: bytes) -> bytes | None:
        return self.mask(number, label, trace_id) if _may_be_value(number, label) else None

    def _mask(self, text: bytes, label: str) -> bytes | None:
        digest = xxh3_128_intdigest(text, hash(("label", label)) % 2**64)  # The seed differs in each process.
        if (masked := self._cache.get(digest)) is None:
            self._cache.put(digest, masked := self._search(text, label) or b"")
        return masked or None

    def _search(self, text: bytes, label: str) -> bytes | None:
        if len(text) > _MAX_JSON_BYTES:
            return _edited(text, self._plain_edits(text, label))
        if _LIST_OF_OBJECTS.match(text) and (elements := _elements(text)):
            return _edited(text, self._element_edits(text, elements, label))
        if not (self._finder.has_sign(text) or self._finder.is_label(label)):
            return None
        if _is_json(text):
            return _edited(text, self._token_edits(text, label))
        cells = table_cells(text, self._finder.is_label) if b"\n" in text else ()
        edits = ((s, e, masked) for heading, s, e in cells if (masked := self._mask(text[s:e], heading)))
        table = _edited(text, edits)
        return _edited(table or text, self._plain_edits(table or text, label)) or table

    def _element_edits(self, text: bytes, elements: list[msgspec.Raw], label: str) -> Iterator[_Edit]:
        """Mask a list's objects one by one, so that the cache knows the messages of a history again."""
        end = 0
        for element in map(bytes, elements):
            start = text.index(element[:1], end)
            end = start + len(element)
            if masked := self._mask(element, label):
                yield start, end, masked

    def _token_edits(self, text: bytes, label: str) -> Iterator[_Edit]:
        cursor, is_label = self._finder.cursor(text), self._finder.is_label
        if cursor.place == len(text) and not is_label(label):
            return
        for name, token in json_values(text, label, is_label):
            if not (cursor.passes_sign(token.end()) or is_label(name)):
                continue
            if (written := token[0]).startswith(b'"'):
                masked = self._mask(_unquoted(written), name)
            else:
                masked = self._mask(written, name) if _may_be_value(written, name) else None
            if masked:
                yield *token.span(), _quoted(masked, ascii_only=written.isascii())

    def _plain_edits(self, text: bytes, label: str) -> Iterator[_Edit]:
        done = 0
        for offset, first, last_byte in _windows(text):
            if not (self._finder.has_sign(data := text[offset:last_byte]) or self._finder.is_label(label)):
                continue
            window = _decode(data)
            place = 0  # The character of the window that is at the byte `offset`.
            for start, end, kind, value in self._finder.find(window, label):
                offset, place = offset + len(_encode(window[place:start])), start
                last = offset + len(_encode(window[start:end]))
                if offset < first + _WINDOW_BYTES and last > max(first, done):
                    placeholder = _NEW + self._placeholders.of(kind, value) if offset >= done else ""
                    yield max(offset, done), last, placeholder.encode()  # Values that overlap go together.
                    done = last


def _windows(text: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield where each window's margin starts, where it starts itself, and where its other margin ends.

    Pictures are left out. Searching them is slow, and a chance match would only damage them.
    """
    runs = _MEDIA.finditer(text) if len(text) > _MARGIN_BYTES else ()
    media = [(run.start() + MAX_LABEL, run.end() - MAX_LABEL) for run in runs]  # A word may touch one.
    start = 0
    for end, following in [*media, (len(text), 0)]:
        for first in range(start, end, _WINDOW_BYTES):
            yield max(start, first - _MARGIN_BYTES), first, min(end, first + _WINDOW_BYTES + _MARGIN_BYTES)
        start = following


def _elements(text: bytes) -> list[msgspec.Raw]:
    """The elements of a JSON list, or none if it is not valid or too long."""
    if len(text) > _WINDOW_BYTES and text.count(b",") > _MAX_ELEMENT_COMMAS:
        return []
    try:
        return _decode_list(text)
    except (msgspec.DecodeError, RecursionError):
        return []


def _is_json(text: bytes) -> bool:
    try:
        return bool(_JSON_START.match(text)) and msgspec.json.decode(text, type=msgspec.Raw) is not None
    except (msgspec.DecodeError, RecursionError):
        return False


def _edited(text: bytes, edits: Iterable[_Edit]) -> bytes | None:
    result, view, done = bytearray(), memoryview(text), 0
    for start, end, replacement in edits:
        result += view[done:start]
        result += replacement
        done = end
    if not done:
        return None
    result += view[done:]
    return bytes(result)


def _may_be_value(number: bytes, label: str) -> bool:
    return len(number) > 3 and number.isdigit() and not _MEASURE.search(key_words(label))


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _unquoted(string: bytes) -> bytes:
    if b"\\" not in string:
        return string[1:-1]
    return str(json.loads(_decode(string))).encode(errors="replace")


def _quoted(text: bytes, *, ascii_only: bool) -> bytes:
    return _encode(json.dumps(_decode(text), ensure_ascii=ascii_only))

"""Undoes what can hide a value from a pattern: escapes, percent-encoding and look-alike characters."""

import re
from bisect import bisect_right
from collections.abc import Iterable

_ZEROS = "\u0660\u06f0\u0966\u09e6\u0e50"  # The zero in Arabic, Persian, Devanagari, Bengali and Thai.
_FOLDED = {
    **{chr(ord(plain) + 0xFEE0): plain for plain in map(chr, range(0x21, 0x7F)) if plain not in "!?,"},
    **{chr(ord(zero) + digit): str(digit) for zero in _ZEROS for digit in range(10)},
    **dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " "),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-"),
    **dict.fromkeys("\u00ad\u200b\u2060\ufeff", ""),
}
_UNKNOWN = "\ufffd"
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_HEX = "[0-9A-Fa-f]"

# Each level of quoting doubles the backslashes, so any number of them makes one escape.
ESCAPED = re.compile(
    rf"\\+(?:u(?P<code>{_HEX}{{4}})|x(?P<byte>{_HEX}{{2}})|(?P<letter>[nrtbf/\"']))?"
    f"|[{''.join(_FOLDED)}\ud800-\udfff]"
)
ESCAPED_OR_ENCODED = re.compile(rf"{ESCAPED.pattern}|%(?:25)*(?P<percent>{_HEX}{{2}})")


def _spellings(characters: Iterable[str]) -> str:
    forms = (("".join(rf"\x{byte:02x}" for byte in c.encode()), rf"\\u(?i:{ord(c):04x})") for c in characters)
    return f"(?:{'|'.join(sorted(form for both in forms for form in both))})"


# Patterns over raw bytes. Dashes and brackets are common in prose, and matter only within a number. A sign of
# two bytes would occur by chance in IDs and times, so those characters count only beside other text.
_PUNCTUATION = [character for character, plain in _FOLDED.items() if plain in ("-", "(", ")")]
_SHORT = [character for character in _FOLDED if len(character.encode()) == 2]
DISGUISE_SIGN = (
    rf"{_spellings(_FOLDED.keys() - _PUNCTUATION - set(_SHORT))}|(?:\\u00|\\x|%)[2-7]{_HEX}|\\xa[0d]"
    rf"|\d ?{_spellings(_PUNCTUATION)}|{_spellings(_PUNCTUATION)}\d"
    rf"|(?:{_spellings(_SHORT)}|\\/)(?:[ -~]|{_spellings(_SHORT)}){{3}}"
    rf"|[ -~]{{3}}(?:{_spellings(_SHORT)}|\\/)"
)
ANY_DISGUISE_SIGN = rf"{_spellings([*_PUNCTUATION, *_SHORT])}|\\|%{_HEX}{_HEX}"


class Undisguised:
    """A text as it reads, with the way back to how it was written."""

    def __init__(self, written: str, disguises: re.Pattern[str]) -> None:
        self._places, self._written_places = [0], [0]
        is_plain = written.isascii() and "\\" not in written and "%" not in written
        self.text = written if is_plain else disguises.sub(self._undo, written)

    def written_range(self, start: int, end: int) -> tuple[int, int]:
        return self._written_place(start), self._written_place(end)

    def _written_place(self, place: int) -> int:
        index = bisect_right(self._places, place) - 1
        return self._written_places[index] + place - self._places[index]

    def _undo(self, match: re.Match[str]) -> str:
        plain = _plain(match)
        self._places.append(self._places[-1] + match.start() - self._written_places[-1] + len(plain))
        self._written_places.append(match.end())
        return plain


def _plain(match: re.Match[str]) -> str:
    if not (form := match.lastgroup):
        character = match[0][0]
    elif form == "letter":
        character = _CONTROLS.get(match[form], match[form])
    else:
        character = chr(int(match[form], 16))
    is_partial = "\ud800" <= character <= "\udfff" or (form == "percent" and not character.isascii())
    return _UNKNOWN if is_partial else _FOLDED.get(character, character)

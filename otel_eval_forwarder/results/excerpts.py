"""The part of a long text that a list shows: the words that were searched for, or what sets it apart."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, groupby

from otel_eval_forwarder.model.text import ELLIPSIS

_DOUBLE_QUOTES = '"“”„‟«»「」『』＂'
_IGNORED = [
    *map(ord, _DOUBLE_QUOTES + "'‘’‚‛‹›ʼ`\N{SOFT HYPHEN}\N{ZERO WIDTH NO-BREAK SPACE}"),
    *range(0x0300, 0x0370),  # Accents.
    *range(0x0591, 0x05BE),  # Hebrew's vowel points.
    *range(0x064B, 0x0660),  # Arabic's.
    *range(0x200B, 0x2010),  # Characters of no width.
]
# Unicode does not split these letters into a plain one and an accent.
_PLAIN_FORMS = str.maketrans(
    dict.fromkeys("‐‑‒–—−", "-") | {"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"}
) | dict.fromkeys(_IGNORED)
_TERM = re.compile(f"[{_DOUBLE_QUOTES}]([^{_DOUBLE_QUOTES}]+)[{_DOUBLE_QUOTES}]|(\\S+)")
_CONTEXT = 60  # An excerpt has this many characters on each side of a match.

TITLE_CHARACTERS = 160
_TOKEN = re.compile(r"\w+\W*|\W+")
_SHINGLE = 6  # Texts share a passage if they have this many words in a row in common.
_COMPARED_ENDS = 15_000  # Of a longer text, only this many characters at each end are compared.


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKD", text).casefold().translate(_PLAIN_FORMS)


class SearchTerms:
    """Words, and phrases in quotes. Case, accents, quote marks and the width of letters are ignored."""

    def __init__(self, typed: str) -> None:
        terms = (_folded(phrase or word).split() for phrase, word in _TERM.findall(typed))
        self._patterns = [re.compile(r"\s+".join(map(re.escape, words))) for words in terms if words]

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def all_in(self, texts: Sequence[str]) -> bool:
        """Whether each term is in one of the texts."""
        folded = [_folded(text) for text in texts]
        return all(any(map(pattern.search, folded)) for pattern in self._patterns)

    def excerpt(self, text: str) -> list[str]:
        """The words around each term's first match, in pieces: every second piece is a match."""
        pieces, done = [], 0
        for start, end in self._matches(text):
            if end > done:
                start = max(start, done)
                before = _bridge(text[done:start], _CONTEXT if done else 0, _CONTEXT)
                pieces += [before, text[start:end]]
                done = end
        return [*pieces, _bridge(text[done:], _CONTEXT, 0)] if pieces else []

    def _matches(self, text: str) -> list[tuple[int, int]]:
        folded = _folded(text)
        found = sorted(match.span() for pattern in self._patterns if (match := pattern.search(folded)))
        if not found:
            return []
        # Folding changes the length, so each character's end in the folded text is looked up.
        lengths = {character: len(_folded(character)) for character in set(text)}
        ends = list(accumulate(map(lengths.__getitem__, text)))
        return [
            (bisect_right(ends, start), bisect_right(ends, ends[bisect_left(ends, end)]))
            for start, end in found
        ]


def _bridge(text: str, head: int, tail: int) -> str:
    """Keeps about so many characters of each end, in whole words where there are spaces."""
    if len(text) <= head + tail + len(ELLIPSIS):
        return text
    start, end = text[:head], text[len(text) - tail :]
    return f"{start.rpartition(' ')[0] or start} {ELLIPSIS} {end.partition(' ')[2] or end}"


def both_ends(text: str) -> str:
    """As much of a text as is worth comparing for a title, on one line."""
    return " ".join(_bridge(text, _COMPARED_ENDS, _COMPARED_ENDS).split())


def distinguishing_parts(texts: Sequence[str]) -> list[str]:
    """A title for each text. One that is too long loses what it shares with the others, such as a template.

    The most widely shared passages go first, and only until the rest fits.
    """
    lines = list(map(both_ends, texts))
    tokens = {line: _TOKEN.findall(line) for line in lines}
    holders = Counter(shingle for words in tokens.values() for shingle in set(_shingles(words)))
    titles = {line: _title(line, words, holders) for line, words in tokens.items()}
    return [titles[line] for line in lines]


def _shingles(words: Sequence[str]) -> list[int]:
    return list(map(hash, zip(*(words[offset:] for offset in range(_SHINGLE)), strict=False)))


def _title(line: str, words: Sequence[str], holders: Counter[int]) -> str:
    if len(line) > TITLE_CHARACTERS and len(words) >= _SHINGLE:
        edge = [0] * (_SHINGLE - 1)
        counts = [*edge, *map(holders.__getitem__, _shingles(words)), *edge]
        sharers = list(map(max, *(counts[offset:] for offset in range(_SHINGLE))))
        # The least widely shared words always stay, and halving the bar bounds the number of tries.
        bar, least = max(sharers), min(sharers)
        while bar > least and len(line) > TITLE_CHARACTERS:
            line = _without_shared(words, [count >= bar for count in sharers])
            bar = max(bar // 2, least + 1) if bar > least + 1 else least
    # A template's question usually comes last, so the end gets more room than the start.
    return _bridge(line, TITLE_CHARACTERS // 3, TITLE_CHARACTERS - TITLE_CHARACTERS // 3).strip()


def _without_shared(words: Sequence[str], is_shared: Sequence[bool]) -> str:
    """Of a shared passage, the words next to what differs stay, since they say what that is."""
    passages = [
        (shared, "".join(word for word, _ in group))
        for shared, group in groupby(zip(words, is_shared, strict=True), key=lambda pair: pair[1])
    ]
    margin, last = TITLE_CHARACTERS // 6, len(passages) - 1
    return "".join(
        _bridge(text, margin // 2 if place else 0, margin if place < last else 0) if shared else text
        for place, (shared, text) in enumerate(passages)
    )

"""Names a group in its users' own distinctive words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from otel_eval_forwarder.results.grouping.groups import FailureGroup
from otel_eval_forwarder.results.grouping.inputs import Conversation
from otel_eval_forwarder.sampling.tokens import words_by_hash

_PHRASES = 3
_CHARACTERS = 80
# A phrase must tell as much as a word that half of the failures have, at 12 times its usual rate. In any
# language, the words that only hold a sentence together are too common for that.
_TELLING = 1.25


def label(group: FailureGroup, typical: Sequence[Conversation]) -> str:
    """Where the requests have nothing in common, the answers do."""
    if phrases := _phrases(group.request_words, [turn.user_text for turn in typical]):
        return _cut(phrases)
    if phrases := _phrases(group.answer_words, [turn.answer for turn in typical]):
        return _cut(f"answers with: {phrases}")
    return _cut(f"like: {' '.join(typical[0].user_text.split())}") if typical else ""


def common_tools(typical: Sequence[Conversation]) -> list[str]:
    counts = Counter(name for turn in typical for name in set(turn.tools))
    return sorted(name for name, count in counts.items() if count >= 0.75 * len(typical))


def _phrases(ranked: Mapping[int, float], texts: Sequence[str]) -> str:
    """Each word, the most distinctive first, with the distinctive ones that usually stand beside it."""
    runs = [_runs(ranked, text) for text in texts]
    phrases: list[str] = []
    covered: set[int] = set()
    for word in ranked:
        around = Counter(run for some in runs for run in some if word in run[1])
        if around and word not in covered:
            phrase, words = max(around, key=lambda run: around[run] * len(run[1]) if around[run] > 1 else 0)
            is_new = not covered & words and not any(phrase in one or one in phrase for one in phrases)
            if (
                is_new
                and sum(map(ranked.__getitem__, words)) >= _TELLING
                and (len(phrase) > 1 or not phrases)
            ):
                phrases.append(phrase)
                covered |= words
    return ", ".join(phrases[:_PHRASES])


def _runs(ranked: Iterable[int], text: str) -> list[tuple[str, frozenset[int]]]:
    """The stretches of a text that hold only these words, which overlap in scripts without spaces."""
    folded = " ".join(unicodedata.normalize("NFKC", text[:4000]).casefold().split())
    words, places = words_by_hash(folded), []
    for word in (word for word in ranked if word in words):
        pattern = re.escape(words[word])
        whole = re.search(rf"(?<![\w'’]){pattern}(['’]\w+)?\b", folded)
        if match := whole or (None if folded.isascii() else re.search(pattern, folded)):
            places.append((*match.span(), word))
    runs: list[tuple[int, int, frozenset[int]]] = []
    for start, end, word in sorted(places):
        if runs and not folded[runs[-1][1] : start].strip(" -"):
            first, last, held = runs.pop()
            runs.append((first, max(last, end), held | {word}))
        else:
            runs.append((start, end, frozenset([word])))
    return [(folded[start:end], held) for start, end, held in runs]


def _cut(text: str) -> str:
    return text if len(text) <= _CHARACTERS else text[: _CHARACTERS - 1] + "…"

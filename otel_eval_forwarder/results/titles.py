"""Puts a finding in words that were really said: a typical request, and what the judge's reasons share."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from otel_eval_forwarder.model.findings import Cause, cause_text, is_answer
from otel_eval_forwarder.model.text import shortened
from otel_eval_forwarder.sampling.tokens import tokenize
from otel_eval_forwarder.turns.messages import Turn

_REQUEST, _ANSWER, _REASON = 120, 60, 300  # The most characters that are quoted of each.
_TEXT_END = 4000  # As in the sampler, both ends of a long text are read.
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+|(?<=[。？！])")


def title(turn: Turn, telling: Mapping[int, float], causes: Sequence[Cause], *, of_kind: bool) -> str:
    """A finding on a kind leads with the request, and one on a cause with the cause."""
    request = _gist(turn, telling)
    if not causes:
        return request
    answer = shortened(" ".join(turn.answer.split()), _ANSWER)
    cause = f"the answer is: {answer}" if is_answer(causes[0]) else cause_text(causes[0])
    return f"{request} ({cause})" if of_kind else f"{cause[0].upper()}{cause[1:]} (as in: {request})"


def _gist(turn: Turn, telling: Mapping[int, float]) -> str:
    """The user's first line that has enough telling words: not a template's, nor a bare "yes, please"."""
    said = [turn.user_text, *(message.text for message in turn.history[::-1] if message.role == "user")]
    said = said[::-1] if turn.is_whole else said  # A conversation opens with what it is about.
    pieces = [shortened(piece, _REQUEST) for text in said[:20] for piece in _pieces(text, _REQUEST)]
    weights = [sum(telling.get(word, 0) for word in words) for words in _words(pieces)]
    enough = max(weights, default=0) / 2
    return next((piece for piece, weight in zip(pieces, weights, strict=True) if weight >= enough), "")


class CommonReason(NamedTuple):
    sentence: str = ""
    turn_id: str = ""
    share: float = 0
    """Of the failures' reasons, those that have most of the sentence's telling words."""


def common_reason(reasons: Mapping[str, str], others: Sequence[str]) -> CommonReason:
    """The sentence that most of these turns' reasons echo, and the judge's other reasons don't."""
    own = _words(list(reasons.values()))
    here, elsewhere = (Counter(word for words in some for word in words) for some in (own, _words(others)))

    def weight(words: set[int]) -> float:
        return sum((here[word] - 1) * (1 - elsewhere[word] / (len(others) + 1)) ** 2 for word in words)

    pieces = [(piece, turn_id) for turn_id, text in reasons.items() for piece in _pieces(text, 0)]
    scored = zip(pieces, _words([piece for piece, _ in pieces]), strict=True)
    best = max(scored, key=lambda one: weight(one[1]) / math.sqrt(len(one[1]) + 10), default=None)
    if not best or not weight(best[1]):
        return CommonReason()
    (sentence, turn_id), words = best
    echoes = sum(2 * weight(words & other) > weight(words) for other in own)
    return CommonReason(shortened(sentence, _REASON), turn_id, echoes / len(own))


def without_template(texts: Sequence[str]) -> list[str]:
    """Each text without the lines that all of them have, IDs aside, unless nothing would be left."""
    lines = [dict(zip(text.splitlines(), _words(text.splitlines()), strict=True)) for text in texts]
    return [
        " ".join(line for line, words in own.items() if not all(words in one.values() for one in lines))
        or text
        for own, text in zip(lines, texts, strict=True)
    ]


def _pieces(text: str, longest_line: int) -> list[str]:
    """The text's lines, with each longer one split into its sentences."""
    ends = text if len(text) <= 2 * _TEXT_END else f"{text[:_TEXT_END]}\n{text[-_TEXT_END:]}"
    lines = (" ".join(line.split()) for line in ends.splitlines())
    split = ([line] if len(line) <= longest_line else _SENTENCE_END.split(line) for line in lines)
    return [piece for pieces in split for piece in pieces if piece]


def _words(texts: Sequence[str]) -> list[set[int]]:
    tokens = tokenize(texts)
    found: list[set[int]] = [set() for _ in texts]
    for owner, word in zip(tokens.owners.tolist(), tokens.hashes.tolist(), strict=True):
        found[owner].add(word)
    return found

"""Finds the verdict in a model's reply.

Models think aloud, draft verdicts, and quote the JSON of the answer that they judge. A score counts only
if the reply leaves no doubt that it is the model's own and its last word.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

_THOUGHTS = r"(?:\w+:)?(?:think|thinking|thoughts?|reasoning|analysis|scratchpad|reflection)"
_OPENS_THOUGHTS = (
    rf"[<\[◁]{_THOUGHTS}[>\]▷]|<\|channel\|?>\s*(?:analysis|thought|commentary)"
    r"|<\|(?:begin_of_thought|start_thinking)\|>"
)
_ENDS_THOUGHTS = (
    rf"[<\[◁]/{_THOUGHTS}[>\]▷]|<\|channel\|>\s*final|<channel\|>|assistantfinal"
    r"|<\|(?:end_of_thought|end_thinking)\|>"
)
_LANDMARK = re.compile(
    rf"""(?P<opens>{_OPENS_THOUGHTS})|(?P<ends>{_ENDS_THOUGHTS})|\{{\s*["']""", re.IGNORECASE
)
_LOOSE_SCORE = re.compile(
    r"""\b(?:score|result|rating)\\?["'*]*\s*(?:[:=]|is|of)[\s"'*]*(\d(?:\.\d+)?)(?!\d)""", re.IGNORECASE
)
_LAYOUT = re.compile(r"""\\+[nrt]?|[\s"']""")
_SCORE_KEYS = ("score", "result")
_NOT_APPLICABLE = ("skipped", "not_applicable")
_MAX_LANDMARKS = 2000  # Each failed attempt to decode JSON takes time in proportion to the reply.


@dataclass(frozen=True)
class Statement:
    """A JSON object that gives a verdict."""

    scores: tuple[float, ...]
    """More than one if it repeats itself."""
    reason: str
    skipped: bool
    source: str


@dataclass
class Answer:
    """What a reply says after its thoughts."""

    statements: list[Statement] = field(default_factory=list)
    prose: str = ""
    """The text outside JSON objects, which includes broken JSON."""
    ending: str = ""
    """The text after the last statement."""

    @property
    def loose_scores(self) -> list[float]:
        return [float(score) for score in _LOOSE_SCORE.findall(self.prose)]


def shows_thoughts(reply: str) -> bool:
    return any(found.lastgroup for found in islice(_LANDMARK.finditer(reply), _MAX_LANDMARKS))


def read_answer(reply: str, prompt: str, *, booleans: bool) -> Answer:
    """With `booleans`, true and false count as scores of 1 and 0."""
    answer, thinking, opened = Answer(), False, False
    for kind, text, pairs in _pieces(reply):
        # Some servers drop the opening tag, but thoughts never begin with a verdict.
        if kind == "ends" and (opened or not reply.lstrip().startswith("{")):
            answer, thinking = Answer(), False
        elif kind == "opens" and answer.statements:
            # What follows a verdict may only mention a tag. Its scores must then agree like any others.
            continue
        elif kind == "opens":
            thinking = opened = True
        elif thinking:
            continue
        elif pairs is None or answer.prose.count("{") > answer.prose.count("}"):
            answer.prose += text
            answer.ending += text
        elif statement := _statement(pairs, text, booleans):
            answer.statements.append(statement)
            answer.ending = ""
    return Answer() if thinking else _without_quotes(answer, prompt)


def _pieces(reply: str) -> Iterator[tuple[str | None, str, list[tuple[str, Any]] | None]]:
    """Each mark of thoughts, JSON object and stretch of prose. A mark inside JSON is only text."""
    decoder, at = json.JSONDecoder(strict=False, object_pairs_hook=list), 0
    for _ in range(_MAX_LANDMARKS):
        if not (found := _LANDMARK.search(reply, at)):
            break
        yield None, reply[at : found.start()], None
        pairs, at = None, found.end()
        if not found.lastgroup:
            try:
                pairs, at = decoder.raw_decode(reply, found.start())
            except (ValueError, RecursionError):
                pairs = None
        yield found.lastgroup, reply[found.start() : at], pairs
    yield None, reply[at:], None


def _statement(pairs: list[tuple[str, Any]], source: str, booleans: bool) -> Statement | None:
    fields = {key.lower(): value for key, value in pairs}
    given = [value for key, value in pairs if key.lower() in _SCORE_KEYS]
    skipped = fields.get("status") in _NOT_APPLICABLE
    reason = fields.get("reason")
    if not (given or skipped or reason):
        return None
    scores = tuple(score for value in given if (score := _number(value, booleans)) is not None)
    return Statement(scores, str(reason or ""), skipped, source)


def _number(value: Any, booleans: bool) -> float | None:
    try:
        return None if isinstance(value, bool) and not booleans else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _without_quotes(answer: Answer, prompt: str) -> Answer:
    """A statement that the prompt holds is a quote. It is set aside only for one that gives a reason."""
    shown = _LAYOUT.sub("", prompt) if answer.statements else ""
    own = [one for one in answer.statements if _LAYOUT.sub("", one.source) not in shown]
    if not own or any(one.reason for one in own):
        answer.statements = own
    return answer

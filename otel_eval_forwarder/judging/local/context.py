"""Notices a server that cuts a long prompt without saying so, as Ollama does.

Only the reported count of the prompt's tokens shows a cut, and the server's tokenizer is unknown. So a count
that looks too low or too round is only a suspicion. A padded test call settles it, and its result is kept.
"""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from math import isclose

from otel_eval_forwarder.judging.local.chat import CallError, Failure
from otel_eval_forwarder.settings import PREFIX

# Tokenizers split text into pieces much like these before they look any up, so few give fewer tokens.
_PIECE = re.compile(r"[^\w\n]?[A-Za-z]{1,10}|\d{1,3}|[^\W\d_]{1,4}| ?[^\s\w]{1,8}")
_FEWEST_TOKENS_A_PIECE = 0.8
_SLACK = 4  # A cut prompt's count is within so many tokens of the server's limit.
_SMALLEST_CONTEXT = 1024
_LONGER = 1.25  # A second test is so much longer. A count that grows in step with it shows no cut.
_HEADROOM = 2.2  # Some servers cut to half of their context, so a test must be over twice the count.
CHECKED_TOKENS = 16_000  # Enough for most turns, and only cents at a paid service.
_LEAST_CHECKED = 1000
NEEDED_TOKENS = 8000  # Microsoft's prompts take up to 2,600 before the turn is added.

FIX = (
    "Give the model a larger context. For Ollama, start it with OLLAMA_CONTEXT_LENGTH=32768, "
    "or set `num_ctx` in the model's Modelfile."
)

Measure = Callable[[int], int]
"""Makes a test call with so many tokens of padding, and returns the reported count or 0. Raises CallError."""


@dataclass(frozen=True)
class Cut:
    tokens: int
    """How many the model was given."""
    certain: bool = True

    def __str__(self) -> str:
        if self.certain:
            return f"The model's server cut the prompt to {self.tokens:,} tokens, so no verdict counts. {FIX}"
        return f"The model's server seems to have cut the prompt, and a test of that failed. {FIX}"


class CutDetector:
    """Any thread may use it."""

    def __init__(self, measure: Measure) -> None:
        self._measure, self._lock = measure, threading.Lock()
        self._counts_vary = True
        """False once the counts are known not to be the prompt's tokens, so that they show nothing."""
        self._whole = (0, 0.0)
        """The count, and the tokens to a piece, of the last prompt that a test showed to be whole."""
        self._limit = 0
        """What the server cuts a long prompt to, or 0."""
        self._largest = (0, 0)
        """The highest count so far, with its prompt's pieces."""

    def cut(self, prompt: str, reported: int) -> Cut | None:
        """May make test calls."""
        pieces = len(_PIECE.findall(prompt))
        too_low = 0 < reported < _FEWEST_TOKENS_A_PIECE * pieces
        with self._lock:
            if reported > self._limit + _SLACK:  # The context has been raised.
                self._limit = 0
            if self._counts_vary and not self._limit and self._is_suspect(reported, pieces, too_low):
                try:
                    self._test(reported, pieces)
                except CallError:
                    return Cut(reported, certain=False)
            self._largest = max(self._largest, (reported, pieces))
            at_limit = abs(reported - self._limit) <= _SLACK or (too_low and pieces > self._limit)
            return Cut(self._limit) if self._limit and at_limit else None

    def _is_suspect(self, reported: int, pieces: int, too_low: bool) -> bool:
        tested, tokens_a_piece = self._whole
        if reported <= tested and reported >= _FEWEST_TOKENS_A_PIECE * tokens_a_piece * pieces:
            return False  # A far lower count is tested anew, since the context may have been lowered.
        has_stalled = reported == self._largest[0] and abs(pieces - self._largest[1]) > pieces / 20
        if reported < _SMALLEST_CONTEXT - 1:  # Some servers leave cached tokens out of their count.
            return too_low and _is_near_multiple(reported, 256)
        return (
            too_low or has_stalled or _is_near_multiple(reported, 1024) or _is_near_multiple(reported, 1000)
        )

    def _test(self, reported: int, pieces: int) -> None:
        padding = round(_HEADROOM * reported)
        try:
            counted = self._measure(padding)
        except CallError as error:
            if error.failure is not Failure.REFUSED:
                raise
            counted = padding  # A server that refuses a long prompt does not cut one.
        if counted >= _FEWEST_TOKENS_A_PIECE * padding:
            self._whole = reported, reported / pieces
        elif self._measure(0) >= counted or (counted != reported and self._grows(padding, counted)):
            self._counts_vary = False
        else:
            self._limit = counted

    def _grows(self, padding: int, counted: int) -> bool:
        return isclose(self._measure(round(_LONGER * padding)), _LONGER * counted, rel_tol=0.05)


def _is_near_multiple(count: int, of: int) -> bool:
    """People choose round contexts. A server keeps a token less than that, or a few more than half."""
    return count > _SLACK and (count + 1) % of <= _SLACK


def usable_context(measure: Measure) -> tuple[bool, str]:
    """For `check`: whether long turns can be judged, and what was found. Raises CallError."""
    if not (bare := measure(0)):
        return False, "It reports no tokens, so neither a cut prompt nor the true cost can be noticed."
    size, refused = CHECKED_TOKENS, ""
    while size >= _LEAST_CHECKED:
        try:
            counted = measure(size - bare)
        except CallError as error:
            if error.failure is Failure.LOST:
                return False, (
                    f"A prompt of {size:,} tokens got no answer in time. Long turns will need a higher "
                    f"{PREFIX}JUDGE_TIMEOUT_SECONDS."
                )
            size, refused = size // 2, f", and refuses {size:,}"
            continue
        if counted <= bare:
            return False, "Its count of tokens ignores the prompt, so a cut prompt cannot be noticed."
        if counted < _FEWEST_TOKENS_A_PIECE * size:
            return False, f"It cuts a long prompt to {counted:,} tokens, and such a turn gets no score. {FIX}"
        fix = "" if size >= NEEDED_TOKENS else f" Longer turns get no score. {FIX}"
        return not fix, f"It reads a prompt of {size:,} tokens whole{refused}.{fix}"
    return False, f"It refuses a prompt of {2 * size:,} tokens. {FIX}"

"""Pauses between the attempts to reach a back end."""

import random

_LONGEST_ASKED = 3600  # A mistaken Retry-After must not stop the work for days.


class Backoff:
    """Doubles from a second up to `longest`, with jitter so that replicas do not return together."""

    def __init__(self, rng: random.Random, longest: float) -> None:
        self._rng, self._longest = rng, longest
        self._pause = 0.0

    def failed(self, asked: float = 0.0) -> float:
        """The seconds to wait now, which are at least what the back end `asked` for."""
        self._pause = min(max(1.0, 2 * self._pause), self._longest)
        return max(self._pause * self._rng.uniform(0.5, 1), min(asked, _LONGEST_ASKED))

    def reset(self) -> None:
        self._pause = 0.0

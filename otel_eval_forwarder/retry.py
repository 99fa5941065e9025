"""The pause between attempts to reach a service that is failing."""

import random
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz

_LONGEST_ASKED = 3600  # A mistaken Retry-After must not stop the work for days.


class RetryGate:
    """Closes after a failure, for a pause that doubles from a second up to `longest` seconds.

    The pause has jitter, so that replicas do not return together. The gate never sleeps: callers ask
    whether it is `closed`. A clock that steps back opens it.
    """

    def __init__(self, clock: Callable[[], float], rng: random.Random, longest: float) -> None:
        self._clock, self._rng, self._longest = clock, rng, longest
        self._pause = self._closed_at = self.opens_at = 0.0

    @property
    def seconds_left(self) -> float:
        now = self._clock()
        return self.opens_at - now if self._closed_at <= now < self.opens_at else 0.0

    @property
    def closed(self) -> bool:
        return self.seconds_left > 0

    def failed(self, asked: float = 0.0) -> float:
        """Close the gate for at least the seconds that the service `asked` for. Returns for how long.

        Attempts that were on their way together count as one failure.
        """
        if not (seconds := self.seconds_left):
            self._pause = min(max(1.0, 2 * self._pause), self._longest)
            seconds = self._pause * self._rng.uniform(0.5, 1)
        self.hold(seconds := max(seconds, min(asked, _LONGEST_ASKED)))
        return seconds

    def succeeded(self) -> None:
        """Make the next pause the shortest. A pause that has begun goes on."""
        self._pause = 0.0

    def hold(self, seconds: float) -> None:
        """Close the gate without counting a failure."""
        self._closed_at = self._clock()
        self.opens_at = self._closed_at + seconds

    def open(self) -> None:
        self.hold(0)


def retry_after(header: str | None) -> float:
    """The seconds that a Retry-After header asks for, as a number or as a date."""
    text = (header or "").strip()
    if text.isdecimal():
        return float(text)
    date = parsedate_tz(text)
    return max(0.0, mktime_tz(date) - time.time()) if date else 0.0

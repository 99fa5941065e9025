"""Windows, aligned to multiples of their length in Unix time."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

DAY_SECONDS = 86_400


@dataclass(frozen=True)
class Clock:
    now: Callable[[], float] = time.time
    """Unix time, for windows. It may step."""
    elapsed: Callable[[], float] = time.monotonic
    """For how long a trace has been quiet."""


class Window(NamedTuple):
    start: int
    end: int

    @classmethod
    def at(cls, moment: float, seconds: int) -> "Window":
        start = int(moment // seconds) * seconds
        return cls(start, start + seconds)

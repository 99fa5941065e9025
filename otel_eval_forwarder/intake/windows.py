"""Windows, aligned to multiples of their length in Unix time."""

from typing import NamedTuple

DAY_SECONDS = 86_400


class Window(NamedTuple):
    start: int
    end: int

    @classmethod
    def at(cls, time: float, seconds: int) -> "Window":
        start = int(time // seconds) * seconds
        return cls(start, start + seconds)

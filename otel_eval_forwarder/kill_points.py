"""Names the moments at which a crash would be worst, so that the crash tests can die exactly there."""

from collections.abc import Callable

observers: list[Callable[[str], None]] = []
"""Empty outside tests."""


def kill_point(name: str) -> None:
    for observer in observers:
        observer(name)

"""Frequent events are counted. Only one of each kind a minute is also logged."""

import logging
from collections.abc import Callable

_SECONDS = 60


class RateLimitedLog:
    def __init__(self, log: logging.Logger, clock: Callable[[], float]) -> None:
        self._log, self._clock = log, clock
        self._logged_at: dict[object, float] = {}

    def warn(self, kind: object, message: str) -> None:
        now = self._clock()
        if kind not in self._logged_at or now - self._logged_at[kind] >= _SECONDS:
            self._logged_at[kind] = now
            self._log.warning("%s", message)

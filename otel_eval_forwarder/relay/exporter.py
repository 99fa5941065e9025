"""Empties the queue for one destination, and pauses while that destination fails."""

import logging
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from otel_eval_forwarder.otlp.backoff import Backoff
from otel_eval_forwarder.rate_limited_log import RateLimitedLog
from otel_eval_forwarder.relay.queue import Queue, Queued

log = logging.getLogger(__name__)


class Result(StrEnum):
    SENT = "sent"
    PARTIAL = "partial"
    REJECTED = "rejected"
    DUPLICATE = "duplicate"
    """All of it had been sent before."""
    RETRY = "retry"
    UNCONFIRMED = "unconfirmed"
    """The request went out, and no reply came."""

    @property
    def final(self) -> bool:
        return self not in (Result.RETRY, Result.UNCONFIRMED)


@dataclass(frozen=True)
class Attempt:
    result: Result
    cause: str = ""
    """In our words, since the destination's may quote the data."""
    retry_after: float = 0.0


class Destination(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def longest_pause(self) -> float: ...

    def send_next(self, now: float) -> list[tuple[Queued, Attempt]]:
        """Try the queue's next rows, if any are due."""

    def count(self, result: Result) -> None: ...

    def describe(self, attempt: Attempt) -> str:
        """A failure, for the log."""


class Exporter:
    def __init__(
        self, queue: Queue, destination: Destination, *, clock: Callable[[], float], rng: random.Random
    ) -> None:
        self._queue, self._destination, self._clock = queue, destination, clock
        self._backoff = Backoff(rng, destination.longest_pause)
        self._failed_at = self._pause = 0.0
        self._log = RateLimitedLog(log, clock)
        self._lock = threading.Lock()

    def run(self, stopping: threading.Event) -> None:
        """Send until nothing is due or something fails."""
        while not stopping.is_set() and self.step():
            pass

    def drain(self, stopping: threading.Event) -> None:
        """As `run`, but a pause is not waited out."""
        with self._lock:
            self._pause = 0
        self.run(stopping)

    def step(self) -> bool:
        """Send one batch. Returns whether to go on."""
        with self._lock:
            now = self._clock()
            if 0 <= now - self._failed_at < self._pause or not self._queue.waiting[self._destination.name]:
                return False
            attempts = self._destination.send_next(now)
            done = [row for row, attempt in attempts if attempt.result.final]
            self._queue.remove(done)
            for _, attempt in attempts:
                self._destination.count(attempt.result)
                if attempt.cause:
                    self._log.warn(attempt.result, self._destination.describe(attempt))
            if done:
                self._backoff.reset()
            asked = [attempt.retry_after for _, attempt in attempts if not attempt.result.final]
            self._failed_at, self._pause = self._clock(), self._backoff.failed(max(asked)) if asked else 0
            return bool(done) and not asked

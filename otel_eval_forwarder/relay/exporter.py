"""Empties the queue for one destination, and pauses while that destination fails."""

import logging
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from otel_eval_forwarder.rate_limited_log import RateLimitedLog
from otel_eval_forwarder.relay.queue import Queue, Queued
from otel_eval_forwarder.retry import RetryGate

log = logging.getLogger(__name__)


class Result(StrEnum):
    SENT = "sent"
    PARTIAL = "partial"
    REJECTED = "rejected"
    DUPLICATE = "duplicate"
    """Every span had been sent before."""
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
    """What went wrong, in the project's own words: the destination's may quote the data."""
    retry_after: float = 0.0
    too_large: bool = False
    """Whether the request was rejected for its size, so that smaller ones may be taken."""


class Destination(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def longest_pause(self) -> float: ...

    def send_next(self, now: float) -> list[tuple[Queued, Attempt]]:
        """Try the queue's next rows, if any are due."""

    def count(self, result: Result) -> None: ...

    def describe(self, attempt: Attempt) -> str:
        """Word a failure for the log."""


class Exporter:
    def __init__(
        self, queue: Queue, destination: Destination, *, clock: Callable[[], float], rng: random.Random
    ) -> None:
        self._queue, self._destination, self._clock = queue, destination, clock
        self._gate = RetryGate(clock, rng, destination.longest_pause)
        self._log = RateLimitedLog(log, clock)
        self._lock = threading.Lock()

    def run(self, stopping: threading.Event) -> None:
        """Send until nothing is due or something fails."""
        while not stopping.is_set() and self.step():
            pass

    def drain(self, stopping: threading.Event) -> None:
        """End any pause, and send what can be sent."""
        with self._lock:
            self._gate.open()
        self.run(stopping)

    def step(self) -> bool:
        """Send one batch. Returns whether to go on."""
        with self._lock:
            if self._gate.closed or not self._queue.waiting[self._destination.name]:
                return False
            attempts = self._destination.send_next(self._clock())
            done = [row for row, attempt in attempts if attempt.result.final]
            self._queue.remove(done)
            for _, attempt in attempts:
                self._destination.count(attempt.result)
                if attempt.cause:
                    self._log.warn(attempt.result, self._destination.describe(attempt))
            if done:
                self._gate.succeeded()
            if asked := [attempt.retry_after for _, attempt in attempts if not attempt.result.final]:
                self._gate.failed(max(asked))
            return bool(done) and not asked

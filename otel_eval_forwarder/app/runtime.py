"""Background steps: what each is given, and the threads that keep them running."""

import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from otel_eval_forwarder.errors import describe
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.relay.queue import Queue
from otel_eval_forwarder.settings import Settings


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    ledger: Ledger
    queue: Queue
    metrics: Metrics
    replica: str
    clock: Callable[[], float]
    rng: random.Random
    stopping: threading.Event


@dataclass(frozen=True)
class Step:
    """A piece of background work, repeated in a thread of its own."""

    name: str
    run: Callable[[], object]
    seconds: float = 0.5
    leader_only: bool = True
    """Whether, in a fleet, only the replica with the lease runs it."""


# Runs each piece of background work in a thread of its own, and keeps it running.

log = logging.getLogger(__name__)

_MAX_PAUSE_SECONDS = 4  # Short, since it delays recovery. Steps that call Azure back off by themselves.
_REMINDER_SECONDS = 300


class Loop:
    def __init__(self, step: Step, runtime: Runtime, is_leader: Callable[[], bool]) -> None:
        self._name, self._step, self._seconds = step.name, step.run, step.seconds
        self._is_due = is_leader if step.leader_only else lambda: True
        self._errors, self._stopping = runtime.metrics.errors.labels(step.name), runtime.stopping
        self._logged_at = 0.0
        self.failure: str | None = None
        self.stepped_at = time.monotonic()
        # A daemon, so that a call that hangs cannot hold up a stop. All it has begun is stored.
        self.thread = threading.Thread(target=self._run, name=step.name, daemon=True)

    def _run(self) -> None:
        pause = self._seconds
        while not self._stopping.is_set():
            # A step that is not run has not been seen to work.
            if not self._is_due() or self._attempt():
                pause = self._seconds
            else:
                pause = max(self._seconds, min(2 * pause, _MAX_PAUSE_SECONDS))
            self.stepped_at = time.monotonic()
            self._stopping.wait(pause)

    def _attempt(self) -> bool:
        try:
            self._step()
        except Exception as error:  # noqa: BLE001 (the state is on disk, so the step can be tried again)
            self._errors.inc()
            if self.failure is None or time.monotonic() - self._logged_at > _REMINDER_SECONDS:
                log.error("The %s step failed and will be tried again. %s", self._name, describe(error))
                self._logged_at = time.monotonic()
            self.failure = describe(error)
            return False
        if self.failure:
            log.info("The %s step works again.", self._name)
        self.failure = None
        return True

"""Runs each piece of background work in a thread of its own, and keeps it running."""

import logging
import threading
import time
from collections.abc import Callable

from otel_eval_forwarder.errors import describe
from otel_eval_forwarder.metrics import Metrics

log = logging.getLogger(__name__)

_MAX_PAUSE_SECONDS = 4  # Short, since it delays recovery. Steps that call Azure back off by themselves.
_REMINDER_SECONDS = 300


class Loop:
    def __init__(
        self,
        name: str,
        step: Callable[[], object],
        seconds: float,
        metrics: Metrics,
        stopping: threading.Event,
    ) -> None:
        self._name, self._step, self._seconds = name, step, seconds
        self._errors, self._stopping = metrics.errors.labels(name), stopping
        self._logged_at = 0.0
        self.failure: str | None = None
        self.stepped_at = time.monotonic()
        # A daemon, so that a call that hangs cannot hold up a stop. All it has begun is stored.
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)

    def _run(self) -> None:
        pause = self._seconds
        while not self._stopping.is_set():
            if self._attempt():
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

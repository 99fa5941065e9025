"""What sending runs and following them have in common."""

import logging
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.foundry.client import Foundry
from otel_eval_forwarder.judging.foundry.failures import FoundryError
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.backoff import Backoff
from otel_eval_forwarder.settings import Settings

log = logging.getLogger(__name__)

BATCHES_A_STEP = 50  # Lets sending and following take turns in a backlog.


@dataclass(frozen=True)
class Context:
    settings: Settings
    ledger: Ledger
    metrics: Metrics
    foundry: Foundry
    replica: str
    clock: Callable[[], float]
    rng: random.Random
    stopping: threading.Event


class Pause:
    """Back-off with jitter: from a second, doubling up to ten polls, and never under `Retry-After`."""

    def __init__(self, context: Context, step: str) -> None:
        self._context, self._step = context, step
        self._backoff = Backoff(context.rng, longest=max(1, 10 * context.settings.poll_seconds))
        self._since = self._until = 0.0

    @property
    def active(self) -> bool:
        """A clock that steps back ends the pause."""
        return self._since <= self._context.clock() < self._until

    def start(self, seconds: float) -> None:
        self._since = self._context.clock()
        self._until = self._since + seconds

    def failed(self, error: ForwarderError) -> float:
        """Returns when the pause ends."""
        context = self._context
        seconds = self._backoff.failed(error.retry_after if isinstance(error, FoundryError) else 0)
        self.start(seconds)
        context.metrics.errors.labels(self._step).inc()
        log.warning("%s Next %s in %.0f s.", error, self._step, seconds)
        return self._until

    def succeeded(self) -> None:
        self._backoff.reset()

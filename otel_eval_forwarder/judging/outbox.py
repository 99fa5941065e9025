"""What sending runs and following them have in common."""

import logging
import random
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.judge import Case, Job, JudgeError
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.ledger import waiting
from otel_eval_forwarder.ledger.batches import Batch
from otel_eval_forwarder.ledger.calls import Caller, CallJournal
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.waiting import PickedTurn
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.backoff import Backoff
from otel_eval_forwarder.relay.exclusion import is_excluded
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.summary import rules_from

log = logging.getLogger(__name__)

BATCHES_A_STEP = 50  # Lets sending and following alternate in a backlog.
HOUR_SECONDS = 3600


@dataclass(frozen=True)
class Outbox:
    settings: Settings
    ledger: Ledger
    metrics: Metrics
    judges: Judges
    caller: Caller
    clock: Callable[[], float]
    rng: random.Random
    stopping: threading.Event

    def case(self, pick: PickedTurn) -> Case:
        content = partial(self._content, pick.turn_id)
        return Case(pick.turn_id, pick.trace_id, pick.delivered_id, pick.started_at, content)

    def job(self, batch: Batch, picks: Iterable[PickedTurn], labels: Mapping[str, str] | None = None) -> Job:
        journal = CallJournal(
            self.ledger, batch.key, batch.criteria.model, self.caller, self.clock, self.judges.redaction
        )
        cases = [self.case(pick) for pick in picks]
        return Job(batch.key, batch.agent, batch.criteria, cases, batch.created_at, journal, labels or {})

    def is_excluded(self, turn_id: str) -> bool:
        packed = self._stored(turn_id)
        return packed is not None and is_excluded(bytes.fromhex(turn_id), packed, rules_from(self.settings))

    def _content(self, turn_id: str) -> bytes | None:
        return None if self.is_excluded(turn_id) else self._stored(turn_id)

    def _stored(self, turn_id: str) -> bytes | None:
        with self.ledger.read() as db:
            return waiting.content(db, turn_id)


class Holdoff:
    """Back-off with jitter: from a second, doubling up to ten polls, and never under `Retry-After`."""

    def __init__(self, outbox: Outbox, step: str) -> None:
        self._outbox, self._step = outbox, step
        self._backoff = Backoff(outbox.rng, longest=max(1, 10 * outbox.settings.poll_seconds))
        self._since = self._until = 0.0

    @property
    def active(self) -> bool:
        """A clock that steps back ends it."""
        return self._since <= self._outbox.clock() < self._until

    def start(self, seconds: float) -> None:
        self._since = self._outbox.clock()
        self._until = self._since + seconds

    def failed(self, error: ForwarderError) -> float:
        """Returns when it ends."""
        seconds = self._backoff.failed(error.retry_after if isinstance(error, JudgeError) else 0)
        self.start(seconds)
        self._outbox.metrics.errors.labels(self._step).inc()
        log.warning("%s Next %s in %.0f s.", error, self._step, seconds)
        return self._until

    def succeeded(self) -> None:
        self._backoff.reset()

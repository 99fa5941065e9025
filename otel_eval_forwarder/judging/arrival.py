"""Brings picks from `chosen` to `waiting`: has them delivered, then allows for ingestion or confirms it.

Only trace runs need this. Each change is stored, so a crash or a second process can at worst repeat a query.
"""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Sequence

from otel_eval_forwarder.appinsights.queries import MARGIN_SECONDS, Arrived, Logs, QueryError
from otel_eval_forwarder.judging.pick_delivery import PickDelivery
from otel_eval_forwarder.ledger import arrivals, pause
from otel_eval_forwarder.ledger.arrivals import Arriving
from otel_eval_forwarder.ledger.backfills import BACKFILL
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.states import PickState
from otel_eval_forwarder.ledger.waiting import Only
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.backoff import Backoff
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.state import chunks

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 60
_OLDEST_SECONDS = 2 * 86_400  # Application Insights gives an older span the time of its arrival.
_LOOKS_A_POLL = 3  # The dispatcher holds a selection's run for one poll, so a straggler can still join it.
_SOONEST_LOOK = 0.5  # Azure Monitor allows 200 queries in 30 s.

_NO_COPY = f"Its trace holds other turns, which a run would judge with it. Set {PREFIX}DELIVER=chosen."
_EXPIRED = "It did not reach Application Insights within two days."
_NEVER_ARRIVED = (
    "It never reached Application Insights. The application may sample its traces, as Azure Monitor's "
    f"distro does by default: set OTEL_TRACES_SAMPLER=always_on there, or {PREFIX}DELIVER=chosen here."
)
NEVER_INGESTED = (
    "It was delivered but never appeared. Check the resource's ingestion sampling, and that "
    "APPINSIGHTS_RESOURCE_ID and the connection string name the same resource."
)


class Arrivals:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        metrics: Metrics,
        delivery: PickDelivery | None,
        logs: Logs | None,
        *,
        clock: Callable[[], float],
        rng: random.Random,
    ) -> None:
        self._settings, self._ledger, self._metrics = settings, ledger, metrics
        self._delivery, self._logs, self._clock = delivery, logs, clock
        self._backoff = Backoff(rng, _LONGEST_PAUSE)
        self._query_at = 0.0

    def step(self, only_selections: Only = None) -> None:
        now = self._clock()
        with self._ledger.read() as db:
            due = arrivals.due(db, now, only_selections)
            paused = pause.current(db) if due and self._delivery else None
        if paused:  # Ingestion is billed too, and these may yet be discarded.
            if untold := [pick for pick in due if not pick.note]:
                with self._ledger.write() as db:
                    arrivals.postpone(db, untold, now, paused.note)
            return
        self._finish([p for p in due if now - p.changed_at > _OLDEST_SECONDS], PickState.EXPIRED, _EXPIRED)
        due = [pick for pick in due if now - pick.changed_at <= _OLDEST_SECONDS]
        self._release([pick for pick in due if pick.source == BACKFILL], delay=0)
        chosen, delivered = (
            [pick for pick in due if pick.source != BACKFILL and pick.state == state]
            for state in (PickState.CHOSEN, PickState.DELIVERED)
        )
        if self._delivery:
            chosen = self._delivery.enqueue(chosen)
        else:
            self._finish([pick for pick in chosen if pick.many_turns], PickState.FAILED, _NO_COPY)
            chosen = [pick for pick in chosen if not pick.many_turns]
        if not self._logs:
            self._release(chosen + delivered, delay=self._settings.ingestion_delay_seconds)
            return
        found: list[Arriving] = []
        for some in (*chunks(chosen), *chunks(delivered)):
            if self._clock() >= self._query_at:
                found += self._look_for(self._logs, some)
        self._release(found, delay=0)

    def _look_for(self, logs: Logs, some: Sequence[Arriving]) -> list[Arriving]:
        """Takes picks in one state. Returns those that may go on."""
        since = min(min(pick.started_at, pick.chosen_at) for pick in some) - MARGIN_SECONDS
        now, note, delivered = self._clock(), "", some[0].state == PickState.DELIVERED
        try:
            # The application's own copy must not vouch for the repaired one.
            arrived = logs.arrived([pick.delivered_id for pick in some], since, delivered=delivered)
            self._backoff.reset()
            again = now + max(_SOONEST_LOOK, self._settings.poll_seconds / _LOOKS_A_POLL)
        except QueryError as error:
            arrived, note = Arrived(frozenset(), complete=False), f"Arrival cannot be confirmed. {error}"
            again = self._query_at = self._clock() + self._backoff.failed(error.retry_after)
            self._metrics.errors.labels("confirm").inc()
            log.warning("%s", note)
        absent = [pick for pick in some if pick.delivered_id not in arrived.found]
        overdue = [pick for pick in absent if now - pick.changed_at >= self._settings.confirm_timeout_seconds]
        if absent:
            with self._ledger.write() as db:
                arrivals.postpone(db, absent, again, note)
        if arrived.complete:
            self._finish(overdue, PickState.MISSING, NEVER_INGESTED if delivered else _NEVER_ARRIVED)
            overdue = []
        # With no answer by the time-out, a pick has had more than the fixed delay, and goes on unconfirmed.
        return overdue + [pick for pick in some if pick.delivered_id in arrived.found]

    def _release(self, ready: Sequence[Arriving], *, delay: float) -> None:
        """A selection's picks get one due time, so that they share a run."""
        by_selection: defaultdict[str, list[Arriving]] = defaultdict(list)
        for pick in ready:
            by_selection[pick.selection_id].append(pick)
        for some in by_selection.values():
            with self._ledger.write() as db:
                now = self._clock()
                due_at = max(now, *(pick.changed_at + delay for pick in some))
                arrivals.move_on(db, some, PickState.WAITING, "", now, due_at)

    def _finish(self, some: Sequence[Arriving], state: PickState, note: str) -> None:
        if some:
            with self._ledger.write() as db:
                arrivals.move_on(db, some, state, note, now := self._clock(), now)
            log.warning("%d pick(s) are %s, such as %s. %s", len(some), state, some[0].trace_id, note)

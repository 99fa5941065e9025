"""Brings picks from `chosen` to `waiting`: delivers them, then allows for ingestion or confirms it.

Each change is stored, and names the state that it leaves, so a crash or a second process can at
worst repeat a request. While a pick is here, `changed_at` is when its wait for ingestion began.
"""

import logging
import random
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import Connection, select

from otel_eval_forwarder.appinsights.copies import deliver_traces, needs_copy
from otel_eval_forwarder.appinsights.delivery import Deliverer
from otel_eval_forwarder.appinsights.queries import Arrived, Logs, QueryError
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.tables import PickState, contents, picks, selections
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.backoff import Backoff
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.state import chunks

log = logging.getLogger(__name__)

BACKFILL = "backfill"
"""The source of a round whose traces were read from Application Insights."""

_HERE = picks.c.state.in_((PickState.CHOSEN, PickState.DELIVERED))
_STEP_PICKS = 1000  # As many as a run takes.
_BATCH_PICKS = 50
_BATCH_BYTES = 2**20
_CLAIM_SECONDS = 25  # Longer than a delivery can take, so that no one else repeats it meanwhile.
_LONGEST_PAUSE = 60
_OLDEST_SECONDS = 2 * 86_400  # Application Insights gives an older span the time of its arrival.
_LOOKS_A_POLL = 3  # The dispatcher holds a round's run for one poll, so a straggler can still join it.
_SOONEST_LOOK = 0.5  # Azure Monitor allows 200 queries in 30 s.
_MARGIN_SECONDS = 3600  # Of a query's time range, for clocks that differ.

_EXPIRED = "It had not reached Application Insights two days after it was chosen."
_PURGED = "Its content was removed before it could be delivered."
_NEVER_ARRIVED = (
    "It never reached Application Insights. The application may sample its traces, as Azure Monitor's "
    f"distro does by default: set OTEL_TRACES_SAMPLER=always_on there, or {PREFIX}DELIVER=chosen here."
)
NEVER_INGESTED = (
    "It was delivered but never appeared. Check the resource's ingestion sampling, and that "
    "APPINSIGHTS_RESOURCE_ID and the connection string name the same resource."
)


@dataclass(frozen=True)
class _Pick:
    turn_id: str
    selection_id: str
    state: str
    note: str
    changed_at: float
    chosen_at: float
    started_at: float
    source: str | None
    size: int | None


class Arrivals:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        metrics: Metrics,
        deliverer: Deliverer | None,
        logs: Logs | None,
        *,
        clock: Callable[[], float],
        rng: random.Random,
        stopping: threading.Event,
    ) -> None:
        self._settings, self._ledger, self._metrics = settings, ledger, metrics
        self._deliverer, self._logs = deliverer, logs
        self._clock, self._stopping = clock, stopping
        self._delivery_backoff = Backoff(rng, _LONGEST_PAUSE)
        self._query_backoff = Backoff(rng, _LONGEST_PAUSE)
        self._deliver_at = self._query_at = 0.0

    def step(self, only_selections: Collection[str] | None = None) -> None:
        now = self._clock()
        due = self._due(now, only_selections)
        stale = [pick for pick in due if now - pick.chosen_at > _OLDEST_SECONDS]
        fresh = [pick for pick in due if now - pick.chosen_at <= _OLDEST_SECONDS]
        self._finish(stale, PickState.EXPIRED, _EXPIRED)
        self._release([pick for pick in fresh if pick.source == BACKFILL], delay=0)
        sent = [pick for pick in fresh if pick.source != BACKFILL]
        if self._deliverer:
            chosen = [pick for pick in sent if pick.state == PickState.CHOSEN]
            sent = [pick for pick in sent if pick.state == PickState.DELIVERED]
            sent += self._deliver(self._deliverer, chosen)
        if self._logs:
            self._confirm(self._logs, sent)
        else:
            self._release(sent, delay=self._settings.ingestion_delay_seconds)

    def _due(self, now: float, only_selections: Collection[str] | None) -> list[_Pick]:
        own = picks.c["turn_id", "selection_id", "state", "note", "changed_at", "chosen_at", "started_at"]
        query = (
            select(*own, selections.c.source, contents.c.size)
            .outerjoin_from(picks, selections, selections.c.id == picks.c.selection_id)
            .outerjoin(contents, contents.c.turn_id == picks.c.turn_id)
            .where(_HERE, picks.c.due_at <= now)
            .order_by(picks.c.due_at, picks.c.selection_id, picks.c.turn_id)
            .limit(_STEP_PICKS)
        )
        if only_selections is not None:
            query = query.where(picks.c.selection_id.in_(only_selections))
        with self._ledger.read() as db:
            return [_Pick(**row) for row in db.execute(query).mappings()]

    def _deliver(self, deliverer: Deliverer, chosen: Sequence[_Pick]) -> list[_Pick]:
        """Returns those that are now on their way, from here or from the application."""
        sent: list[_Pick] = []
        for batch in _batches(chosen):
            if self._stopping.is_set() or self._clock() < self._deliver_at:
                break
            stored = self._claim(batch)
            self._finish([pick for pick, packed in stored.items() if not packed], PickState.EXPIRED, _PURGED)
            copies = {}
            for pick, packed in stored.items():
                if packed and needs_copy(self._settings, bytes.fromhex(pick.turn_id), packed):
                    copies[pick] = packed
                elif packed:
                    sent.append(pick)
            if copies:
                sent += self._send(deliverer, copies)
        return sent

    def _claim(self, batch: Sequence[_Pick]) -> dict[_Pick, bytes | None]:
        now, by_id = self._clock(), {pick.turn_id: pick for pick in batch}
        free = (picks.c.turn_id.in_(by_id), picks.c.state == PickState.CHOSEN, picks.c.due_at <= now)
        with self._ledger.write() as db:
            claim = picks.update().where(*free).values(due_at=now + _CLAIM_SECONDS)
            claimed = db.scalars(claim.returning(picks.c.turn_id)).all()
            query = select(contents.c.turn_id, contents.c.content).where(contents.c.turn_id.in_(claimed))
            stored = {row.turn_id: row.content for row in db.execute(query)}
        return {by_id[turn_id]: stored.get(turn_id) for turn_id in claimed}

    def _send(self, deliverer: Deliverer, copies: dict[_Pick, bytes]) -> list[_Pick]:
        batch = [(bytes.fromhex(pick.turn_id), packed) for pick, packed in copies.items()]
        failures = {
            t.hex(): f for t, f in deliver_traces(deliverer, self._settings, self._metrics, batch).items()
        }
        delivered = [pick for pick in copies if pick.turn_id not in failures]
        now = self._clock()
        if delivered:
            self._delivery_backoff.reset()
        if asked := [failure.retry_after for failure in failures.values() if failure.retryable]:
            self._deliver_at = now + self._delivery_backoff.failed(max(asked))
        with self._ledger.write() as db:
            _change(db, delivered, state=PickState.DELIVERED, note="", changed_at=now, due_at=now)
            for pick in copies:
                if (failure := failures.get(pick.turn_id)) and failure.retryable:
                    _change(db, [pick], note=f"Delivery will be retried. {failure}", due_at=self._deliver_at)
                elif failure:
                    _change(
                        db, [pick], state=PickState.FAILED, note=f"Delivery failed. {failure}", changed_at=now
                    )
        return [replace(pick, state=PickState.DELIVERED, changed_at=now) for pick in delivered]

    def _confirm(self, logs: Logs, sent: Sequence[_Pick]) -> None:
        found: list[_Pick] = []
        for state, note in ((PickState.CHOSEN, _NEVER_ARRIVED), (PickState.DELIVERED, NEVER_INGESTED)):
            for some in chunks([pick for pick in sent if pick.state == state]):
                if not self._stopping.is_set() and self._clock() >= self._query_at:
                    found += self._look_for(logs, some, note)
        self._release(found, delay=0)

    def _look_for(self, logs: Logs, some: Sequence[_Pick], missing_note: str) -> list[_Pick]:
        """Returns those that may go on."""
        since = min(min(pick.started_at, pick.chosen_at) for pick in some) - _MARGIN_SECONDS
        now, note = self._clock(), ""
        try:
            # The application's own copy must not vouch for the repaired one.
            arrived = logs.arrived(
                [p.turn_id for p in some], since, delivered=some[0].state == PickState.DELIVERED
            )
            self._query_backoff.reset()
            again = now + max(_SOONEST_LOOK, self._settings.poll_seconds / _LOOKS_A_POLL)
        except QueryError as error:
            arrived, note = Arrived(frozenset(), complete=False), f"Arrival cannot be confirmed. {error}"
            again = self._query_at = self._clock() + self._query_backoff.failed(error.retry_after)
            self._metrics.errors.labels("confirm").inc()
            log.warning("%s", note)
        absent = [pick for pick in some if pick.turn_id not in arrived.found]
        overdue = [pick for pick in absent if now - pick.changed_at >= self._settings.confirm_timeout_seconds]
        if absent:
            with self._ledger.write() as db:
                _change(db, absent, note=note, due_at=again)
        if arrived.complete:
            self._finish(overdue, PickState.MISSING, missing_note)
            overdue = []
        # With no answer by the time-out, a pick has had more than the fixed delay, and goes on unconfirmed.
        return overdue + [pick for pick in some if pick.turn_id in arrived.found]

    def _release(self, ready: Sequence[_Pick], *, delay: float) -> None:
        """A round's picks get one due time, so that they share a run."""
        if not ready:
            return
        by_selection: defaultdict[str, list[_Pick]] = defaultdict(list)
        for pick in ready:
            by_selection[pick.selection_id].append(pick)
        with self._ledger.write() as db:
            now = self._clock()
            for some in by_selection.values():
                due_at = max(now, *(pick.changed_at + delay for pick in some))
                _change(db, some, state=PickState.WAITING, note="", changed_at=now, due_at=due_at)

    def _finish(self, some: Sequence[_Pick], state: PickState, note: str) -> None:
        if some:
            with self._ledger.write() as db:
                _change(db, some, state=state, note=note, changed_at=self._clock())
            log.warning("%d pick(s) are %s, such as %s. %s", len(some), state, some[0].turn_id, note)


def _change(db: Connection, some: Sequence[_Pick], **values: object) -> None:
    """A pick that someone else has moved on is left alone."""
    for state in {pick.state for pick in some}:
        for ids in chunks([pick.turn_id for pick in some if pick.state == state]):
            db.execute(
                picks.update().where(picks.c.turn_id.in_(ids), picks.c.state == state).values(**values)
            )


def _batches(chosen: Sequence[_Pick]) -> Iterator[list[_Pick]]:
    """A pick that has failed before goes alone, in case it is the cause."""
    batch: list[_Pick] = []
    for pick in sorted(chosen, key=lambda pick: bool(pick.note)):
        size = sum(one.size or 0 for one in (*batch, pick))
        if batch and (pick.note or len(batch) == _BATCH_PICKS or size > _BATCH_BYTES):
            yield batch
            batch = []
        batch.append(pick)
    if batch:
        yield batch

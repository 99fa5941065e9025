"""Brings picks from `chosen` to `waiting`: has them delivered, then allows for ingestion or confirms it.

Only trace runs need this. Each change is stored, so a crash or a second process can at worst repeat a query.
"""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Sequence

from otel_eval_forwarder.appinsights.queries import MARGIN_SECONDS, Arrived, Logs, QueryError
from otel_eval_forwarder.ledger import arrivals, picks, spending
from otel_eval_forwarder.ledger.arrivals import Arriving
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.jobs import JobFilter
from otel_eval_forwarder.ledger.selections import BACKFILL
from otel_eval_forwarder.ledger.states import NO_NOTE, UNSENT, JobState, Note, NoteCode
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.relay.queue import Item, Queue
from otel_eval_forwarder.retry import RetryGate
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.turns.stored import read_stored
from otel_eval_forwarder.turns.summary import rules_from

# Has picks delivered: puts them in the queue, and moves them on when the queue says how that ended.
#
# In a fleet, a pick belongs to the replica whose queue holds its trace. That replica keeps the pick's
# `due_at` in the future. Once that lapses, its disk is taken to be gone, and the leader queues the pick.

_CLAIM_SECONDS = 60  # Long enough for a replica to restart with its disk.
_GRACE_SECONDS = 15  # For the replica that received a trace to claim its pick. Each looks twice a second.
_BATCH_PICKS = 50


class PickDelivery:
    def __init__(self, settings: Settings, ledger: Ledger, queue: Queue, clock: Callable[[], float]) -> None:
        self._settings, self._ledger, self._queue, self._clock = settings, ledger, queue, clock
        self._unclaimed_since: dict[str, float] = {}

    def report(self) -> None:
        """Write into the ledger what this replica's queue knows of the picks. Every replica does."""
        # With `all`, a delivered trace can still gain turns while its pick waits.
        states = UNSENT if self._settings.deliver == "all" else [JobState.CHOSEN]
        with self._ledger.read() as db:
            unsent = arrivals.in_states(db, states)
        self._report(unsent)

    def enqueue(self, due: Sequence[Arriving]) -> list[Arriving]:
        """Queue those that no replica holds. Returns those that are left to the application's exporter."""
        left: list[Arriving] = []
        for some in chunks(self._abandoned(self._report(due)), _BATCH_PICKS):
            with self._ledger.read() as db:
                stored = {pick: picks.content(db, pick.turn_id) for pick in some}
            purged = [pick for pick in some if not stored[pick]]
            copies = {
                pick: packed for pick, packed in stored.items() if packed and self._needs_copy(pick, packed)
            }
            left += [pick for pick in some if stored[pick] and pick not in copies]
            with self._ledger.write() as db:
                now = self._clock()
                arrivals.move_on(db, purged, JobState.EXPIRED, Note(NoteCode.UNDELIVERABLE), now, now)
                self._queue.deliver_picks(
                    Item(copies[pick], pick.key, bytes.fromhex(pick.trace_id), bytes.fromhex(pick.turn_id))
                    for pick in arrivals.claim(db, list(copies), now, now + _CLAIM_SECONDS)
                )
        return left

    def _separate(self, unsent: Sequence[Arriving]) -> list[Arriving]:
        """Keeps a run from judging a whole session for its first turn. Returns the other picks."""
        alone = [pick for pick in unsent if not pick.many_turns and pick.source != BACKFILL]
        grown = self._queue.sent_spans.with_many_agents([pick.key for pick in alone])
        if grown:
            with self._ledger.write() as db:
                arrivals.separate(db, [pick for pick in alone if pick.key in grown], self._clock())
        return [pick for pick in unsent if pick.key not in grown]

    def _report(self, unsent: Sequence[Arriving]) -> list[Arriving]:
        """Returns the undelivered ones of which the queue knows nothing."""
        chosen = [pick for pick in self._separate(unsent) if pick.state == JobState.CHOSEN]
        keys, now = [pick.key for pick in chosen], self._clock()
        queued = self._queue.queued(keys)  # First, since a row gets its receipt before it leaves.
        receipts = self._queue.receipts.of(keys)
        held: defaultdict[Note, list[Arriving]] = defaultdict(list)
        ended: defaultdict[str, list[Arriving]] = defaultdict(list)
        for key, pick in zip(keys, chosen, strict=True):
            if key in queued:
                note = Note(NoteCode.DELIVERY_RETRY, queued[key]) if queued[key] else NO_NOTE
                if note != (pick.note_code, pick.note_detail) or pick.due_at < now + _CLAIM_SECONDS / 2:
                    held[note].append(pick)
            elif key in receipts:
                ended[receipts[key]].append(pick)
        if held or ended:
            with self._ledger.write() as db:
                for note, some in held.items():
                    arrivals.postpone(db, some, now + _CLAIM_SECONDS, note)
                for failure, some in ended.items():
                    state = JobState.FAILED if failure else JobState.DELIVERED
                    arrivals.move_on(
                        db,
                        some,
                        state,
                        Note(NoteCode.DELIVERY_FAILED, failure) if failure else NO_NOTE,
                        now,
                        now,
                    )
        return [pick for pick in chosen if pick.key not in queued and pick.key not in receipts]

    def _abandoned(self, unknown: Sequence[Arriving]) -> Sequence[Arriving]:
        """With DELIVER=all, another replica may hold a trace and not have seen yet that it was picked."""
        if not self._ledger.shared or self._settings.deliver != "all":
            return unknown
        now = self._clock()
        since = self._unclaimed_since = {
            p.turn_id: self._unclaimed_since.get(p.turn_id, now) for p in unknown
        }
        return [pick for pick in unknown if pick.many_turns or now - since[pick.turn_id] >= _GRACE_SECONDS]

    def _needs_copy(self, pick: Arriving, packed: bytes) -> bool:
        """Where the application exports too, a second copy of a scorable turn would be judged twice."""
        if pick.many_turns or not self._settings.deliver_only_repairs:
            return True
        try:
            return read_stored(bytes.fromhex(pick.turn_id), packed, rules_from(self._settings)).needs_copy
        except Exception:  # noqa: BLE001 (Its delivery reports it.)
            return True


log = logging.getLogger(__name__)

_LONGEST_PAUSE = 60
_OLDEST_SECONDS = 2 * 86_400  # Application Insights gives an older span the time of its arrival.
_LOOKS_A_POLL = 3  # The driver holds a selection's run for one poll, so a straggler can still join it.
_SOONEST_LOOK = 0.5  # Azure Monitor allows 200 queries in 30 s.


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
        self._gate = RetryGate(clock, rng, _LONGEST_PAUSE)

    def step(self, selection_ids: Sequence[str] | None = None) -> None:
        now = self._clock()
        with self._ledger.read() as db:
            due = arrivals.due(db, now, JobFilter(selection_ids=selection_ids))
            paused = spending.current_pause(db) if due and self._delivery else None
        if paused:  # Ingestion is billed too, and these may yet be discarded.
            if untold := [pick for pick in due if not pick.note_code]:
                with self._ledger.write() as db:
                    arrivals.postpone(db, untold, now, Note(NoteCode.PAUSE, paused.note))
            return
        self._finish(
            [p for p in due if now - p.changed_at > _OLDEST_SECONDS], JobState.EXPIRED, Note(NoteCode.LATE)
        )
        due = [pick for pick in due if now - pick.changed_at <= _OLDEST_SECONDS]
        self._release([pick for pick in due if pick.source == BACKFILL], delay=0)
        chosen, delivered = (
            [pick for pick in due if pick.source != BACKFILL and pick.state == state]
            for state in (JobState.CHOSEN, JobState.DELIVERED)
        )
        if self._delivery:
            chosen = self._delivery.enqueue(chosen)
        else:
            self._finish(
                [pick for pick in chosen if pick.many_turns], JobState.FAILED, Note(NoteCode.NO_COPY)
            )
            chosen = [pick for pick in chosen if not pick.many_turns]
        if not self._logs:
            self._release(chosen + delivered, delay=self._settings.ingestion_delay_seconds)
            return
        found: list[Arriving] = []
        for some in (*chunks(chosen), *chunks(delivered)):
            if not self._gate.closed:
                found += self._look_for(self._logs, some)
        self._release(found, delay=0)

    def _look_for(self, logs: Logs, some: Sequence[Arriving]) -> list[Arriving]:
        """Takes picks in one state. Returns those that may go on."""
        since = min(min(pick.started_at, pick.chosen_at) for pick in some) - MARGIN_SECONDS
        now, note, delivered = self._clock(), NO_NOTE, some[0].state == JobState.DELIVERED
        try:
            # The application's own copy must not vouch for the repaired one.
            arrived = logs.arrived([pick.delivered_id for pick in some], since, delivered=delivered)
            self._gate.succeeded()
            again = now + max(_SOONEST_LOOK, self._settings.poll_seconds / _LOOKS_A_POLL)
        except QueryError as error:
            arrived, note = Arrived(frozenset(), complete=False), Note(NoteCode.UNCONFIRMED, str(error))
            again = self._clock() + self._gate.failed(error.retry_after)
            self._metrics.errors.labels("confirm").inc()
            log.warning("%s", note.text)
        absent = [pick for pick in some if pick.delivered_id not in arrived.found]
        overdue = [pick for pick in absent if now - pick.changed_at >= self._settings.confirm_timeout_seconds]
        if absent:
            with self._ledger.write() as db:
                arrivals.postpone(db, absent, again, note)
        if arrived.complete:
            self._finish(
                overdue,
                JobState.MISSING,
                Note(NoteCode.NEVER_INGESTED if delivered else NoteCode.NEVER_ARRIVED),
            )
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
                arrivals.move_on(db, some, JobState.WAITING, NO_NOTE, now, due_at)

    def _finish(self, some: Sequence[Arriving], state: JobState, note: Note) -> None:
        if some:
            with self._ledger.write() as db:
                arrivals.move_on(db, some, state, note, now := self._clock(), now)
            log.warning("%d pick(s) are %s, such as %s. %s", len(some), state, some[0].trace_id, note.text)

"""Takes ended selections to the ledger, and merges them there if it is this replica's turn."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sqlalchemy import func, select

from otel_eval_forwarder.intake.closing import end_round_early, follow_clock
from otel_eval_forwarder.intake.local import Local
from otel_eval_forwarder.intake.settling import has_agent_span, is_whole, settle_early
from otel_eval_forwarder.intake.store import Held
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.lease import Lease
from otel_eval_forwarder.ledger.shortlists import publish
from otel_eval_forwarder.ledger.tables import selections
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist
from otel_eval_forwarder.selection.merge import Merger
from otel_eval_forwarder.selection.purging import Subject, purge

_FLUSH_WAIT_SECONDS = 10  # The longest that a flush waits for traces to settle, or to be delivered.
_HAND_OVER_SECONDS = 8  # For settling and delivering at a stop, which leaves time to publish.
_TICK_SECONDS = 0.1
_SLICE_BYTES = 4 * 2**20  # Of spans in memory at once. A pool may hold hundreds of MiB.


@dataclass(frozen=True)
class Flushed:
    valid: int
    """This replica's valid traces since the last choice."""
    chosen: int | None
    """None if the choice is still to come."""
    limited: int
    open_traces: int
    dry_run: bool


class Chooser:
    def __init__(self, local: Local, ledger: Ledger, stopping: threading.Event) -> None:
        self._local, self._ledger, self._stopping = local, ledger, stopping
        replica, clock = local.intake.replica, local.clock.now
        self.lease = Lease(ledger, replica, clock)
        self._merger = Merger(
            local.settings, ledger, local.metrics, replica=replica, clock=clock, stopping=stopping
        )
        self._turn = threading.Lock()

    def step(self) -> bool:
        """Returns whether everything has been published."""
        with self._turn:
            done = self._publish()
            if self.lease.held:
                self._merger.step()
        return done

    def poll(self) -> None:
        if self.lease.poll():
            end_round_early(self._local, flushed=True)

    def flush(self) -> Flushed:
        local, clock = self._local, self._local.clock
        asked_at, began = clock.elapsed(), clock.now()
        # What was sent just before the flush gets its usual time to arrive whole, here and in the fleet.
        while clock.elapsed() - asked_at < min(local.settings.settle_seconds, _FLUSH_WAIT_SECONDS):
            if not (local.open_traces or self._ledger.shared) or self._stopping.wait(_TICK_SECONDS):
                break
        follow_clock(local)
        for _ in settle_early(local, lambda t: t.may_have_agent and t.last_seen <= asked_at, is_whole):
            if self._stopping.is_set():
                break
        self.lease.ask_for_flush()
        valid = end_round_early(local, flushed=True)
        latest = clock.elapsed() + _FLUSH_WAIT_SECONDS
        while not (done := self.step()) and clock.elapsed() < latest:
            if self._stopping.wait(_TICK_SECONDS):
                break
        sums = (func.coalesce(func.sum(column), 0) for column in (selections.c.chosen, selections.c.limited))
        with self._ledger.read() as db:
            chosen, limited = db.execute(select(*sums).where(selections.c.chosen_at >= began)).one()
        return Flushed(
            valid=valid,
            chosen=chosen if done and not self._ledger.shared else None,
            limited=limited,
            open_traces=local.open_traces,
            dry_run=not local.settings.sending,
        )

    def purge(self, subject: Subject) -> int:
        with self._turn:
            return purge(self._local, self._ledger, subject)

    def hand_over(self, drain: Callable[[], object]) -> None:
        """A replica's disk may go with it, so it gives the fleet all that can be judged as it stands."""
        local = self._local
        latest = local.clock.elapsed() + _HAND_OVER_SECONDS
        follow_clock(local)
        for _ in settle_early(local, lambda trace: trace.may_have_agent, has_agent_span):
            if local.clock.elapsed() > latest:
                break
        end_round_early(local, flushed=False)
        drain()
        with self._turn:
            self._publish()
        self.lease.release()

    def _publish(self) -> bool:
        local = self._local
        while True:
            with local.changing() as intake:
                waiting = intake.candidates.unpublished()
                publication = intake.candidates.next_publication()
            local.metrics.unpublished.set(waiting)
            if not publication:
                return not waiting
            publish(self._ledger, publication, self._slices(publication), local.clock.now())
            with local.changing() as intake:
                intake.candidates.delete_publication(publication)

    def _slices(self, publication: Shortlist) -> Iterator[list[Held]]:
        after = b""
        while True:
            with self._local.changing() as intake:
                spans = intake.candidates.spans(publication, after, _SLICE_BYTES)
            if not spans:
                return
            delivered = self._local.queue.delivered([one.trace_id for one in spans])
            yield [one._replace(delivered=one.trace_id in delivered) for one in spans]
            after = spans[-1].trace_id

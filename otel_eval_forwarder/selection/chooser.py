"""Takes this replica's shortlists and requests to the ledger, and merges there if it holds the lease."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from otel_eval_forwarder.erasure.erasers import ReplicaEraser
from otel_eval_forwarder.erasure.targets import PurgeTarget
from otel_eval_forwarder.intake.intake import Intake
from otel_eval_forwarder.intake.settling import Urgency
from otel_eval_forwarder.kill_points import kill_point
from otel_eval_forwarder.ledger import shortlists, spending
from otel_eval_forwarder.ledger.clocks import MAX_SKEW_SECONDS
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.erasures import Erasure
from otel_eval_forwarder.ledger.lease import Lease
from otel_eval_forwarder.ledger.selections import chosen_since
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.windows import Clock, Window
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist
from otel_eval_forwarder.relay.queue import Queue
from otel_eval_forwarder.selection.conversations import ConversationChooser, ConversationFeed
from otel_eval_forwarder.selection.limits import Account
from otel_eval_forwarder.selection.merge import Merger
from otel_eval_forwarder.selection.requests import Reply, RequestForwarder
from otel_eval_forwarder.settings import Settings

_FLUSH_WAIT_SECONDS = 10  # The longest that a flush waits for traces to settle.
_LAST_SETTLING_SECONDS = 6  # At a stop, which leaves time to deliver and to publish.
_TICK_SECONDS = 0.1
_SLICE_BYTES = 2 * 2**20  # Of spans in both files at once. A pool may hold hundreds of MiB.


@dataclass(frozen=True)
class Flushed:
    valid: int
    """This replica's valid turns since the last choice."""
    chosen: int | None
    """None if the choice is still to come."""
    limited: int
    limited_by: str
    """The setting that leaves the least room today."""
    open_traces: int
    dry_run: bool
    paused: bool


class Chooser:
    def __init__(
        self,
        settings: Settings,
        intake: Intake,
        queue: Queue,
        ledger: Ledger,
        metrics: Metrics,
        clock: Clock,
        stopping: threading.Event,
    ) -> None:
        self._settings, self._intake, self._queue, self._ledger = settings, intake, queue, ledger
        self._clock, self._stopping = clock, stopping
        self.lease = Lease(ledger, intake.replica, clock.now)
        self._merger = Merger(
            settings, ledger, metrics, replica=intake.replica, clock=clock.now, stopping=stopping
        )
        self._requests = RequestForwarder(settings, intake, ledger, metrics, clock.now)
        self._feed = ConversationFeed(settings, intake, ledger, clock)
        self.conversations = ConversationChooser(
            settings, ledger, metrics, replica=intake.replica, clock=clock, stopping=stopping
        )
        self.eraser = ReplicaEraser(settings, intake, queue, ledger, clock.now)
        # Keeps a purge apart from content that is on its way from the intake to the ledger, or to a pick.
        self._lock = threading.Lock()

    def publish(self) -> None:
        with self._lock:
            self.eraser.catch_up()
            self._requests.forward()
            self._feed.publish()
            while shortlist := self._intake.oldest_shortlist():
                self._bring_back(shortlist)
                while some := self._intake.candidates_of(shortlist, _SLICE_BYTES):
                    turn_ids = [one.turn_id for one in some]
                    delivered = self._queue.delivered(turn_ids)
                    offers = [shortlists.Offer(*one, one.turn_id in delivered) for one in some]
                    shortlists.offer(self._ledger, shortlist.id, offers, self._clock.now())
                    kill_point("offered, not yet deleted")
                    self._intake.drop_candidates(turn_ids)
                shortlists.publish(self._ledger, shortlist, self._clock.now())
                kill_point("published, not yet deleted")
                self._intake.drop_shortlist(shortlist)

    def _bring_back(self, shortlist: Shortlist) -> None:
        """Move a window that a wrong clock opened in the future to the present, or it would wait."""
        if self._ledger.shared and shortlist.window_start > (now := self._clock.now()) + MAX_SKEW_SECONDS:
            shortlist.window_start, shortlist.window_end = Window.at(now, self._settings.window_seconds)

    def merge(self) -> None:
        with self._lock:
            self._merger.step()

    def step(self) -> None:
        self.publish()
        if self.lease.held:
            self.merge()
            self.conversations.step()

    def poll(self) -> None:
        if self.lease.poll():
            self._intake.close_window(flushed=True)
            self._feed.hurry()

    def flush(self) -> Flushed:
        intake, clock = self._intake, self._clock
        asked_at, began = clock.elapsed(), clock.now()
        # What was sent just before the flush gets its usual time to arrive whole, here and in the fleet.
        while clock.elapsed() - asked_at < min(self._settings.settle_seconds, _FLUSH_WAIT_SECONDS):
            if not (intake.open_traces or self._ledger.shared) or self._stopping.wait(_TICK_SECONDS):
                break
        _run(intake.settle_early(Urgency.FINISHED_TURNS, quiet_since=asked_at), until=self._stopping.is_set)
        self.conversations.ask_for_flush()
        self._feed.hurry()
        self.lease.ask_for_flush()
        valid = intake.close_window(flushed=True)
        self.step()
        with self._ledger.read() as db:
            chosen, limited = chosen_since(db, began)
            limit = Account(db, self._settings, clock.now()).tightest
            paused = spending.current_pause(db) is not None
        return Flushed(
            valid=valid,
            chosen=None if self._ledger.shared else chosen,
            limited=limited,
            limited_by=limit.setting,
            open_traces=intake.open_traces,
            dry_run=not self._settings.sending,
            paused=paused,
        )

    def judge(self, turn_or_trace_id: bytes) -> list[Reply]:
        with self._lock:
            self.eraser.catch_up()
            return self._requests.ask(turn_or_trace_id)

    def purge(self, subject: PurgeTarget) -> Erasure:
        with self._lock:
            return self.eraser.purge(subject)

    def hand_over(self, drain: Callable[[], bool]) -> bool:
        """At a stop, since the disk may go with the process. Returns whether all was done in time.

        A replica gives the fleet every turn as it stands. A lone sidecar has nobody to give them to.
        """
        intake, in_fleet = self._intake, self._ledger.shared
        latest, in_time = self._clock.elapsed() + _LAST_SETTLING_SECONDS, True
        if in_fleet or self._settings.deliver == "all":
            for work in (
                intake.settle_early(Urgency.ALL_TURNS if in_fleet else Urgency.FINISHED_TURNS),
                intake.let_go(),
            ):
                in_time &= _run(work, until=lambda: self._clock.elapsed() > latest)
        if in_fleet:
            intake.close_window(flushed=False)
        drained = self.eraser.caught_up.is_set() and drain()
        if in_fleet:
            self._feed.hurry()
            self.publish()
            self._feed.leave()
            self.lease.release()
        return in_time and drained


def _run(batches: Iterable[None], until: Callable[[], bool]) -> bool:
    """Returns whether it got to the end."""
    return not any(until() for _ in batches)

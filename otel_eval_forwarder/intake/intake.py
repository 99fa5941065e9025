"""The one owner of this replica's open traces, pools and decisions.

A turn's spans are deleted in the transaction that records its decision, counts it and stores it as a
candidate. So whenever the process dies, each acknowledged turn is either open or decided. The disk is the
truth: when a change fails halfway, memory is rebuilt from it, exactly as after a crash.
"""

import math
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError
from otel_eval_forwarder.intake import view
from otel_eval_forwarder.intake.conversations import DrawnTurn
from otel_eval_forwarder.intake.feedback import FeedbackReader, TurnRequest
from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.held import RequestedTurn
from otel_eval_forwarder.intake.migrations import migrations
from otel_eval_forwarder.intake.pipeline import Pipeline, marked_traces
from otel_eval_forwarder.intake.pools import ErasureFilter, Owner, StoredCandidate
from otel_eval_forwarder.intake.settling import Urgency
from otel_eval_forwarder.kill_points import kill_point
from otel_eval_forwarder.memory import LARGE_WORK
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.outcomes import VALID
from otel_eval_forwarder.model.windows import DAY_SECONDS, Clock
from otel_eval_forwarder.otlp.bundles import Rejections, decode
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist
from otel_eval_forwarder.relay.queue import Queue
from otel_eval_forwarder.sampling.learner import Screen
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.turns.dialects import may_matter

_LOCK_SECONDS = 3  # After that, a refusal still leaves the exporter time to try again.
_MAX_LAG_SECONDS = 5  # Further behind than this, storing more would only grow the backlog.
_MAX_OPEN_SPANS = 2_000_000  # Each has its ID in memory.
_FORGOTTEN_AT_ONCE = 2_000
_SWEEP_SECONDS = 3_600


class Intake:
    """Thread-safe. A change is on disk when its call returns."""

    def __init__(self, settings: Settings, metrics: Metrics, clock: Clock, queue: Queue) -> None:
        self._settings, self._metrics, self._clock, self._queue = settings, metrics, clock, queue
        self._feedback = FeedbackReader(settings.always_judge)
        self._file = IntakeFile(settings.state_dir, migrations(queue, settings.seed))
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._swept_at = clock.elapsed()
        with self._file.transaction():
            self.is_new = self._file.one("SELECT id FROM replica") is None
            self._file.run(
                "INSERT INTO replica SELECT ? WHERE NOT EXISTS (SELECT * FROM replica)", uuid.uuid4().hex
            )
            self.replica: str = self._file.one("SELECT id FROM replica")
        self._load()
        metrics.open_traces.set_function(lambda: self.open_traces)
        metrics.intake_bytes.set_function(lambda: self.size)
        metrics.unpublished.set_function(lambda: self._pipeline.candidates.unpublished)
        metrics.held_bytes.set_function(lambda: self._pipeline.held.size + self._pipeline.open.dormant_size)

    @property
    def open_traces(self) -> int:
        return len(self._pipeline.open.waiting)

    @property
    def size(self) -> int:
        """The stored bytes of open traces, candidates and conversations' turns."""
        return self._pipeline.open.size + self._pipeline.candidates.size + self.drawn_bytes

    @property
    def drawn_bytes(self) -> int:
        return self._pipeline.drawn.size

    def unready_reason(self) -> str | None:
        """Why an agent's export would be refused just now. Takes no lock."""
        return self._disk_trouble() or self._overload(new_traces=True)

    def accept(self, signal: Signal, export: bytes, rejections: Rejections) -> None:
        """Store an export, or raise `StoreUnavailableError` if the exporter must retry."""
        feedback = self._feedback
        if not (
            batches := decode(signal, export, rejections, lambda r: may_matter(r) or feedback.may_hold_any(r))
        ):
            return
        searched = batches if feedback.may_hold_any(export) else []
        requests = [request for batch in searched for request in feedback.requests(batch)]
        feedback_traces = feedback.traces_in(searched)
        marked = marked_traces(batches, self._pipeline.open.waiting)
        if reason := self._disk_trouble(len(export)):
            raise StoreUnavailableError(reason)
        with self._locked(_LOCK_SECONDS):
            arrival = self._pipeline.sort(batches, marked)
            if arrival.trace_ids and (reason := self._overload(new_traces=arrival.has_new_traces)):
                raise StoreUnavailableError(reason)
            try:
                with self._transaction() as pipeline:
                    pipeline.plain.leave_uncounted(feedback_traces)
                    pipeline.add(arrival, rejections)
                    pipeline.request(requests)
            except ForwarderError as error:
                self._failure = str(error)
                raise
        kill_point("stored, not acknowledged")

    def settle(self) -> bool:
        """Follow the clock, and settle one batch of the traces that are due. Returns whether more are."""
        if self._failure or self._file.room() < 0:
            self._probe_disk()
        with self._changing() as pipeline:
            return pipeline.settle_due()

    def settle_early(
        self, urgency: Urgency, *, quiet_since: float = math.inf, only: bytes = b""
    ) -> Iterator[None]:
        """Settle what has arrived so far. Yields after each batch, so that the caller can give up."""
        with self._locked():
            waiting = reversed(self._pipeline.open.waiting.values())
            left = [only] if only else [trace.trace_id for trace in waiting if trace.last_seen <= quiet_since]
        while left:
            with self._changing() as pipeline:
                pipeline.settle_some(left, urgency)
            yield

    def let_go(self) -> Iterator[None]:
        """Before a stop: count the plain traces, and with DELIVER=all queue the spans that are still open."""
        with self._changing() as pipeline:
            pipeline.count_plain(everything=True)
            rows = pipeline.open.rows() if self._settings.deliver == "all" else []
        for row in rows:
            with self._changing() as pipeline:
                pipeline.deliver((part.trace_id, part.bundle) for part in pipeline.open.fragments_in(row))
            yield

    def close_window(self, *, flushed: bool) -> int:
        """Close the window early, for a flush or a stop. Returns how many valid turns it had."""
        with self._changing() as pipeline:
            pipeline.follow_clock()
            return pipeline.close_window(flushed=flushed)

    def oldest_shortlist(self) -> Shortlist | None:
        with self._changing() as pipeline:
            return pipeline.candidates.oldest_shortlist()

    def candidates_of(self, shortlist: Shortlist, most_bytes: int) -> list[StoredCandidate]:
        """Some of the shortlist's candidates that are still here."""
        with self._changing() as pipeline:
            return pipeline.candidates.some_of(shortlist, most_bytes)

    def drop_candidates(self, turn_ids: list[bytes]) -> None:
        """Delete candidates that the ledger now has, and free their room, which it may need for more."""
        with self._changing() as pipeline:
            pipeline.candidates.delete(turn_ids)
            self._file.release_space(always=False)

    def drop_shortlist(self, shortlist: Shortlist) -> None:
        with self._changing() as pipeline:
            pipeline.candidates.delete_shortlist(shortlist)

    def drawn_turns(self, most_bytes: int) -> dict[int, DrawnTurn]:
        """The oldest turns of conversations that the ledger does not have yet, by their places."""
        with self._changing() as pipeline:
            return pipeline.drawn.oldest(most_bytes)

    def drop_drawn_turns(self, places: list[int]) -> None:
        with self._changing() as pipeline:
            pipeline.drawn.delete(places)

    def use_halvings(self, halvings: Mapping[str, int]) -> None:
        self._pipeline.drawn.halvings = halvings

    def oldest_arrival(self) -> float:
        """The elapsed time at which the open trace that has been quiet for longest was last heard of."""
        with self._locked():
            return min((trace.last_seen for trace in self._pipeline.open.waiting.values()), default=math.inf)

    def request(self, turn_or_trace_id: bytes) -> bytes:
        """Ask for a turn, or for all of a trace's. Returns the trace's ID."""
        with self._changing() as pipeline:
            request = TurnRequest(*pipeline.decisions.place_of(turn_or_trace_id))
            pipeline.request([request])
        return request.trace_id

    def requested(self) -> dict[TurnRequest, list[RequestedTurn]]:
        """Some of the requests that can be answered now. They stay until they are finished."""
        with self._changing() as pipeline:
            return pipeline.requested()

    def finish_requests(self, requests: Iterable[TurnRequest]) -> None:
        with self._changing() as pipeline:
            pipeline.requests.finish(requests)

    def is_open(self, trace_id: bytes) -> bool:
        return trace_id in self._pipeline.open

    def erase(self, erasure: ErasureFilter, known: set[bytes]) -> set[bytes]:
        """Erase the covered turns, here and in the queue. Returns their traces' IDs.

        The `known` traces go too, since their open or queued parts may not say whose they are.
        """
        with self._changing() as pipeline:
            erased = pipeline.erase(erasure, known)
            self._file.release_space()
        known = known | erased
        return erased | self._queue.erase(
            lambda t, bundle: t in known or erasure.turn(Owner.unread(t), bundle)
        )

    def use_models(self, models: Mapping[str, Screen]) -> None:
        with self._locked():
            self._pipeline.candidates.use_models(models)

    def save_learned(self) -> None:
        with self._changing() as pipeline:
            pipeline.candidates.save_learned(self._clock.now())

    def tidy(self, now: float) -> None:
        """Save what the sampler has learned, and forget what is past retention, a little at a time."""
        settings, forgotten = self._settings, _FORGOTTEN_AT_ONCE
        before = now - settings.retention_days * DAY_SECONDS
        while forgotten == _FORGOTTEN_AT_ONCE:
            with self._changing() as pipeline:
                forgotten = pipeline.decisions.forget(before, settings.max_decisions, _FORGOTTEN_AT_ONCE)
        with self._changing() as pipeline:
            pipeline.candidates.save_learned(self._clock.now())
            pipeline.forget(before)
            if self._clock.elapsed() - self._swept_at >= _SWEEP_SECONDS:  # The sweep reads every decision.
                pipeline.decisions.forget_unused_dispositions()
                self._swept_at = self._clock.elapsed()
            self._file.release_space()

    def left_on_disk(self) -> str:
        """What has not reached the ledger, in words. Empty if there is nothing. Takes no lock."""
        try:
            tallies = view.open_tallies(self._settings.state_dir)
        except ForwarderError as error:
            return str(error)
        left = {
            "open trace(s)": self.open_traces,
            "valid turn(s) of the open window": sum(max(0, t.traces) for t in tallies if t.outcome in VALID),
            "unpublished shortlist(s)": self._pipeline.candidates.unpublished,
        }
        return ", ".join(f"{count} {what}" for what, count in left.items() if count)

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _disk_trouble(self, needed: int = 0) -> str | None:
        if self._file.room() < needed:
            return f"The disk of {self._settings.state_dir} is nearly full."
        return self._failure

    def _overload(self, *, new_traces: bool) -> str | None:
        settings = self._settings
        if self._pipeline.open.schedule.lag(self._clock.elapsed()) > _MAX_LAG_SECONDS:
            return "The sidecar is behind with the traces that it has stored."
        if new_traces and self.open_traces >= settings.max_open_traces:
            return f"{PREFIX}MAX_OPEN_TRACES ({settings.max_open_traces}) traces are waiting to settle."
        if self._pipeline.open.items >= _MAX_OPEN_SPANS:
            return f"{_MAX_OPEN_SPANS:,} spans are waiting to settle."
        if self.size >= settings.max_intake_bytes:
            return f"The intake holds {PREFIX}MAX_INTAKE_BYTES ({settings.max_intake_bytes:d})."
        return None

    def _probe_disk(self) -> None:
        """An unready replica gets no exports, so it must find out by itself that the disk has room again."""
        with self._changing():
            self._file.release_space()
            row = self._file.insert("INSERT INTO spans (content) VALUES (zeroblob(65536))")
            self._file.run("DELETE FROM spans WHERE id = ?", row)
        self._failure = None

    @contextmanager
    def _changing(self) -> Iterator[Pipeline]:
        with LARGE_WORK, self._locked(), self._transaction() as pipeline:
            yield pipeline

    @contextmanager
    def _locked(self, timeout: float = -1) -> Iterator[None]:
        if not self._lock.acquire(timeout=timeout):
            raise StoreUnavailableError("The sidecar is busy with earlier exports.")
        try:
            if self._stale:
                self._load()
            yield
        finally:
            self._lock.release()

    @contextmanager
    def _transaction(self) -> Iterator[Pipeline]:
        self._stale = True
        with self._file.transaction():
            yield self._pipeline
        self._stale = False
        self._pipeline.tallies.report(self._metrics)

    def _load(self) -> None:
        with self._file.transaction():
            self._pipeline = Pipeline(self._file, self._settings, self._metrics, self._clock, self._queue)
        self._stale = False

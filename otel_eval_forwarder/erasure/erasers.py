"""Carries out erasures.

The ledger's part is done in the transaction that records the erasure. Each replica then does its own, before
it publishes anything more. So neither a crash nor a replica that was down leaves one half done.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_

import msgspec
from sqlalchemy import Connection

from otel_eval_forwarder.erasure.targets import PurgeTarget, TargetFilter
from otel_eval_forwarder.intake.intake import Intake
from otel_eval_forwarder.intake.pools import Owner
from otel_eval_forwarder.ledger import erasures, learning
from otel_eval_forwarder.ledger.conversations import conversations_of
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.erasures import (
    CLOCK_SKEW_SECONDS,
    LEDGER,
    Erased,
    Erasure,
    erase_turns,
    stored_turns,
)
from otel_eval_forwarder.ledger.redaction_key import known_keys
from otel_eval_forwarder.relay.queue import Queue
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.summary import rules_from


class ReplicaDone(msgspec.Struct, frozen=True):
    replica: str
    at: float
    erased: int


class SentRun(msgspec.Struct, frozen=True):
    judge: str
    eval_id: str
    run_id: str
    """Empty if the judge has not said that it created one."""
    report_url: str
    trace_ids: list[str]


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    """What a purge erased, and what must still be erased elsewhere. It does not name its target."""

    erased: int
    """How many traces had content."""
    erasure_id: str
    at: float
    kind: str
    trace_ids: list[str]
    replicas: list[ReplicaDone]
    """The replicas that have carried out the erasure so far."""
    delivered_trace_ids: list[str]
    """The erased traces that are already in Application Insights."""
    runs: list[SentRun]
    notes: list[str]
    erasure: Erasure
    """The hashes of its target, by which `recover` repeats it."""


def receipt_for(
    db: Connection, settings: Settings, erasure: Erasure, target: PurgeTarget | None = None
) -> Receipt:
    """With a target, the receipt also lists the copies that earlier erasures of that target found."""
    reports = erasures.reports_of(db, erasure)
    earlier = [one for one in erasures.resembling(db, erasure) if target and target.is_of(one)]
    found = _together(reports)
    copies = found | _together([report for one in earlier for report in erasures.reports_of(db, one)])
    runs = defaultdict(list)
    for run in sorted(copies.runs):
        runs[run.judge, run.eval_id, run.run_id, run.report_url].append(run.trace_id)
    return Receipt(
        erased=len(found.with_content),
        erasure_id=erasure.id,
        at=erasure.at,
        kind=erasure.kind,
        trace_ids=sorted(found.with_content),
        replicas=[
            ReplicaDone(r.replica, r.at, len(r.found.with_content)) for r in reports if r.replica != LEDGER
        ],
        delivered_trace_ids=sorted(copies.delivered),
        runs=[SentRun(*run, trace_ids) for run, trace_ids in runs.items()],
        notes=_notes(settings),
        erasure=erasure,
    )


def _together(reports: Sequence[erasures.ErasureReport]) -> Erased:
    return reduce(or_, (report.found for report in reports), Erased())


def _notes(settings: Settings) -> list[str]:
    notes = {
        "A replica that is not listed carries it out before it publishes or delivers anything more. "
        "`purge --receipts` shows which have.": settings.database_url,
        "PostgreSQL's dead rows may still hold the text until it vacuums, and its write-ahead log, standbys "
        "and backups until they are recycled.": settings.database_url,
        "Every trace is delivered, and the sidecar forgets whose the unchosen ones were. "
        "Search Application Insights for others.": settings.deliver == "all",
        "What the relay has already sent on must be erased at its destination.": settings.relay_endpoint,
    }
    return [note for note, applies in notes.items() if applies]


_REPORTING_SECONDS = 2  # Each replica looks for erasures twice a second.
_PUBLISHING_SECONDS = 600  # How long a replica may go on with a publication that it had begun.


class LedgerEraser:
    def __init__(self, settings: Settings, ledger: Ledger, clock: Callable[[], float]) -> None:
        self._settings, self._ledger, self._clock = settings, ledger, clock

    def begin(self, target: PurgeTarget) -> Erasure:
        """Erase the target in the ledger, and record the erasure for the replicas."""
        erasure = target.erasure(self._settings, known_keys(self._settings, self._ledger), self._clock())
        self.carry_out(erasure)
        return erasure

    def carry_out(self, erasure: Erasure) -> Erased:
        matches = self._filter(erasure)
        owners = [owner for owner, bundle in stored_turns(self._ledger) if matches.turn(owner, bundle)]
        with self._ledger.write() as db:
            erasures.record(db, erasure)
            erasures.report(db, erasure, LEDGER, found := self._erase(db, matches, owners), self._clock())
            learning.erase_agents(db, matches.agent)
        self._ledger.scrub()
        return found

    def erase_everything(self) -> Erased:
        owners = [owner for owner, _ in stored_turns(self._ledger)]
        with self._ledger.write() as db:
            learning.erase_agents(db, lambda _: True)
            found = erase_turns(db, owners, self._clock(), delivering=False)
        self._ledger.scrub()
        return found

    def receipt(self, erasure: Erasure, target: PurgeTarget) -> Receipt:
        """Make the receipt. In a fleet, first give the other running replicas time to report."""
        time.sleep(_REPORTING_SECONDS if self._ledger.shared else 0)
        with self._ledger.read() as db:
            return receipt_for(db, self._settings, erasure, target)

    def _filter(self, erasure: Erasure) -> TargetFilter:
        return TargetFilter(erasure, known_keys(self._settings, self._ledger), rules_from(self._settings))

    def _erase(self, db: Connection, matches: TargetFilter, owners: Sequence[Owner]) -> Erased:
        owners = [*owners, *conversations_of(db, owners)]
        turn_ids = {owner.turn_id for owner in owners}
        learning.erase(db, lambda turn: turn.turn_id in turn_ids or matches.learned(turn))
        return erase_turns(db, owners, self._clock(), delivering=self._settings.judge_kind.reads_insights)


class ReplicaEraser(LedgerEraser):
    """Also erases in this replica's intake and queue. Nothing may be published during a call."""

    def __init__(
        self, settings: Settings, intake: Intake, queue: Queue, ledger: Ledger, clock: Callable[[], float]
    ) -> None:
        super().__init__(settings, ledger, clock)
        self._intake, self._queue = intake, queue
        self._new_at = clock() if intake.is_new else None
        self.caught_up = threading.Event()
        """While this event is clear, the queue may hold purged content and must not be sent."""
        if intake.is_new:
            self.caught_up.set()

    def purge(self, target: PurgeTarget) -> Erasure:
        erasure = self.begin(target)
        self.catch_up()
        return erasure

    def catch_up(self) -> None:
        replica = self._intake.replica
        if self._new_at is not None:
            with self._ledger.write() as db:
                erasures.register_new(db, replica, self._new_at)
            self._new_at = None
        with self._ledger.read() as db:
            pending = erasures.pending(db, replica)
        if pending:
            self.caught_up.clear()
        for erasure in pending:
            self._carry_out_here(erasure)
        self.caught_up.set()

    def _carry_out_here(self, erasure: Erasure) -> None:
        matches = self._filter(erasure)
        with self._ledger.read() as db:
            reports = erasures.reports_of(db, erasure)
        known = {bytes.fromhex(one) for r in reports for one in r.found.with_content | r.found.picked}
        trace_ids = self._intake.erase(matches, known)
        delivered = [
            key for key, failure in self._queue.receipts.of([*trace_ids, *known]).items() if not failure
        ]
        found = Erased(with_content=set(map(bytes.hex, trace_ids)), delivered=set(map(bytes.hex, delivered)))
        # This replica may have published some of it while the ledger was being searched.
        meanwhile = stored_turns(
            self._ledger, erasure.at - CLOCK_SKEW_SECONDS, erasure.at + _PUBLISHING_SECONDS
        )
        owners = [owner for owner, bundle in meanwhile if bundle and matches.turn(owner, bundle)]
        with self._ledger.write() as db:
            found |= self._erase(db, matches, owners) if owners else Erased()
            erasures.report(db, erasure, self._intake.replica, found, self._clock())
        self._ledger.scrub()

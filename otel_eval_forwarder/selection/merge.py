"""Merges the shortlists of a window and chooses its picks. A lone process is a fleet of one.

Choosing and reading the picks can take many seconds, so they happen outside any transaction. One
transaction then records the agent's round, unless anything that the choice rested on has changed. So a
crash, or a second replica merging at the same time, cannot exceed a budget.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, select

from otel_eval_forwarder.intake.tallies import combine, count
from otel_eval_forwarder.ledger.database import Ledger, insert
from otel_eval_forwarder.ledger.tables import Kind, memories, offers, shortlists
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist
from otel_eval_forwarder.sampling.choice import Choice, choose
from otel_eval_forwarder.selection.enqueue import Pick, Selection, record_selection, taken
from otel_eval_forwarder.selection.planning import SOURCE, Plan, Planner
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.traces.outcomes import VALID
from otel_eval_forwarder.traces.rules import rules_from
from otel_eval_forwarder.traces.stored import read_stored

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Basis:
    """What a choice rests on."""

    published: dict[str, Shortlist]
    spent: int
    memory: bytes
    excluded: set[bytes]


class Merger:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        metrics: Metrics,
        *,
        replica: str,
        clock: Callable[[], float],
        stopping: threading.Event,
    ) -> None:
        self._settings, self._ledger, self._metrics = settings, ledger, metrics
        self._replica, self._clock, self._stopping = replica, clock, stopping
        self._planner = Planner(settings, ledger, clock)
        self._rules = rules_from(settings)
        self._dry_run = not settings.sending

    def step(self) -> None:
        """Merge every window that is due."""
        while due := self._planner.next_due():
            for plan in self._planner.plan(*due):
                if self._stopping.is_set():
                    return
                if merged := self._merge(plan):
                    self._report(merged)

    def _merge(self, plan: Plan) -> Selection | None:
        settings = self._settings
        with self._ledger.read() as db:
            basis = self._basis(db, plan)
        if not basis.published:
            return None
        left = max(0, settings.budget_for(plan.agent) - basis.spent)
        choice = choose(
            [shortlist.pool for shortlist in basis.published.values()],
            basis.memory,
            plan.quota.within(left),
            seed=settings.seed,
            exclude=basis.excluded,
            min_distance=settings.min_distance,
            earlier=basis.spent,
            limited=plan.limited > 0,
        )
        picks = self._picks(basis, [decision for decision in choice.decisions if decision.kind])
        with self._ledger.write() as db:
            return self._record(db, plan, basis, choice, picks)

    def _basis(self, db: Connection, plan: Plan) -> _Basis:
        records = db.execute(select(shortlists.c.id, shortlists.c.record).where(plan.waiting))
        published = {id_: Shortlist.FromString(record) for id_, record in records}
        candidates = {c.turn_id for one in published.values() for c in one.pool.candidates}
        purged = candidates - _offered(db, published)
        return _Basis(
            published,
            spent=self._planner.spent(db, plan.window)[plan.agent],
            memory=db.scalar(select(memories.c.record).where(memories.c.agent == plan.agent)) or b"",
            excluded=purged | taken(db, list(candidates), dry_run=self._dry_run),
        )

    def _record(
        self, db: Connection, plan: Plan, basis: _Basis, choice: Choice, picks: Sequence[Pick]
    ) -> Selection | None:
        """None if the basis no longer holds. The window is then still due, and is planned anew."""
        self._planner.defer_latecomers(db, plan.window)
        now, chosen = self._clock(), [decision.turn_id for decision in choice.decisions if decision.kind]
        if (
            not basis.published.keys() <= set(db.scalars(select(shortlists.c.id).where(plan.waiting)))
            or self._planner.spent(db, plan.window)[plan.agent] != basis.spent
            or len(picks) < len(chosen)
            or not _offered(db, basis.published).issuperset(chosen)
            or taken(db, chosen, dry_run=self._dry_run)
        ):
            return None
        merged = Selection(
            agent=plan.agent,
            source=SOURCE,
            window=plan.window,
            tallies=combine(tally for one in basis.published.values() for tally in one.tallies),
            decisions=choice.decisions,
            picks=picks,
            closes_window=plan.closes_window,
            limited=plan.limited,
        )
        record_selection(db, merged, now=now, dry_run=self._dry_run, replica=self._replica)
        if picks:
            memory = {"updated_at": now, "record": choice.memory}
            remember = insert(db, memories).values(agent=plan.agent, **memory)
            db.execute(remember.on_conflict_do_update(index_elements=["agent"], set_=memory))
        db.execute(offers.delete().where(offers.c.shortlist_id.in_(basis.published)))
        done = shortlists.update().where(shortlists.c.id.in_(basis.published))
        db.execute(done.values(merged=True, record=None))
        return merged

    def _picks(self, basis: _Basis, chosen: Sequence[Decision]) -> list[Pick]:
        """Leaves out those that were purged."""
        spans = {}
        query = select(offers.c.turn_id, offers.c.content, offers.c.delivered).where(
            offers.c.shortlist_id.in_(basis.published)
        )
        with self._ledger.read() as db:
            for some in chunks([decision.turn_id.hex() for decision in chosen]):
                for turn_id, content, delivered in db.execute(query.where(offers.c.turn_id.in_(some))):
                    spans[bytes.fromhex(turn_id)] = content, delivered
        picks = []
        for decision in chosen:
            if decision.turn_id in spans:
                content, delivered = spans[decision.turn_id]
                picks.append(
                    Pick(decision, read_stored(decision.turn_id, content, self._rules), content, delivered)
                )
        return picks

    def _report(self, merged: Selection) -> None:
        kinds = Counter(pick.decision.kind for pick in merged.picks)
        for kind, picks in kinds.items():
            self._metrics.chosen.labels(merged.agent, kind).inc(picks)
        if self._dry_run:
            self._metrics.runs.labels("dry_run").inc(len(kinds))
        if merged.limited:
            self._metrics.limited.labels(merged.agent).inc(merged.limited)
        log.info(
            "Agent %r: chose %d baseline and %d diverse of %d valid traces%s%s.",
            merged.agent,
            kinds[Kind.BASELINE],
            kinds[Kind.DIVERSE],
            count(merged.tallies, VALID),
            f"; the daily limit cut {merged.limited}" if merged.limited else "",
            " (dry run: nothing is sent)" if self._dry_run else "",
        )


def _offered(db: Connection, shortlist_ids: Collection[str]) -> set[bytes]:
    """The candidates whose spans have not been purged."""
    query = select(offers.c.turn_id).where(offers.c.shortlist_id.in_(shortlist_ids))
    return set(map(bytes.fromhex, db.scalars(query)))

"""Merges the shortlists of a window and chooses its picks. A lone process is a fleet of one.

Choosing and reading the picks can take many seconds, so they happen outside any transaction. One
transaction then records the agent's selection, unless anything that the choice rested on has changed. So a
crash, or a second replica merging at the same time, cannot exceed a budget.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from otel_eval_forwarder.intake.tallies import combine, count
from otel_eval_forwarder.kill_points import kill_point
from otel_eval_forwarder.ledger import shortlists
from otel_eval_forwarder.ledger.counts import take_back
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.learning import record_choice
from otel_eval_forwarder.ledger.picks import picked_as_another, requested, taken
from otel_eval_forwarder.ledger.selections import (
    SERVE,
    Pick,
    Selection,
    chosen_in,
    is_closed,
    record_selection,
)
from otel_eval_forwarder.ledger.states import Kind
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.outcomes import VALID
from otel_eval_forwarder.model.windows import Window
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision, PoolSnapshot
from otel_eval_forwarder.sampling.choice import Choice
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.selection.budget import ONE_OFF_HINT, Grant, grants
from otel_eval_forwarder.selection.learning import experience, select
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.stored import read_stored
from otel_eval_forwarder.turns.summary import rules_from

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Plan:
    agent: str
    window: Window
    closes_window: bool
    shortlist_ids: Collection[str]
    grant: Grant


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
        self._rules = rules_from(settings)
        self._dry_run = not settings.sending

    def step(self) -> None:
        """Merge every window that is due."""
        while due := self._next_due():
            for plan in self._plan(*due):
                if self._stopping.is_set():
                    return
                if merged := self._merge(plan):
                    self._report(merged)
            shortlists.drop_merged_offers(self._ledger)

    def _next_due(self) -> tuple[Window, bool] | None:
        """The earliest window to merge now, and whether that closes it."""
        with self._ledger.read() as db:
            waiting = shortlists.unmerged(db)
        now, grace = self._clock(), self._settings.merge_grace_seconds
        for window, flushed, since in waiting:
            if not self._ledger.shared:
                return window, any(one.window == window and not one.flushed for one in waiting)
            # Counting the grace from the first shortlist lets replicas catch up together after an outage.
            if now >= max(window.end, since) + grace:
                return window, True
            if flushed and since + grace <= now < window.end:
                return window, False
        return None

    def _plan(self, window: Window, closes: bool) -> list[_Plan]:
        seconds = self._settings.window_seconds
        with self._ledger.write() as db:
            shortlists.defer_latecomers(db, window, Window.at(window.end + seconds - 1, seconds))
            waiting = shortlists.waiting(db, window)
            granted = grants(db, self._settings, window, waiting, self._clock())
        if one_offs := sum(grant.one_off for grant in granted.values()):
            log.warning("%d agent keys got no pick. %s", one_offs, ONE_OFF_HINT)
        return [_Plan(agent, window, closes, waiting[agent].ids, grant) for agent, grant in granted.items()]

    def _merge(self, plan: _Plan) -> Selection | None:
        """Returns None if what the plan rested on has changed. The window is then planned anew."""
        with self._ledger.read() as db:
            published = shortlists.load(db, plan.shortlist_ids)
        choice, picks = self._choose(plan, [one.pool for one in published])
        merged = Selection(
            agent=plan.agent,
            source=SERVE,
            window=plan.window,
            tallies=combine(tally for one in published for tally in one.tallies),
            labels=[counted for one in published for counted in one.labels],
            decisions=choice.decisions,
            picks=picks,
            closes_window=plan.closes_window,
            limited=plan.grant.limited,
        )
        with self._ledger.write() as db:
            if not self._still_holds(db, plan, choice, picks):
                return None
            now = self._clock()
            if merged.tallies or merged.decisions:
                made = record_selection(db, merged, now=now, dry_run=self._dry_run, replica=self._replica)
                shortlists.fill_contents(db, plan.shortlist_ids, [pick.decision.turn_id for pick in picks])
                record_choice(db, plan.agent, made, choice, now)
            for one in published:
                take_back(db, one)
            shortlists.mark_merged(db, plan.shortlist_ids)
            kill_point("choosing")
        return merged if merged.tallies else None

    def _choose(self, plan: _Plan, pools: Sequence[PoolSnapshot]) -> tuple[Choice, list[Pick]]:
        """Picks are read again, since the settings may have changed while they were pooled."""
        settings, grant, dry_run = self._settings, plan.grant, self._dry_run
        candidates = list({candidate.turn_id for pool in pools for candidate in pool.candidates})
        with self._ledger.read() as db:
            bought = requested(db, candidates, dry_run=dry_run)
            excluded = set(candidates) - shortlists.offered(db, plan.shortlist_ids)
            excluded |= taken(db, candidates, dry_run=dry_run) - bought
            past = experience(db, plan.agent)
        invalid: set[bytes] = set()
        while True:
            choice = select(
                settings,
                pools,
                past,
                grant.quota,
                exclude=excluded | invalid,
                requested=bought,
                earlier=grant.earlier,
                cut_by=grant.cut_by,
            )
            picks = list(self._read(plan, [decision for decision in choice.decisions if decision.kind]))
            with self._ledger.read() as db:
                twice = picked_as_another(db, [pick.summary for pick in picks], dry_run=dry_run)
            excluded |= twice
            if any(pick.summary.outcome not in VALID for pick in picks):
                everyone = self._read(plan, choice.decisions)
                invalid |= {pick.decision.turn_id for pick in everyone if pick.summary.outcome not in VALID}
            elif not twice:
                break
        for decision in choice.decisions:
            if decision.turn_id in invalid:
                decision.reason = Reason.NO_LONGER_VALID
        return choice, picks

    def _read(self, plan: _Plan, decisions: Sequence[Decision]) -> Iterator[Pick]:
        """Read the turns again, one at a time, and keep no spans in memory. Purged turns are left out."""
        for decision in decisions:
            with self._ledger.read() as db:
                found = shortlists.spans(db, plan.shortlist_ids, decision.turn_id)
            if found:
                content, delivered = found
                yield Pick(decision, read_stored(decision.turn_id, content, self._rules), b"", delivered)

    def _still_holds(self, db: Connection, plan: _Plan, choice: Choice, picks: Sequence[Pick]) -> bool:
        chosen, dry_run = [decision.turn_id for decision in choice.decisions if decision.kind], self._dry_run
        drawn = [decision.turn_id for decision in choice.decisions if decision.kind == Kind.BASELINE]
        return (
            shortlists.are_waiting(db, plan.shortlist_ids, plan.window)
            and not is_closed(db, plan.window, plan.agent)
            and chosen_in(db, plan.window, plan.agent, dry_run=dry_run)[plan.agent] == plan.grant.earlier
            and shortlists.offered(db, plan.shortlist_ids).issuperset(chosen)
            and taken(db, chosen, dry_run=dry_run) <= requested(db, drawn, dry_run=dry_run)
            and not picked_as_another(db, [pick.summary for pick in picks], dry_run=dry_run)
        )

    def _report(self, merged: Selection) -> None:
        kinds = Counter(pick.decision.kind for pick in merged.picks)
        for kind, picks in kinds.items():
            self._metrics.chosen.labels(merged.agent, kind).inc(picks)
        if self._dry_run:
            self._metrics.runs.labels("dry_run").inc(len(kinds))
        if merged.limited:
            self._metrics.limited.labels(merged.agent).inc(merged.limited)
        log.info(
            "Agent %r: chose %d baseline and %d diverse of %d valid turns%s%s.",
            merged.agent,
            kinds[Kind.BASELINE],
            kinds[Kind.DIVERSE],
            count(merged.tallies, VALID),
            f"; the daily limit cut {merged.limited}" if merged.limited else "",
            " (dry run: nothing is sent)" if self._dry_run else "",
        )

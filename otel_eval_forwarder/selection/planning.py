"""Says which window's shortlists are due to be merged, and how many picks each agent may make."""

import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, Table, and_, exists, func, select, true

from otel_eval_forwarder.intake.windows import DAY_SECONDS, Window
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.tables import PickState, batches, selections, shortlists
from otel_eval_forwarder.sampling.choice import Quota, split_budget
from otel_eval_forwarder.selection.enqueue import committed
from otel_eval_forwarder.selection.pacing import allowance, apportion
from otel_eval_forwarder.settings import Settings

SOURCE = "serve"
_UNMERGED = shortlists.c.merged == False  # noqa: E712 (`IS false` would not use the index)
_WAS_DRY = exists().where(batches.c.selection_id == selections.c.id, batches.c.state == PickState.DRY_RUN)


@dataclass(frozen=True)
class Plan:
    agent: str
    window: Window
    closes_window: bool
    quota: Quota
    limited: int

    @property
    def waiting(self) -> ColumnElement[bool]:
        """The shortlists that it is for."""
        return and_(_UNMERGED, _in(shortlists, self.window), shortlists.c.agent == self.agent)


class Planner:
    def __init__(self, settings: Settings, ledger: Ledger, clock: Callable[[], float]) -> None:
        self._settings, self._ledger, self._clock = settings, ledger, clock
        self._dry_run = not settings.sending

    def next_due(self) -> tuple[Window, bool] | None:
        """The earliest window to merge now, and whether that closes it."""
        keys = (shortlists.c.window_start, shortlists.c.window_end, shortlists.c.flushed)
        query = (
            select(*keys, func.min(shortlists.c.published_at))
            .where(_UNMERGED)
            .group_by(*keys)
            .order_by(*keys)
        )
        with self._ledger.read() as db:
            waiting = db.execute(query).all()
        now, grace = self._clock(), self._settings.merge_grace_seconds
        for start, end, flushed, published_at in waiting:
            window = Window(start, end)
            if not self._ledger.shared:
                closed = any(row[:3] == (start, end, False) for row in waiting)
                return window, closed
            # Counting the grace from the first shortlist lets replicas catch up together after an outage.
            if now >= max(end, published_at) + grace:
                return window, True
            if flushed and published_at + grace <= now < end:
                return window, False
        return None

    def plan(self, window: Window, closes: bool) -> list[Plan]:
        settings, now = self._settings, self._clock()
        with self._ledger.write() as db:
            self.defer_latecomers(db, window)
            offered = select(shortlists.c.agent, func.sum(shortlists.c.candidates))
            rows = db.execute(offered.where(_UNMERGED, _in(shortlists, window)).group_by(shortlists.c.agent))
            candidates = {agent: int(total) for agent, total in rows}
            spent = self.spent(db, window)
            today = committed(db, now, dry_run=self._dry_run)
        wanted = {}
        for agent, available in candidates.items():
            quota = split_budget(max(0, settings.budget_for(agent) - spent[agent]), settings.baseline_share)
            wanted[agent] = quota.within(available)
        # A flush draws on its window's part of the day, so flushing often gains nothing.
        earlier = min(today, spent.total())
        windows_left = math.ceil((DAY_SECONDS - now % DAY_SECONDS) / settings.window_seconds)
        rng = random.Random(f"{settings.seed} {window}")
        allowed = max(0, allowance(settings.daily_limit, today - earlier, windows_left, rng) - earlier)
        return [
            Plan(agent, window, closes, quota, wanted[agent].total - quota.total)
            for agent, quota in sorted(apportion(wanted, allowed, rng).items())
        ]

    def defer_latecomers(self, db: Connection, window: Window) -> None:
        """What is published for a closed window joins the next."""
        closed = select(selections.c.agent).where(_in(selections, window), selections.c.closes_window)
        following = Window.at(window.end + self._settings.window_seconds - 1, self._settings.window_seconds)
        db.execute(
            shortlists.update()
            .where(_UNMERGED, _in(shortlists, window), shortlists.c.agent.in_(closed))
            .values(window_start=following.start, window_end=following.end, flushed=False)
        )

    def spent(self, db: Connection, window: Window) -> Counter[str]:
        """Each agent's picks in the window so far. A dry run's cost a real run nothing."""
        query = select(selections.c.agent, func.sum(selections.c.chosen)).where(
            _in(selections, window), selections.c.source == SOURCE, true() if self._dry_run else ~_WAS_DRY
        )
        return Counter(
            {agent: int(chosen) for agent, chosen in db.execute(query.group_by(selections.c.agent))}
        )


def _in(table: Table, window: Window) -> ColumnElement[bool]:
    return and_(table.c.window_start == window.start, table.c.window_end == window.end)

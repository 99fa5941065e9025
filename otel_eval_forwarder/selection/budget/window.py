"""How many picks each agent may make in a window."""

import math
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import Connection

from otel_eval_forwarder.ledger.selections import REQUEST, chosen_in, seen_before, valid_in
from otel_eval_forwarder.ledger.shortlists import Waiting
from otel_eval_forwarder.model.windows import DAY_SECONDS, Window
from otel_eval_forwarder.sampling.choice import Quota, split_budget
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.selection.budget.day import allowed
from otel_eval_forwarder.selection.budget.one_offs import held_back
from otel_eval_forwarder.selection.budget.shares import allowance, apportion
from otel_eval_forwarder.settings import Settings


@dataclass(frozen=True)
class Grant:
    quota: Quota
    limited: int
    """The picks that the day's limits cut from the budget."""
    earlier: int
    """The picks that the agent has had in the window. The grant holds only while this does."""
    one_off: bool

    @property
    def cut_by(self) -> Reason | None:
        return Reason.ONE_OFF if self.one_off else Reason.DAILY_LIMIT if self.limited else None


def grants(
    db: Connection, settings: Settings, window: Window, waiting: Mapping[str, Waiting], now: float
) -> dict[str, Grant]:
    spent, day = chosen_in(db, window, dry_run=not settings.sending), allowed(db, settings, now)
    valid = valid_in(db, window) + Counter({agent: one.valid for agent, one in waiting.items()})
    known = seen_before(db, window, [agent for agent, turns in valid.items() if turns == 1])
    one_offs = held_back(valid, known, spent, settings)
    wanted = {}
    for agent, one in waiting.items():
        left = 0 if agent in one_offs else max(0, settings.budget_for(agent) - spent[agent])
        wanted[agent] = split_budget(left, settings.baseline_share).within(one.candidates)
    # A flush draws on its window's part of the day, so flushing often gains nothing.
    earlier = min(day.committed, spent.total())
    windows_left = math.ceil((DAY_SECONDS - now % DAY_SECONDS) / settings.window_seconds)
    rng = random.Random(f"{settings.seed} {window}")
    supply = max(0, allowance(day.limit, day.committed - earlier, windows_left, rng) - earlier)
    return {
        agent: Grant(quota, wanted[agent].total - quota.total, spent[agent], agent in one_offs)
        for agent, quota in sorted(apportion(wanted, supply, rng).items())
    }


def requests_left(db: Connection, settings: Settings, window: Window, agent: str) -> int:
    """Requests have an allowance of their own."""
    used = chosen_in(db, window, agent, source=REQUEST, dry_run=not settings.sending)[agent]
    return max(0, settings.request_budget - used)

"""What was spent, and on what: by day, agent and evaluator, for each failure, and over the month."""

import calendar
from dataclasses import replace
from datetime import date

import msgspec
from sqlalchemy import Connection, case, func, select

from otel_eval_forwarder.ledger.spending import spent_by_day, unconfirmed
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.ledger.tables import batches, picks, scores, selections
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.results.scope import PICKED, Scope, moment
from otel_eval_forwarder.settings import Settings

NOT_ITEMISED = "(not itemised)"
"""Stands for the evaluator where a judge reported only a whole run's tokens."""

_LIMITED = ("traces", "tokens", "cost")
_TREND_DAYS = 7  # A week, so that a weekend counts in proportion.
_SHORTEST_TREND = 1 / 24  # Of a day: a few minutes would be multiplied beyond all meaning.


class Day(msgspec.Struct, frozen=True):
    day: date
    traces: int
    """The turns that a judge took, those of a user's own commands included."""
    tokens: int
    cached_tokens: int
    cost: float | None
    dry_run: int
    """The turns that a dry run would have sent."""


class AgentSpending(msgspec.Struct, frozen=True):
    agent: str
    picks: int
    limited: int
    tokens: int
    cost: float | None
    dry_run: int
    """Picks of a dry run, which are not among `picks`."""
    failures: int
    """The turns that an evaluator failed."""
    cost_per_failure: float | None


class EvaluatorSpending(msgspec.Struct, frozen=True):
    evaluator: str
    tokens: int
    cost: float | None


class Month(msgspec.Struct, frozen=True):
    """The UTC calendar month. The projection continues the last seven days' rate, within the daily limits."""

    tokens: int
    cost: float | None
    projected_tokens: int
    projected_cost: float | None


def days(db: Connection, settings: Settings, now: float, count: int) -> list[Day]:
    """The last `count` UTC days, ending with today."""
    today = int(now // DAY_SECONDS)
    wanted = range(today - count + 1, today + 1)
    dry = spent_by_day(db, wanted, dry_run=True)
    return [
        Day(
            moment(day * DAY_SECONDS).date(),
            spent.traces + spent.manual - (unconfirmed(db, now) if day == today else 0),
            spent.tokens,
            spent.cached_tokens,
            settings.cost(spent.tokens, spent.output_tokens),
            dry[day].traces,
        )
        for day, spent in spent_by_day(db, wanted).items()
    ]


def month(db: Connection, settings: Settings, now: float) -> Month:
    today, elapsed = moment(now), now % DAY_SECONDS / DAY_SECONDS
    past = days(db, settings, now, max(today.day, _TREND_DAYS + 1))
    so_far, trend = past[-today.day :], past[-_TREND_DAYS - 1 :]
    while len(trend) > 1 and not trend[0].tokens:  # A sidecar that is new this week has a shorter record.
        trend.pop(0)
    span = max(len(trend) - 1 + elapsed, _SHORTEST_TREND)
    turns, tokens, cost = (sum(getattr(day, name) or 0 for day in trend) / span for name in _LIMITED)
    limits = (settings.daily_limit, settings.daily_token_limit, settings.daily_cost_limit)
    # How much of a day at this rate the limits allow: on each later day, and in what is left of today.
    later, rest_of_today = 1.0, 1 - elapsed
    for name, rate, limit in zip(_LIMITED, (turns, tokens, cost), limits, strict=True):
        if limit is not None and rate:
            later = min(later, limit / rate)
            rest_of_today = min(rest_of_today, max(0, limit - (getattr(past[-1], name) or 0)) / rate)
    ahead = rest_of_today + later * (calendar.monthrange(today.year, today.month)[1] - today.day)
    tokens_so_far, cost_so_far = sum(day.tokens for day in so_far), sum(day.cost or 0 for day in so_far)
    return Month(
        tokens_so_far,
        cost_so_far if settings.priced else None,
        round(tokens_so_far + ahead * tokens),
        cost_so_far + ahead * cost if settings.priced else None,
    )


def by_agent(db: Connection, settings: Settings, scope: Scope) -> list[AgentSpending]:
    """The largest first. Conversations count too."""
    scope = replace(scope, both_levels=True)
    agent, used = selections.c.agent, _tokens_by_agent(db, scope)
    failing = (
        select(agent, func.count(scores.c.turn_id.distinct()))
        .select_from(PICKED.join(scores, scores.c.turn_id == picks.c.turn_id))
        .where(scores.c.verdict == Verdict.FAIL, *scope.conditions())
    )
    failures = {name: int(count) for name, count in db.execute(failing.group_by(agent))}
    dry = func.sum(case((selections.c.dry_run, selections.c.chosen), else_=0))
    query = select(agent, func.sum(selections.c.chosen), dry, func.sum(selections.c.limited))
    found = []
    for name, *counts in db.execute(query.where(*scope.conditions()).group_by(agent)):
        chosen, dry_run, limited = map(int, counts)
        tokens, output_tokens = used.get(name, (0, 0))
        cost, failed = settings.cost(tokens, output_tokens), failures.get(name, 0)
        each = cost / failed if cost is not None and failed else None
        if chosen or limited:
            found.append(AgentSpending(name, chosen - dry_run, limited, tokens, cost, dry_run, failed, each))
    return sorted(found, key=lambda spent: (-spent.tokens, -spent.picks, spent.agent))


def by_evaluator(db: Connection, settings: Settings, scope: Scope) -> list[EvaluatorSpending]:
    """The largest first. They add up to the agents' tokens."""
    scope = replace(scope, both_levels=True)
    query = (
        select(scores.c.evaluator, func.sum(scores.c.input_tokens), func.sum(scores.c.output_tokens))
        .select_from(PICKED.join(scores, scores.c.turn_id == picks.c.turn_id))
        .where(scores.c.input_tokens.is_not(None), *scope.conditions())
    )
    used = {
        name: (int(read + written), int(written))
        for name, read, written in db.execute(query.group_by(scores.c.evaluator))
    }
    runs = _tokens_by_agent(db, scope).values()
    rest = [max(0, sum(run[i] for run in runs) - sum(one[i] for one in used.values())) for i in (0, 1)]
    if rest[0]:
        used[NOT_ITEMISED] = rest[0], min(rest)
    found = [EvaluatorSpending(name, both[0], settings.cost(*both)) for name, both in used.items()]
    return sorted(found, key=lambda spent: (-spent.tokens, spent.evaluator))


def _tokens_by_agent(db: Connection, scope: Scope) -> dict[str, tuple[int, int]]:
    """All of them, and the output among them."""
    query = (
        select(
            selections.c.agent,
            func.sum(batches.c.input_tokens + batches.c.output_tokens),
            func.sum(batches.c.output_tokens),
        )
        .join_from(selections, batches, batches.c.selection_id == selections.c.id)
        .where(selections.c.chosen > 0, *scope.conditions())
    )
    return {
        name: (int(tokens), int(output))
        for name, tokens, output in db.execute(query.group_by(selections.c.agent))
    }

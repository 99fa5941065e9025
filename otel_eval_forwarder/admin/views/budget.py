"""What was spent, and what one window's budget went to."""

from dataclasses import replace

import msgspec

from otel_eval_forwarder.admin.views.request import Covered, Listing, PageRequest, page_of
from otel_eval_forwarder.ledger.states import Kind
from otel_eval_forwarder.results import picks, spending
from otel_eval_forwarder.results.picks import PickSummary, WindowSummary
from otel_eval_forwarder.results.scope import NotFoundError, parse_range
from otel_eval_forwarder.results.scores import Score, scores_of
from otel_eval_forwarder.results.spending import AgentSpending, Day, EvaluatorSpending, Month
from otel_eval_forwarder.results.traffic import Traffic
from otel_eval_forwarder.selection.budget.day import Today, today
from otel_eval_forwarder.settings import Settings

_AGENTS, _PICKS = 12, 100  # On one page.
_DAYS = 30


class Limits(msgspec.Struct, frozen=True, omit_defaults=True):
    traces: int
    tokens: int | None
    cost: float | None = None


class BudgetView(msgspec.Struct, frozen=True, kw_only=True):
    limits: Limits
    currency: str
    spending: Today
    month: Month
    days: list[Day]
    covered: Covered | None
    agents: Listing[AgentSpending]
    evaluators: list[EvaluatorSpending]
    windows: Listing[WindowSummary]


class WindowView(msgspec.Struct, frozen=True, kw_only=True):
    window: WindowSummary
    not_covered: int
    """About how many of the valid turns are like no pick."""
    diverse: Listing[PickSummary]
    baseline: Listing[PickSummary]
    scores: dict[str, list[Score]]
    """By turn ID."""


def budget_view(asked: PageRequest) -> BudgetView:
    db, settings, scope = asked.db, asked.settings, asked.scope
    return BudgetView(
        limits=limits_of(settings),
        currency=settings.currency,
        spending=today(db, settings, asked.now),
        month=spending.month(db, settings, asked.now),
        days=spending.days(db, settings, asked.now, _DAYS),
        covered=asked.covered(scope, Traffic()),
        agents=page_of(spending.by_agent(db, settings, scope), asked.query.page, _AGENTS),
        evaluators=spending.by_evaluator(db, settings, scope),
        windows=asked.windows(scope),
    )


def window_view(asked: PageRequest) -> WindowView:
    db, query = asked.db, asked.query
    scope = replace(parse_range(query.start, query.end, asked.now), agents=(asked.agent,), exact=True)
    found = picks.windows(db, scope, most=1)
    if not found:
        raise NotFoundError("No window of that agent starts and ends at those times. Its page lists them.")
    chosen = picks.picks_in(db, scope)
    diverse, baseline = (
        page_of([pick for pick in chosen if pick.chosen == kind], query.page, _PICKS)
        for kind in (Kind.DIVERSE, Kind.BASELINE)
    )
    return WindowView(
        window=found[0],
        not_covered=max(0, round(found[0].valid - sum(pick.stands_for for pick in chosen))),
        diverse=diverse,
        baseline=baseline,
        scores=dict(scores_of(db, [pick.turn_id for pick in (*diverse.rows, *baseline.rows)])),
    )


def limits_of(settings: Settings) -> Limits:
    return Limits(settings.daily_limit, settings.daily_token_limit, settings.daily_cost_limit)

"""The data of each page. A template and the JSON route get the same value."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Annotated, Generic, TypeVar

import msgspec
from sqlalchemy import Connection, select

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.intake.view import Tally, open_tallies
from otel_eval_forwarder.intake.windows import Window
from otel_eval_forwarder.ledger.tables import Kind, selections
from otel_eval_forwarder.results import funnel, picks, spending
from otel_eval_forwarder.results.explanation import Explanation, explanation
from otel_eval_forwarder.results.failures import Failure, failures
from otel_eval_forwarder.results.funnel import Funnel, Refusal, Setback
from otel_eval_forwarder.results.picks import PickSummary, WindowSummary
from otel_eval_forwarder.results.rates import Period, Rate, history, rates
from otel_eval_forwarder.results.scope import NotFoundError, Scope, moment, parse_range
from otel_eval_forwarder.results.scores import Score, scores_of
from otel_eval_forwarder.results.spending import AgentSpending, Day
from otel_eval_forwarder.results.traffic import Traffic, open_traffic, traffic
from otel_eval_forwarder.results.transcript import Line, transcript
from otel_eval_forwarder.settings import Settings

T = TypeVar("T")

# Rows on one page, which keep it under a few hundred kilobytes.
_AGENTS, _PICKS, _FAILURES, _WINDOWS = 50, 100, 10, 12
_DAYS = 30

_PageNumber = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]


class Query(msgspec.Struct, frozen=True):
    """The parameters of a page's address."""

    since: str = "24h"
    until: str = ""
    agent: str = ""
    find: str = ""
    id: str = ""
    page: _PageNumber = 1
    windows_page: _PageNumber = 1


@dataclass(frozen=True)
class PageRequest:
    db: Connection
    settings: Settings
    query: Query
    now: float

    @property
    def scope(self) -> Scope:
        return parse_range(self.query.since, self.query.until, self.now)

    @property
    def agent_scope(self) -> Scope:
        if not self.query.agent:
            raise UsageError("Name the agent: add ?agent=NAME to the address.")
        return replace(self.scope, agents=(self.query.agent,))


class Listing(msgspec.Struct, Generic[T], frozen=True):
    rows: Sequence[T]
    page: int
    more: bool


class OpenWindow(msgspec.Struct, frozen=True):
    """What this replica has settled since it last chose. The funnel includes it."""

    closes_at: datetime
    received: int
    valid: int


class AgentSummary(msgspec.Struct, frozen=True):
    agent: str
    funnel: Funnel
    rates: list[Rate]


class Limits(msgspec.Struct, frozen=True):
    traces: int
    tokens: int | None


class Overview(msgspec.Struct, frozen=True, kw_only=True):
    has_traffic: bool
    """Whether any trace is stored, in this range or outside it."""
    funnel: Funnel
    open_window: OpenWindow
    today: Day
    limits: Limits
    agents: Listing[AgentSummary]
    refusals: list[Refusal]
    setbacks: list[Setback]


class AgentView(msgspec.Struct, frozen=True, kw_only=True):
    agent: str
    budget: int
    funnel: Funnel
    open_window: OpenWindow
    rates: list[Rate]
    history: list[Period]
    failing: Listing[Failure]
    windows: Listing[WindowSummary]
    refusals: list[Refusal]
    setbacks: list[Setback]


class WindowView(msgspec.Struct, frozen=True, kw_only=True):
    window: WindowSummary
    diverse: Listing[PickSummary]
    baseline: Listing[PickSummary]
    scores: dict[str, list[Score]]


class BudgetView(msgspec.Struct, frozen=True, kw_only=True):
    limits: Limits
    days: list[Day]
    agents: Listing[AgentSpending]
    windows: Listing[WindowSummary]


class TraceView(msgspec.Struct, frozen=True):
    trace: Explanation
    conversation: list[Line]


def overview(asked: PageRequest) -> Overview:
    db, scope, tallies = asked.db, asked.scope, _open_tallies(asked, asked.scope)
    closed, current, picked = traffic(db, scope), open_traffic(tallies), funnel.progress(db, scope)
    seen = {agent: closed.get(agent, Traffic()) + current.get(agent, Traffic()) for agent in closed | current}
    total = sum(seen.values(), Traffic())
    wanted = [agent for agent in seen if asked.query.find.strip().casefold() in agent.casefold()]
    listed = _slice(
        sorted(wanted, key=lambda agent: (-seen[agent].received, agent)), asked.query.page, _AGENTS
    )
    rated = defaultdict(list)
    for rate in rates(db, replace(scope, agents=tuple(listed.rows)), closed):
        rated[rate.agent].append(rate)
    summaries = [AgentSummary(a, funnel.funnel(seen[a], picked[a]), rated[a]) for a in listed.rows]
    return Overview(
        has_traffic=bool(seen) or db.scalar(select(selections.c.id).limit(1)) is not None,
        funnel=funnel.funnel(total, sum(picked.values(), Counter())),
        open_window=_open_window(asked, sum(current.values(), Traffic())),
        today=spending.days(db, asked.settings, asked.now, 1)[0],
        limits=_limits(asked.settings),
        agents=Listing(summaries, listed.page, listed.more),
        refusals=funnel.refused(db, scope, tallies),
        setbacks=funnel.setbacks(db, scope),
    )


def agent(asked: PageRequest) -> AgentView:
    db, scope, query, name = asked.db, asked.agent_scope, asked.query, asked.query.agent
    tallies = [tally for tally in _open_tallies(asked, scope) if tally.agent == name]
    closed, current = traffic(db, scope), open_traffic(tallies).get(name, Traffic())
    seen = closed.get(name, Traffic()) + current
    if not seen.received and not db.scalar(
        select(selections.c.id).where(selections.c.agent == name).limit(1)
    ):
        raise NotFoundError("No trace of that agent is stored. The overview lists the agents.")
    failing = failures(db, scope, most=_FAILURES, skip=(query.page - 1) * _FAILURES)
    return AgentView(
        agent=name,
        budget=asked.settings.budget_for(name),
        funnel=funnel.funnel(seen, funnel.progress(db, scope)[name]),
        open_window=_open_window(asked, current),
        rates=rates(db, scope, closed),
        history=history(db, name, scope, asked.settings.window_seconds),
        failing=Listing(failing.rows, query.page, more=failing.total > query.page * _FAILURES),
        windows=_windows(asked, scope),
        refusals=funnel.refused(db, scope, tallies),
        setbacks=funnel.setbacks(db, scope),
    )


def window(asked: PageRequest) -> WindowView:
    scope = replace(asked.agent_scope, exact=True)
    found = picks.windows(asked.db, scope, most=1)
    if not found:
        raise NotFoundError("No window of that agent starts and ends at those times. Its page lists them.")
    chosen = picks.picks_in(asked.db, scope)
    diverse, baseline = (
        _slice([pick for pick in chosen if pick.chosen == kind], asked.query.page, _PICKS)
        for kind in (Kind.DIVERSE, Kind.BASELINE)
    )
    scores = scores_of(asked.db, [pick.trace_id for pick in (*diverse.rows, *baseline.rows)])
    return WindowView(window=found[0], diverse=diverse, baseline=baseline, scores=dict(scores))


def budget(asked: PageRequest) -> BudgetView:
    return BudgetView(
        limits=_limits(asked.settings),
        days=spending.days(asked.db, asked.settings, asked.now, _DAYS),
        agents=_slice(spending.by_agent(asked.db, asked.settings, asked.scope), asked.query.page, _WINDOWS),
        windows=_windows(asked, asked.scope),
    )


def trace(asked: PageRequest) -> TraceView:
    found, turn = explanation(asked.db, asked.settings, asked.query.id)
    return TraceView(found, transcript(turn) if turn else [])


def _open_tallies(asked: PageRequest, scope: Scope) -> list[Tally]:
    start, end = Window.at(asked.now, asked.settings.window_seconds)
    in_range = (scope.since or 0) < end and (scope.until is None or scope.until > start)
    return open_tallies(asked.settings.state_dir) if in_range else []


def _open_window(asked: PageRequest, seen: Traffic) -> OpenWindow:
    return OpenWindow(
        moment(Window.at(asked.now, asked.settings.window_seconds).end), seen.received, seen.valid
    )


def _limits(settings: Settings) -> Limits:
    return Limits(settings.daily_limit, settings.daily_token_limit)


def _windows(asked: PageRequest, scope: Scope) -> Listing[WindowSummary]:
    page = asked.query.windows_page
    return _first(
        picks.windows(asked.db, scope, most=_WINDOWS + 1, skip=(page - 1) * _WINDOWS), page, _WINDOWS
    )


def _slice(rows: Sequence[T], page: int, size: int) -> Listing[T]:
    return _first(rows[(page - 1) * size :], page, size)


def _first(rows: Sequence[T], page: int, size: int) -> Listing[T]:
    """Of rows that start at this page."""
    return Listing(rows[:size], page, more=len(rows) > size)

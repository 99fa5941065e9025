"""The data of the pages about agents: the overview, one agent, findings, versions and the budget."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

import msgspec

from otel_eval_forwarder.admin.query import CoveredTimes, Listing, OpenWindow, PageRequest, page_of
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.ledger.states import Kind
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.results import funnel, spending
from otel_eval_forwarder.results import funnel as picks
from otel_eval_forwarder.results.comparison import Comparison, compare, worse_versions
from otel_eval_forwarder.results.explanation import explanation, turns_of
from otel_eval_forwarder.results.failures import Failure
from otel_eval_forwarder.results.findings import (
    CoursePeriod,
    Finding,
    VersionVerdicts,
    by_kind,
    by_version,
    course,
    finding_by_id,
    findings,
    unanswered_course,
)
from otel_eval_forwarder.results.funnel import (
    Funnel,
    PickSummary,
    RefusalCount,
    Setback,
    WindowSummary,
    picks_asking,
)
from otel_eval_forwarder.results.rates import Period, Rate, history, joint_rates, rates
from otel_eval_forwarder.results.reviews import Agreement, agreement
from otel_eval_forwarder.results.scope import (
    EVERYTHING,
    NotFoundError,
    Scope,
    keys_called,
    parse_range,
    stored_agents,
)
from otel_eval_forwarder.results.scores import Score, scores_of
from otel_eval_forwarder.results.spending import AgentSpending, Day, EvaluatorSpending, Month
from otel_eval_forwarder.results.traffic import Traffic, open_traffic, traffic
from otel_eval_forwarder.results.versions import versions_in_order
from otel_eval_forwarder.selection.budget.day import Today, today
from otel_eval_forwarder.settings import Settings

_LEADING_FINDINGS = 5  # At the top of another page.
_FINDINGS_PER_PAGE = 25  # On one page of their own.
_EXAMPLES_PER_PAGE = 10  # Of unanswered turns, on one page.


class FindingsView(msgspec.Struct, frozen=True):
    findings: Listing[Finding]
    """The open ones, and then the closed and the dismissed."""


class UnansweredExample(msgspec.Struct, frozen=True):
    """What this replica no longer has is None."""

    turn_id: str
    settled_at: datetime | None = None
    user_text: str | None = None
    error: str | None = None


class FindingView(msgspec.Struct, frozen=True, kw_only=True):
    """Unanswered turns have no verdicts, so their finding has `unanswered` for `versions` and `failing`."""

    finding: Finding
    course: list[CoursePeriod]
    versions: list[VersionVerdicts]
    failing: Listing[Failure]
    unanswered: Listing[UnansweredExample] | None = None


def findings_view(asked: PageRequest) -> FindingsView:
    found = findings(asked.db, _filtered_agents(asked), every=True)
    return FindingsView(page_of(found, asked.query.page, _FINDINGS_PER_PAGE))


def finding_view(asked: PageRequest) -> FindingView:
    db, finding = asked.db, finding_by_id(asked.db, asked.query.id)
    if finding.evaluator is None:
        listed = page_of(finding.trace_ids, asked.query.page, _EXAMPLES_PER_PAGE)
        examples = [_unanswered(asked, trace_id) for trace_id in listed.rows]
        return FindingView(
            finding=finding,
            course=unanswered_course(db, finding, asked.settings.window_seconds),
            versions=[],
            failing=Listing([], 1, False, 0),
            unanswered=Listing(examples, listed.page, listed.more, listed.total),
        )
    return FindingView(
        finding=finding,
        course=course(db, finding.id, asked.settings.window_seconds),
        versions=by_version(db, finding.id),
        failing=asked.failing(EVERYTHING, finding.evaluator, finding.id),
    )


def _filtered_agents(asked: PageRequest) -> list[str] | None:
    """Those that the filter lets through, or None without one."""
    return list(filter(asked.finds, stored_agents(asked.db))) if asked.query.find else None


def _unanswered(asked: PageRequest, trace_id: str) -> UnansweredExample:
    """The trace's last turn that has no answer."""
    with suppress(NotFoundError):
        for turn_id in reversed(turns_of(asked.db, asked.settings, trace_id)):
            found, turn = explanation(asked.db, asked.settings, turn_id)
            if found.outcome == Outcome.NO_RESPONSE:
                return UnansweredExample(
                    turn_id, found.settled_at, found.user_text, turn.error if turn else None
                )
    return UnansweredExample(trace_id)


# One agent: how it is doing, and whether its newest version is worse.

_MATCHES = 20  # Shown of a search. More words narrow it.


class AgentView(msgspec.Struct, frozen=True, kw_only=True):
    agent: str
    keys: list[str]
    """Those that the name covers, such as its versions. The figures are of them all."""
    budget: int
    covered: CoveredTimes | None
    findings: Listing[Finding]
    comparison: Comparison | None
    funnel: Funnel
    open_window: OpenWindow
    rates: list[Rate]
    history: list[Period]
    agreement: list[Agreement]
    failing: Listing[Failure]
    matches: Listing[PickSummary]
    """With `search`: the picks that did not fail, and whose request has its words."""
    scores: dict[str, list[Score]]
    """Of the matches, by turn ID."""
    windows: Listing[WindowSummary]
    refusals: list[RefusalCount]
    setbacks: list[Setback]


class ComparisonView(msgspec.Struct, frozen=True):
    comparison: Comparison
    versions: list[str]
    refused: int
    """The turns of all its versions that no pass rate covers."""
    refused_share: float | None


def agent_view(asked: PageRequest) -> AgentView:
    db, query, name, keys = asked.db, asked.query, asked.agent.strip(), _keys(asked, asked.agent)
    scope = replace(asked.scope, agents=keys)
    tallies = [tally for tally in asked.tallies if tally.agent in keys]
    current = sum(open_traffic(tallies).values(), Traffic())
    seen = sum(traffic(db, scope).values(), current)
    matches, scores = _matches(asked, scope)
    return AgentView(
        agent=name,
        keys=list(keys),
        budget=asked.settings.budget_for(name),
        covered=asked.covered(scope, current),
        findings=page_of(by_kind(findings(db, keys)), 1, _LEADING_FINDINGS),
        comparison=comparison_of(asked, name),
        funnel=funnel.funnel(seen, sum(funnel.progress(db, scope).values(), Counter())),
        open_window=asked.open_window(current),
        rates=joint_rates(db, name, scope),
        history=history(db, name, scope, asked.settings.window_seconds),
        agreement=agreement(db, scope),
        failing=asked.failing(scope, query.evaluator.removeprefix("builtin.") or None),
        matches=matches,
        scores=scores,
        windows=asked.windows(scope),
        refusals=funnel.refused(db, scope, tallies),
        setbacks=funnel.setbacks(db, scope),
    )


def comparison_view(asked: PageRequest) -> ComparisonView:
    _keys(asked, asked.agent)  # A name that is not stored is "not found" here too.
    found = compare(asked.db, asked.agent, old=asked.query.old or None, new=asked.query.new or None)
    scope = Scope(agents=_keys(asked, found.agent))
    seen = sum(traffic(asked.db, scope).values(), Traffic())
    return ComparisonView(found, list(versions_in_order(asked.db, scope)), seen.refused, seen.refused_share)


def comparison_of(asked: PageRequest, name: str) -> Comparison | None:
    """None unless the name is one agent's, with two versions."""
    try:
        return compare(asked.db, name)
    except (NotFoundError, UsageError):
        return None


def _keys(asked: PageRequest, name: str) -> tuple[str, ...]:
    known = {*stored_agents(asked.db), *(tally.agent for tally in asked.all_tallies)}
    if keys := keys_called(name.strip(), sorted(known)):
        return tuple(keys)
    raise NotFoundError("No trace of that agent is stored. The overview lists the agents.")


def _matches(asked: PageRequest, scope: Scope) -> tuple[Listing[PickSummary], dict[str, list[Score]]]:
    found = picks_asking(asked.db, scope, asked.query.search) if asked.query.search.strip() else []
    scores = scores_of(asked.db, [pick.turn_id for pick in found])
    others = [pick for pick in found if all(score.verdict != "fail" for score in scores[pick.turn_id])]
    listed = page_of(others, 1, _MATCHES)
    return listed, {pick.turn_id: scores[pick.turn_id] for pick in listed.rows}


# What was spent, and what one window's budget went to.

_SPENDERS_PER_PAGE, _PICKS_PER_PAGE = 12, 100  # On one page.
_CHARTED_DAYS = 30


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
    covered: CoveredTimes | None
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
        days=spending.days(db, settings, asked.now, _CHARTED_DAYS),
        covered=asked.covered(scope, Traffic()),
        agents=page_of(spending.by_agent(db, settings, scope), asked.query.page, _SPENDERS_PER_PAGE),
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
        page_of([pick for pick in chosen if pick.chosen == kind], query.page, _PICKS_PER_PAGE)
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


# The overview: what is broken, and whether the sidecar is working.

_AGENTS_PER_PAGE = 50  # On one page.


class AgentSummary(msgspec.Struct, frozen=True):
    agent: str
    funnel: Funnel
    rates: list[Rate]


class Reception(msgspec.Struct, frozen=True):
    """What has reached this replica's OTLP ports, and is in no count of turns."""

    open_traces: int
    refused_exports: dict[str, int]
    """Since it started, by cause: `denied`, `invalid`, `too_large` or `retry`."""


class Overview(msgspec.Struct, frozen=True, kw_only=True):
    has_traffic: bool
    """Whether any turn is stored, in this range or outside it."""
    reception: Reception
    covered: CoveredTimes | None
    findings: Listing[Finding]
    worse_versions: list[Comparison]
    funnel: Funnel
    """Of all agents, whatever the filter."""
    open_window: OpenWindow
    today: Day
    spending: Today
    limits: Limits
    agents: Listing[AgentSummary]
    refusals: list[RefusalCount]
    setbacks: list[Setback]
    agreement: list[Agreement]


def overview_view(asked: PageRequest) -> Overview:
    db, scope, settings = asked.db, asked.scope, asked.settings
    closed, current, picked = traffic(db, scope), open_traffic(asked.tallies), funnel.progress(db, scope)
    seen = {agent: closed.get(agent, Traffic()) + current.get(agent, Traffic()) for agent in closed | current}
    wanted = sorted(filter(asked.finds, seen), key=lambda agent: (-seen[agent].received, agent))
    filtered = replace(scope, agents=tuple(wanted)) if asked.query.find else scope
    listed = page_of(wanted, asked.query.page, _AGENTS_PER_PAGE)
    rated = defaultdict(list)
    for rate in rates(db, replace(scope, agents=tuple(listed.rows)), closed):
        rated[rate.agent].append(rate)
    summaries = [AgentSummary(a, funnel.funnel(seen[a], picked[a]), rated[a]) for a in listed.rows]
    in_open_window = sum(current.values(), Traffic())
    worse = [name for name, version in worse_versions(db).items() if asked.finds(f"{name}:{version}")]
    compared = (comparison_of(asked, name) for name in worse[:_LEADING_FINDINGS])
    return Overview(
        has_traffic=bool(seen or asked.all_tallies or stored_agents(db)),
        reception=_reception(asked.metrics),
        covered=asked.covered(scope, in_open_window),
        findings=page_of(by_kind(findings(db, _filtered_agents(asked))), 1, _LEADING_FINDINGS),
        worse_versions=[one for one in compared if one and one.conclusion == "worse"],
        funnel=funnel.funnel(sum(seen.values(), Traffic()), sum(picked.values(), Counter())),
        open_window=asked.open_window(in_open_window),
        today=spending.days(db, settings, asked.now, 1)[0],
        spending=today(db, settings, asked.now),
        limits=limits_of(settings),
        agents=Listing(summaries, listed.page, listed.more, listed.total),
        refusals=funnel.refused(db, filtered, asked.tallies),
        setbacks=funnel.setbacks(db, filtered),
        agreement=agreement(db, filtered),
    )


def _reception(metrics: Metrics) -> Reception:
    ((held,),) = (family.samples for family in metrics.open_traces.collect())
    exports = Counter[str]()
    for family in metrics.exports.collect():
        for sample in family.samples:
            exports[sample.labels["result"]] += int(sample.value)
    del exports["accepted"]
    return Reception(int(held.value), dict(+exports))

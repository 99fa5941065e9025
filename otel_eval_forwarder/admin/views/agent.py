"""One agent: how it is doing, and whether its newest version is worse."""

from collections import Counter
from dataclasses import replace

import msgspec

from otel_eval_forwarder.admin.views.findings import LEADING
from otel_eval_forwarder.admin.views.request import Covered, Listing, OpenWindow, PageRequest, page_of
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.results import funnel
from otel_eval_forwarder.results.comparison import Comparison, compare
from otel_eval_forwarder.results.failures import Failure
from otel_eval_forwarder.results.findings import Finding, by_kind, findings
from otel_eval_forwarder.results.funnel import Funnel, RefusalCount, Setback
from otel_eval_forwarder.results.picks import PickSummary, WindowSummary, picks_asking
from otel_eval_forwarder.results.rates import Period, Rate, history, joint_rates
from otel_eval_forwarder.results.reviews import Agreement, agreement
from otel_eval_forwarder.results.scope import NotFoundError, Scope, keys_called, stored_agents
from otel_eval_forwarder.results.scores import Score, scores_of
from otel_eval_forwarder.results.traffic import Traffic, open_traffic, traffic
from otel_eval_forwarder.results.versions import versions_in_order

_MATCHES = 20  # Shown of a search. More words narrow it.


class AgentView(msgspec.Struct, frozen=True, kw_only=True):
    agent: str
    keys: list[str]
    """Those that the name covers, such as its versions. The figures are of them all."""
    budget: int
    covered: Covered | None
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
        findings=page_of(by_kind(findings(db, keys)), 1, LEADING),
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

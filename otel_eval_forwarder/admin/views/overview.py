"""The overview: what is broken, and whether the sidecar is working."""

from collections import Counter, defaultdict
from dataclasses import replace

import msgspec

from otel_eval_forwarder.admin.views.agent import comparison_of
from otel_eval_forwarder.admin.views.budget import Limits, limits_of
from otel_eval_forwarder.admin.views.findings import LEADING, found_agents
from otel_eval_forwarder.admin.views.request import Covered, Listing, OpenWindow, PageRequest, page_of
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.results import funnel, spending
from otel_eval_forwarder.results.comparison import Comparison, worse_versions
from otel_eval_forwarder.results.findings import Finding, by_kind, findings
from otel_eval_forwarder.results.funnel import Funnel, RefusalCount, Setback
from otel_eval_forwarder.results.rates import Rate, rates
from otel_eval_forwarder.results.reviews import Agreement, agreement
from otel_eval_forwarder.results.scope import stored_agents
from otel_eval_forwarder.results.spending import Day
from otel_eval_forwarder.results.traffic import Traffic, open_traffic, traffic
from otel_eval_forwarder.selection.budget.day import Today, today

_AGENTS = 50  # On one page.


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
    covered: Covered | None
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
    listed = page_of(wanted, asked.query.page, _AGENTS)
    rated = defaultdict(list)
    for rate in rates(db, replace(scope, agents=tuple(listed.rows)), closed):
        rated[rate.agent].append(rate)
    summaries = [AgentSummary(a, funnel.funnel(seen[a], picked[a]), rated[a]) for a in listed.rows]
    in_open_window = sum(current.values(), Traffic())
    worse = [name for name, version in worse_versions(db).items() if asked.finds(f"{name}:{version}")]
    compared = (comparison_of(asked, name) for name in worse[:LEADING])
    return Overview(
        has_traffic=bool(seen or asked.all_tallies or stored_agents(db)),
        reception=_reception(asked.metrics),
        covered=asked.covered(scope, in_open_window),
        findings=page_of(by_kind(findings(db, found_agents(asked))), 1, LEADING),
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

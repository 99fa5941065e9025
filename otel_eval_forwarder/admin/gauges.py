"""The gauges that are read from the ledger, in Prometheus's text format."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import Connection

from otel_eval_forwarder.admin.worker import CachingWorker
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.ledger.alerts import waiting_alerts
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judges import current_fault
from otel_eval_forwarder.ledger.states import JobState, Kind
from otel_eval_forwarder.metrics import LEDGER_GAUGES, PREFIX
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.results.comparison import worse_versions
from otel_eval_forwarder.results.failures import safety_failures
from otel_eval_forwarder.results.findings import open_totals
from otel_eval_forwarder.results.funnel import job_counts
from otel_eval_forwarder.results.rates import rates
from otel_eval_forwarder.results.reviews import agreement
from otel_eval_forwarder.results.scope import Scope
from otel_eval_forwarder.results.traffic import traffic
from otel_eval_forwarder.selection.limits import Stop, today
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.agents import split_version

_PATIENCE_SECONDS = 2  # A scrape waits this long, well within Prometheus's default time-out of 10 s.
_MAX_AGE_SECONDS = 120  # The last reading stands in for a slow one for two default scrape intervals.

_Sample = tuple[str, tuple[str, ...], float | None]  # A gauge's name, its labels, and its value.


class Gauges:
    def __init__(
        self, settings: Settings, ledger: Ledger, worker: CachingWorker, clock: Callable[[], float]
    ) -> None:
        self._settings, self._ledger, self._worker, self._clock = settings, ledger, worker, clock
        self._down = _text([("ledger_up", (), 0)])
        self._last = (0.0, self._down)

    async def text(self) -> bytes:
        """Never waits long for the ledger. A slow reading goes on, and serves a later scrape."""
        try:
            return await asyncio.wait_for(self._worker.run("gauges", self._read), _PATIENCE_SECONDS)
        except TimeoutError:
            at, text = self._last
            return text if 0 <= self._clock() - at <= _MAX_AGE_SECONDS else self._down

    def _read(self) -> bytes:
        now = self._clock()
        try:
            with self._ledger.read() as db:
                text = _text([*_outbox(db, self._settings, now), *_quality(db, self._settings, now)])
        except ForwarderError:
            text = self._down
        self._last = (now, text)
        return text


def _outbox(db: Connection, settings: Settings, now: float) -> Iterator[_Sample]:
    yield "ledger_up", (), 1
    counts, oldest = job_counts(db)
    for state in JobState:
        yield "picks", (state,), counts[state]
    yield "outbox_oldest_seconds", (), 0 if oldest is None else max(0, now - oldest)
    yield "alerts_waiting", (), waiting_alerts(db)
    yield "judge_failing", (), current_fault(db, now) is not None
    day = today(db, settings, now)
    yield "daily_limit_traces", (), settings.daily_limit
    yield "daily_spent_traces", (), day.sent + day.manual
    yield "daily_left_traces", (), day.left
    yield "daily_spent_tokens", (), day.tokens
    yield "daily_cost", (), day.cost
    yield "daily_cost_limit", (), settings.daily_cost_limit
    for cause in Stop:
        yield "spending_stopped", (cause,), day.stopped_by is cause


def _quality(db: Connection, settings: Settings, now: float) -> Iterator[_Sample]:
    scope = Scope(since=now - DAY_SECONDS)
    seen = traffic(db, scope)
    # The limit on agents holds for one window, and a day has many.
    busiest = sorted(seen, key=lambda agent: (-seen[agent].received, agent))[: settings.max_agents]
    for agent in busiest:
        yield "agent_info", (agent, *split_version(agent)), 1
        yield "unanswered_share", (agent,), seen[agent].unanswered_share
        yield "refused_share", (agent,), seen[agent].refused_share
    yield from _findings(db, busiest)
    for agent, evaluator, turns in db.execute(safety_failures(scope)):
        yield "safety_failures", (agent, evaluator), turns if agent in busiest else None
    for agreed in agreement(db):
        yield "judge_agreement", (agreed.evaluator,), agreed.share
    for rate in rates(db, replace(scope, agents=tuple(busiest))):
        if not rate.current:
            continue
        labels = (rate.agent, rate.evaluator)
        yield "pass_rate", labels, rate.pass_rate
        yield "pass_rate_low", labels, rate.low
        yield "pass_rate_high", labels, rate.high
        yield "pass_rate_samples", labels, rate.n
        yield "coverage", labels, rate.coverage
        yield "diverse_pass_rate", labels, rate.diverse_pass_rate
        yield "mean_score", (*labels, Kind.BASELINE), rate.mean_score
        yield "mean_score", (*labels, Kind.DIVERSE), rate.diverse_mean_score


def _findings(db: Connection, keys: Sequence[str]) -> Iterator[_Sample]:
    """These gauges name an agent without its version."""
    counts, shares = open_totals(db)
    worse = worse_versions(db)
    for agent in sorted({split_version(key)[0] for key in keys}):
        yield "open_findings", (agent,), counts[agent]
        yield "finding_traffic_share", (agent,), shares[agent]
        yield "version_worse", (agent,), agent in worse


@dataclass(frozen=True)
class _Families(Collector):
    families: Mapping[str, GaugeMetricFamily]

    def collect(self) -> Iterable[GaugeMetricFamily]:
        return (family for family in self.families.values() if family.samples)


def _text(samples: Iterable[_Sample]) -> bytes:
    families = {g.name: GaugeMetricFamily(PREFIX + g.name, g.help, labels=g.labels) for g in LEDGER_GAUGES}
    for name, labels, value in samples:
        if value is not None:
            families[name].add_metric(labels, value)
    return generate_latest(_Families(families))

"""The gauges that are read from the ledger, in Prometheus's text format."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice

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
from otel_eval_forwarder.results.feedback import feedback_by_agent, unmet
from otel_eval_forwarder.results.findings import open_totals
from otel_eval_forwarder.results.funnel import job_counts
from otel_eval_forwarder.results.rates import JointRate, Rate, rates, reports, without_version
from otel_eval_forwarder.results.reviews import agreement
from otel_eval_forwarder.results.scope import Scope, stored_agents
from otel_eval_forwarder.results.slices import label_sizes, slices
from otel_eval_forwarder.results.traffic import traffic
from otel_eval_forwarder.selection.limits import Stop, today
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.agents import UNKNOWN, split_version

_PATIENCE_SECONDS = 2  # A scrape waits this long, well within Prometheus's default time-out of 10 s.
_MAX_AGE_SECONDS = 120  # The last reading stands in for a slow one for two default scrape intervals.
_SLOW_SECONDS, _SLOW_KEPT_SECONDS = 1, 300  # Gauges that take this much CPU are reused for this long.
_VALUES = 10  # Only each label's commonest values get series.

_Sample = tuple[str, tuple[str, ...], float | None]  # A gauge's name, its labels, and its value.


class Gauges:
    def __init__(
        self, settings: Settings, ledger: Ledger, worker: CachingWorker, clock: Callable[[], float]
    ) -> None:
        self._settings, self._ledger, self._worker, self._clock = settings, ledger, worker, clock
        self._down = _text([("ledger_up", (), 0)])
        self._last = (0.0, self._down)
        self._breakdown = _Breakdown()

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
                text = _text(
                    [*_outbox(db, self._settings, now), *_quality(db, self._settings, now, self._breakdown)]
                )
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


def _quality(db: Connection, settings: Settings, now: float, breakdown: "_Breakdown") -> Iterator[_Sample]:
    scope = Scope(since=now - DAY_SECONDS)
    seen = traffic(db, scope)
    # The limit on agents holds for one window, and a day has many.
    busiest = sorted(seen, key=lambda agent: (-seen[agent].received, agent))[: settings.max_agents]
    own = replace(scope, agents=tuple(busiest))
    for agent in busiest:
        yield "agent_info", (agent, *split_version(agent)), 1
    for (agent, _), whole in slices(db, own, None).items():
        yield "unanswered_share", (agent,), whole.figures.unanswered_share
        yield "refused_share", (agent,), whole.refused_share
    yield from _findings(db, busiest)
    for agent, evaluator, turns in db.execute(safety_failures(scope)):
        yield "safety_failures", (agent, evaluator), turns if agent in busiest else None
    for agent, feedback in feedback_by_agent(db, replace(scope, agents=tuple(busiest))).items():
        yield "thumbs_down_share", (agent,), feedback.thumbs_down_share
        yield "feedback_agreement", (agent,), feedback.agreement
    for requests in unmet(db, replace(scope, agents=(*busiest, UNKNOWN))):
        yield "unmet_requests", (requests.agent, requests.cause), requests.turns
    for agreed in agreement(db):
        yield "judge_agreement", (agreed.evaluator,), agreed.share
    for rate in rates(db, own):
        if not rate.current:
            continue
        labels = (rate.agent, rate.evaluator)
        yield from _with_interval("pass_rate", labels, rate)
        yield "pass_rate_samples", labels, rate.n
        yield "coverage", labels, rate.coverage
        yield "diverse_pass_rate", labels, rate.diverse_pass_rate
        yield "mean_score", (*labels, Kind.BASELINE), rate.mean_score
        yield "mean_score", (*labels, Kind.DIVERSE), rate.diverse_mean_score
    yield from breakdown.samples(db, own, now)


class _Breakdown:
    """The gauges over all evaluators and by label. With hundreds of agents they take seconds to read."""

    def __init__(self) -> None:
        self._samples: list[_Sample] = []
        self._read_at = self._kept_for = 0.0

    def samples(self, db: Connection, scope: Scope, now: float) -> list[_Sample]:
        if not 0 <= now - self._read_at < self._kept_for:
            began = time.thread_time()
            self._samples = [*_totals(db, scope, now), *_labels(db, scope, now)]
            cost = time.thread_time() - began
            self._read_at, self._kept_for = now, _SLOW_KEPT_SECONDS if cost > _SLOW_SECONDS else 0
        return self._samples


def _totals(db: Connection, scope: Scope, now: float) -> Iterator[_Sample]:
    """These gauges add up an agent's versions, also those that last ran in the week before."""
    names = {without_version(key) for key in scope.agents or ()}
    keys = tuple(key for key in stored_agents(db) if without_version(key) in names)
    for report in reports(db, replace(scope, agents=keys), now, name_of=without_version):
        labels, turns = (report.agent,), report.all_turns
        yield "sampled_share", labels, turns.turns / turns.stands_for if turns.stands_for else 1
        if joint := report.all_evaluators:
            yield from _with_interval("all_pass_rate", labels, joint)
            yield "all_pass_rate_weekly_change", labels, joint.change


def _labels(db: Connection, scope: Scope, now: float) -> Iterator[_Sample]:
    for label in label_sizes(db, scope):
        found = reports(db, scope, now, name_of=without_version, label=label)
        for _, own in groupby(found, lambda report: report.agent):
            for report in islice(own, _VALUES):
                labels, turns = (report.agent, label, report.value or ""), report.all_turns
                yield "label_turns", labels, turns.turns
                yield "label_mean_seconds", labels, turns.mean_seconds
                yield "label_mean_tokens", labels, turns.mean_tokens
                for name in ("unanswered", "tool_error", "cut_off", "thumbs_down"):
                    yield "label_share", (*labels, name), getattr(turns, f"{name}_share")
                for rate in report.rates:
                    if rate.current:
                        yield from _with_interval("label_pass_rate", (*labels, rate.evaluator), rate)


def _with_interval(name: str, labels: tuple[str, ...], rate: Rate | JointRate) -> Iterator[_Sample]:
    yield name, labels, rate.pass_rate
    yield f"{name}_low", labels, rate.low
    yield f"{name}_high", labels, rate.high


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

"""The gauges that are read from the ledger, in Prometheus's text format."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import Connection, func, select

from otel_eval_forwarder.admin.worker import Worker
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.intake.windows import DAY_SECONDS
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.spending import spent_on
from otel_eval_forwarder.ledger.tables import UNSENT, Kind, PickState, picks
from otel_eval_forwarder.metrics import LEDGER_GAUGES, PREFIX
from otel_eval_forwarder.results.rates import rates
from otel_eval_forwarder.results.scope import Scope
from otel_eval_forwarder.results.traffic import traffic
from otel_eval_forwarder.settings import Settings

_PATIENCE_SECONDS = 2  # Well within Prometheus's default time-out of 10 s.
_MAX_AGE_SECONDS = 120  # Of the last reading, when it stands in for a slow one. Two default scrapes.

_Sample = tuple[str, tuple[str, ...], float | None]  # A gauge's name, its labels, and its value.


class Gauges:
    def __init__(
        self, settings: Settings, ledger: Ledger, worker: Worker, clock: Callable[[], float]
    ) -> None:
        self._settings, self._ledger, self._worker, self._clock = settings, ledger, worker, clock
        self._down = _text([("ledger_up", (), 0)])
        self._last = (0.0, self._down)

    async def text(self) -> bytes:
        """Never waits long. A slow reading goes on in the background, and serves a later scrape."""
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
    counts = dict(db.execute(select(picks.c.state, func.count()).group_by(picks.c.state)).all())
    for state in PickState:
        yield "picks", (state,), counts.get(state, 0)
    # Adding 0 keeps the database on the index of states. By age, it would pass every finished pick first.
    oldest = db.scalar(select(func.min(picks.c.chosen_at + 0)).where(picks.c.state.in_(UNSENT)))
    yield "outbox_oldest_seconds", (), 0 if oldest is None else max(0, now - oldest)
    spent = spent_on(db, now)
    yield "daily_limit_traces", (), settings.daily_limit
    yield "daily_spent_traces", (), spent.traces
    yield "daily_spent_tokens", (), spent.tokens


def _quality(db: Connection, settings: Settings, now: float) -> Iterator[_Sample]:
    scope = Scope(since=now - DAY_SECONDS)
    seen = traffic(db, scope)
    # The limit on agents holds for one window, and a day has many.
    busiest = sorted(seen, key=lambda agent: (-seen[agent].received, agent))[: settings.max_agents]
    for agent in busiest:
        yield "unanswered_share", (agent,), seen[agent].unanswered_share
    for rate in rates(db, scope, {agent: seen[agent] for agent in busiest}):
        labels = (rate.agent, rate.evaluator)
        yield "pass_rate", labels, rate.pass_rate
        yield "pass_rate_low", labels, rate.low
        yield "pass_rate_high", labels, rate.high
        yield "pass_rate_samples", labels, rate.n
        yield "coverage", labels, rate.coverage
        yield "diverse_pass_rate", labels, rate.diverse_pass_rate
        yield "mean_score", (*labels, Kind.BASELINE), rate.mean_score
        yield "mean_score", (*labels, Kind.DIVERSE), rate.diverse_mean_score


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

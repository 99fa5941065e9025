"""The pipeline over traces that are all at hand, for `sample` and `backfill`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from otel_eval_forwarder.intake.pooling import Pools, Ruling
from otel_eval_forwarder.intake.tallies import tally
from otel_eval_forwarder.intake.windows import Window
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.records.v1.shortlist_pb2 import Tally
from otel_eval_forwarder.sampling.choice import choose, split_budget
from otel_eval_forwarder.sampling.sampler import Entry
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.traces.rules import rules_from
from otel_eval_forwarder.traces.stored import read_stored
from otel_eval_forwarder.traces.summary import Summary

_BATCH = 512


@dataclass(frozen=True)
class Sampled:
    summary: Summary
    ruling: Ruling
    decision: Decision | None
    """Only a candidate has one."""

    @property
    def chosen(self) -> str | None:
        return (self.decision.kind or None) if self.decision else None


@dataclass(frozen=True)
class SampledWindow:
    """One agent's window. Its picks come first, in the order in which they were made."""

    agent: str
    window: Window
    tallies: list[Tally]
    traces: list[Sampled]


def sample(
    bundles: Mapping[bytes, bytes],
    settings: Settings,
    *,
    window_seconds: int | None = None,
    advance: Callable[[int], None] = lambda _: None,
) -> Iterator[SampledWindow]:
    """Sample packed bundles, by trace ID. A trace belongs to the window of its end time, if windows are
    given. `advance` is told how many more traces have been read."""
    pools = Pools(settings)
    memories: defaultdict[str, bytes] = defaultdict(bytes)
    rules = rules_from(settings)
    summaries: dict[bytes, Summary] = {}
    for trace_id, packed in bundles.items():
        summaries[trace_id] = read_stored(trace_id, packed, rules)
        advance(1)
    for trace_ids, window in _windows(summaries, window_seconds):
        ruled: defaultdict[Ruling, list[bytes]] = defaultdict(list)
        for start in range(0, len(trace_ids), _BATCH):
            batch = trace_ids[start : start + _BATCH]
            for ruling, some in pools.take(Entry(summaries[t], len(bundles[t])) for t in batch).ruled.items():
                ruled[ruling] += some
        rulings = {trace_id: ruling for ruling, some in ruled.items() for trace_id in some}
        by_agent: defaultdict[str, list[bytes]] = defaultdict(list)
        for trace_id in trace_ids:
            by_agent[rulings[trace_id].agent].append(trace_id)
        ends = [int(summaries[t].ended_at) for t in trace_ids]
        for agent, tallies in sorted(tally(ruled).items()):
            choice = choose(
                [pools.sampler.drain(agent)],
                memories[agent],
                split_budget(settings.budget_for(agent), settings.baseline_share),
                seed=settings.seed,
                min_distance=settings.min_distance,
            )
            memories[agent] = choice.memory
            decisions = {decision.turn_id: decision for decision in choice.decisions}
            picks = [decision.turn_id for decision in choice.decisions if decision.kind]
            traces = [
                Sampled(summaries[t], rulings[t], decisions.get(t))
                for t in dict.fromkeys(picks + by_agent[agent])
            ]
            yield SampledWindow(agent, window or Window(min(ends), max(ends) + 1), tallies, traces)
        pools.agents.clear()


def _windows(
    summaries: Mapping[bytes, Summary], seconds: int | None
) -> list[tuple[list[bytes], Window | None]]:
    if seconds is None:
        return [(list(summaries), None)]
    windows: defaultdict[Window, list[bytes]] = defaultdict(list)
    for trace_id, summary in summaries.items():
        windows[Window.at(summary.ended_at, seconds)].append(trace_id)
    return [(windows[window], window) for window in sorted(windows)]

"""The pipeline over turns that are all at hand, for `sample` and `backfill`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from otel_eval_forwarder.intake.pools import Pools
from otel_eval_forwarder.intake.tallies import Disposition, count_turns
from otel_eval_forwarder.ledger.learning import REFERENCE_TURNS
from otel_eval_forwarder.model.outcomes import VALID
from otel_eval_forwarder.model.windows import Window
from otel_eval_forwarder.otlp.bundles import pack, unpack
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Decision, ReferenceSample
from otel_eval_forwarder.records.v1.shortlist_pb2 import LabelCount, Tally
from otel_eval_forwarder.sampling.choice import Quota, split_budget
from otel_eval_forwarder.sampling.learner import MOST_LABELLED, Labelled, Screen
from otel_eval_forwarder.sampling.pool import Entry
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.selection.budget import held_back
from otel_eval_forwarder.selection.learning import Experience, select
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.turns.agents import split_version
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.summary import Rules, Summary

_BATCH = 512

Turns = dict[bytes, tuple[Summary, bytes]]
"""By turn ID, each with its packed bundle."""


@dataclass(frozen=True)
class Sampled:
    summary: Summary
    disposition: Disposition
    decision: Decision | None
    """Only a candidate has one."""
    copy_of: bytes | None
    """The pick of its window that it repeats exactly."""

    @property
    def chosen(self) -> str | None:
        return (self.decision.kind or None) if self.decision else None


@dataclass(frozen=True)
class SampledWindow:
    """One agent's window. Its picks come first, in the order in which they were made."""

    agent: str
    window: Window
    tallies: list[Tally]
    turns: list[Sampled]
    picked: Sequence[Candidate]
    reference: ReferenceSample
    labels: list[LabelCount]

    @property
    def picks(self) -> list[Sampled]:
        return self.turns[: len(self.picked)]


def read(bundles: Mapping[bytes, bytes], rules: Rules, advance: Callable[[int], None]) -> Turns:
    """The turns of packed traces. `advance` is told how many more traces have been read."""
    turns = {}
    for trace_id, packed in bundles.items():
        whole = unpack(packed)
        for turn in read_turns(trace_id, whole, rules):
            own = turn.bundle()
            turns[turn.summary.turn_id] = turn.summary, packed if own is whole else pack(own)
        advance(1)
    return turns


class OfflineSampler:
    """Does what `serve` does, window by window, with memory in place of its stores."""

    def __init__(self, turns: Turns, settings: Settings) -> None:
        self._turns, self._settings, self._pools = turns, settings, Pools(settings)
        self._memories: dict[str, bytes] = {}
        self._labelled: defaultdict[str, list[Labelled]] = defaultdict(list)
        self._traffic: defaultdict[str, list[Candidate]] = defaultdict(list)
        self._taught: set[str] = set()

    def windows(self, seconds: int | None = None) -> Iterator[list[SampledWindow]]:
        """Each window's agents. A turn belongs to the window of its end time, or all to one."""
        by_window: defaultdict[int, list[Summary]] = defaultdict(list)
        for summary, _ in self._turns.values():
            by_window[Window.at(summary.ended_at, seconds).start if seconds else 0].append(summary)
        for start, summaries in sorted(by_window.items()):
            ends = [int(summary.ended_at) for summary in summaries]
            window = Window.at(start, seconds) if seconds else Window(min(ends), max(ends) + 1)
            screens = {family: Screen(self._labelled[family]) for family in self._taught}
            self._pools.sampler.models = {**self._pools.sampler.models, **screens}
            self._taught.clear()
            yield self._sample(window, summaries)

    def learn(self, sampled: SampledWindow, failed: Mapping[bytes, Mapping[str, bool]]) -> None:
        """Whether each evaluator failed each turn. Only the picks' verdicts are looked at."""
        family = split_version(sampled.agent)[0]
        judged = [(pick, failed[pick.turn_id]) for pick in sampled.picked if failed.get(pick.turn_id)]
        if new := [Labelled(pick, sum(by.values()) / len(by)) for pick, by in judged]:
            self._labelled[family] = (new + self._labelled[family])[:MOST_LABELLED]
            self._taught.add(family)

    def _sample(self, window: Window, summaries: Sequence[Summary]) -> list[SampledWindow]:
        settings, originals = self._settings, dict[bytes, bytes]()
        by_agent: defaultdict[str, dict[bytes, Disposition]] = defaultdict(dict)
        for some in chunks(summaries, _BATCH):
            pooled = self._pools.take(Entry(one, len(self._turns[one.turn_id][1])) for one in some)
            originals |= pooled.originals
            found = {turn_id: one for one, turn_ids in pooled.dispositions.items() for turn_id in turn_ids}
            for summary in some:
                by_agent[found[summary.turn_id].agent][summary.turn_id] = found[summary.turn_id]
        valid = Counter(d.agent for own in by_agent.values() for d in own.values() if d.outcome in VALID)
        one_offs = held_back(valid, self._memories, {}, settings)
        sampled = [
            self._select(agent, window, dispositions, originals, one_off=agent in one_offs)
            for agent, dispositions in sorted(by_agent.items())
        ]
        self._pools.end_selection()
        return sampled

    def _select(
        self,
        agent: str,
        window: Window,
        dispositions: Mapping[bytes, Disposition],
        originals: Mapping[bytes, bytes],
        *,
        one_off: bool,
    ) -> SampledWindow:
        settings, labelled = self._settings, self._labelled[split_version(agent)[0]]
        choice = select(
            settings,
            [self._pools.sampler.drain(agent)],
            Experience(self._memories.get(agent, b""), labelled, self._traffic[agent]),
            Quota(0, 0) if one_off else split_budget(settings.budget_for(agent), settings.baseline_share),
            cut_by=Reason.ONE_OFF if one_off else None,
        )
        self._memories[agent] = choice.memory
        self._traffic[agent] = [*choice.reference.turns, *self._traffic[agent]][:REFERENCE_TURNS]
        decisions = {decision.turn_id: decision for decision in choice.decisions}
        picks = dict.fromkeys(pick.turn_id for pick in choice.picked)
        picked_copy = {originals.get(pick, pick): pick for pick in picks}
        turns = [
            Sampled(
                self._turns[t][0],
                dispositions[t],
                decisions.get(t),
                None if t in picks else picked_copy.get(originals.get(t, t)),
            )
            for t in {**picks, **dispositions}
        ]
        tallies, labels = count_turns((d, self._turns[t][0]) for t, d in dispositions.items())
        return SampledWindow(agent, window, tallies, turns, choice.picked, choice.reference, labels)

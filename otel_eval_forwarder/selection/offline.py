"""Selection over turns that are all at hand, for `sample` and `backfill`, on a ledger in memory."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from otel_eval_forwarder.intake.pools import Pools
from otel_eval_forwarder.intake.tallies import Disposition, count_turns
from otel_eval_forwarder.ledger.criteria import use_criteria
from otel_eval_forwarder.ledger.database import MemoryLedger
from otel_eval_forwarder.ledger.judgements import Judgement
from otel_eval_forwarder.ledger.learning import record_choice, sampler_key
from otel_eval_forwarder.ledger.scores import store_scores
from otel_eval_forwarder.ledger.selections import SERVE, Pick, Selection, record_selection, seen_before
from otel_eval_forwarder.model.criteria import Criteria, Level
from otel_eval_forwarder.model.outcomes import VALID
from otel_eval_forwarder.model.windows import Window
from otel_eval_forwarder.otlp.bundles import pack, unpack
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.records.v1.shortlist_pb2 import LabelCount, Tally
from otel_eval_forwarder.sampling.choice import Quota, split_budget
from otel_eval_forwarder.sampling.pool import Entry
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.selection.budget import held_back
from otel_eval_forwarder.selection.learning import Trainer, experience, select
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.turns.agents import split_version
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.summary import Rules, Summary

_BATCH = 512

Turns = dict[bytes, tuple[Summary, bytes]]
"""By turn ID, each with its packed bundle."""
Scores = Mapping[bytes, Sequence[tuple[Criteria, Judgement]]]
"""By turn ID."""


@dataclass(frozen=True)
class Sampled:
    summary: Summary
    disposition: Disposition
    decision: Decision | None
    """None for a turn that was no candidate."""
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
    labels: list[LabelCount]

    @cached_property
    def picks(self) -> list[Sampled]:
        return [turn for turn in self.turns if turn.chosen]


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
    """Does what `serve` does, window by window. Its `ledger` holds the picks, for results to be read from."""

    def __init__(self, turns: Turns, settings: Settings, level: Level = Level.TURN) -> None:
        self.ledger, self._level = MemoryLedger(), level
        self._turns, self._settings, self._pools = turns, settings, Pools(settings)
        self._trainer = Trainer(settings, self.ledger)
        self._criteria: defaultdict[str, dict[str, Criteria]] = defaultdict(dict)

    def windows(self, seconds: int | None = None) -> Iterator[list[SampledWindow]]:
        """Each window's agents. A turn belongs to the window of its end time, or all to one."""
        by_window: defaultdict[int, list[Summary]] = defaultdict(list)
        for summary, _ in self._turns.values():
            by_window[Window.at(summary.ended_at, seconds).start if seconds else 0].append(summary)
        for start, summaries in sorted(by_window.items()):
            ends = [int(summary.ended_at) for summary in summaries]
            window = Window.at(start, seconds) if seconds else Window(min(ends), max(ends) + 1)
            self._pools.sampler.models = self._trainer.train()
            yield self._sample(window, summaries)

    def learn(self, sampled: SampledWindow, scores: Scores) -> None:
        """Store the scores of a window's picks. An evaluator's latest criteria are the current ones."""
        turn_ids = [pick.summary.turn_id for pick in sampled.picks]
        rows = [(turn_id.hex(), *score) for turn_id in turn_ids for score in scores.get(turn_id, ())]
        current = self._criteria[split_version(sampled.agent)[0]]
        current.update((criteria.evaluator, criteria) for _, criteria, _ in rows)
        with self.ledger.write() as db:
            use_criteria(db, sampled.agent, current.values(), sampled.window.end, self._level)
            store_scores(db, rows, sampled.window.end)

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
        with self.ledger.read() as db:
            one_offs = held_back(valid, seen_before(db, window, list(valid)), {}, settings)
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
        settings, key = self._settings, sampler_key(agent, self._level)
        with self.ledger.read() as db:
            past = experience(db, key)
        choice = select(
            settings,
            [self._pools.sampler.drain(agent)],
            past,
            Quota(0, 0) if one_off else split_budget(settings.budget_for(agent), settings.baseline_share),
            cut_by=Reason.ONE_OFF if one_off else None,
            signs={t: signs for t in dispositions if (signs := self._turns[t][0].signs)},
        )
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
        made = [Pick(decisions[turn_id], *self._turns[turn_id]) for turn_id in picks]
        selection = Selection(
            agent, SERVE, window, tallies, [], made, closes_window=True, labels=labels, level=self._level
        )
        with self.ledger.write() as db:
            selection_id = record_selection(db, selection, now=window.end, dry_run=False, replica="")
            record_choice(db, key, selection_id, choice, window.end)
        return SampledWindow(agent, window, tallies, turns, labels)

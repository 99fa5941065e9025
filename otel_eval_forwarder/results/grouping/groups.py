"""The kinds of request that fail clearly more often than an agent's others, and whether they still do."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from otel_eval_forwarder.results.grouping.inputs import Judged, Known, TrafficSample
from otel_eval_forwarder.results.grouping.search import LEAST_FAILURES, Verdicts, new_groups
from otel_eval_forwarder.results.grouping.similarity import Profile, distinctive, similarities
from otel_eval_forwarder.sampling.rows import Flags, Floats, Indices

MOST_JUDGED, MOST_TRAFFIC = 1000, 2048  # The newest. They bound the work for one agent.
_HALFWAY = 0.5  # A turn is of a kind if it is more like the kind's failures than like any turn.
# The evidence that opens or closes a group. Four passes close one that always failed.
_SWITCH = math.log(1000)


@dataclass(frozen=True, kw_only=True)
class FailureGroup:
    id: str | None
    """That of the known group which it continues."""
    evaluator: str
    is_open: bool
    turns: Sequence[Judged]
    """The judged turns of its kind since it began, oldest first."""
    spared: Sequence[Judged]
    """Those from before it began, and those of versions that pass it."""
    typical: Sequence[Judged]
    """Its failures, the most typical first."""
    request_words: Mapping[int, float]
    """How far each word, by its hash, sets its failures apart. The most distinctive comes first."""
    answer_words: Mapping[int, float]
    others_failure_rate: float
    traffic_share: float


def find_groups(
    judged: Sequence[Judged], traffic: Sequence[TrafficSample], known: Sequence[Known] = ()
) -> list[FailureGroup]:
    """For one agent, over its versions. A known group that the verdicts no longer support is left out."""
    judged = sorted(judged, key=lambda turn: (turn.at, turn.turn_id))[-MOST_JUDGED:]
    evaluators = sorted({name for turn in judged for name, failed in turn.failed.items() if failed})
    if not evaluators:
        return []
    agent = _Agent(judged, newest(traffic))
    return [group for name in evaluators for group in agent.groups(name, known)]


def newest(traffic: Sequence[TrafficSample]) -> list[TrafficSample]:
    kept, turns = [], 0
    for sample in sorted(traffic, key=lambda sample: -sample.end):
        if sample.turns and turns < MOST_TRAFFIC:
            kept.append(sample)
            turns += len(sample.turns)
    return kept


class _Agent:
    def __init__(self, judged: Sequence[Judged], traffic: Sequence[TrafficSample]) -> None:
        self._judged = judged
        self._versions = np.unique([turn.version for turn in judged], return_inverse=True)[1]
        self._all = [
            *(turn.candidate for turn in judged),
            *(turn for sample in traffic for turn in sample.turns),
        ]
        self._similar = similarities(self._all, len(judged))
        sizes = [len(sample.turns) for sample in traffic]
        self._weights = np.repeat([sample.valid / len(sample.turns) for sample in traffic], sizes)
        self._ends = np.repeat([sample.end for sample in traffic], sizes)

    def groups(self, evaluator: str, known: Sequence[Known]) -> list[FailureGroup]:
        verdicts = Verdicts(
            np.array([evaluator in turn.failed for turn in self._judged]),
            np.array([turn.failed.get(evaluator, False) for turn in self._judged]),
            np.array([turn.suspected for turn in self._judged]),
        )
        free, found = verdicts.judged.copy(), []

        def describe(known_id: str | None, examples: Indices) -> None:
            if free[examples].sum() < max(2, len(examples) / 2):  # Mostly part of a group already found.
                return
            examples = examples[free[examples]]
            profile = self._similar.turns.profile(examples)
            boundary = _boundary(
                profile.judged[free], verdicts.failed[free], examples[0] <= np.flatnonzero(free)
            )
            members = free & (profile.judged >= boundary)
            if group := self._group(known_id, evaluator, verdicts, members, profile, boundary):
                found.append(group)
                free[members] = False

        for one in known:
            if one.evaluator == evaluator:
                describe(
                    one.id, np.flatnonzero(verdicts.failed & [t.turn_id in one.failing for t in self._judged])
                )
        for examples in new_groups(self._similar.turns, verdicts, free):
            describe(None, np.sort(examples))
        return found

    def _group(
        self,
        known_id: str | None,
        evaluator: str,
        verdicts: Verdicts,
        members: Flags,
        profile: Profile,
        boundary: float,
    ) -> FailureGroup | None:
        failed = verdicts.failed
        usual = float(verdicts.rates(~members & ~verdicts.suspected)[0])
        exposed = np.flatnonzero(members & self._exposed(members, failed))
        start, is_open = _episode(failed[exposed], usual)
        if start is None:
            return None
        turns = exposed[start:]
        failures = turns[failed[turns]]
        if not known_id and len(failures) < LEAST_FAILURES:
            return None
        spared = members | (verdicts.judged & self._same_requests_answered_otherwise(failures, members))
        spared[turns] = False
        failing = [self._judged[place].candidate for place in failures]
        unlike = list(compress(self._all, np.r_[profile.judged, profile.traffic] < boundary))
        others = verdicts.judged & ~members
        return FailureGroup(
            id=known_id,
            evaluator=evaluator,
            is_open=is_open,
            turns=self._turns(turns),
            spared=self._turns(np.flatnonzero(spared)),
            typical=self._turns(failures[np.argsort(-profile.judged[failures], kind="stable")]),
            request_words=distinctive([turn.words for turn in failing], [turn.words for turn in unlike]),
            answer_words=distinctive([turn.answer for turn in failing], [turn.answer for turn in unlike]),
            others_failure_rate=float(failed[others].sum() / max(1, others.sum())),
            traffic_share=self._share(profile.traffic >= boundary, self._judged[failures[0]].at),
        )

    def _exposed(self, members: Flags, failed: Flags) -> Flags:
        """All turns but those of versions that pass this kind while one that fails it still runs."""
        size = self._versions.max() + 1
        fails, seen = (
            np.bincount(self._versions[some], minlength=size) for some in (members & failed, members)
        )
        failing = ((fails > 0) & (fails * seen.sum() >= seen * fails.sum() / 2))[self._versions]
        exposed: Flags = failing | (np.arange(len(failing)) > np.flatnonzero(failing).max(initial=-1))
        return exposed

    def _same_requests_answered_otherwise(self, failures: Indices, members: Flags) -> Flags:
        """The turns of other versions that ask the same, where those versions never answer this way."""
        other = ~np.isin(self._versions, self._versions[members])
        if not other.any() or len(failures) < 2:
            return np.zeros_like(members)
        return other & (self._similar.requests.profile(failures).judged >= _HALFWAY)

    def _share(self, alike: Flags, since: float) -> float:
        """Of the traffic since it began, as its answers may have been other ones before."""
        recent = self._ends >= min(since, self._ends.max(initial=0))
        # Its failures show that it is there, even if the sample has none.
        seen = max(self._weights[recent & alike].sum(), self._weights[recent].min(initial=np.inf) / 2)
        return float(seen / self._weights[recent].sum()) if recent.any() else 0.0

    def _turns(self, places: Indices) -> list[Judged]:
        return [self._judged[place] for place in places]


def _boundary(likeness: Floats, failed: Flags, since: Flags) -> float:
    """Halfway, or nearer where a neighbouring kind passes."""
    near = since & (likeness >= _HALFWAY)
    order = np.argsort(-likeness[near])
    steps, outcomes = likeness[near][order], failed[near][order]
    if not outcomes.any():
        return _HALFWAY
    last = int(np.cumsum(np.where(outcomes, 1, -outcomes.mean() / 2)).argmax())
    return float(steps[last] + steps[last + 1]) / 2 if last + 1 < len(steps) else _HALFWAY


def _episode(failed: Flags, usual: float) -> tuple[int | None, bool]:
    """Where the latest stretch of failing began, and whether it goes on. Two CUSUM tests take turns."""
    # The verdicts that follow a failure. Unlike the mean of all, theirs is not lowered by a mended stretch.
    again = failed[1:][failed[:-1]][: max(0, failed.sum() - 1)]
    rate = max((again.sum() + 1) / (len(again) + 2), (1 + usual) / 2)
    fail, passing = math.log(rate / usual), math.log((1 - rate) / (1 - usual))
    steps = [fail if one else passing for one in failed]
    began, is_open, total, since = None, False, 0.0, 0
    for place, step in enumerate(steps):
        total += -step if is_open else step
        if total <= 0:
            total, since = 0.0, place + 1
        elif total >= _SWITCH:
            began = began if is_open else since
            is_open, total, since = not is_open, 0.0, place + 1
    return began, is_open

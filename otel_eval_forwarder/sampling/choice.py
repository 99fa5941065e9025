"""The choice among the candidates of one or many replicas."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Decision, PoolSnapshot
from otel_eval_forwarder.sampling.bottom_k import NO_LIMIT, lowest, number
from otel_eval_forwarder.sampling.memory import recall, remember
from otel_eval_forwarder.sampling.ranking import Ranking
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.sampling.vocabulary import Vocabulary


@dataclass(frozen=True)
class Quota:
    baseline: int
    diverse: int

    @property
    def total(self) -> int:
        return self.baseline + self.diverse

    def within(self, most: int) -> "Quota":
        """Diverse picks are cut first."""
        baseline = min(self.baseline, most)
        return Quota(baseline, min(self.diverse, most - baseline))


@dataclass(frozen=True)
class Choice:
    decisions: Sequence[Decision]
    """One for each distinct candidate. The picks come first, in the order in which they were made."""
    memory: bytes


def split_budget(budget: int, baseline_share: float) -> Quota:
    baseline = min(budget, max(1, int(budget * baseline_share + 0.5))) if baseline_share else 0
    return Quota(baseline, budget - baseline)


def choose(
    shortlists: Sequence[PoolSnapshot],
    memory: bytes,
    quota: Quota,
    *,
    seed: int,
    exclude: Container[bytes] = (),
    min_distance: float = 0.0,
    earlier: int = 0,
    limited: bool = False,
) -> Choice:
    """`memory` is that of the agent's last choice, or empty. The order of the shortlists does not matter.

    `earlier` is how many picks the same window has already had, and `limited` whether the daily limit cut
    the quota.
    """
    offered = [candidate for shortlist in shortlists for candidate in shortlist.candidates]
    # In the order of the draw the baseline comes first, and ties fall at random.
    everyone = lowest(offered, len(offered), seed)
    candidates = [c for c in everyone if c.turn_id not in exclude]
    excluded = [
        Decision(turn_id=c.turn_id, reason=Reason.ALREADY_PICKED) for c in everyone if c.turn_id in exclude
    ]
    if not candidates:
        return Choice(excluded, memory)

    vocabulary = Vocabulary([shortlist.learned for shortlist in shortlists])
    remembered = recall(memory)
    ranking = Ranking(candidates, vocabulary, _reference(shortlists, seed), remembered)
    picked = {old.pick.fingerprint for old in remembered[:earlier]}
    ranking.rule_out(picked)
    picks: dict[int, Decision] = {}
    # Past this number, candidates are there for being unusual, and would bias the baseline.
    complete_to = min(s.complete_to if s.HasField("complete_to") else NO_LIMIT for s in shortlists)
    for index, candidate in enumerate(candidates[: quota.baseline]):
        if number(candidate.turn_id, seed) <= complete_to:
            picks[index] = _decision(ranking, index, Reason.BASELINE, "baseline")
            ranking.take(index)
    for index, reason in ranking.farthest(quota.total - len(picks), min_distance):
        picks[index] = _decision(ranking, index, reason, "diverse")

    if picks:
        valid = sum(shortlist.learned.valid for shortlist in shortlists)
        for decision, share in zip(picks.values(), ranking.shares(list(picks)), strict=True):
            decision.stands_for = 1 + share * max(0, valid - len(picks))
    picked.update(candidates[index].fingerprint for index in picks)
    otherwise = Reason.DAILY_LIMIT if limited else Reason.BUDGET_SPENT if picks else Reason.NO_BUDGET
    left = [
        _decision(
            ranking,
            index,
            _why_left(ranking, index, candidate.fingerprint in picked, min_distance) or otherwise,
        )
        for index, candidate in enumerate(candidates)
        if index not in picks
    ]
    return Choice([*picks.values(), *left, *excluded], remember(memory, [candidates[i] for i in picks]))


def _reference(shortlists: Sequence[PoolSnapshot], seed: int) -> list[Candidate]:
    """A uniform sample of the fleet's traffic: it can be no larger than the busiest replica's."""
    busiest = max((s.learned for s in shortlists), key=lambda one: (one.valid, len(one.reference)))
    return lowest((w for s in shortlists for w in s.learned.reference), len(busiest.reference), seed)


def _decision(ranking: Ranking, index: int, reason: Reason, kind: str = "") -> Decision:
    return Decision(
        turn_id=ranking.turns[index].turn_id,
        kind=kind,
        reason=reason,
        distance=ranking.distance(index),
        nearest=ranking.nearest(index),
        junk=bool(ranking.flags.junk[index]),
    )


def _why_left(ranking: Ranking, index: int, duplicate: bool, min_distance: float) -> Reason | None:
    if duplicate:
        return Reason.DUPLICATE
    if ranking.flags.junk[index]:
        return Reason.JUNK
    distance = ranking.distance(index)
    return Reason.TOO_NEAR if distance is not None and distance < min_distance else None

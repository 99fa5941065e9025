"""Spends one window's budget on the candidates of one or many replicas: baseline, suspects, farthest-first.

The baseline is a bottom-k sample. Each turn draws a number, a keyed hash of its ID, and the lowest win. Every
replica gives a turn the same number, so a fleet's lowest are among each replica's lowest, however uneven
their traffic is.

The baseline can grow into places that farthest-first gives up. It is then the longest start of the draw that
the budget pays for, and a drawn turn that was picked anyway costs nothing. Its mean stays unbiased, because
that rule depends on which turns are in the start and not on their order.
"""

import heapq
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from xxhash import xxh3_64_intdigest, xxh64_digest

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Decision, PoolSnapshot, ReferenceSample
from otel_eval_forwarder.sampling.aggregation import aggregate, chunks
from otel_eval_forwarder.sampling.farthest_first import Ranking, recall, remember
from otel_eval_forwarder.sampling.learner import Labelled
from otel_eval_forwarder.sampling.reasons import Feature, Reason
from otel_eval_forwarder.sampling.suspects import Suspects
from otel_eval_forwarder.sampling.vocabulary import Vocabulary
from otel_eval_forwarder.turns.summary import Summary

NO_LIMIT = 2**64 - 1


def draw(turn_id: bytes, seed: int) -> int:
    # One pass of a fast hash leaves a pattern in the numbers of IDs that count up.
    return xxh3_64_intdigest(xxh64_digest(turn_id, seed))


def drawn_number(candidate: Candidate, seed: int) -> int:
    """A candidate keeps the number that it drew, so a change of seed leaves the sample uniform."""
    return candidate.drawn or draw(candidate.turn_id, seed)


def lowest(candidates: Iterable[Candidate], seed: int) -> list[Candidate]:
    """The candidates in the order of the draw, each turn once."""
    return sorted({c.turn_id: c for c in candidates}.values(), key=lambda c: drawn_number(c, seed))


class BottomK:
    """The `size` candidates that were entered with the lowest numbers."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.members: dict[bytes, Candidate] = {}
        self.limit = NO_LIMIT if size else -1
        """Every turn entered with a number up to this one is a member."""
        self._highest_first: list[tuple[int, bytes]] = []

    def enter(self, drawn: int, candidate: Candidate) -> list[bytes]:
        """Returns the IDs of the members that lose their place."""
        if drawn <= self.limit and candidate.turn_id not in self.members:
            self.members[candidate.turn_id] = candidate
            heapq.heappush(self._highest_first, (-drawn, candidate.turn_id))
        return self.resize(self.size)

    def resize(self, size: int) -> list[bytes]:
        self.size = size
        losers = []
        while len(self.members) > size:
            negated, turn_id = heapq.heappop(self._highest_first)
            self.limit = -negated - 1
            del self.members[turn_id]
            losers.append(turn_id)
        return losers

    def remove(self, turn_id: bytes) -> None:
        if self.members.pop(turn_id, None) is not None:
            self._highest_first = sorted(entry for entry in self._highest_first if entry[1] != turn_id)


@dataclass(frozen=True)
class Quota:
    baseline: int
    diverse: int

    @property
    def total(self) -> int:
        return self.baseline + self.diverse

    def suspects(self, share: float) -> int:
        """The most of the diverse picks that may go to suspects."""
        return min(self.diverse, int(round(self.total * share, 6)))

    def within(self, most: int) -> "Quota":
        """This quota cut to `most` picks. Diverse picks are cut first."""
        baseline = min(self.baseline, most)
        return Quota(baseline, min(self.diverse, most - baseline))


@dataclass(frozen=True)
class Choice:
    decisions: Sequence[Decision]
    """A decision for each candidate. The picks come first, in the order in which they were made."""
    memory: bytes
    picked: Sequence[Candidate]
    reference: ReferenceSample


class _Picks(dict[int, Decision]):
    """The picks so far, by their places among the ranking's candidates."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking

    def draw(self, order: range, places: int) -> None:
        """Add to the baseline. A drawn turn that is a pick already joins it, and takes no place."""
        limit = len(self) + places
        for index in order if places else ():
            if index in self:
                self[index].kind, self[index].reason = "baseline", Reason.BASELINE
                self[index].ClearField("suspicion")
            elif len(self) < limit:
                self[index] = _decision(self._ranking, index, Reason.BASELINE, "baseline")
                self._ranking.take(index)
            else:
                break

    def take_flagged(self, signs: Mapping[bytes, Sequence[str]], places: int) -> None:
        """Add candidates that show signs of trouble. The signs take turns, so that none is crowded out."""
        ranking, limit = self._ranking, len(self) + places
        candidates = ranking.turns[: len(ranking.available)]
        flagged = {index: own for index, turn in enumerate(candidates) if (own := signs.get(turn.turn_id))}
        most_first = sorted(flagged, key=lambda index: -len(flagged[index]))
        queues = ([index for index in most_first if sign in flagged[index]] for sign in reversed(Feature))
        for index in chain.from_iterable(zip_longest(*queues)):
            if index is not None and len(self) < limit and ranking.available[index]:
                self[index] = _decision(ranking, index, Reason.SUSPECT, "diverse")
                self[index].suspicion.causes.extend(flagged[index])
                ranking.take(index)

    def spread(self, places: int, *, only_new: bool = False) -> None:
        for index, reason in self._ranking.farthest(places, only_new=only_new):
            self[index] = _decision(self._ranking, index, reason, "diverse")


def split_budget(budget: int, baseline_share: float) -> Quota:
    baseline = min(budget, max(1, int(budget * baseline_share + 0.5))) if baseline_share else 0
    return Quota(baseline, budget - baseline)


def choose(
    shortlists: Sequence[PoolSnapshot],
    memory: bytes,
    quota: Quota,
    *,
    seed: int,
    suspect_share: float = 0.0,
    labelled: Sequence[Labelled] = (),
    traffic: Sequence[Candidate] = (),
    exclude: Container[bytes] = (),
    requested: Collection[bytes] = (),
    min_distance: float = 0.0,
    undecided: bool = False,
    earlier: int = 0,
    cut_by: Reason | None = None,
    signs: Mapping[bytes, Sequence[str]] | None = None,
) -> Choice:
    """`memory` is that of the agent's last choice, or empty. The order of the shortlists does not matter.

    `labelled` are the agent's judged turns, newest first, and `traffic` is a sample of its earlier turns.
    `requested` turns are bought already, so only the baseline may draw them. `undecided` says that a
    comparison of versions waits for more of the baseline. `earlier` is how many picks the same window has
    had, and `cut_by` is the limit that made the quota smaller than the budget. `signs` are the plain
    signs of trouble that some conversations show.
    """
    # In the order of the draw the baseline comes first, and ties fall at random.
    everyone = lowest((candidate for shortlist in shortlists for candidate in shortlist.candidates), seed)
    candidates = [candidate for candidate in everyone if candidate.turn_id not in exclude]
    # Past this number, candidates are there for being unusual, and would bias the baseline.
    complete_to = min((s.complete_to for s in shortlists if s.HasField("complete_to")), default=NO_LIMIT)
    drawable = sum(drawn_number(c, seed) <= complete_to for c in candidates) if quota.baseline else 0
    drawn = min(drawable, quota.baseline)
    excluded = [
        Decision(turn_id=c.turn_id, reason=Reason.ALREADY_PICKED) for c in everyone if c.turn_id in exclude
    ]
    reference = _reference(shortlists, seed)
    if not candidates:
        return Choice(excluded, memory, [], reference)

    vocabulary = Vocabulary([shortlist.learned for shortlist in shortlists])
    remembered = recall(memory)
    ranking = Ranking(candidates, vocabulary, reference.turns, remembered, min_distance)
    picked = {old.pick.fingerprint for old in remembered[:earlier]}
    picked |= {candidate.fingerprint for candidate in candidates if candidate.turn_id in requested}
    ranking.rule_out(picked)
    picks = _Picks(ranking)
    picks.draw(range(drawn), drawn)
    if signs and suspect_share:
        picks.take_flagged(signs, quota.diverse - quota.diverse // 4)
    most = min(quota.suspects(suspect_share), quota.diverse - (len(picks) - drawn))
    if most and ranking.available.any():
        suspects = Suspects(candidates, labelled, [*reference.turns, *traffic])
        for index, suspicion in suspects.likeliest(most, drawn, ranking.available, ranking.repeats):
            picks[index] = _decision(ranking, index, Reason.SUSPECT, "diverse")
            picks[index].suspicion.CopyFrom(suspicion)
            ranking.take(index)

    # Near copies keep their places where the budget covers every distinct turn. A least distance saves them.
    crowded = len({c.fingerprint for c in candidates}) > quota.total and not min_distance
    places = quota.total - len(picks)
    given_up = places // 2 if undecided else 0
    picks.spread(places - given_up, only_new=crowded and drawable > drawn)
    picks.draw(range(drawn, drawable), quota.total - len(picks) if crowded else given_up)
    picks.spread(quota.total - len(picks))

    if picks:
        for decision, share in zip(picks.values(), ranking.shares(list(picks)), strict=True):
            decision.stands_for = 1 + share * max(0, reference.valid - len(picks))
    chosen = [candidates[index] for index in picks]
    picked.update(candidate.fingerprint for candidate in chosen)
    otherwise = cut_by or (Reason.BUDGET_SPENT if picks else Reason.NO_BUDGET)
    left = [
        _decision(ranking, index, _why_left(ranking, index, picked, min_distance) or otherwise)
        if candidate.turn_id not in requested
        else Decision(turn_id=candidate.turn_id, reason=Reason.ALREADY_PICKED)
        for index, candidate in enumerate(candidates)
        if index not in picks
    ]
    return Choice([*picks.values(), *left, *excluded], remember(memory, chosen), chosen, reference)


def most_diverse(turns: Sequence[Summary], count: int) -> list[int]:
    """The places in `turns` of the `count` that differ most, best first. Exact duplicates come last."""
    vocabulary = Vocabulary()
    batches = (aggregate(turns[chunk], vocabulary) for chunk in chunks(turns))
    candidates = [one for batch in batches for one in batch.candidates(range(len(batch.summaries)))]
    if not candidates:
        return []
    order = [index for index, _ in Ranking(candidates, vocabulary).farthest(count)]
    return list(dict.fromkeys([*order, *range(len(turns))]))[:count]


def _reference(shortlists: Sequence[PoolSnapshot], seed: int) -> ReferenceSample:
    """A uniform sample of the fleet's traffic: it can be no larger than the busiest replica's."""
    learned = [shortlist.learned for shortlist in shortlists]
    _, size = max(((one.valid, len(one.reference)) for one in learned), default=(0, 0))
    turns = lowest((turn for one in learned for turn in one.reference), seed)[:size]
    return ReferenceSample(valid=sum(one.valid for one in learned), turns=turns)


def _decision(ranking: Ranking, index: int, reason: Reason, kind: str = "") -> Decision:
    return Decision(
        turn_id=ranking.turns[index].turn_id,
        kind=kind,
        reason=reason,
        distance=ranking.distance(index),
        nearest=ranking.nearest(index),
        junk=bool(ranking.flags.junk[index]),
    )


def _why_left(ranking: Ranking, index: int, picked: Container[int], min_distance: float) -> Reason | None:
    if ranking.turns[index].fingerprint in picked:
        return Reason.DUPLICATE
    if ranking.flags.junk[index]:
        return Reason.JUNK
    distance = ranking.distance(index)
    return Reason.TOO_NEAR if distance is not None and distance < min_distance else None

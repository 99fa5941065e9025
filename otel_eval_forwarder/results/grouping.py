"""Finds the groups of an agent's turns that fail clearly more often than its others.

A group is a *kind* of request, or the turns that share a *cause*, such as a model or a tool's error.

Kinds are proposed by clustering the judged turns on their requests, answers and tools. Each is then defined
by some example requests, its *exemplars*, so that who belongs to it never depends on the answer. Last, every
group must pass one test, in which the failures that other groups explain count for nothing.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.sparse import csr_array
from scipy.spatial.distance import squareform
from scipy.special import xlogy

from otel_eval_forwarder.model.findings import ANSWER, Cause, is_answer
from otel_eval_forwarder.model.labels import TOOL
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.hashes import Flags, Floats, HashRows, Indices, pack_hashes

LEAST_FAILURES = 4

# Evidence is the log of a likelihood ratio. These bars were set by simulation, in benchmarks/.
_PROPOSED, _FOUND = 5.0, 6.5
_FOUND_AMONG_EQUALS = 2.5  # Suspects fail more often by design, so some evidence must not rest on that.
_DATING = 2.0  # The price of saying that a group failed only for a time.
_SEVERITIES = np.array([0.5, 0.75, 0.95])[:, None]  # How much of what passes elsewhere may fail in a group.
_LEAST_OTHERS = 50  # A group is compared with the turns of its own time, and with at least so many.

_RESPONSE = 0.3  # The part of the answer and the tools in the similarity by which turns are clustered.
_LARGEST_KIND = 0.5  # Of the judged turns.
_VAGUE = 0.05  # Requests of one topic have a cosine of 0.1 to 0.8. Those with less than this are no kind.
_APART = 0.95  # Two kinds are apart if one's own pairs are more alike than mixed pairs as often as this.
_MOST_EXEMPLARS = 64
_PHRASE_WORDS = 600  # Stock phrases are sought among the commonest words only, which bounds the memory.

# These are shares of how alike a kind's own turns are.
_LEAST_MEMBER, _MOST_MEMBER = 0.4, 0.75  # A kind ends between these, where the turns leave the widest gap.
_EXEMPLAR, _RELATED = 0.75, 0.25  # A further exemplar is this alike in all, and this alike in its request.
_ANSWERED_ALIKE = 0.7  # Related requests whose answers are this alike are phrasings of one kind.
_UNRELATED = 0.1  # Requests that are less alike share no subject, whatever their answers.


class Verdicts(NamedTuple):
    """One evaluator's verdicts on an agent's judged turns, which are in the order of time."""

    judged: Flags
    failed: Flags
    suspected: Flags


@dataclass(frozen=True, eq=False)
class Group:
    members: Flags
    """Over the judged turns and then the traffic."""
    cause: Cause | None = None
    exemplars: Sequence[Candidate] = ()
    rivals: int = 1
    """How many values of its cause were tried, each of which might have failed by chance."""


@dataclass(frozen=True, eq=False)
class Outbreak:
    """A group, with the judged turns of the time in which it failed."""

    group: Group
    turns: Flags
    others: Flags


class Turns:
    """An agent's judged turns and a sample of its traffic, as vectors of IDF-weighted words."""

    def __init__(self, turns: Sequence[Candidate], causes: Sequence[Sequence[Cause]], judged: int) -> None:
        """The first `judged` are the judged turns, oldest first. `causes` has each turn's."""
        self.all, self.judged = turns, judged
        rows: defaultdict[Cause, list[int]] = defaultdict(list)
        for row, own in enumerate(causes):
            for cause in own:
                rows[cause].append(row)
        self._rows_with = dict(rows)
        self._words = _Words([turn.words + turn.follows for turn in turns])
        used = csr_array(self._words.vectors([turn.words for turn in turns]) > 0, dtype=np.float32)
        opens = np.array([not turn.follows for turn in turns], np.float32)
        self._words.weights *= _opening_shares(used, opens) / np.sqrt(_phrase_lengths(used))
        self._requests = self._request_vectors(turns)
        responses = [turn.answer + pack_hashes(turn.path.tools) for turn in turns]
        self._responses = _unit(_Words(responses).vectors(responses))

    def of_cause(self, cause: Cause) -> Group:
        members = np.zeros(len(self.all), bool)
        members[self._rows_with.get(cause, [])] = True
        return Group(members, cause)

    def causes_in(self, some: Flags) -> list[Group]:
        """The causes that enough of these judged turns have to make a finding."""
        rows = set(np.flatnonzero(some).tolist())
        shared = [cause for cause, own in self._rows_with.items() if len(rows & {*own}) >= LEAST_FAILURES]
        rivals = Counter(name for name, _ in shared)
        return [replace(self.of_cause(cause), rivals=rivals[cause[0]]) for cause in sorted(shared)]

    def of_kind(self, exemplars: Sequence[Candidate]) -> Group:
        """The turns whose requests are about as like the exemplars as those are like each other."""
        if not exemplars:
            return Group(np.zeros(len(self.all), bool))
        own = self._request_vectors(exemplars)
        centre, usual = _centre(own), _centre(self._requests)
        likeness, among = self._requests @ (centre - usual), own @ (centre - usual)
        if others := len(exemplars) - 1:
            # An exemplar is not measured against itself, or any turn would prove to be of its own kind.
            wordings = {(one.wording, one.follows) for one in exemplars}
            itself = np.flatnonzero([(turn.wording, turn.follows) in wordings for turn in self.all])
            likeness[itself] -= (1 - self._requests[itself] @ centre) / others
            among -= (1 - own @ centre) / others
        scaled = _scaled(likeness, float(np.median(among)))
        steps = np.sort(np.r_[_LEAST_MEMBER, _MOST_MEMBER, scaled.clip(_LEAST_MEMBER, _MOST_MEMBER)])
        return Group(scaled > steps[np.diff(steps).argmax()], None, exemplars)

    def kind_of(self, failures: Indices) -> Group:
        """The kind that these judged turns show. Turns much like them in every way join its exemplars."""
        distinct = self._distinct(failures)
        seeds = distinct if len(distinct) > 1 else failures
        requests = _likeness(self._requests, seeds)
        both = (1 - _RESPONSE) * requests + _RESPONSE * _likeness(self._responses, seeds)
        alike = _scaled(both, float(np.median(both[seeds]))) >= _EXEMPLAR
        alike &= requests >= _RELATED * np.median(requests[seeds])
        # An erasure takes the failures' own records, and the look-alikes then go on defining the kind.
        alike[failures] = False
        rows = [*distinct[-_MOST_EXEMPLARS // 2 :], *self._distinct(np.flatnonzero(alike))]
        return self.of_kind([_request_only(self.all[row]) for row in rows[:_MOST_EXEMPLARS]])

    def typicality(self, rows: Indices) -> Floats:
        """How like the others of these judged turns each one's request is."""
        alike: Floats = self._requests[rows] @ _centre(self._requests[rows])
        return alike

    def telling_words(self, rows: Indices) -> dict[int, float]:
        """By hash, how much each word marks the requests of these judged turns."""
        centre = _centre(self._requests[rows])
        return {int(self._words.hashes[place]): float(centre[place]) for place in centre[:-1].nonzero()[0]}

    @cached_property
    def similarities(self) -> tuple[Floats, Floats]:
        """Between all judged turns: of their requests, and of their answers and tools."""
        requests, responses = self._requests[: self.judged], self._responses[: self.judged]
        return (requests @ requests.T).toarray(), (responses @ responses.T).toarray()

    @cached_property
    def merges(self) -> list[tuple[int, int]]:
        """The steps of clustering by average linkage. The nth makes the cluster `judged + n`."""
        requests, responses = self.similarities
        distances = (1 - (1 - _RESPONSE) * requests - _RESPONSE * responses).clip(min=0)
        steps = linkage(squareform(distances, checks=False), "average")
        return [(int(left), int(right)) for left, right, *_ in steps]

    def _distinct(self, rows: Indices) -> Indices:
        """The last of these turns with each wording."""
        return np.array([*{(self.all[r].wording, self.all[r].follows): r for r in rows}.values()], np.intp)

    def _request_vectors(self, turns: Sequence[Candidate]) -> csr_array:
        """A request that says less than most is made up with the earlier ones that it follows up."""
        own = self._words.vectors([turn.words for turn in turns])
        earlier = _unit(self._words.vectors([turn.follows for turn in turns]))
        lacking = (self._usual_weight - own.power(2).sum(axis=1)).clip(min=0)
        return _unit(own + csr_array(earlier * np.sqrt(lacking, dtype=np.float32)[:, None]))

    @cached_property
    def _usual_weight(self) -> float:
        openings = [turn.words for turn in self.all if not turn.follows] or [t.follows for t in self.all]
        return float(np.median(self._words.vectors(openings or [b""]).power(2).sum(axis=1)))


def _request_only(turn: Candidate) -> Candidate:
    fields = ("turn_id", "words", "follows", "wording", "subjects")
    return Candidate(**{name: getattr(turn, name) for name in fields})


class _Words:
    """The words of some texts, each weighed by its rarity among them."""

    def __init__(self, texts: Sequence[bytes]) -> None:
        self.hashes, counts = np.unique(HashRows.unpack(texts).hashes, return_counts=True)
        # The last column is for the words that none of these texts has, which weigh nothing.
        self.weights = np.r_[np.log((len(texts) + 1) / counts).clip(min=0), 0].astype(np.float32)

    def vectors(self, texts: Sequence[bytes]) -> csr_array:
        rows = HashRows.unpack(texts)
        known = np.isin(rows.hashes, self.hashes)
        columns = np.where(known, self.hashes.searchsorted(rows.hashes), len(self.hashes))
        return csr_array((self.weights[columns], columns, rows.bounds()), (len(texts), len(self.weights)))


def _opening_shares(used: csr_array, opens: Floats) -> Floats:
    """For each word, from 0 to 1, how far it is used to open conversations. "Proceed" names no subject."""
    expected = used.sum(axis=0) * opens.sum() / max(1, len(opens))
    shares: Floats = ((opens @ used + 1) / (expected + 1)).clip(max=1)
    return shares


def _phrase_lengths(used: csr_array) -> Floats:
    """For each word, about how many nearly always come with it. A stock phrase then weighs as one word."""
    counts = used.sum(axis=0)
    common = np.argsort(-counts, kind="stable")[:_PHRASE_WORDS]
    common = common[counts[common] >= LEAST_FAILURES]
    both = (used[:, common].T @ used[:, common]).tocoo()
    words, others = common[both.row], common[both.col]
    overlaps = both.data / (counts[words] + counts[others] - both.data + 1)
    return np.bincount(words, overlaps**3, len(counts)).astype(float).clip(min=1)


def _unit(vectors: csr_array) -> csr_array:
    return csr_array(vectors * (1 / np.sqrt(vectors.power(2).sum(axis=1).clip(min=1e-9)))[:, None])


def _centre(vectors: csr_array) -> Floats:
    centre: Floats = vectors.sum(axis=0) / max(1, vectors.shape[0])
    return centre


def _likeness(vectors: csr_array, rows: Indices) -> Floats:
    """Each turn's mean similarity to these, itself left out."""
    likeness: Floats = vectors @ vectors[rows].mean(axis=0)
    likeness[rows] = (likeness[rows] * len(rows) - 1) / (len(rows) - 1)
    return likeness


def _scaled(likeness: Floats, cohesion: float) -> Floats:
    """On a scale where 0 is the likeness of any turn, and 1 is that of the kind's own."""
    usual = likeness.sum() / max(1, len(likeness))
    scaled: Floats = (likeness - usual) / (cohesion - usual if cohesion > usual + _VAGUE else np.inf)
    return scaled


def outbreaks(turns: Turns, verdicts: Verdicts) -> list[Outbreak]:
    """The groups that fail clearly more often than the other turns, or did so for a time."""
    if verdicts.failed.sum() < LEAST_FAILURES:
        return []
    kinds = _dated([turns.kind_of(failures) for failures in _clusters(turns, verdicts)], verdicts)
    causes = _dated(turns.causes_in(verdicts.failed), verdicts)
    # Of two that say the same, a kind says more than a cause, and any cause more than a shared answer.
    kinds = _clear(kinds, [], verdicts)
    told = np.any([np.zeros_like(verdicts.failed), *(one.turns for one in kinds)], axis=0)
    causes = [one for one in causes if not restates(one.group, one.turns & verdicts.failed, told)]
    causes = _clear([one for one in causes if is_clear(one, [], verdicts)], kinds, verdicts)
    return causes + _clear(kinds, [one for one in causes if not is_answer(one.group.cause)], verdicts)


def restates(group: Group, failures: Flags, told: Flags) -> bool:
    """Whether a group adds too little to those that have the `told` turns.

    A tool or an answer mostly follows from what was asked, so it is held to the same share as a kind.
    """
    follows = not group.cause or group.cause[0] in (TOOL, ANSWER)
    return share(failures, told) > (0.6 if follows else 0.9)


def share(some: Flags, within: Flags) -> float:
    return float((some & within).sum() / max(1, some.sum()))


def _dated(groups: Sequence[Group], verdicts: Verdicts) -> list[Outbreak]:
    return [one for group in groups if (one := outbreak(group, verdicts))]


def _clear(tried: Sequence[Outbreak], given: Sequence[Outbreak], verdicts: Verdicts) -> list[Outbreak]:
    """Drop the weakest, until each that is left explains failures that no other does."""
    # The clearest come last: a turn counts as the last group's that has it, and a tie drops the first.
    left = sorted(tried, key=lambda one: (not is_answer(one.group.cause), _margin(one, [], verdicts)))
    while weak := [one for one in left if not is_clear(one, [*left, *given], verdicts)]:
        left.remove(weak[0])
    return left[::-1]


def outbreak(group: Group, verdicts: Verdicts, start: int = 0) -> Outbreak | None:
    """The time in which a group failed most clearly, from the judged turn at `start` on."""
    places = np.arange(len(verdicts.judged))
    members = group.members[: len(places)] & verdicts.judged
    rows = np.flatnonzero(members & (places >= start))
    _, worst = _worst_stretch(_log_ratios(verdicts)[:, rows])
    if verdicts.failed[rows[worst]].sum() < LEAST_FAILURES:
        return None
    first = rows[worst.start] if worst.start else start
    last = rows[worst.stop - 1] if worst.stop < len(rows) else len(places)
    away = np.maximum(first - places, places - last).clip(min=0)
    others = verdicts.judged & ~members
    reach = np.sort(away[others])[:_LEAST_OTHERS].max(initial=0)
    return Outbreak(group, members & (away == 0), others & (away <= reach))


def is_clear(one: Outbreak, beside: Sequence[Outbreak], verdicts: Verdicts) -> bool:
    return _margin(one, beside, verdicts) >= 0


def _margin(one: Outbreak, beside: Sequence[Outbreak], verdicts: Verdicts) -> float:
    """By how much its evidence passes the bar. A turn is compared only with those in the same other group."""
    strata = np.zeros(len(one.turns), np.intp)
    for place, other in enumerate(beside, 1):
        if other is not one:
            strata[other.turns] = place

    def among(strata: Indices) -> float:
        sides = (one.turns & verdicts.failed, one.turns, one.others & verdicts.failed, one.others)
        return float(evidence(*(np.bincount(strata, side).astype(float) for side in sides)).sum())

    bar = _FOUND + math.log(one.group.rivals)
    return min(among(strata) - bar, among(2 * strata + verdicts.suspected) - _FOUND_AMONG_EQUALS)


def evidence(some: Floats, of: Floats, others: Floats, of_others: Floats) -> Floats:
    """The log of how much likelier two rates are than one. It is negative if the first rate is the lower."""

    def fit(part: Floats, whole: Floats) -> Floats:
        rate = part / np.maximum(whole, 1)
        likelihood: Floats = xlogy(part, rate) + xlogy(whole - part, 1 - rate)
        return likelihood

    gain = fit(some, of) + fit(others, of_others) - fit(some + others, of + of_others)
    signed: Floats = np.sign(some * of_others - others * of) * gain
    return signed


def explaining(turns: Turns, failures: Flags, passes: Flags) -> list[Cause]:
    """The causes that most of these failures have and that passing turns clearly lack, the clearest first."""
    margins = {}
    for group in turns.causes_in(failures):
        has = group.members[: turns.judged]
        if group.cause and share(failures, has) >= 0.75:
            sides = ((has & failures).sum(), failures.sum(), (has & passes).sum(), passes.sum())
            margins[group.cause] = float(evidence(*sides)) - _FOUND - math.log(group.rivals)
    return sorted((cause for cause in margins if margins[cause] >= 0), key=lambda cause: -margins[cause])


def _log_ratios(verdicts: Verdicts) -> Floats:
    """For each severity and turn, the evidence of its verdict that it is in a failing group."""
    plain = verdicts.judged & ~verdicts.suspected
    usual = (verdicts.failed[plain].sum() + 1) / (plain.sum() + 2)
    ratios: Floats = np.log(np.where(verdicts.failed, 1 + _SEVERITIES * (1 - usual) / usual, 1 - _SEVERITIES))
    return ratios


def _worst_stretch(log_ratios: Floats) -> tuple[float, slice]:
    """The run of verdicts with the most evidence of failing, which is all of them unless that is clear."""
    totals = np.c_[np.zeros(len(log_ratios)), log_ratios.cumsum(axis=1)]
    rises = totals - np.minimum.accumulate(totals, axis=1) - _DATING
    severity, stop = np.unravel_index(rises.argmax(), rises.shape)
    if totals[:, -1].max() >= rises.max():
        return float(totals[:, -1].max()), slice(0, log_ratios.shape[1])
    return float(rises.max()), slice(int(totals[severity, : stop + 1].argmin()), int(stop))


class _Cluster(NamedTuple):
    gain: float
    turns: Indices
    failures: Indices


def _clusters(turns: Turns, verdicts: Verdicts) -> list[Indices]:
    """The failures of the clusters that do not overlap and together have the most evidence."""
    log_ratios = _log_ratios(verdicts)
    members = [np.arange(row, row + judged) for row, judged in enumerate(verdicts.judged.tolist())]
    largest = _LARGEST_KIND * verdicts.judged.sum()
    best: list[list[_Cluster]] = [[] for _ in members]
    for left, right in turns.merges:
        rows, parts = np.union1d(members[left], members[right]), best[left] + best[right]
        if verdicts.failed[rows].sum() >= LEAST_FAILURES and len(rows) <= largest:
            strength, worst = _worst_stretch(log_ratios[:, rows])
            whole = _Cluster(strength - _PROPOSED, rows, rows[worst][verdicts.failed[rows[worst]]])
            better = whole.gain > sum(part.gain for part in parts) and len(whole.failures) >= LEAST_FAILURES
            if better and not any(_stands_apart(turns, part, rows) for part in parts):
                parts = [whole]
        members.append(rows)
        best.append(parts)
    return [cluster.failures for cluster in best[-1]]


def _stands_apart(turns: Turns, cluster: _Cluster, whole: Indices) -> bool:
    """Whether the rest of a cluster asks for something else, or is a neighbour that is answered otherwise."""
    part, rest = cluster.turns, np.setdiff1d(whole, cluster.turns)
    requests, responses = (
        (alike[np.ix_(part, part)][np.triu_indices(len(part), 1)], alike[np.ix_(part, rest)].ravel())
        for alike in turns.similarities
    )

    (own, mixed), (own_answers, mixed_answers) = requests, responses
    if mixed.mean() < _UNRELATED * own.mean():
        return True
    apart = np.sort(mixed).searchsorted(own).mean() >= _APART * len(mixed)
    return bool(
        cluster.gain >= _FOUND - _PROPOSED
        and apart
        and mixed_answers.mean() < _ANSWERED_ALIKE * own_answers.mean()
    )

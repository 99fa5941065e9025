"""The candidates that are likeliest to fail, kept apart so that they show different failures.

Failures that are already known get only a trickle. But one suspect goes to a request like theirs whatever
its score, since a fixed answer no longer looks suspicious, and the fix should be seen. Where little
is likely to fail, the last places are *spot checks* of common requests that have not been judged lately.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import csr_array, hstack, vstack

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Suspicion
from otel_eval_forwarder.sampling.hashes import Flags, Floats, Hashes
from otel_eval_forwarder.sampling.learner import FeatureTable, Labelled, features_of, fit, recency
from otel_eval_forwarder.sampling.reasons import Feature
from otel_eval_forwarder.sampling.tuning import TUNING

# Turns are compared with all others so many at a time, which keeps the working arrays small.
_BLOCK = 256


def unit_rows(matrix: csr_array, weights: Floats) -> csr_array:
    """The matrix with weighted columns and rows of length 1, so that a product of rows is a cosine."""
    unit = matrix.copy()
    unit.data *= weights[unit.indices]
    unit.data /= np.sqrt(unit.power(2).sum(axis=1)).repeat(np.diff(matrix.indptr))
    return unit


def nearest(
    rows: csr_array,
    others: csr_array,
    keys: tuple[Hashes, Hashes] | None = None,
    count: int = TUNING.neighbours,
) -> csr_array:
    """Each row's similarity to its nearest neighbours among the others, bar those with its own key."""
    columns, count, blocks = others.T.tocsr(), min(count, others.shape[0]), []
    for start in range(0, rows.shape[0], _BLOCK):
        alike = (rows[start : start + _BLOCK] @ columns).toarray()
        if keys:
            alike *= keys[0][start : start + len(alike), None] != keys[1]
        places = np.argpartition(-alike, count - 1)[:, :count]
        values, bounds = np.take_along_axis(alike, places, axis=1), np.arange(0, places.size + 1, count)
        blocks.append(csr_array((values.ravel(), places.ravel(), bounds), alike.shape))
    return vstack(blocks, format="csr")


def comparisons(
    turns: Sequence[Candidate],
    features: FeatureTable,
    requests: csr_array,
    answers: csr_array,
    count: int,
) -> dict[Feature, Floats]:
    """The learner's numbers that compare each of the first `count` turns with all of the turns."""
    own_requests, own_answers = requests[:count], answers[:count]
    _, in_answers, in_requests = np.intersect1d(features.hashes[0], features.hashes[1], return_indices=True)
    wordings = np.array([turn.wording for turn in turns], np.uint32)
    others = np.unique(wordings, return_index=True)[1]
    neighbours = nearest(own_requests, requests[others], (wordings, wordings[others])).power(2)
    agreement, evidence = (neighbours @ answers[others] * own_answers).sum(axis=1), neighbours.sum(axis=1)
    # A request that is like no other is taken to be answered as usual.
    usual, doubt = agreement.sum() / (evidence.sum() or 1), TUNING.chance_similarity
    return {
        Feature.ODD_ANSWER: -np.sqrt((agreement + doubt * usual) / (evidence + doubt)),
        Feature.ECHO: np.sqrt((own_answers[:, in_answers] * own_requests[:, in_requests]).sum(axis=1)),
        Feature.RARE_REQUEST: -np.sqrt(own_requests @ requests.mean(axis=0)),
    }


class Staleness:
    """Where a regression could hide: in common requests of a kind that has not been judged lately.

    Farthest-first keeps away from a topic for many windows once it has been picked, and the baseline mostly
    draws the commonest few. So a topic in between could stay broken for a day.
    """

    def __init__(self, turns: csr_array, traffic: csr_array, judged: csr_array) -> None:
        """`judged` is newest first. Neither it nor the traffic may be empty."""
        self._density = nearest(turns, traffic, count=TUNING.crowd).sum(axis=1) / TUNING.crowd
        fresh = judged * 0.5 ** (np.arange(judged.shape[0]) / TUNING.stale_half_life)[:, None]
        self._covers = nearest(turns, fresh, count=TUNING.covers).data.reshape(turns.shape[0], -1)

    def cover(self, similarity: Floats) -> None:
        """Allow for a new pick, given its similarity to each turn."""
        self._covers = np.sort(np.c_[self._covers, similarity])[:, -TUNING.covers :]

    @property
    def values(self) -> Floats:
        """For each turn, how alike the traffic around it is, less how alike the nearest recent picks are."""
        stale: Floats = self._density - self._covers.sum(axis=1)
        return stale


class Suspects:
    def __init__(
        self, candidates: Sequence[Candidate], labelled: Sequence[Labelled], traffic: Sequence[Candidate]
    ) -> None:
        """`labelled` is newest first. `traffic` shows how the agent usually answers."""
        turns = [*(one.turn for one in labelled), *candidates, *traffic]
        judged, among = slice(len(labelled)), slice(len(labelled), len(labelled) + len(candidates))
        failed = np.array([one.failed for one in labelled])
        features = features_of(turns)
        answers, requests = map(unit_rows, features.words[:2], features.idf)
        features = features.first(among.stop)
        features.numbers.update(comparisons(turns, features, requests, answers, among.stop))
        fitted = fit(features, failed)
        self._mean = fitted.mean
        self._causes = {cause: part[among] for cause, part in fitted.contributions(features).items()}
        self._lift = np.sum(list(self._causes.values()), axis=0)

        failing = failed > failed.min(initial=1)  # An evaluator that fails every turn marks none.
        self._failures = [one.turn for one, fails in zip(labelled, failing, strict=True) if fails]
        vectors = hstack([answers, requests], format="csr") * 0.5**0.5
        self._vectors, self._failure_vectors = vectors[among], vectors[judged][failing]
        self._recheck = _near_failures(requests[among], requests[judged], failing)
        self._staleness = (
            Staleness(vectors[among], vectors[among.stop :], vectors[judged])
            if labelled and traffic
            else None
        )
        self._judged = _repeat(candidates, turns[judged])
        self._known = _near_failures(vectors[among], vectors[judged], failing)
        self._known |= _repeat(candidates, self._failures)

    def likeliest(
        self, count: int, baseline: int, allowed: Flags, repeats: Flags
    ) -> Iterator[tuple[int, Suspicion]]:
        """Up to `count` suspects. The caller clears `allowed` for each one that it takes.

        The first `baseline` candidates are picked already. `repeats` of earlier picks are left out until
        those have verdicts.
        """
        checks = round(count * TUNING.check_share) if self._staleness else 0
        taken = list(range(baseline))
        for index in self._failing(count, checks, allowed, repeats & ~self._judged):
            taken.append(index)
            yield index, self._suspicion(index)
        if self._staleness:
            for index in taken:
                self._staleness.cover(self._similarity(index, self._vectors))
            for _ in range(min(checks, count + baseline - len(taken), int((allowed & ~repeats).sum()))):
                index = int(np.where(allowed & ~repeats, self._staleness.values, -np.inf).argmax())
                yield index, Suspicion(score=self._chance(index), causes=[Feature.STALE])
                self._staleness.cover(self._similarity(index, self._vectors))

    def _failing(self, count: int, checks: int, allowed: Flags, waiting: Flags) -> Iterator[int]:
        """The likely failures. Only a very likely one takes the last places from the spot `checks`."""
        nearness, trickle = np.zeros(len(allowed)), TUNING.trickle
        recheck = allowed & ~waiting & self._recheck
        for place in range(count):
            repeated = self._judged | (nearness > TUNING.same_words)
            worth = self._lift * np.where(repeated, TUNING.repeat_discount, 1)
            eligible = allowed & ~waiting & (worth > TUNING.least_lift) & ~(self._known & (trickle <= 0))
            if place >= count - checks:
                eligible &= self._mean + worth > TUNING.check_worth
            if place == 0 and recheck.any():
                eligible = recheck
            if not eligible.any():
                return
            yield (best := int(np.where(eligible, worth * (1 - nearness), -np.inf).argmax()))
            nearness = np.maximum(nearness, self._similarity(best, self._vectors).clip(max=1))
            trickle -= int(self._known[best])

    def _similarity(self, index: int, others: csr_array) -> Floats:
        alike: Floats = others @ self._vectors[[index]].toarray()[0]
        return alike

    def _chance(self, index: int) -> float:
        return float(np.clip(self._mean + self._lift[index], 0, 1))

    def _suspicion(self, index: int) -> Suspicion:
        parts = {cause: float(part[index]) for cause, part in self._causes.items()}
        main = sorted((c for c in parts if parts[c] > max(parts.values()) / 3), key=lambda c: -parts[c])
        if self._lift[index] <= TUNING.least_lift:
            main = [Feature.RECHECK]
        to_failures = self._similarity(index, self._failure_vectors)
        alike = to_failures.max(initial=0) > TUNING.chance_similarity
        return Suspicion(
            score=self._chance(index),
            causes=main[:3],
            like=self._failures[to_failures.argmax()].turn_id if alike else b"",
        )


def _near_failures(turns: csr_array, judged: csr_array, failing: Flags) -> Flags:
    """Whether most of each turn's nearest judged ones failed. Newer ones count as nearer."""
    if not failing.any():
        return np.zeros(turns.shape[0], bool)
    near = nearest(turns, judged * recency(len(failing))[:, None]) > TUNING.chance_similarity
    known: Flags = near @ failing.astype(float) >= TUNING.known
    return known


def _repeat(candidates: Sequence[Candidate], earlier: Sequence[Candidate]) -> Flags:
    fingerprints = {turn.fingerprint for turn in earlier}
    return np.array([candidate.fingerprint in fingerprints for candidate in candidates])

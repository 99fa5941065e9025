"""The candidates that are likeliest to fail, kept apart so that they show different failures.

Failures that are already known get only a trickle. But one suspect goes to a request like theirs whatever
its score, since a mended answer no longer looks suspicious, and the mending should be seen. Where little
is likely to fail, the last places are *spot checks* of common requests that have not been judged lately.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import csr_array, hstack

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Suspicion
from otel_eval_forwarder.sampling.comparing import comparisons, nearest, unit_rows
from otel_eval_forwarder.sampling.learner import Labelled, features_of, fit, recency
from otel_eval_forwarder.sampling.rows import Flags, Floats
from otel_eval_forwarder.sampling.signals import Feature
from otel_eval_forwarder.sampling.staleness import Staleness
from otel_eval_forwarder.sampling.tuning import TUNING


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
        places = hstack([answers, requests], format="csr") * 0.5**0.5
        self._places, self._failed_places = places[among], places[judged][failing]
        self._recheck = _near_failures(requests[among], requests[judged], failing)
        self._staleness = (
            Staleness(places[among], places[among.stop :], places[judged]) if labelled and traffic else None
        )
        self._judged = _repeat(candidates, turns[judged])
        self._known = _near_failures(places[among], places[judged], failing)
        self._known |= _repeat(candidates, self._failures)

    def likeliest(
        self, count: int, baseline: int, allowed: Flags, repeats: Flags
    ) -> Iterator[tuple[int, Suspicion]]:
        """The caller clears `allowed` for each one that it takes. Fewer come if few stand out.

        The first candidates are the `baseline`. `repeats` of earlier picks wait for the verdicts on those.
        """
        checks = round(count * TUNING.check_share) if self._staleness else 0
        taken = list(range(baseline))
        for index in self._failing(count, checks, allowed, repeats & ~self._judged):
            taken.append(index)
            yield index, self._suspicion(index)
        if self._staleness:
            for index in taken:
                self._staleness.cover(self._similarity(index, self._places))
            for _ in range(min(checks, count + baseline - len(taken), int((allowed & ~repeats).sum()))):
                index = int(np.where(allowed & ~repeats, self._staleness.values, -np.inf).argmax())
                yield index, Suspicion(score=self._chance(index), causes=[Feature.STALE])
                self._staleness.cover(self._similarity(index, self._places))

    def _failing(self, count: int, checks: int, allowed: Flags, waiting: Flags) -> Iterator[int]:
        """Only a likely failure takes one of the last places, which are those of the `checks`."""
        nearness, trickle = np.zeros(len(allowed)), TUNING.trickle
        recheck = allowed & ~waiting & self._recheck
        for place in range(count):
            repeated = self._judged | (nearness > TUNING.same_words)
            worth = self._lift * np.where(repeated, TUNING.repeat_discount, 1)
            running = allowed & ~waiting & (worth > TUNING.least_lift) & ~(self._known & (trickle <= 0))
            if place >= count - checks:
                running &= self._mean + worth > TUNING.check_worth
            if place == 0 and recheck.any():
                running = recheck
            if not running.any():
                return
            yield (best := int(np.where(running, worth * (1 - nearness), -np.inf).argmax()))
            nearness = np.maximum(nearness, self._similarity(best, self._places).clip(max=1))
            trickle -= int(self._known[best])

    def _similarity(self, index: int, others: csr_array) -> Floats:
        alike: Floats = others @ self._places[[index]].toarray()[0]
        return alike

    def _chance(self, index: int) -> float:
        return float(np.clip(self._mean + self._lift[index], 0, 1))

    def _suspicion(self, index: int) -> Suspicion:
        parts = {cause: float(part[index]) for cause, part in self._causes.items()}
        main = sorted((c for c in parts if parts[c] > max(parts.values()) / 3), key=lambda c: -parts[c])
        if self._lift[index] <= TUNING.least_lift:
            main = [Feature.RECHECK]
        to_failures = self._similarity(index, self._failed_places)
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

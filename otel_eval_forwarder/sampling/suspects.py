"""The candidates that are likeliest to fail, kept apart so that they show different failures.

Failures that are already known get only a trickle. But one suspect goes to a request like theirs whatever
its score, since a mended answer no longer looks suspicious, and the mending should be seen. Where little
is suspicious, places go to common requests that have not been judged lately.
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
        self._staleness = Staleness(places[among], places[among.stop :], places[judged])
        self._judged = _repeat(candidates, turns[judged])
        self._known = _near_failures(places[among], places[judged], failing)
        self._known |= _repeat(candidates, self._failures)

    def likeliest(self, count: int, allowed: Flags, repeats: Flags) -> Iterator[tuple[int, Suspicion]]:
        """The caller clears `allowed` for each one that it takes. Fewer come if few stand out.

        Those that are `repeats` of earlier picks wait for the verdicts on those.
        """
        waiting = repeats & ~self._judged
        nearness, trickle = np.zeros(len(allowed)), TUNING.trickle
        recheck = allowed & ~waiting & self._recheck
        for place in range(count):
            repeated = self._judged | (nearness > TUNING.same_words)
            lift = self._lift * np.where(repeated, TUNING.repeat_discount, 1)
            bonus = TUNING.stale_bonus * self._staleness.given(nearness)
            running = (
                allowed & ~waiting & (lift + bonus > TUNING.least_lift) & ~(self._known & (trickle <= 0))
            )
            if place == 0 and recheck.any():
                running = recheck
            if not running.any():
                return
            best = int(np.where(running, lift * (1 - nearness) + bonus, -np.inf).argmax())
            words = self._places[[best]].toarray()[0]
            yield best, self._suspicion(best, bonus[best], self._failed_places @ words)
            nearness = np.maximum(nearness, (self._places @ words).clip(max=1))
            trickle -= int(self._known[best])

    def _suspicion(self, index: int, bonus: float, to_failures: Floats) -> Suspicion:
        parts = {cause: float(part[index]) for cause, part in self._causes.items()} | {Feature.STALE: bonus}
        main = sorted((c for c in parts if parts[c] > max(parts.values()) / 3), key=lambda c: -parts[c])
        if self._lift[index] + bonus <= TUNING.least_lift:
            main = [Feature.RECHECK]
        alike = to_failures.max(initial=0) > TUNING.chance_similarity
        return Suspicion(
            score=np.clip(self._mean + self._lift[index], 0, 1),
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

"""The candidates that are likeliest to fail, kept apart so that they show different failures."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Suspicion
from otel_eval_forwarder.sampling.learner import Features, Labelled, features_of, fit
from otel_eval_forwarder.sampling.rows import Flags, Floats, Indices
from otel_eval_forwarder.sampling.signals import Cause
from otel_eval_forwarder.sampling.tuning import TUNING

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Turns are compared with all others so many at a time, which keeps the working arrays small.
_BLOCK = 256


class Suspects:
    def __init__(
        self, candidates: Sequence[Candidate], labelled: Sequence[Labelled], traffic: Sequence[Candidate]
    ) -> None:
        """`labelled` is newest first. `traffic` shows how the agent usually answers."""
        from scipy.sparse import hstack

        turns = [*(one.turn for one in labelled), *candidates, *traffic]
        self._labelled, among = labelled, slice(len(labelled), len(labelled) + len(candidates))
        failed = np.array([one.failed for one in labelled])
        features = features_of(turns)
        answers, requests = map(_unit_rows, features.words[:2], features.idf)
        features.numbers[Cause.ODD_ANSWER] = _oddness(turns, requests, answers, among.stop)
        features.numbers[Cause.ECHO] = _echo(features, requests, answers)
        for cause, texts in ((Cause.RARE_REQUEST, requests), (Cause.RARE_ANSWER, answers)):
            features.numbers[cause] = -np.sqrt(texts @ texts.mean(axis=0))
        fitted = fit(features, failed)
        self._mean = fitted.mean
        self._causes = {cause: part[among] for cause, part in fitted.contributions(features).items()}
        self._lift = np.sum(list(self._causes.values()), axis=0)
        places = hstack([answers, requests], format="csr") * 0.5**0.5
        self._places, self._judged = places[among], places[: len(labelled)]
        self._failing = failed > (failed.mean() if len(failed) else 0)

    def likeliest(self, count: int, allowed: Flags) -> Iterator[tuple[int, Suspicion]]:
        """`allowed` may change from one to the next. Fewer come if few stand out."""
        nearness, known_left = np.zeros(len(allowed)), TUNING.trickle
        untried = self._lift > TUNING.least_lift
        while count and (untried := untried & allowed).any():
            best = int(np.where(untried, self._lift * (1 - nearness), -1).argmax())
            untried[best] = False
            place = self._places[[best]].toarray()[0]
            alike = self._judged @ place
            nearest = np.argsort(-alike)[: TUNING.well_known]
            failures = nearest[self._failing[nearest] & (alike[nearest] > TUNING.chance_similarity)]
            if len(failures) >= TUNING.well_known - 1:
                if not known_left:
                    continue
                known_left -= 1
            yield best, self._suspicion(best, failures)
            nearness = np.maximum(nearness, (self._places @ place).clip(max=1))
            count -= 1

    def _suspicion(self, index: int, failures: Indices) -> Suspicion:
        parts = {cause: float(part[index]) for cause, part in self._causes.items()}
        main = [cause for cause in parts if parts[cause] >= max(parts.values()) / 3]
        return Suspicion(
            score=np.clip(self._mean + self._lift[index], 0, 1),
            causes=sorted(main, key=lambda cause: -parts[cause])[:3],
            like=self._labelled[failures[0]].turn.turn_id if len(failures) else b"",
        )


def _unit_rows(matrix: "csr_array", weights: Floats) -> "csr_array":
    """With its columns weighed, so that the product of two rows is their cosine."""
    unit = matrix.copy()
    unit.data *= weights[unit.indices]
    unit.data /= np.sqrt(unit.power(2).sum(axis=1)).repeat(np.diff(matrix.indptr))
    return unit


def _echo(features: Features, requests: "csr_array", answers: "csr_array") -> Floats:
    """How alike each turn's answer is to its own request."""
    _, in_answers, in_requests = np.intersect1d(*features.hashes[:2], assume_unique=True, return_indices=True)
    echo: Floats = np.sqrt((answers[:, in_answers] * requests[:, in_requests]).sum(axis=1))
    return echo


def _oddness(turns: Sequence[Candidate], requests: "csr_array", answers: "csr_array", count: int) -> Floats:
    """How unlike each of the first turns' answers is to the answers that its request's neighbours got."""
    from scipy.sparse import csr_array

    wordings = np.array([turn.wording for turn in turns])
    others = np.unique(wordings, return_index=True)[1]
    their_requests, their_answers = requests[others].T.tocsr(), answers[others]
    neighbours = min(TUNING.neighbours, len(others))
    agreement, evidence = np.zeros((2, len(turns)))
    for start in range(0, count, _BLOCK):
        block = slice(start, min(count, start + _BLOCK))
        alike = (requests[block] @ their_requests).toarray() * (wordings[block, None] != wordings[others])
        nearest = np.argpartition(-alike, neighbours - 1)[:, :neighbours]
        weights = np.take_along_axis(alike, nearest, axis=1) ** 2
        bounds = np.arange(0, weights.size + 1, neighbours)
        expected = csr_array((weights.ravel(), nearest.ravel(), bounds), alike.shape) @ their_answers
        agreement[block], evidence[block] = (expected * answers[block]).sum(axis=1), weights.sum(axis=1)
    # A request that is like no other is taken to be answered as usual.
    usual, doubt = agreement.sum() / (evidence.sum() or 1), TUNING.chance_similarity
    oddness: Floats = -np.sqrt((agreement + doubt * usual) / (evidence + doubt))
    return oddness

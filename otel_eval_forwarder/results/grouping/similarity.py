"""How alike turns are: the cosine of their IDF-weighted words, less what any two of the agent's share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, hstack

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.rows import Floats, Indices, Rows

_REQUEST = 1 / 3  # Of a turn's weight. The rest is the answer's and the tools', which say more of a failure.
_MOST_WORDS = 30  # A phrase in a script without spaces takes one for each character.


@dataclass(frozen=True)
class Profile:
    """How like some examples each turn is, where 1 is as alike as they are and 0 is like any turn."""

    judged: Floats
    """An example's figure leaves that example out."""
    traffic: Floats


class Similarity:
    def __init__(self, vectors: csr_array, judged: int) -> None:
        """The rows are the judged turns, and then the traffic."""
        self._judged = judged
        centre = (vectors[judged:] if vectors.shape[0] > judged else vectors).mean(axis=0)
        self._usual = vectors @ centre - centre @ centre / 2
        self._vectors = vectors
        self._rows: dict[int, Floats] = {}

    def to(self, turn: int) -> Floats:
        """Of every row to one judged turn."""
        if turn not in self._rows:
            products = self._vectors @ self._vectors[[turn]].toarray()[0]
            self._rows[turn] = (products - self._usual - self._usual[turn]).astype(np.float32)
        return self._rows[turn]

    def profile(self, examples: Indices) -> Profile:
        """Takes two examples or more."""
        total = np.sum([self.to(turn) for turn in examples], axis=0)
        mean = total / len(examples)
        mean[examples] = (total[examples] - [self.to(turn)[turn] for turn in examples]) / (len(examples) - 1)
        cohesion = np.median(mean[examples])
        scaled = mean / cohesion if cohesion > 0 else np.zeros_like(mean)
        return Profile(scaled[: self._judged], scaled[self._judged :])


@dataclass(frozen=True)
class Similarities:
    turns: Similarity
    requests: Similarity


def similarities(turns: Sequence[Candidate], judged: int) -> Similarities:
    """The judged turns come first, and then the traffic."""
    requests = _vectors(Rows.unpack([turn.words for turn in turns]))
    responses = _vectors(
        Rows.unpack([turn.answer + np.array(turn.path.tools, "<u4").tobytes() for turn in turns])
    )
    both = hstack([requests * _REQUEST**0.5, responses * (1 - _REQUEST) ** 0.5], format="csr")
    return Similarities(Similarity(both, judged), Similarity(requests, judged))


def distinctive(some: Sequence[bytes], others: Sequence[bytes]) -> dict[int, float]:
    """The words that a quarter of some texts share and that the others seldom have, the best first.

    A word's score is the share of the texts that repeat it, times the log of its lift over the others.
    """
    words, counts = np.unique(Rows.unpack(some).hashes, return_counts=True)
    elsewhere = np.sort(Rows.unpack(others).hashes)
    usual = (elsewhere.searchsorted(words, "right") - elsewhere.searchsorted(words) + 1) / (len(others) + 1)
    share = (counts - 1) / max(1, len(some) - 1)
    scores = np.where(share >= 0.25, share * np.log(np.maximum(share / usual, 1)), 0)
    best = np.argsort(-scores, kind="stable")[:_MOST_WORDS]
    return {int(words[i]): float(scores[i]) for i in best if scores[i] > scores[best[0]] / 6}


def _vectors(rows: Rows) -> csr_array:
    """Of unit length."""
    _, columns, counts = np.unique(rows.hashes, return_inverse=True, return_counts=True)
    weights = np.log(rows.count / counts)[columns]
    weights /= np.sqrt(np.maximum(rows.sum(weights**2), 1e-9))[rows.owners]
    return csr_array((weights, columns, rows.bounds()), shape=(rows.count, max(1, len(counts))))

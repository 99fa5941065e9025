"""k-NN similarity: requests with no word in common are alike if their nearest neighbours are.

Each turn is taken together with its nearest *landmarks*. These are the reference sample, which shows the
many ways in which a popular topic is put, and the candidates, which show the rare topics.
"""

import numpy as np

from otel_eval_forwarder.sampling.rows import Floats, Hashes, Indices
from otel_eval_forwarder.sampling.space import Space
from otel_eval_forwarder.sampling.tuning import TUNING

# Neighbours are found for so many turns at a time, which keeps the working arrays small.
_BLOCK = 128


class KnnSimilarity:
    def __init__(self, space: Space, candidates: slice, landmarks: Indices) -> None:
        """The candidates start at 0. The landmarks may be none."""
        self._candidates, self._landmarks = candidates, landmarks
        turns, count = len(space.wordings), min(TUNING.neighbours, len(landmarks))
        self._to_landmark = np.empty((len(landmarks), turns), np.float32)
        for place, index in enumerate(landmarks.tolist()):
            self._to_landmark[place] = space.similarity(index, slice(turns))
        self._neighbours = np.empty((count, turns), np.intp)
        self._weights = np.empty((count, turns), np.float32)
        self._scale = np.empty(turns, np.float32)
        for start in range(0, turns if count else 0, _BLOCK):
            self._find_neighbours(slice(start, start + _BLOCK), space.wordings)

    def of(self, index: int, direct: Floats) -> Floats:
        """From 0 to about 1, for each candidate. `direct` is their plain similarity to the turn."""
        if not len(self._landmarks):
            return direct
        among = self._candidates
        via_neighbours = self._weights[:, index] @ self._to_landmark[self._neighbours[:, index]]
        to_landmark = self._to_landmark[:, index] + via_neighbours[self._landmarks]
        total = direct + via_neighbours[among]
        total += (to_landmark.take(self._neighbours[:, among]) * self._weights[:, among]).sum(axis=0)
        alike: Floats = total * self._scale[among] * self._scale[index]
        return alike

    def _find_neighbours(self, block: slice, wordings: Hashes) -> None:
        alike, count = self._to_landmark[:, block], len(self._neighbours)
        alike = (
            alike * (alike <= TUNING.copy_similarity) * (wordings[self._landmarks, None] != wordings[block])
        )
        neighbours = np.argpartition(-alike, count - 1, axis=0)[:count]
        to_own = np.take_along_axis(alike, neighbours, axis=0)
        weights = to_own**3 * (
            TUNING.neighbours_weight / ((to_own**3).sum(axis=0) + TUNING.chance_similarity**3)
        )
        among_own = self._to_landmark[neighbours[:, None], self._landmarks[neighbours]]
        squared = 1 + (weights * (2 * to_own + (among_own * weights).sum(axis=1))).sum(axis=0)
        self._neighbours[:, block], self._weights[:, block] = neighbours, weights
        self._scale[block] = 1 / np.sqrt(squared)

"""Similarity by way of the traffic: requests with no word in common are kin if their neighbours are alike.

Each trace is taken together with its nearest *landmarks*. These are the witnesses, which show the many
ways in which a popular topic is put, and the candidates, which show the rare topics.
"""

import numpy as np

from otel_eval_forwarder.sampling.rows import Floats, Hashes, Indices
from otel_eval_forwarder.sampling.space import Space

_NEIGHBOURS = 10
# The neighbours together count for this many of the trace itself.
_PULL = 2.0
# A neighbour about this alike has half its pull: less is likely to be chance.
_CHANCE = 0.06
# More alike than this is the same request with another name or date in it, and tells nothing new.
_COPY = 0.4
# Neighbours are found for so many traces at a time, which keeps the working arrays small.
_BLOCK = 128


class Kinship:
    def __init__(self, space: Space, candidates: slice, landmarks: Indices) -> None:
        """The candidates start at 0. The landmarks may be none."""
        self._candidates, self._landmarks = candidates, landmarks
        traces, count = len(space.wordings), min(_NEIGHBOURS, len(landmarks))
        self._to_landmark = np.empty((len(landmarks), traces), np.float32)
        for place, index in enumerate(landmarks.tolist()):
            self._to_landmark[place] = space.similarity(index, slice(traces))
        self._neighbours = np.empty((count, traces), np.intp)
        self._pulls = np.empty((count, traces), np.float32)
        self._scale = np.empty(traces, np.float32)
        for start in range(0, traces if count else 0, _BLOCK):
            self._meet_neighbours(slice(start, start + _BLOCK), space.wordings)

    def of(self, index: int, direct: Floats) -> Floats:
        """From 0 to about 1, for each candidate. `direct` is their plain similarity to the trace."""
        if not len(self._landmarks):
            return direct
        among = self._candidates
        via_neighbours = self._pulls[:, index] @ self._to_landmark[self._neighbours[:, index]]
        to_landmark = self._to_landmark[:, index] + via_neighbours[self._landmarks]
        total = direct + via_neighbours[among]
        total += (to_landmark.take(self._neighbours[:, among]) * self._pulls[:, among]).sum(axis=0)
        kin: Floats = total * self._scale[among] * self._scale[index]
        return kin

    def _meet_neighbours(self, block: slice, wordings: Hashes) -> None:
        alike, count = self._to_landmark[:, block], len(self._neighbours)
        alike = alike * ((alike <= _COPY) & (wordings[self._landmarks, None] != wordings[block]))
        neighbours = np.argpartition(-alike, count - 1, axis=0)[:count]
        to_own = np.take_along_axis(alike, neighbours, axis=0)
        pulls = to_own**3 * (_PULL / ((to_own**3).sum(axis=0) + _CHANCE**3))
        among_own = self._to_landmark[neighbours[:, None], self._landmarks[neighbours]]
        squared = 1 + (pulls * (2 * to_own + (among_own * pulls).sum(axis=1))).sum(axis=0)
        self._neighbours[:, block], self._pulls[:, block] = neighbours, pulls
        self._scale[block] = 1 / np.sqrt(squared)

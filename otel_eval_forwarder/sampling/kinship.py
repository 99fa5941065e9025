"""Similarity by way of the traffic: requests with no word in common are kin if their neighbours are alike.

Each trace is taken together with its nearest *landmarks*. These are the witnesses, which show the many
ways in which a popular topic is put, and the candidates, which show the rare topics.
"""

import numpy as np

from otel_eval_forwarder.sampling.rows import Floats, Indices
from otel_eval_forwarder.sampling.space import Space

_NEIGHBOURS = 10
# The neighbours together count for this many of the trace itself.
_PULL = 2.0
# A neighbour about this alike has half its pull: less is likely to be chance.
_CHANCE = 0.06
# More alike than this is the same request with another name or date in it, and tells nothing new.
_COPY = 0.4


class Kinship:
    def __init__(self, space: Space, candidates: slice, landmarks: Indices) -> None:
        """The candidates start at 0. The landmarks may be none."""
        self._candidates = candidates
        everyone = slice(len(space.wordings))
        count = min(_NEIGHBOURS, len(landmarks))
        self._to_landmark = np.empty((len(landmarks), everyone.stop), np.float32)
        for place, index in enumerate(landmarks.tolist()):
            self._to_landmark[place] = space.similarity(index, everyone)
        self._between = self._to_landmark[:, landmarks]

        copies = (self._to_landmark > _COPY) | (space.wordings[landmarks, None] == space.wordings)
        alike = self._to_landmark * ~copies
        self._neighbours = np.argpartition(-alike, count - 1, axis=0)[:count].copy()
        pulls = np.take_along_axis(alike, self._neighbours, axis=0) ** 3
        self._pulls = pulls * (_PULL / (pulls.sum(axis=0) + _CHANCE**3))

        to_own = np.take_along_axis(self._to_landmark, self._neighbours, axis=0)
        among_own = self._between[self._neighbours[:, None], self._neighbours]
        squared = 1 + (self._pulls * (2 * to_own + (among_own * self._pulls).sum(axis=1))).sum(axis=0)
        self._scale = 1 / np.sqrt(squared)

    def of(self, index: int, direct: Floats) -> Floats:
        """From 0 to about 1, for each candidate. `direct` is their plain similarity to the trace."""
        if not len(self._neighbours):
            return direct
        among, neighbours, pulls = self._candidates, self._neighbours[:, index], self._pulls[:, index]
        to_landmark = self._to_landmark[:, index] + pulls @ self._between[neighbours]
        total = direct + pulls @ self._to_landmark[neighbours, among]
        total += (to_landmark.take(self._neighbours[:, among]) * self._pulls[:, among]).sum(axis=0)
        kin: Floats = total * self._scale[among] * self._scale[index]
        return kin

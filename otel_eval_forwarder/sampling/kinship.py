"""Similarity by way of the traffic: two requests with no word in common are kin if their neighbours are alike.

Each candidate is taken together with its nearest witnesses, which are a uniform sample of the round.
A popular topic has many witnesses, so one pick of it reaches most of the ways in which it is put.
"""

import numpy as np

from otel_eval_forwarder.sampling.rows import Floats
from otel_eval_forwarder.sampling.space import Space

_NEIGHBOURS = 5
# The neighbours together count for this many of the trace itself.
_PULL = 2.0
# A neighbour about this alike has half its pull: less is likely to be chance.
_CHANCE = 0.06


class Kinship:
    def __init__(self, space: Space, candidates: slice, witnesses: slice) -> None:
        """The candidates start at 0. The witnesses may be none."""
        self._candidates = candidates
        everyone = slice(len(space.wordings))
        rows = [space.similarity(index, everyone) for index in range(witnesses.start, witnesses.stop)]
        self._to_witness = np.array(rows, np.float32).reshape(len(rows), everyone.stop)
        self._between = self._to_witness[:, witnesses]

        alike = self._to_witness * (space.wordings[witnesses, None] != space.wordings)
        count = min(_NEIGHBOURS, len(rows))
        self._neighbours = np.argpartition(-alike, count - 1, axis=0)[:count].copy()
        pulls = np.take_along_axis(alike, self._neighbours, axis=0) ** 3
        self._pulls = pulls * (_PULL / (pulls.sum(axis=0) + _CHANCE**3))

        to_own = np.take_along_axis(self._to_witness, self._neighbours, axis=0)
        among_own = self._between[self._neighbours[:, None], self._neighbours]
        squared = 1 + (self._pulls * (2 * to_own + (among_own * self._pulls).sum(axis=1))).sum(axis=0)
        self._scale = 1 / np.sqrt(squared)

    def of(self, index: int, direct: Floats) -> Floats:
        """From 0 to about 1, for each candidate. `direct` is their plain similarity to the trace."""
        if not len(self._neighbours):
            return direct
        among, neighbours, pulls = self._candidates, self._neighbours[:, index], self._pulls[:, index]
        to_witness = self._to_witness[:, index] + pulls @ self._between[neighbours]
        total = direct + pulls @ self._to_witness[neighbours, among]
        total += (to_witness.take(self._neighbours[:, among]) * self._pulls[:, among]).sum(axis=0)
        kin: Floats = total * self._scale[among] * self._scale[index]
        return kin

"""How alike turns are: by MinHash signatures of their words, and by their nearest neighbours.

The *distance* between two turns is 1 minus their weighted Jaccard similarity. A token weighs by its rarity in
the agent's traffic, so a template weighs next to nothing. The earlier conversation counts only when the
request says little, so "yes, go ahead" is told apart by what it agrees to.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from datasketch import MinHash
from numpy.typing import NDArray

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.hashes import Floats, Hashes, HashRows, Indices, mix, spread
from otel_eval_forwarder.sampling.tuning import TUNING
from otel_eval_forwarder.sampling.vocabulary import Vocabulary

Signatures = NDArray[np.uint16]
"""A column for each turn, of the low halves of its MinHash values."""

# A token of weight 1 stands for this many elements of the set.
ELEMENTS = 8


def sign(rows: HashRows, weights: Floats, permutations: int) -> Signatures:
    """Signatures that estimate weighted Jaccard similarity. Each row must weigh one element or more."""
    # A token's own hash decides how its weight rounds, so it rounds alike in every turn.
    times = (weights * ELEMENTS + mix(rows.hashes) / 2**32).astype(np.intp)
    copy = spread(np.zeros_like(times), times)
    elements = rows.hashes.repeat(times) + copy.astype(np.uint32) * np.uint32(0x9E3779B9)
    bounds = np.r_[0, times.cumsum()][rows.bounds()].tolist()
    signatures = np.empty((permutations, rows.count), np.uint16)
    minhash = MinHash(permutations, hashfunc=int)  # One for all: `bulk` spends a third of its time on copies.
    for column, (start, end) in enumerate(pairwise(bounds)):
        minhash.clear()
        minhash.update_batch(elements[start:end].tolist())
        signatures[:, column] = minhash.hashvalues
    return signatures


def similarity(signatures: Signatures, one: Signatures) -> Floats:
    """The similarity of each signature to `one`."""
    agree = (signatures == one[:, None]).view(np.uint8)
    shares: Floats = np.add.reduce(agree, axis=0, dtype=np.uint16) * np.float32(1 / len(one))
    return shares


class Space:
    """The signatures and paths of some turns, by which any two can be compared."""

    def __init__(self, turns: Sequence[Candidate], vocabulary: Vocabulary, permutations: int) -> None:
        self.wordings = np.array([turn.wording for turn in turns], np.uint32)
        self._signatures = sign(*_weigh(turns, self.wordings, vocabulary), permutations)
        numbers: dict[bytes, int] = {}
        self._paths = np.array([numbers.setdefault(t.path.SerializeToString(), len(numbers)) for t in turns])
        self._one_path = len(numbers) == 1

    def similarity(self, index: int, among: slice) -> Floats:
        """The similarity of one turn to each of some others, from 0 to 1."""
        alike = similarity(self._signatures[:, among], self._signatures[:, index])
        if not self._one_path:
            alike[self._paths[among] != self._paths[index]] *= TUNING.other_path
        return alike


def _weigh(turns: Sequence[Candidate], wordings: Hashes, vocabulary: Vocabulary) -> tuple[HashRows, Floats]:
    words = HashRows.unpack([turn.words for turn in turns])
    context = HashRows.unpack([turn.context for turn in turns])
    of_words, of_context = _weights(words, vocabulary), _weights(context, vocabulary)
    said = words.sum(of_words)
    room = np.maximum(TUNING.telling_weight - said, 0)
    of_context *= np.minimum(1, room / (context.sum(of_context) + 1e-9))[context.owners]
    # The wording is a light token of its own, so that a text of nothing but boilerplate has a signature.
    owners = np.concatenate([words.owners, context.owners, np.arange(len(turns))])
    order = owners.argsort(kind="stable")
    hashes = np.concatenate([words.hashes, context.hashes, wordings])
    weights = np.concatenate([of_words, of_context, np.full(len(turns), 1 / ELEMENTS)])
    return HashRows(hashes[order], owners[order], len(turns)), weights[order]


def _weights(rows: HashRows, vocabulary: Vocabulary) -> Floats:
    return vocabulary.rarity(vocabulary.words.of(rows.hashes))


# Neighbours are found for so many turns at a time, which keeps the working arrays small.
_BLOCK = 128


class KnnSimilarity:
    """Requests with no word in common are alike if their nearest neighbours are.

    Each turn is taken together with its nearest *landmarks*. These are the reference sample, which shows the
    many ways in which a popular topic is put, and the candidates, which show the rare topics.
    """

    def __init__(self, space: Space, candidates: slice, landmarks: Indices) -> None:
        """`candidates` starts at 0, and `landmarks` may be empty."""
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
        """Each candidate's similarity to one turn, from 0 to about 1. `direct` is the plain similarity."""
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
        copies = (alike > TUNING.copy_similarity) | (wordings[self._landmarks, None] == wordings[block])
        alike = alike * ~copies
        neighbours = np.argpartition(-alike, count - 1, axis=0)[:count]
        to_own = np.take_along_axis(alike, neighbours, axis=0)
        weights = to_own**3 * (
            TUNING.neighbours_weight / ((to_own**3).sum(axis=0) + TUNING.chance_similarity**3)
        )
        among_own = self._to_landmark[neighbours[:, None], self._landmarks[neighbours]]
        squared = 1 + (weights * (2 * to_own + (among_own * weights).sum(axis=1))).sum(axis=0)
        self._neighbours[:, block], self._weights[:, block] = neighbours, weights
        self._scale[block] = 1 / np.sqrt(squared)

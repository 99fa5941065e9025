"""How much each candidate says in words that no other request has, and no pick either: a new topic's mark."""

from collections.abc import Sequence

import numpy as np

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.rows import Hashes, Rows, spread
from otel_eval_forwarder.sampling.tuning import TUNING
from otel_eval_forwarder.sampling.vocabulary import Vocabulary


class Novelty:
    def __init__(self, candidates: Sequence[Candidate], words: Rows, vocabulary: Vocabulary) -> None:
        # A request's own copies do not make its words familiar, and mash is not novel.
        copies = vocabulary.repeats.of(np.array([c.wording for c in candidates], np.uint32))
        counts = np.maximum(vocabulary.words.of(words.hashes) - copies[words.owners], 0) + 1
        spelt = np.array([c.spelling > TUNING.misspelt for c in candidates])
        parts = vocabulary.novelty(words, counts) * spelt[words.owners]
        order = words.hashes.argsort()
        self._hashes, self._owners, self._parts = words.hashes[order], words.owners[order], parts[order]
        self.left = words.sum(parts)
        """For each candidate, from 0 to 1."""

    def cover(self, hashes: Hashes, strength: float) -> None:
        """A pick has these words."""
        starts = self._hashes.searchsorted(hashes)
        places = spread(starts, self._hashes.searchsorted(hashes, "right") - starts)
        covered = self._parts[places] * strength
        self._parts[places] -= covered
        self.left -= np.bincount(self._owners[places], covered, len(self.left))

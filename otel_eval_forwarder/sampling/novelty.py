"""How much each candidate says in words that no other request has, and no pick either: a new topic's mark."""

from collections.abc import Sequence

import numpy as np

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.coverage import Coverage
from otel_eval_forwarder.sampling.junk import MISSPELT
from otel_eval_forwarder.sampling.rows import Floats, Hashes, Rows
from otel_eval_forwarder.sampling.vocabulary import Vocabulary

# As the usual request's novelty nears this, new words stop being a sign of anything.
_ALL_NOVEL = 0.4


class Novelty:
    def __init__(
        self, candidates: Sequence[Candidate], witnesses: Sequence[Candidate], vocabulary: Vocabulary
    ) -> None:
        words, parts = _parts(candidates, vocabulary)
        self._whole, self._coverage = words.sum(parts), Coverage(words, parts)
        usual = float(_parts(witnesses, vocabulary)[1].sum()) / max(1, len(witnesses))
        self.trust = max(0.0, 1 - (usual / _ALL_NOVEL) ** 2)
        """From 0 to 1: how much novelty means in this traffic."""

    @property
    def left(self) -> Floats:
        """For each candidate, from 0 to 1."""
        return self._whole * (1 - self._coverage.share)

    def cover(self, hashes: Hashes, strength: float) -> None:
        self._coverage.cover(hashes, strength)


def _parts(traces: Sequence[Candidate], vocabulary: Vocabulary) -> tuple[Rows, Floats]:
    """A request's own copies do not make its words familiar, and mash is not novel."""
    words = Rows.unpack([trace.words for trace in traces])
    copies = vocabulary.repeats.of(np.array([trace.wording for trace in traces], np.uint32))
    counts = np.maximum(vocabulary.words.of(words.hashes) - copies[words.owners], 0) + 1
    spelt = np.array([trace.spelling > MISSPELT for trace in traces])
    return words, vocabulary.novelty(words, counts) * spelt[words.owners]

"""Turns placed so that they can be compared: by their words, each weighed by its rarity, and by path."""

from collections.abc import Sequence

import numpy as np

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.rows import Floats, Hashes, Rows
from otel_eval_forwarder.sampling.signatures import ELEMENTS, sign, similarity
from otel_eval_forwarder.sampling.tuning import TUNING
from otel_eval_forwarder.sampling.vocabulary import Vocabulary


class Space:
    def __init__(self, turns: Sequence[Candidate], vocabulary: Vocabulary, permutations: int) -> None:
        self.wordings = np.array([turn.wording for turn in turns], np.uint32)
        self._signatures = sign(*_weigh(turns, self.wordings, vocabulary), permutations)
        numbers: dict[bytes, int] = {}
        self._paths = np.array([numbers.setdefault(t.path.SerializeToString(), len(numbers)) for t in turns])
        self._one_path = len(numbers) == 1

    def similarity(self, index: int, among: slice) -> Floats:
        """From 0 to 1."""
        alike = similarity(self._signatures[:, among], self._signatures[:, index])
        if not self._one_path:
            alike[self._paths[among] != self._paths[index]] *= TUNING.other_path
        return alike


def _weigh(turns: Sequence[Candidate], wordings: Hashes, vocabulary: Vocabulary) -> tuple[Rows, Floats]:
    words = Rows.unpack([turn.words for turn in turns])
    context = Rows.unpack([turn.context for turn in turns])
    of_words, of_context = _weights(words, vocabulary), _weights(context, vocabulary)
    said = words.sum(of_words)
    room = np.maximum(TUNING.telling_weight - said, TUNING.context_share * said)
    of_context *= np.minimum(1, room / (context.sum(of_context) + 1e-9))[context.owners]
    # The wording is a light token of its own, so that a text of nothing but boilerplate has a signature.
    owners = np.concatenate([words.owners, context.owners, np.arange(len(turns))])
    order = owners.argsort(kind="stable")
    hashes = np.concatenate([words.hashes, context.hashes, wordings])
    weights = np.concatenate([of_words, of_context, np.full(len(turns), 1 / ELEMENTS)])
    return Rows(hashes[order], owners[order], len(turns)), weights[order]


def _weights(rows: Rows, vocabulary: Vocabulary) -> Floats:
    """Boilerplate weighs nothing."""
    return vocabulary.rarity(vocabulary.words.of(rows.hashes))

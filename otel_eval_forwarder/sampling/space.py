"""Traces placed so that they can be compared: by their words, each weighed by its rarity, and by path."""

from collections.abc import Sequence

import numpy as np

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.rows import Floats, Hashes, Rows
from otel_eval_forwarder.sampling.signatures import sign, similarity
from otel_eval_forwarder.sampling.vocabulary import Vocabulary

# The same words on another path are this alike.
_OTHER_PATH = 0.6
# A user text that weighs less than this says little, and its context makes up the difference.
_TELLING = 2.0
# However much the text says, its context may add this share.
_CONTEXT_SHARE = 0.25
# A word seen once may be a name or a typo, and keeps this share of its weight.
_SEEN_ONCE = 0.3


class Space:
    def __init__(self, traces: Sequence[Candidate], vocabulary: Vocabulary, permutations: int) -> None:
        self.wordings = np.array([trace.wording for trace in traces], np.uint32)
        self.tokens, self.weights = _weigh(traces, self.wordings, vocabulary)
        self._bounds = self.tokens.bounds()
        self._signatures = sign(self.tokens, self.weights, permutations)
        numbers: dict[bytes, int] = {}
        self._paths = np.array([numbers.setdefault(t.path.SerializeToString(), len(numbers)) for t in traces])
        self._one_path = len(numbers) == 1

    def tokens_of(self, index: int) -> Hashes:
        return self.tokens.hashes[self._bounds[index] : self._bounds[index + 1]]

    def similarity(self, index: int, among: slice) -> Floats:
        """From 0 to 1."""
        alike = similarity(self._signatures[:, among], self._signatures[:, index])
        if not self._one_path:
            alike[self._paths[among] != self._paths[index]] *= _OTHER_PATH
        return alike


def _weigh(traces: Sequence[Candidate], wordings: Hashes, vocabulary: Vocabulary) -> tuple[Rows, Floats]:
    words = Rows.unpack([trace.words for trace in traces])
    context = Rows.unpack([trace.context for trace in traces])
    of_words, of_context = _weights(words, vocabulary), _weights(context, vocabulary)
    said = words.sum(of_words)
    room = np.maximum(_TELLING - said, _CONTEXT_SHARE * said)
    of_context *= np.minimum(1, room / (context.sum(of_context) + 1e-9))[context.owners]
    # The wording is a light token of its own, so that a text of nothing but boilerplate has a signature.
    owners = np.concatenate([words.owners, context.owners, np.arange(len(traces))])
    order = owners.argsort(kind="stable")
    hashes = np.concatenate([words.hashes, context.hashes, wordings])
    weights = np.concatenate([of_words, of_context, np.full(len(traces), 1 / 8)])
    return Rows(hashes[order], owners[order], len(traces)), weights[order]


def _weights(rows: Rows, vocabulary: Vocabulary) -> Floats:
    """Boilerplate weighs nothing."""
    counts = vocabulary.words.of(rows.hashes)
    return vocabulary.rarity(counts) * np.where(counts < 1.1, _SEEN_ONCE, 1)

"""Tells keyboard mash from new words, by the pairs of letters in the agent's own traffic.

Only a to z count, so another script is never held against a text. Nor is anything held against one
before there is traffic to compare it with.
"""

import numpy as np

from otel_eval_forwarder.sampling.rows import Flags, Floats, Indices
from otel_eval_forwarder.sampling.tokens import Tokens

_LETTERS = 26
PAIRS = _LETTERS * _LETTERS

# The start of a word says enough about it.
_PLACES = np.arange(12)[:, None]
# Added to each count, so that a few words prove nothing.
_DOUBT = 2.0


def count_pairs(tokens: Tokens, among: Flags) -> Indices:
    return np.bincount(_pairs(tokens, among)[0], minlength=PAIRS)


def plausibility(tokens: Tokens, among: Flags, usual: Floats, texts: int) -> Floats:
    """For each text, the mean log of how much likelier its pairs are in usual words than at random."""
    pairs, owners = _pairs(tokens, among)
    evidence = np.log((usual + _DOUBT) / (usual.mean() + _DOUBT))
    # The added pairs of no evidence keep one abbreviation from deciding.
    return np.bincount(owners, evidence[pairs], texts) / (np.bincount(owners, minlength=texts) + 2)


def _pairs(tokens: Tokens, among: Flags) -> tuple[Indices, Indices]:
    letters = tokens.characters.take(tokens.starts[among] + _PLACES, mode="clip") - np.uint32(ord("a"))
    counts = (letters < _LETTERS) & (tokens.lengths[among] > _PLACES)
    both = counts[:-1] & counts[1:]
    pairs = (letters[:-1] * _LETTERS + letters[1:])[both].astype(np.intp)
    return pairs, tokens.owners[among][both.nonzero()[1]]

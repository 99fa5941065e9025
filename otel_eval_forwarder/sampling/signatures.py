"""Weighted MinHash signatures, made by datasketch."""

from itertools import pairwise

import numpy as np
from datasketch import MinHash
from numpy.typing import NDArray

from otel_eval_forwarder.sampling.rows import Floats, Rows, mix, spread

Signatures = NDArray[np.uint16]
"""A column for each turn, of the low halves of its MinHash values."""

# A token of weight 1 stands for this many elements of the set.
ELEMENTS = 8


def sign(rows: Rows, weights: Floats, permutations: int) -> Signatures:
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
    """Of each column to the one."""
    agree = (signatures == one[:, None]).view(np.uint8)
    shares: Floats = np.add.reduce(agree, axis=0, dtype=np.uint16) * np.float32(1 / len(one))
    return shares

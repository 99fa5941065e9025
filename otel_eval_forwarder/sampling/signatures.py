"""MinHash signatures for a batch, equal to those of `datasketch.MinHash` for the same hashes.

datasketch signs one set at a time, and importing it brings in SciPy: 55 MiB in every sidecar.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from otel_eval_forwarder.sampling.rows import Floats, Hashes, Rows, mix, spread

Signatures = NDArray[np.uint16]
"""A column for each trace, of the low halves of its MinHash values."""

# A token of weight 1 stands for this many elements of the set.
_ELEMENTS = 8
# Permutations are applied so many at a time, or fewer if they would give more than so many values.
_BLOCK, _BLOCK_VALUES = 16, 2**21


@cache
def _permutations(count: int) -> tuple[Hashes, Hashes]:
    source = np.random.RandomState(1)
    factors = source.randint(0, 2**31, count, dtype=np.uint32) * np.uint32(2) + np.uint32(1)
    return factors[:, None], source.randint(0, 2**32, count, dtype=np.uint32)[:, None]


def minhash(rows: Rows, permutations: int) -> Hashes:
    """A column for each row. No row may be empty."""
    factors, offsets = _permutations(permutations)
    mixed, starts = mix(rows.hashes), rows.bounds()[:-1]
    values = np.empty((permutations, rows.count), np.uint32)
    step = min(_BLOCK, 1 + _BLOCK_VALUES // len(mixed))
    for first in range(0, permutations, step):
        block = slice(first, first + step)
        permuted = factors[block] * mixed
        permuted += offsets[block]
        values[block] = np.minimum.reduceat(permuted, starts, axis=1)
    return values


def sign(rows: Rows, weights: Floats, permutations: int) -> Signatures:
    """Signatures that estimate weighted Jaccard similarity. Each row needs a weight of 1/8 or more."""
    # A token's own hash decides how its weight rounds, so it rounds alike in every trace.
    times = (weights * _ELEMENTS + mix(rows.hashes) / 2**32).astype(np.intp)
    copy = spread(np.zeros_like(times), times)
    elements = rows.hashes.repeat(times) + copy.astype(np.uint32) * np.uint32(0x9E3779B9)
    return minhash(Rows(elements, rows.owners.repeat(times), rows.count), permutations).astype(np.uint16)


def similarity(signatures: Signatures, one: Signatures) -> Floats:
    """Of each column to the one."""
    agree = (signatures == one[:, None]).view(np.uint8)
    shares: Floats = np.add.reduce(agree, axis=0, dtype=np.uint8) * np.float32(1 / len(one))
    return shares

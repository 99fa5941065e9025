"""Many short lists of hashes in one array, so that numpy can work on a batch at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint32]
Indices = NDArray[np.intp]
Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]

STORED_HASH = np.dtype("<u4")
STORED_FLOAT = np.dtype("<f4")


def mix(hashes: Hashes) -> Hashes:
    """MurmurHash3's finalizer: each bit of the result depends on every bit of the input."""
    hashes = (hashes ^ (hashes >> 16)) * np.uint32(0x85EBCA6B)
    hashes = (hashes ^ (hashes >> 13)) * np.uint32(0xC2B2AE35)
    return (hashes ^ (hashes >> 16)).astype(np.uint32, copy=False)


def pack_hashes(hashes: Sequence[int]) -> bytes:
    return np.array(hashes, STORED_HASH).tobytes()


def spread(starts: Indices, lengths: Indices) -> Indices:
    """Every position within the spans."""
    positions: Indices = (starts - lengths.cumsum() + lengths).repeat(lengths) + np.arange(lengths.sum())
    return positions


@dataclass(frozen=True)
class Rows:
    hashes: Hashes
    owners: Indices
    """The row of each hash, ascending."""
    count: int

    @classmethod
    def of_sets(cls, hashes: Hashes, owners: Indices, count: int) -> "Rows":
        """Each row comes out sorted and without repeats."""
        pairs = np.sort(owners.astype(np.int64) << 32 | hashes)
        first = np.ones(len(pairs), bool)
        first[1:] = pairs[1:] != pairs[:-1]
        pairs = pairs[first]
        return cls(pairs.astype(np.uint32), pairs >> 32, count)

    @classmethod
    def unpack(cls, packed: Sequence[bytes]) -> "Rows":
        owners = np.arange(len(packed)).repeat([len(row) // STORED_HASH.itemsize for row in packed])
        return cls(np.frombuffer(b"".join(packed), STORED_HASH), owners, len(packed))

    def pack(self) -> list[bytes]:
        data = self.hashes.astype(STORED_HASH).tobytes()
        return [data[start:end] for start, end in pairwise((self.bounds() * STORED_HASH.itemsize).tolist())]

    def bounds(self) -> Indices:
        """Where each row starts, and then where the last one ends."""
        return self.owners.searchsorted(np.arange(self.count + 1))

    def sum(self, values: Floats | Flags) -> Floats:
        """For each row, the sum of values that are given for each hash."""
        return np.bincount(self.owners, values, self.count).astype(np.float64)

    def where(self, keep: Flags) -> "Rows":
        return Rows(self.hashes[keep], self.owners[keep], self.count)

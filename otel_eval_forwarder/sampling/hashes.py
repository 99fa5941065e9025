"""Arrays and counters of token hashes, so that numpy can work on a batch of turns at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_eval_forwarder.records.v1.sampling_pb2 import HashCounts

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
class HashRows:
    """Many short lists of hashes in one array."""

    hashes: Hashes
    owners: Indices
    """The row of each hash, ascending."""
    count: int

    @classmethod
    def of_sets(cls, hashes: Hashes, owners: Indices, count: int) -> "HashRows":
        """Each row comes out sorted and without repeats."""
        pairs = np.sort(owners.astype(np.int64) << 32 | hashes)
        first = np.ones(len(pairs), bool)
        first[1:] = pairs[1:] != pairs[:-1]
        pairs = pairs[first]
        return cls(pairs.astype(np.uint32), pairs >> 32, count)

    @classmethod
    def unpack(cls, packed: Sequence[bytes]) -> "HashRows":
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

    def where(self, keep: Flags) -> "HashRows":
        return HashRows(self.hashes[keep], self.owners[keep], self.count)


# A hash whose count has faded below this is forgotten.
_LEAST_COUNT = 0.2


class HashCounter:
    """How often each hash was seen."""

    def __init__(self, records: Sequence[HashCounts] = ()) -> None:
        """Starts as the sum of the stored records."""
        hashes = np.frombuffer(b"".join(record.hashes for record in records), STORED_HASH)
        counts = np.frombuffer(b"".join(record.counts for record in records), STORED_FLOAT)
        self._hashes, places = np.unique(hashes, return_inverse=True)
        self._counts = np.bincount(places, counts).astype(np.float32)

    def __len__(self) -> int:
        return len(self._hashes)

    def of(self, hashes: Hashes) -> Floats:
        """The count of each hash. It is at least 1, since the caller has seen it."""
        if not len(self):
            return np.ones(len(hashes), np.float32)
        places = self._hashes.searchsorted(hashes).clip(max=len(self) - 1)
        counts: Floats = np.maximum(self._counts[places] * (self._hashes[places] == hashes), 1)
        return counts

    def add(self, hashes: Hashes) -> Floats:
        """Count each hash, and return its new count."""
        distinct, inverse, times = np.unique(hashes, return_inverse=True, return_counts=True)
        places = self._hashes.searchsorted(distinct)
        new = self._hashes.take(places, mode="clip") != distinct if len(self) else np.ones(len(places), bool)
        if new.any():
            self._hashes = np.insert(self._hashes, places[new], distinct[new])
            self._counts = np.insert(self._counts, places[new], 0)
            places += new.cumsum() - new
        self._counts[places] += times
        return self._counts[places][inverse]

    def fade(self, factor: float) -> None:
        self._counts *= factor
        self._keep(self._counts >= _LEAST_COUNT)

    def limit(self, size: int) -> None:
        """When over the size, forget the rarest, and enough of them to leave room."""
        if len(self) > size:
            self._keep(self._commonest(size * 3 // 4))

    def record(self) -> HashCounts:
        return _record(self._hashes, self._counts)

    def extract(self, needed: Hashes, commonest: int) -> HashCounts:
        keep = self._commonest(commonest) | np.isin(self._hashes, needed)
        return _record(self._hashes[keep], self._counts[keep])

    def _commonest(self, size: int) -> Flags:
        keep = np.full(len(self), len(self) <= size)
        if 0 < size < len(self):
            # Ties fall differently each time, or some words could never be learned.
            lots = mix(self._hashes + np.uint32(self._hashes.sum() % 2**32)) / 2**40
            keep[np.argpartition(self._counts + lots, -size)[-size:]] = True
        return keep

    def _keep(self, keep: Flags) -> None:
        self._hashes, self._counts = self._hashes[keep], self._counts[keep]


def _record(hashes: Hashes, counts: Floats) -> HashCounts:
    return HashCounts(
        hashes=hashes.astype(STORED_HASH).tobytes(), counts=counts.astype(STORED_FLOAT).tobytes()
    )

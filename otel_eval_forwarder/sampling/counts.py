"""A table of how often each hash was seen."""

from collections.abc import Sequence

import numpy as np

from otel_eval_forwarder.records.v1.sampling_pb2 import HashCounts
from otel_eval_forwarder.sampling.rows import STORED_FLOAT, STORED_HASH, Flags, Floats, Hashes, mix

# What has faded below this is forgotten.
_FAINTEST = 0.2


class HashCounter:
    def __init__(self, records: Sequence[HashCounts] = ()) -> None:
        """The sum of the records."""
        hashes = np.frombuffer(b"".join(record.hashes for record in records), STORED_HASH)
        counts = np.frombuffer(b"".join(record.counts for record in records), STORED_FLOAT)
        self._hashes, places = np.unique(hashes, return_inverse=True)
        self._counts = np.bincount(places, counts).astype(np.float32)

    def __len__(self) -> int:
        return len(self._hashes)

    def of(self, hashes: Hashes) -> Floats:
        """At least 1, since whoever asks has seen it."""
        if not len(self):
            return np.ones(len(hashes), np.float32)
        places = self._hashes.searchsorted(hashes).clip(max=len(self) - 1)
        counts: Floats = np.maximum(self._counts[places] * (self._hashes[places] == hashes), 1)
        return counts

    def add(self, hashes: Hashes) -> Floats:
        """Count each, and return its new count."""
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
        self._keep(self._counts >= _FAINTEST)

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

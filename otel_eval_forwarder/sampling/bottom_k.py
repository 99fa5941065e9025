"""The turns with the lowest numbers. With keyed hashes of their IDs for numbers, that is a uniform sample.

Every replica gives a turn the same number, so the lowest of a fleet are among the lowest of each
replica, however uneven their traffic is.
"""

import heapq
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest, xxh64_digest

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate

NO_LIMIT = 2**64 - 1


def draw(turn_id: bytes, seed: int) -> int:
    # One pass of a fast hash leaves a pattern in the numbers of IDs that count up.
    return xxh3_64_intdigest(xxh64_digest(turn_id, seed))


def number(candidate: Candidate, seed: int) -> int:
    """A candidate keeps the number that it drew, so a change of seed leaves the sample uniform."""
    return candidate.drawn or draw(candidate.turn_id, seed)


def lowest(candidates: Iterable[Candidate], seed: int) -> list[Candidate]:
    """Each turn once, the lowest number first."""
    return sorted({c.turn_id: c for c in candidates}.values(), key=lambda c: number(c, seed))


class BottomK:
    def __init__(self, size: int) -> None:
        self.size = size
        self.members: dict[bytes, Candidate] = {}
        self.limit = NO_LIMIT if size else -1
        """Every turn entered with a number up to this one is a member."""
        self._highest_first: list[tuple[int, bytes]] = []

    def enter(self, drawn: int, candidate: Candidate) -> list[bytes]:
        """Returns the IDs of those that lose their place."""
        if drawn <= self.limit and candidate.turn_id not in self.members:
            self.members[candidate.turn_id] = candidate
            heapq.heappush(self._highest_first, (-drawn, candidate.turn_id))
        return self.resize(self.size)

    def resize(self, size: int) -> list[bytes]:
        self.size = size
        losers = []
        while len(self.members) > size:
            negated, turn_id = heapq.heappop(self._highest_first)
            self.limit = -negated - 1
            del self.members[turn_id]
            losers.append(turn_id)
        return losers

    def remove(self, turn_id: bytes) -> None:
        if self.members.pop(turn_id, None) is not None:
            self._highest_first = sorted(entry for entry in self._highest_first if entry[1] != turn_id)

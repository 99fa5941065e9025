"""Every agent's pool for the current round."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Shortlist
from otel_eval_forwarder.traces.reading import Reading


@dataclass(frozen=True)
class Entry:
    reading: Reading
    size: int


@dataclass(frozen=True)
class Admission:
    duplicates: frozenset[bytes]
    admitted: Sequence[Candidate]
    evicted: Sequence[bytes]


class Sampler:
    def __init__(self, *, budget_for: Callable[[str], int], baseline_share: float, seed: int) -> None:
        self._budget_for = budget_for
        self._pools: dict[str, list[Candidate]] = {}
        self._seen: dict[str, set[str]] = {}

    def offer(self, agent: str, entries: Sequence[Entry]) -> Admission:
        pool, seen = self._pools.setdefault(agent, []), self._seen.setdefault(agent, set())
        duplicates, admitted = set(), []
        for entry in entries:
            if entry.reading.user_text in seen:
                duplicates.add(entry.reading.trace_id)
            elif len(pool) < max(500, self._budget_for(agent)):
                seen.add(entry.reading.user_text)
                admitted.append(Candidate(trace_id=entry.reading.trace_id))
                pool.append(admitted[-1])
        return Admission(frozenset(duplicates), admitted, ())

    def learned(self, agent: str) -> bytes:
        return b""

    def restore(self, agent: str, candidates: Iterable[Candidate], learned: bytes) -> None:
        self._pools[agent] = list(candidates)

    def drain(self, agent: str, *, shortlist: bool = False) -> Shortlist:
        self._seen.pop(agent, None)
        return Shortlist(candidates=self._pools.pop(agent, []))

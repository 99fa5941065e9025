"""Every agent's pool for the current window, within one bound on memory and one on disk."""

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import msgspec

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Learned, PoolSnapshot
from otel_eval_forwarder.sampling.aggregation import aggregate, chunks
from otel_eval_forwarder.sampling.choice import split_budget
from otel_eval_forwarder.sampling.families import split_version
from otel_eval_forwarder.sampling.learner import Screen
from otel_eval_forwarder.sampling.pool import Changes, Pool
from otel_eval_forwarder.sampling.vocabulary import Vocabulary
from otel_eval_forwarder.turns.summary import Summary

# The pools' memory. It holds 60 busy agents at full size; past that the largest pools are squeezed.
MEMORY_BYTES = 40 * 2**20
# The stored spans of all candidates: 25,000 turns of 20 KiB.
STORED_BYTES = 512 * 2**20
# The vocabularies of agents with no turns in this window. Those idle for longest are forgotten.
_IDLE_BYTES = 12 * 2**20
# A duplicate is recognised until between one and two times this many other requests have come.
_RECENT = 50_000
_UNTAUGHT = Screen()


class Entry(msgspec.Struct, frozen=True, gc=False):
    summary: Summary
    size: int
    """The bytes of its stored spans."""


@dataclass(frozen=True)
class Admission:
    duplicates: Mapping[bytes, bytes]
    """Each with the turn that it repeats."""
    admitted: Sequence[Candidate]
    """To be stored with their spans. A duplicate can be among them, for the baseline."""
    evicted: Sequence[bytes]
    """Candidates of any agent that earlier offers admitted."""


class Sampler:
    def __init__(
        self,
        *,
        budget_for: Callable[[str], int],
        baseline_share: float,
        seed: int,
        suspect_share: float = 0,
        memory_bytes: int = MEMORY_BYTES,
        stored_bytes: int = STORED_BYTES,
    ) -> None:
        self._budget_for, self._baseline_share, self._seed = budget_for, baseline_share, seed
        self._suspect_share, self._memory_bytes = suspect_share, memory_bytes
        self.stored_bytes = stored_bytes
        self.models: Mapping[str, Screen] = {}
        """What verdicts have taught, by agent family."""
        self._pools: dict[str, Pool] = {}
        self._idle: dict[str, Vocabulary] = {}
        # Each pool's salt keeps its fingerprints apart from other agents' and other windows'.
        self._salts: dict[str, int] = {}
        self._next_salt = count()
        self._recent: dict[int, bytes] = {}
        self._older: dict[int, bytes] = {}
        self._memory = self._stored = self._idle_bytes = 0

    def offer(self, agent: str, entries: Sequence[Entry]) -> Admission:
        pool = self._pools.get(agent) or self._open(agent, self._wake(agent))
        summaries = [entry.summary for entry in entries]
        changes = Changes()
        duplicates: dict[bytes, bytes] = {}
        screen = self.models.get(split_version(agent)[0], _UNTAUGHT)
        self._account(pool, -1)
        for chunk in chunks(summaries):
            batch = aggregate(summaries[chunk], pool.vocabulary)
            turn_ids = [summary.turn_id for summary in batch.summaries]
            duplicates |= self._repeated(turn_ids, batch.fingerprints, pool, self._salts[agent])
            repeated = [turn_id in duplicates for turn_id in turn_ids]
            pool.offer(batch, [entry.size for entry in entries[chunk]], repeated, screen, changes)
        self._account(pool, +1)
        self._relieve(lambda: self._memory > self._memory_bytes, lambda p: p.nbytes, Pool.squeeze, changes)
        self._relieve(lambda: self._stored > self.stored_bytes, lambda p: p.stored, Pool.shed, changes)
        return Admission(duplicates, list(changes.admitted.values()), changes.evicted)

    def withdraw(self, agent: str, turn_id: bytes) -> None:
        """Take back a turn that was offered in this window. The caller deletes its candidate."""
        if pool := self._pools.get(agent):
            self._account(pool, -1)
            pool.withdraw(turn_id)
            self._account(pool, +1)

    def forget(self, erased: Callable[[Candidate], bool]) -> None:
        """Drop turns from the reference samples."""
        for pool in self._pools.values():
            self._account(pool, -1)
            pool.forget(erased)
            self._account(pool, +1)

    def learned(self, agent: str) -> bytes:
        """What `restore` needs beside the candidates. A stale copy costs only a little quality."""
        if agent in self._pools:
            return self._pools[agent].learned().SerializeToString()
        return self._idle[agent].record().SerializeToString() if agent in self._idle else b""

    def restore(self, agent: str, candidates: Iterable[Candidate], learned: bytes) -> None:
        """Replace whatever is held for the agent."""
        self._close(agent)
        self._wake(agent)
        record, stored = Learned.FromString(learned), list(candidates)
        vocabulary = Vocabulary([record])
        if not stored:
            self._rest(agent, vocabulary)
            return
        if not vocabulary.turns:
            vocabulary.relearn(stored)
        pool = self._open(agent, vocabulary)
        self._account(pool, -1)
        pool.restore(stored, record)
        self._account(pool, +1)

    def drain(self, agent: str, *, shortlist: bool = False) -> PoolSnapshot:
        """End the agent's window. A shortlist is for a fleet: only the candidates likeliest to be chosen."""
        pool = self._close(agent)
        if pool is None:
            return PoolSnapshot()
        offered = pool.shortlist(short=shortlist)
        pool.vocabulary.fade()
        self._rest(agent, pool.vocabulary)
        return offered

    def _open(self, agent: str, vocabulary: Vocabulary) -> Pool:
        quota = split_budget(self._budget_for(agent), self._baseline_share)
        pool = Pool(quota, quota.suspects(self._suspect_share), self._seed, vocabulary)
        self._pools[agent], self._salts[agent] = pool, next(self._next_salt)
        self._account(pool, +1)
        return pool

    def _close(self, agent: str) -> Pool | None:
        pool = self._pools.pop(agent, None)
        if pool:
            del self._salts[agent]
            self._account(pool, -1)
        return pool

    def _rest(self, agent: str, vocabulary: Vocabulary) -> None:
        self._idle[agent] = vocabulary
        self._idle_bytes += vocabulary.nbytes
        while self._idle_bytes > _IDLE_BYTES:
            self._wake(next(iter(self._idle)))

    def _wake(self, agent: str) -> Vocabulary:
        """Take its vocabulary from among the idle ones, or make one."""
        if agent not in self._idle:
            return Vocabulary()
        self._idle_bytes -= self._idle[agent].nbytes
        return self._idle.pop(agent)

    def _account(self, pool: Pool, sign: int) -> None:
        self._memory += sign * pool.nbytes
        self._stored += sign * pool.stored

    def _repeated(
        self, turn_ids: Sequence[bytes], fingerprints: Sequence[int], pool: Pool, salt: int
    ) -> dict[bytes, bytes]:
        if len(self._recent) > _RECENT:
            self._recent, self._older = {}, self._recent
        repeated = {}
        for turn_id, fingerprint in zip(turn_ids, fingerprints, strict=True):
            key = fingerprint ^ salt
            first = self._recent.get(key) or self._older.get(key) or pool.holder(fingerprint) or turn_id
            self._recent[key] = first
            if first != turn_id:
                repeated[turn_id] = first
        return repeated

    def _relieve(
        self,
        over: Callable[[], bool],
        size: Callable[[Pool], int],
        reduce: Callable[[Pool, Changes], bool],
        changes: Changes,
    ) -> None:
        """Reduce the largest pools until the bound is met, or none can give more."""
        able = sorted((-size(pool), agent) for agent, pool in self._pools.items()) if over() else []
        while able and over():
            _, agent = heapq.heappop(able)
            self._account(largest := self._pools[agent], -1)
            if reduce(largest, changes):
                heapq.heappush(able, (-size(largest), agent))
            self._account(largest, +1)

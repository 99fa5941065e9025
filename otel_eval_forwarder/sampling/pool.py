"""The pools: the candidates that are kept of each agent's turns until its window ends.

A turn is held while it is in the bottom-k sample for the baseline, among the likeliest to fail, or a
*contender* for farthest-first.

No two contenders are exact duplicates. Until the pool's room is full, every distinct turn becomes one, so
the budget can always be filled. After that a turn must pass a gate, which favours rare words and rare paths.
Each time the contenders reach twice the room, farthest-first evicts the most redundant half. So a rare
request outlives a flood.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

import msgspec

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Learned, PoolSnapshot
from otel_eval_forwarder.sampling.aggregation import Aggregated, aggregate, chunks
from otel_eval_forwarder.sampling.choice import BottomK, Quota, draw, drawn_number, lowest, split_budget
from otel_eval_forwarder.sampling.farthest_first import Ranking
from otel_eval_forwarder.sampling.learner import Screen
from otel_eval_forwarder.sampling.vocabulary import Vocabulary
from otel_eval_forwarder.turns.agents import split_version
from otel_eval_forwarder.turns.summary import Summary

# A pool's room for contenders. More room found no more topics.
_ROOM_PER_PICK, _LEAST_ROOM = 5, 150
# The most room beyond the budget, since a large budget is already a large pool.
_MOST_SPARE_ROOM = 2000
_SHORTLIST_PER_PICK = 2
# Likely failures kept for each suspect: the choice knows more than the screen, and keeps them apart.
_SCREENED_PER_SUSPECT = 6
# The baseline may grow to the whole budget. These further draws replace turns judged before or purged.
_SPARE_DRAWS = 8
_REFERENCE_TURNS = 256
_VOCABULARY_WORDS = 65_536
# Farthest-first takes quadratic time, so a large pool is thinned in parts.
_PART = 2000
# The memory of a candidate's record and its places in the tables, apart from its tokens.
_RECORD_BYTES = 1000
# A pool's memory is halved down to a 32nd at most, which still leaves 2,048 words.
_MOST_SHRINKING = 32


@dataclass
class Changes:
    admitted: dict[bytes, Candidate] = field(default_factory=dict)
    evicted: list[bytes] = field(default_factory=list)


class Pool:
    def __init__(self, quota: Quota, suspects: int, seed: int, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.valid = 0
        self.stored = 0
        """The bytes of the held turns' spans."""
        self._budget, self._seed = quota.total, seed
        self._drawn = BottomK(quota.baseline and quota.total + _SPARE_DRAWS)
        self._reference = BottomK(_REFERENCE_TURNS if self._budget else 0)
        self._screened = BottomK(min(_SCREENED_PER_SUSPECT * suspects, _MOST_SPARE_ROOM))
        self._contenders: dict[int, Candidate] = {}
        self._held: dict[bytes, Candidate] = {}
        self._room = self._budget and min(
            max(_LEAST_ROOM, _ROOM_PER_PICK * self._budget), self._budget + _MOST_SPARE_ROOM
        )
        self._shrunk_by = 1
        self._token_bytes = 0
        self._bar = 0.0

    @property
    def nbytes(self) -> int:
        """About how much memory the pool takes."""
        record = _RECORD_BYTES + self._token_bytes // max(1, len(self._held))
        return self.vocabulary.nbytes + record * (len(self._held) + len(self._reference.members))

    def holder(self, fingerprint: int) -> bytes | None:
        """The ID of the contender with this fingerprint."""
        return self._contenders[fingerprint].turn_id if fingerprint in self._contenders else None

    def offer(
        self,
        batch: Aggregated,
        sizes: Sequence[int],
        duplicates: Sequence[bool],
        screen: Screen,
        changes: Changes,
    ) -> None:
        scores = batch.screened(screen).tolist() if self._screened.size else [0.0] * len(sizes)
        sampled_to, free = max(self._reference.limit, self._drawn.limit), self._room - len(self._contenders)
        wanted: dict[int, tuple[int, bool, float]] = {}
        for index, summary in enumerate(batch.summaries):
            self.valid += 1
            drawn = draw(summary.turn_id, self._seed)
            unusualness, score = (-1, 0) if duplicates[index] else (batch.unusualness[index], scores[index])
            score += len(summary.signs)
            contends = unusualness >= 0 if free > 0 else self._passes(unusualness + drawn % 1024 / 2**20)
            free -= contends
            if contends or drawn <= sampled_to or (score > 0 and _rank(score) <= self._screened.limit):
                wanted[index] = drawn, contends, score
        for index, candidate in zip(wanted, batch.candidates(list(wanted)), strict=True):
            candidate.drawn, contends, candidate.screened = wanted[index]
            candidate.size = sizes[index]
            self._reference.enter(candidate.drawn, candidate)
            self._enter(candidate, contends, changes)
            if len(self._contenders) > 2 * self._room:
                self._thin(self._room, changes)
        self.vocabulary.limit(_VOCABULARY_WORDS // self._shrunk_by)

    def restore(self, candidates: Iterable[Candidate], learned: Learned) -> None:
        stored = lowest(candidates, self._seed)
        # The draw may have been smaller when these were admitted, and the rest are here for being unusual.
        limits = [candidate.complete_to for candidate in stored if candidate.HasField("complete_to")]
        self._drawn.limit = min([self._drawn.limit, *limits])
        for candidate in stored:
            self._hold(candidate)
            self._contenders.setdefault(candidate.fingerprint, candidate)
            self._compete(candidate)
        for turn in learned.reference:
            # A copy, since a part keeps its whole record alive.
            copy = Candidate.FromString(turn.SerializeToString())
            self._reference.enter(drawn_number(turn, self._seed), copy)
        self.valid = max(learned.valid, len(stored))

    def withdraw(self, turn_id: bytes) -> None:
        """Remove a turn, as if it had not been offered."""
        self.valid = max(0, self.valid - 1)
        for sample in (self._drawn, self._reference, self._screened):
            sample.remove(turn_id)
        if turn_id in self._held:
            if self.holder(fingerprint := self._held[turn_id].fingerprint) == turn_id:
                del self._contenders[fingerprint]
            self._release(turn_id, Changes())

    def forget(self, erased: Callable[[Candidate], bool]) -> None:
        for turn in list(self._reference.members.values()):
            if erased(turn):
                self._reference.remove(turn.turn_id)

    def halve_memory(self, changes: Changes) -> bool:
        """Take about half the memory from now on, but keep enough for the budget. False if it can't."""
        if self._shrunk_by == _MOST_SHRINKING:
            return False
        self._shrunk_by *= 2
        self.vocabulary.limit(_VOCABULARY_WORDS // self._shrunk_by)
        self._reference.resize(self._reference.size // 2)
        self._screen_only(self._screened.size // 2, changes)
        self._room = min(self._room, max(self._budget, self._room // 2))
        self._thin(2 * self._room if self._shrunk_by < _MOST_SHRINKING else self._room, changes)
        return True

    def free_disk(self, changes: Changes) -> bool:
        """Free about a quarter of the stored bytes. The draw is never touched. False if it can't."""
        spare = [c for c in self._ranked(len(self._contenders)) if c.turn_id not in self._drawn.members]
        places = {candidate.turn_id: place for place, candidate in enumerate(spare)}
        # The budget's worth goes last. Before that, the large and redundant go first.
        spare.sort(key=lambda c: (places[c.turn_id] >= self._budget, c.size * (places[c.turn_id] + 1)))
        target, able = self.stored * 3 // 4, bool(spare or self._screened.members)
        self._screen_only(self._screened.size * 3 // 4, changes)
        while spare and self.stored > target:
            loser = spare.pop()
            del self._contenders[loser.fingerprint]
            self._release(loser.turn_id, changes)
        self._room = min(self._room, max(self._budget, len(self._contenders)))
        return able

    def learned(self) -> Learned:
        return self._with_reference(self.vocabulary.record())

    def shortlist(self, *, short: bool) -> PoolSnapshot:
        candidates = self._held
        if short:
            best = self._ranked(_SHORTLIST_PER_PICK * self._budget)
            candidates = self._drawn.members | self._screened.members | {c.turn_id: c for c in best}
        turns = [*candidates.values(), *self._reference.members.values()]
        learned = self._with_reference(self.vocabulary.extract(turns, 1000))
        return PoolSnapshot(
            candidates=candidates.values(), learned=learned, complete_to=max(0, self._drawn.limit)
        )

    def _with_reference(self, learned: Learned) -> Learned:
        learned.valid = self.valid
        learned.reference.extend(self._reference.members.values())
        return learned

    def _passes(self, unusualness: float) -> bool:
        """The gate. Its bar moves so that the nth turn has a chance of about room / n."""
        if not self._room:
            return False
        passes = unusualness >= self._bar
        step = 1 / (2 * _LEAST_ROOM)
        self._bar = max(0, self._bar + step * (passes - self._room / self.valid))
        return passes

    def _enter(self, candidate: Candidate, contends: bool, changes: Changes) -> None:
        if candidate.turn_id in self._held:
            return
        self._hold(candidate)
        changes.admitted[candidate.turn_id] = candidate
        if contends:
            self._contenders.setdefault(candidate.fingerprint, candidate)
        for loser in {candidate.turn_id, *self._compete(candidate)}:
            self._release(loser, changes)
        candidate.complete_to = max(0, self._drawn.limit)

    def _compete(self, candidate: Candidate) -> list[bytes]:
        """Enter a candidate in the draw and among the likely failures. Returns the IDs that lose a place."""
        losers = self._drawn.enter(drawn_number(candidate, self._seed), candidate)
        if candidate.screened > 0:
            losers += self._screened.enter(_rank(candidate.screened), candidate)
        return losers

    def _screen_only(self, size: int, changes: Changes) -> None:
        for loser in self._screened.resize(size):
            self._release(loser, changes)

    def _hold(self, candidate: Candidate) -> None:
        self._held[candidate.turn_id] = candidate
        self.stored += candidate.size
        self._token_bytes += _token_bytes(candidate)

    def _release(self, turn_id: bytes, changes: Changes) -> None:
        """Evict a candidate, unless it has another reason to stay."""
        candidate = self._held[turn_id]
        sampled = turn_id in self._drawn.members or turn_id in self._screened.members
        if sampled or self._contenders.get(candidate.fingerprint) is candidate:
            return
        del self._held[turn_id]
        self.stored -= candidate.size
        self._token_bytes -= _token_bytes(candidate)
        if changes.admitted.pop(turn_id, None) is None:
            changes.evicted.append(turn_id)

    def _thin(self, keep: int, changes: Changes) -> None:
        if len(self._contenders) > keep:
            before = self._contenders
            self._contenders = {candidate.fingerprint: candidate for candidate in self._ranked(keep)}
            for fingerprint in before.keys() - self._contenders.keys():
                self._release(before[fingerprint].turn_id, changes)

    def _ranked(self, count: int) -> list[Candidate]:
        """The contenders that differ most, the best first."""
        # In this order, those with the same wording fall in the same part.
        contenders = sorted(self._contenders.values(), key=lambda c: (c.wording, c.fingerprint))
        parts = math.ceil(len(contenders) / _PART)
        placed = []
        for part in range(parts):
            some = contenders[len(contenders) * part // parts : len(contenders) * (part + 1) // parts]
            order = Ranking(some, self.vocabulary).farthest(math.ceil(count / parts) + 1)
            placed += [(place, part, some[index]) for place, (index, _) in enumerate(order)]
        return [candidate for _, _, candidate in sorted(placed)[:count]]


def _token_bytes(candidate: Candidate) -> int:
    return sum(map(len, (candidate.words, candidate.context, candidate.answer, candidate.follows)))


def _rank(score: float) -> int:
    """A score as a number for `BottomK`, which keeps the lowest."""
    return int(2**32 / (1 + score))


# The pools' memory. It holds 60 busy agents at full size; past that the largest pools are halved.
MEMORY_BYTES = 40 * 2**20
# The stored spans of all candidates: 25,000 turns of 20 KiB.
STORED_BYTES = 512 * 2**20
# The vocabularies of agents with no turns in this window. Those idle for longest are forgotten.
_IDLE_BYTES = 12 * 2**20
# A duplicate is recognised until between one and two times this many other requests have come.
_RECENT = 50_000
_NO_VERDICTS = Screen()


class Entry(msgspec.Struct, frozen=True, gc=False):
    summary: Summary
    size: int
    """The bytes of the turn's stored spans."""


@dataclass(frozen=True)
class Admission:
    duplicates: Mapping[bytes, bytes]
    """Each duplicate's ID, with that of the turn that it repeats."""
    admitted: Sequence[Candidate]
    """New candidates, to be stored with their spans. A duplicate can be among them, for the baseline."""
    evicted: Sequence[bytes]
    """The IDs of candidates, of any agent, that were admitted earlier and are now to be deleted."""


class Sampler:
    """Every agent's pool for the current window, within one bound on memory and one on disk."""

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
        pool = self._pools.get(agent) or self._open(agent, self._take_idle(agent))
        summaries = [entry.summary for entry in entries]
        changes = Changes()
        duplicates: dict[bytes, bytes] = {}
        screen = self.models.get(split_version(agent)[0], _NO_VERDICTS)
        self._account(pool, -1)
        for chunk in chunks(summaries):
            batch = aggregate(summaries[chunk], pool.vocabulary)
            turn_ids = [summary.turn_id for summary in batch.summaries]
            duplicates |= self._repeated(turn_ids, batch.fingerprints, pool, self._salts[agent])
            repeated = [turn_id in duplicates for turn_id in turn_ids]
            pool.offer(batch, [entry.size for entry in entries[chunk]], repeated, screen, changes)
        self._account(pool, +1)
        self._shrink_largest(
            lambda: self._memory > self._memory_bytes, lambda p: p.nbytes, Pool.halve_memory, changes
        )
        self._shrink_largest(
            lambda: self._stored > self.stored_bytes, lambda p: p.stored, Pool.free_disk, changes
        )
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
        self._take_idle(agent)
        record, stored = Learned.FromString(learned), list(candidates)
        vocabulary = Vocabulary([record])
        if not stored:
            self._keep_idle(agent, vocabulary)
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
        self._keep_idle(agent, pool.vocabulary)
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

    def _keep_idle(self, agent: str, vocabulary: Vocabulary) -> None:
        self._idle[agent] = vocabulary
        self._idle_bytes += vocabulary.nbytes
        while self._idle_bytes > _IDLE_BYTES:
            self._take_idle(next(iter(self._idle)))

    def _take_idle(self, agent: str) -> Vocabulary:
        """Take an agent's vocabulary from among the idle ones, or make one."""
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

    def _shrink_largest(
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

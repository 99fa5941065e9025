"""One agent's candidates for one window.

A turn is held while it is in the bottom-k sample for the baseline, or is a *contender* for the diverse picks.
No two contenders are exact duplicates. Until there is a pool's worth of them, every distinct turn
becomes one, so the budget can always be filled. After that a turn must pass the gate, and each time
the contenders have doubled, farthest-first decides which stay.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Learned, PoolSnapshot
from otel_eval_forwarder.sampling.aggregation import Aggregated
from otel_eval_forwarder.sampling.bottom_k import NO_LIMIT, BottomK, lowest, number
from otel_eval_forwarder.sampling.choice import Quota
from otel_eval_forwarder.sampling.ranking import Ranking
from otel_eval_forwarder.sampling.vocabulary import Vocabulary

# Contenders kept for each pick, and at least: more found no more topics.
_ROOM_PER_PICK, _LEAST_ROOM = 5, 150
# A large budget is already a large pool.
_MOST_SPARE_ROOM = 2000
_SHORTLIST_PER_PICK = 2
# Drawn beyond the baseline's quota, to stand in for those that were judged before or are purged.
_SPARE_DRAWS = 8
_REFERENCE = 256
_WORDS = 65_536
# Farthest-first takes quadratic time, so a large pool is thinned in parts.
_PART = 2000
# A candidate's record and its places in the tables, apart from its tokens.
_RECORD_BYTES = 900
# How far a pool can be squeezed: a 32nd still leaves 2,048 words.
_TIGHTEST = 32


@dataclass
class Changes:
    admitted: dict[bytes, Candidate] = field(default_factory=dict)
    evicted: list[bytes] = field(default_factory=list)


class Pool:
    def __init__(self, quota: Quota, seed: int, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.valid = 0
        self.stored = 0
        """The bytes of the held turns' spans."""
        self._budget, self._seed = quota.total, seed
        self._drawn = BottomK(quota.baseline and quota.baseline + _SPARE_DRAWS)
        self._reference = BottomK(_REFERENCE if self._budget else 0)
        self._contenders: dict[int, Candidate] = {}
        self._held: dict[bytes, Candidate] = {}
        self._room = self._budget and min(
            max(_LEAST_ROOM, _ROOM_PER_PICK * self._budget), self._budget + _MOST_SPARE_ROOM
        )
        self._squeezed = 1
        self._token_bytes = 0
        self._bar = 0.0

    @property
    def nbytes(self) -> int:
        """About how much memory it takes."""
        record = _RECORD_BYTES + self._token_bytes // max(1, len(self._held))
        return self.vocabulary.nbytes + record * (len(self._held) + len(self._reference.members))

    def holds(self, fingerprint: int) -> bool:
        return fingerprint in self._contenders

    def offer(
        self, batch: Aggregated, sizes: Sequence[int], duplicates: Sequence[bool], changes: Changes
    ) -> None:
        for index, summary in enumerate(batch.summaries):
            self.valid += 1
            drawn = number(summary.turn_id, self._seed)
            contends = self._passes(-1 if duplicates[index] else batch.promise[index] + drawn % 1024 / 2**20)
            if contends or drawn <= self._reference.limit or drawn <= self._drawn.limit:
                candidate = batch.candidate(index, sizes[index])
                self._reference.enter(drawn, candidate)
                self._enter(candidate, drawn, contends, changes)
                if len(self._contenders) > 2 * self._room:
                    self._thin(self._room, changes)
        self.vocabulary.limit(_WORDS // self._squeezed)

    def restore(self, candidates: Iterable[Candidate], learned: Learned) -> None:
        stored = lowest(candidates, NO_LIMIT, self._seed)
        for candidate in stored:
            self._hold(candidate)
            self._drawn.enter(number(candidate.turn_id, self._seed), candidate)
            self._contenders.setdefault(candidate.fingerprint, candidate)
        for turn in learned.reference:
            # A copy, since a part keeps its whole record alive.
            copy = Candidate.FromString(turn.SerializeToString())
            self._reference.enter(number(turn.turn_id, self._seed), copy)
        self.valid = max(learned.valid, len(stored))

    def squeeze(self, changes: Changes) -> bool:
        """Take about half the memory from now on, but keep enough for the budget. False if it can't."""
        if self._squeezed == _TIGHTEST:
            return False
        self._squeezed *= 2
        self.vocabulary.limit(_WORDS // self._squeezed)
        self._reference.resize(self._reference.size // 2)
        self._room = min(self._room, max(self._budget, self._room // 2))
        self._thin(2 * self._room if self._squeezed < _TIGHTEST else self._room, changes)
        return True

    def shed(self, changes: Changes) -> bool:
        """Free about a quarter of the stored bytes. The draw is never touched. False if it can't."""
        spare = [c for c in self._ranked(len(self._contenders)) if c.turn_id not in self._drawn.members]
        places = {candidate.turn_id: place for place, candidate in enumerate(spare)}
        # The budget's worth goes last. Before that, the large and redundant go first.
        spare.sort(key=lambda c: (places[c.turn_id] >= self._budget, c.size * (places[c.turn_id] + 1)))
        target, able = self.stored * 3 // 4, bool(spare)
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
            candidates = self._drawn.members | {candidate.turn_id: candidate for candidate in best}
        turns = [*candidates.values(), *self._reference.members.values()]
        learned = self._with_reference(self.vocabulary.extract(turns, 1000))
        return PoolSnapshot(
            candidates=candidates.values(), learned=learned, complete_to=max(0, self._drawn.limit)
        )

    def _with_reference(self, learned: Learned) -> Learned:
        learned.valid = self.valid
        learned.reference.extend(self._reference.members.values())
        return learned

    def _passes(self, promise: float) -> bool:
        """The bar rises with each turn that passes and sinks with time, so that the nth turn
        has a chance of about room / n: admissions grow with the logarithm of the traffic."""
        if len(self._contenders) < self._room:
            return promise >= 0
        if not self._room:
            return False
        passes = promise >= self._bar
        step = 1 / (2 * _LEAST_ROOM)
        self._bar = max(0, self._bar + step * (passes - self._room / self.valid))
        return passes

    def _enter(self, candidate: Candidate, drawn: int, contends: bool, changes: Changes) -> None:
        turn_id = candidate.turn_id
        if turn_id in self._held or not (contends or drawn <= self._drawn.limit):
            return
        self._hold(candidate)
        changes.admitted[turn_id] = candidate
        if contends:
            self._contenders[candidate.fingerprint] = candidate
        for loser in self._drawn.enter(drawn, candidate):
            self._release(loser, changes)

    def _hold(self, candidate: Candidate) -> None:
        self._held[candidate.turn_id] = candidate
        self.stored += candidate.size
        self._token_bytes += len(candidate.words) + len(candidate.context)

    def _release(self, turn_id: bytes, changes: Changes) -> None:
        """Evict it, unless it still has its other reason to stay."""
        candidate = self._held[turn_id]
        if turn_id in self._drawn.members or self._contenders.get(candidate.fingerprint) is candidate:
            return
        del self._held[turn_id]
        self.stored -= candidate.size
        self._token_bytes -= len(candidate.words) + len(candidate.context)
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

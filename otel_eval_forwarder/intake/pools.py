"""Each agent's pool of candidates: `Pools` in memory, and `Candidates` on disk with their spans.

A candidate is first in a pool, and then in a shortlist on its way to the ledger.
"""

import logging
import uuid
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.tallies import UNPOOLED, Disposition
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.otlp.bundles import pack, unpack
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist
from otel_eval_forwarder.sampling.learner import Screen
from otel_eval_forwarder.sampling.pool import STORED_BYTES, Entry, Sampler
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.settings import PREFIX, Settings, agent_names
from otel_eval_forwarder.turns.summary import Summary

log = logging.getLogger(__name__)

OTHER_AGENTS = "(other)"


@dataclass
class Pooled:
    """What one batch of turns changed."""

    dispositions: defaultdict[Disposition, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    """The IDs of the turns that got each disposition."""
    originals: dict[bytes, bytes] = field(default_factory=dict)
    """For each duplicate, the turn that it repeats."""
    admitted: dict[bytes, tuple[str, Candidate]] = field(default_factory=dict)
    """The new candidates with their agents, by turn ID."""
    evicted: list[bytes] = field(default_factory=list)


class Pools:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.sampler = Sampler(
            budget_for=settings.budget_for,
            baseline_share=settings.baseline_share,
            suspect_share=settings.suspect_share,
            seed=settings.seed,
        )
        self.agents: set[str] = set()
        """The keys that have a place in this selection: those seen in it, and the last one's steady ones."""
        self._unpooled: set[str] = set()
        self._turns: Counter[str] = Counter()
        self._changed: set[str] = set()

    def take(self, entries: Iterable[Entry]) -> Pooled:
        pooled = Pooled()
        valid: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            summary, agent = entry.summary, entry.summary.agent
            if agent not in self.agents:
                agent = self._place(agent, self._unpooled if summary.outcome in UNPOOLED else self.agents)
            if summary.outcome is Outcome.ELIGIBLE:
                valid[agent].append(entry)
            else:
                refusal = Disposition(agent, summary.outcome, "", summary.hint_code, summary.hint_detail)
                pooled.dispositions[refusal].append(summary.turn_id)
        for agent, some in valid.items():
            self._offer(agent, some, pooled)
            self._turns[agent] += len(some)
        self._changed.update(valid)
        return pooled

    def withdraw(self, agent: str, turn_id: bytes) -> None:
        """Take back a valid turn that is to be read again."""
        self.sampler.withdraw(agent, turn_id)

    def limit_stored(self, nbytes: int) -> None:
        """Hold the candidates' spans to what the disk can spare."""
        self.sampler.stored_bytes = min(STORED_BYTES, nbytes)

    def take_changed(self) -> set[str]:
        """The agents from which the sampler has learned since the last call."""
        changed, self._changed = self._changed, set()
        return changed

    def end_selection(self) -> None:
        """Agents with more than one turn keep their places, so keys that never repeat cannot take them."""
        if 2 * self._turns[OTHER_AGENTS] > self._turns.total():
            log.warning(
                "%d of %d valid turns share the key %s and its one budget, since there are over %d agent "
                "keys. Raise %sMAX_AGENTS, or keep values that seldom repeat out of the agents' names and "
                "%sAGENT_KEY_ATTRIBUTES.",
                *(self._turns[OTHER_AGENTS], self._turns.total(), OTHER_AGENTS),
                *(self._settings.max_agents, PREFIX, PREFIX),
            )
        del self._turns[OTHER_AGENTS]
        # Half of the places stay open to newcomers, such as the agents' next versions.
        busiest = self._turns.most_common(self._settings.max_agents // 2)
        self.agents = {agent for agent, turns in busiest if turns > 1}
        self._unpooled.clear()
        self._turns.clear()

    def _place(self, agent: str, places: set[str]) -> str:
        if agent not in places and len(places) >= self._settings.max_agents:
            agent = next(
                (name for name in agent_names(agent) if name in self._settings.agent_budgets), OTHER_AGENTS
            )
        places.add(agent)
        return agent

    def _offer(self, agent: str, entries: list[Entry], pooled: Pooled) -> None:
        admission = self.sampler.offer(agent, entries)
        turn_ids, duplicates = [entry.summary.turn_id for entry in entries], admission.duplicates
        if duplicates:
            pooled.dispositions[Disposition(agent, Outcome.DUPLICATE, Reason.DUPLICATE)] = [*duplicates]
            pooled.originals.update(duplicates)
            turn_ids = [turn_id for turn_id in turn_ids if turn_id not in duplicates]
        if turn_ids:
            reason = Reason.REDUNDANT if self._settings.budget_for(agent) else Reason.NO_BUDGET
            pooled.dispositions[Disposition(agent, Outcome.ELIGIBLE, reason)] = turn_ids
        pooled.admitted.update((candidate.turn_id, (agent, candidate)) for candidate in admission.admitted)
        pooled.evicted += [t for t in admission.evicted if pooled.admitted.pop(t, None) is None]


_OWNER = "turn_id, coalesce(later_turn_of, turn_id), agent, conversation_id, user_id"
_DECIDED = "FROM candidates LEFT JOIN decisions USING (turn_id)"
_POOLED = "turn_id NOT IN (SELECT turn_id FROM shortlisted)"


class Owner(NamedTuple):
    """Whose a turn's content is."""

    turn_id: bytes
    trace_id: bytes
    agent: str
    conversation_id: str
    user_id: str

    @classmethod
    def of(cls, turn: Summary) -> "Owner":
        return cls(turn.turn_id, turn.trace_id, turn.agent, turn.conversation_id, turn.user_id)

    @classmethod
    def unread(cls, trace_id: bytes) -> "Owner":
        return cls(trace_id, trace_id, "", "", "")


class ErasureFilter(Protocol):
    """Tells which stored turns and agents an erasure covers."""

    def turn(self, owner: Owner, bundle: bytes) -> bool: ...

    def agent(self, key: str) -> bool:
        """Whether all that was learned of this agent goes."""

    def learned(self, turn: Candidate) -> bool:
        """Whether it covers a turn of which only the sampler's record is left."""


class StoredCandidate(NamedTuple):
    turn_id: bytes
    conversation_id: str
    user_id: str
    content: bytes


class Candidates:
    def __init__(self, file: IntakeFile, settings: Settings, counted_agents: Sequence[str]) -> None:
        self._file, self._settings = file, settings
        self.size = file.content_bytes("candidates")
        self.unpublished: int = file.one("SELECT count(*) FROM shortlists")
        self.pools = Pools(settings)
        self.pools.agents.update(counted_agents)
        learned = dict(file.run("SELECT agent, record FROM learned ORDER BY at"))
        for agent in dict.fromkeys([*learned, *counted_agents]):
            self._restore(agent, learned.get(agent, b""))

    def offer(self, turns: Mapping[bytes, tuple[Summary, bytes]]) -> Pooled:
        """Takes summaries and bundles by turn ID. The pools leave room for exports, and for a choice."""
        room = min(self._settings.max_intake_bytes // 2, (self._file.room() + self.size) // 2)
        self.pools.limit_stored(max(0, room))
        pooled = self.pools.take([Entry(summary, len(bundle)) for summary, bundle in turns.values()])
        self.delete([*pooled.evicted, *pooled.admitted])
        for turn_id, (agent, candidate) in pooled.admitted.items():
            summary, bundle = turns[turn_id]
            self.size += len(content := pack(bundle))
            self._file.run(
                "INSERT INTO candidates (turn_id, agent, conversation_id, user_id, record, content, unused) "
                "VALUES (?, ?, ?, ?, ?, ?, 0)",
                *(turn_id, agent, summary.conversation_id, summary.user_id),
                *(candidate.SerializeToString(), content),
            )
        return pooled

    def use_models(self, models: Mapping[str, Screen]) -> None:
        self.pools.sampler.models = models

    def withdraw(self, agent: str, turn_id: bytes) -> None:
        self.pools.withdraw(agent, turn_id)
        self.delete([turn_id])

    def among(self, turn_ids: Iterable[bytes]) -> list[tuple[Owner, bytes]]:
        """The candidates among these turns, with their bundles."""
        rows = self._file.among(f"SELECT {_OWNER}, content {_DECIDED} WHERE turn_id IN ({{}})", turn_ids)
        return [(Owner(*owner), unpack(content)) for *owner, content in rows]

    def renew(self, turn_id: bytes, bundle: bytes) -> None:
        """Give a turn other spans, if it is a candidate."""
        if old := self._file.one("SELECT length(content) FROM candidates WHERE turn_id = ?", turn_id):
            self.size += len(content := pack(bundle)) - old
            self._file.run("UPDATE candidates SET content = ? WHERE turn_id = ?", content, turn_id)

    def delete(self, turn_ids: Sequence[bytes]) -> None:
        self.size -= self._file.delete("candidates", "turn_id", turn_ids)
        self._file.among("DELETE FROM shortlisted WHERE turn_id IN ({})", turn_ids)

    def erase(self, erasure: ErasureFilter, trace_ids: Container[bytes], now: float) -> list[Owner]:
        """Erase the covered turns and all turns of these traces. Returns whose they were."""
        rows = self._file.run(f"SELECT {_OWNER}, content {_DECIDED}")
        stored = ((Owner(*owner), unpack(content)) for *owner, content in rows)
        found = [one for one, bundle in stored if one.trace_id in trace_ids or erasure.turn(one, bundle)]
        self.delete([owner.turn_id for owner in found])
        sampler, turn_ids = self.pools.sampler, {owner.turn_id for owner in found}
        sampler.forget(lambda turn: turn.turn_id in turn_ids or erasure.learned(turn))
        self.save_learned(now, self.pools.agents)
        touched = {owner.agent for owner in found}
        whole = set(
            filter(erasure.agent, touched.union(a for (a,) in self._file.run("SELECT agent FROM learned")))
        )
        self._file.among("DELETE FROM learned WHERE agent IN ({})", whole)
        for agent in touched | whole:
            self._restore(agent, b"" if agent in whole else sampler.learned(agent))
        return found

    def shortlist(self, shortlist: Shortlist) -> tuple[list[bytes], list[bytes]]:
        """Store it, with its agent's pool if it counts turns. Returns the turns in it, and those left out."""
        shortlist.id, listed, left = uuid.uuid4().hex, [], []
        if shortlist.tallies:
            in_fleet = self._settings.database_url is not None
            shortlist.pool.CopyFrom(self.pools.sampler.drain(shortlist.agent, shortlist=in_fleet))
            listed = [candidate.turn_id for candidate in shortlist.pool.candidates]
            self._file.run_each("REPLACE INTO shortlisted VALUES (?, ?)", [(t, shortlist.id) for t in listed])
            self.delete(left := list(self._pool(shortlist.agent)))
        self._file.run(
            "INSERT INTO shortlists VALUES (NULL, ?, ?)", shortlist.id, shortlist.SerializeToString()
        )
        self.unpublished += 1
        return listed, left

    def oldest_shortlist(self) -> Shortlist | None:
        record = self._file.one("SELECT record FROM shortlists ORDER BY place LIMIT 1")
        return None if record is None else Shortlist.FromString(record)

    def some_of(self, shortlist: Shortlist, most_bytes: int) -> list[StoredCandidate]:
        query = """SELECT turn_id, conversation_id, user_id, content
                   FROM shortlisted JOIN candidates USING (turn_id) WHERE shortlist = ?"""
        return list(map(StoredCandidate._make, self._file.first(most_bytes, query, shortlist.id)))

    def delete_shortlist(self, shortlist: Shortlist) -> None:
        self._file.run("DELETE FROM shortlisted WHERE shortlist = ?", shortlist.id)
        self.unpublished -= self._file.run("DELETE FROM shortlists WHERE id = ?", shortlist.id).rowcount

    def save_learned(self, now: float, agents: Iterable[str] = ()) -> None:
        """Save what the sampler knows of these agents, and of all that had turns since the last call."""
        for agent in self.pools.take_changed().union(agents):
            if learned := self.pools.sampler.learned(agent):
                self._file.run("REPLACE INTO learned VALUES (?, ?, ?)", agent, now, learned)

    def forget_learned(self, before: float) -> None:
        recent = "SELECT agent FROM learned ORDER BY at DESC LIMIT ?"
        keep = self._settings.max_agents + 1
        self._file.run(f"DELETE FROM learned WHERE at < ? OR agent NOT IN ({recent})", before, keep)

    def _pool(self, agent: str) -> dict[bytes, bytes]:
        query = f"SELECT turn_id, record FROM candidates WHERE agent = ? AND {_POOLED} ORDER BY id"
        return dict(self._file.run(query, agent))

    def _restore(self, agent: str, learned: bytes) -> None:
        self.pools.sampler.restore(agent, [*map(Candidate.FromString, self._pool(agent).values())], learned)

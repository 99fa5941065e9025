"""The pools, mirrored on disk: candidates with their spans, and what the sampler has learned.

A candidate is first in a pool, and then in a shortlist on its way to the ledger.
"""

import uuid
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.pooling import Pooled, Pools
from otel_eval_forwarder.otlp.bundles import pack, unpack
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist
from otel_eval_forwarder.sampling.sampler import Entry
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.summary import Summary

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


class Covering(Protocol):
    """What an erasure is about."""

    def turn(self, owner: Owner, bundle: bytes) -> bool: ...

    def agent(self, key: str) -> bool:
        """Whether all that was learned of this agent goes."""

    def learned(self, turn: Candidate) -> bool:
        """For a turn of which only the sampler's record is left."""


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
                "INSERT INTO candidates VALUES (NULL, ?, ?, ?, 0, ?, ?, ?)",
                *(
                    turn_id,
                    agent,
                    summary.conversation_id,
                    candidate.SerializeToString(),
                    content,
                    summary.user_id,
                ),
            )
        return pooled

    def withdraw(self, agent: str, turn_id: bytes) -> None:
        self.pools.withdraw(agent, turn_id)
        self.delete([turn_id])

    def among(self, turn_ids: Iterable[bytes]) -> list[tuple[Owner, bytes]]:
        """Those that are candidates, with their bundles."""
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

    def erase(self, covering: Covering, trace_ids: Container[bytes], now: float) -> list[Owner]:
        """The covered turns, and all of these traces."""
        rows = self._file.run(f"SELECT {_OWNER}, content {_DECIDED}")
        stored = ((Owner(*owner), unpack(content)) for *owner, content in rows)
        found = [one for one, bundle in stored if one.trace_id in trace_ids or covering.turn(one, bundle)]
        self.delete([owner.turn_id for owner in found])
        sampler, turn_ids = self.pools.sampler, {owner.turn_id for owner in found}
        sampler.forget(lambda turn: turn.turn_id in turn_ids or covering.learned(turn))
        self.save_learned(now, self.pools.agents)
        touched = {owner.agent for owner in found}
        whole = set(
            filter(covering.agent, touched.union(a for (a,) in self._file.run("SELECT agent FROM learned")))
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
        """Of these agents, and of all from which the sampler has learned since the last call."""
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

"""Candidates with their spans: first in a pool, then in a publication on its way to the ledger."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from otel_eval_forwarder.intake.store.file import IntakeFile
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist


class Held(NamedTuple):
    """A candidate's spans, and what the ledger needs to know of them."""

    trace_id: bytes
    conversation_id: str
    delivered: bool
    content: bytes


class Candidates:
    def __init__(self, file: IntakeFile) -> None:
        self._file = file
        self.size = 0
        """The bytes of their spans."""

    def recount(self) -> None:
        self.size = self._file.content_bytes("candidates")

    def add(self, candidates: Iterable[tuple[str, Candidate, Held]]) -> None:
        rows = [
            (h.trace_id, agent, h.conversation_id, h.delivered, candidate.SerializeToString(), h.content)
            for agent, candidate, h in candidates
        ]
        self._file.run_each("INSERT INTO candidates VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)
        self.size += sum(len(row[-1]) for row in rows)

    def delete(self, trace_ids: Sequence[bytes]) -> None:
        self.size -= self._file.delete("candidates", "trace_id", trace_ids)

    def pool(self, agent: str) -> dict[bytes, bytes]:
        """Each candidate's record, by its trace ID."""
        query = """SELECT trace_id, record FROM candidates
                   WHERE agent = ? AND trace_id NOT IN (SELECT trace_id FROM shortlisted) ORDER BY id"""
        return dict(self._file.run(query, agent))

    def owners(self) -> list[tuple[bytes, str, str]]:
        """The trace ID, agent and conversation of each."""
        return self._file.run("SELECT trace_id, agent, conversation_id FROM candidates").fetchall()

    def add_publication(self, publication: Shortlist) -> None:
        self._file.run(
            "INSERT INTO publications VALUES (?, 0, ?)",
            publication.id,
            publication.SerializeToString(),
        )
        self._file.run_each(
            "INSERT OR REPLACE INTO shortlisted VALUES (?, ?)",
            [(candidate.turn_id, publication.id) for candidate in publication.pool.candidates],
        )

    def unpublished(self) -> int:
        return int(self._file.one("SELECT count(*) FROM publications"))

    def next_publication(self) -> Shortlist | None:
        """The oldest."""
        row = self._file.run("SELECT record FROM publications ORDER BY rowid LIMIT 1").fetchone()
        return Shortlist.FromString(row[0]) if row else None

    def spans(self, publication: Shortlist, after: bytes, most_bytes: int) -> list[Held]:
        """A slice of its candidates, in the order of their trace IDs."""
        query = """SELECT trace_id, conversation_id, delivered, content
                   FROM shortlisted JOIN candidates USING (trace_id)
                   WHERE publication = ? AND trace_id > ? ORDER BY trace_id"""
        rows = self._file.first(most_bytes, query, publication.id, after)
        return [Held(t, c, bool(d), s) for t, c, d, s in rows]

    def delete_publication(self, publication: Shortlist) -> None:
        self.delete([candidate.turn_id for candidate in publication.pool.candidates])
        self._file.run("DELETE FROM shortlisted WHERE publication = ?", publication.id)
        self._file.run("DELETE FROM publications WHERE id = ?", publication.id)

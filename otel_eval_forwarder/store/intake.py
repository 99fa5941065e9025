"""This replica's own file: open traces, pools, and a line for every trace that has settled.

A trace's fragments are deleted in the transaction that records its decision, counts it and stores it
as a candidate. So whenever the process dies, each acknowledged trace is either open or decided.
"""

import sqlite3
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from otel_eval_forwarder.pipeline.assembly import Stored
from otel_eval_forwarder.pipeline.pooling import Ruling
from otel_eval_forwarder.pipeline.windows import Window
from otel_eval_forwarder.records.v1.publication_pb2 import Publication, Tally
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.store import files

FILE_NAME = "intake.db"
VERSION = 1
PUBLISHED = "published"  # The reason of a trace whose fate is in the ledger.

_SCHEMA = """
CREATE TABLE replica (id TEXT NOT NULL);
-- The windows that have been opened. The last is the current one.
CREATE TABLE windows (start INTEGER NOT NULL, "end" INTEGER NOT NULL, UNIQUE (start, "end"));
CREATE TABLE fragments (
    id INTEGER PRIMARY KEY, trace_id BLOB NOT NULL, items INTEGER NOT NULL, size INTEGER NOT NULL,
    digest INTEGER NOT NULL, content BLOB NOT NULL
);
CREATE TABLE rulings (
    id INTEGER PRIMARY KEY, agent TEXT NOT NULL, outcome TEXT NOT NULL, reason TEXT NOT NULL,
    hint TEXT NOT NULL, UNIQUE (agent, outcome, reason, hint)
);
CREATE TABLE decisions (
    id INTEGER PRIMARY KEY, trace_id BLOB NOT NULL UNIQUE, ruling INTEGER NOT NULL, at INTEGER NOT NULL
);
CREATE TABLE tallies (
    agent TEXT NOT NULL, outcome TEXT NOT NULL, traces INTEGER NOT NULL, example BLOB NOT NULL,
    hint TEXT NOT NULL, PRIMARY KEY (agent, outcome)
);
-- In a pool, unless shortlisted.
CREATE TABLE candidates (
    id INTEGER PRIMARY KEY, trace_id BLOB NOT NULL UNIQUE, agent TEXT NOT NULL,
    conversation_id TEXT NOT NULL, delivered INTEGER NOT NULL, record BLOB NOT NULL, content BLOB NOT NULL
);
CREATE INDEX candidates_by_agent ON candidates (agent);
CREATE TABLE shortlisted (trace_id BLOB PRIMARY KEY, publication TEXT NOT NULL) WITHOUT ROWID;
CREATE INDEX shortlisted_by_publication ON shortlisted (publication);
CREATE TABLE publications (id TEXT NOT NULL UNIQUE, after_delivery INTEGER NOT NULL, record BLOB NOT NULL);
CREATE TABLE learned (agent TEXT PRIMARY KEY, at REAL NOT NULL, record BLOB NOT NULL);
CREATE TABLE undelivered (id INTEGER PRIMARY KEY AUTOINCREMENT, trace_id BLOB NOT NULL, content BLOB NOT NULL)
"""

_WINDOWS_KEPT = 10_000  # How far a clock can step back and still find its window closed.
_PARAMETERS = 500


class Held(NamedTuple):
    """A candidate's spans, and what the ledger needs to know of them."""

    trace_id: bytes
    conversation_id: str
    delivered: bool
    content: bytes


class Intake:
    """Not thread-safe. Every call is made inside `transaction`."""

    def __init__(self, state_dir: Path) -> None:
        self._path = files.private_file(state_dir, FILE_NAME)
        self._db = files.open_sqlite(self._path, _SCHEMA, VERSION)
        with self.transaction():
            if not self._one("SELECT count(*) FROM replica"):
                self._db.execute("INSERT INTO replica VALUES (?)", (uuid.uuid4().hex,))
            self.replica: str = self._one("SELECT id FROM replica")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with self._db:
                yield
        except sqlite3.Error as error:
            raise files.failure(self._path, error) from None

    def close(self) -> None:
        self._db.close()

    def scrub(self) -> None:
        """Leave no copy of deleted content in the write-ahead log."""
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    # Open traces

    def add_fragments(self, fragments: Iterable[tuple[Stored, bytes]]) -> None:
        self._db.executemany(
            "INSERT INTO fragments VALUES (?, ?, ?, ?, ?, ?)",
            [(f.row, f.trace_id, f.items, f.size, f.digest, content) for f, content in fragments],
        )

    def fragments(self) -> Iterator[Stored]:
        rows = self._db.execute("SELECT id, trace_id, items, size, length(content), digest FROM fragments")
        return (Stored(row, trace_id, items, size, packed, digest, True) for row, trace_id, items, size, packed, digest in rows)

    def last_fragment(self) -> int:
        return int(self._one("SELECT coalesce(max(id), 0) FROM fragments"))

    def fragment_contents(self, rows: Sequence[int]) -> dict[int, bytes]:
        return dict(self._among("SELECT id, content FROM fragments WHERE id IN ({})", rows))

    def delete_fragments(self, rows: Sequence[int]) -> None:
        self._among("DELETE FROM fragments WHERE id IN ({})", rows)

    # Decisions

    def outcomes(self, trace_ids: Sequence[bytes]) -> dict[bytes, str]:
        """Of those that are already decided."""
        query = "SELECT trace_id, outcome FROM decisions JOIN rulings r ON ruling = r.id WHERE trace_id IN ({})"
        return dict(self._among(query, trace_ids))

    def add_decisions(self, rulings: Mapping[bytes, Ruling], now: float) -> None:
        ids = {r: self._ruling_id(r.agent, r.outcome, r.reason, r.hint) for r in set(rulings.values())}
        at = int(now)
        self._db.executemany(
            "INSERT INTO decisions (trace_id, ruling, at) VALUES (?, ?, ?)",
            [(trace_id, ids[ruling], at) for trace_id, ruling in rulings.items()],
        )

    def set_reason(self, trace_ids: Sequence[bytes], reason: str) -> None:
        query = "SELECT d.id, agent, outcome FROM decisions d JOIN rulings r ON ruling = r.id WHERE trace_id IN ({})"
        rows = self._among(query, trace_ids)
        ids = {key: self._ruling_id(*key, reason, "") for key in {(agent, outcome) for _, agent, outcome in rows}}
        self._db.executemany(
            "UPDATE decisions SET ruling = ? WHERE id = ?", [(ids[agent, outcome], row) for row, agent, outcome in rows]
        )

    def forget_decisions(self, before: float, keep: int, most: int) -> int:
        """Delete up to `most` of the oldest, if they are too old or too many. A candidate's stays."""
        return self._db.execute(
            """DELETE FROM decisions WHERE id IN (
                   SELECT id FROM decisions WHERE trace_id NOT IN (SELECT trace_id FROM candidates) ORDER BY id LIMIT ?
               ) AND (at < ? OR id <= (SELECT max(id) FROM decisions) - ?)""",
            (most, before, keep),
        ).rowcount

    def forget_unused(self, before: float, agents: int) -> None:
        self._db.execute("DELETE FROM rulings WHERE id NOT IN (SELECT ruling FROM decisions)")
        self._db.execute(
            "DELETE FROM learned WHERE at < ? OR agent NOT IN (SELECT agent FROM learned ORDER BY at DESC LIMIT ?)",
            (before, agents),
        )

    # The current round

    def window(self) -> Window | None:
        row = self._db.execute('SELECT start, "end" FROM windows ORDER BY rowid DESC LIMIT 1').fetchone()
        return Window(*row) if row else None

    def was_opened(self, window: Window) -> bool:
        return bool(self._one('SELECT count(*) FROM windows WHERE start = ? AND "end" = ?', *window))

    def open_window(self, window: Window) -> None:
        row = self._db.execute("INSERT INTO windows VALUES (?, ?)", window).lastrowid or 0
        self._db.execute("DELETE FROM windows WHERE rowid <= ?", (row - _WINDOWS_KEPT,))

    def add_tallies(self, tallies: Mapping[str, Sequence[Tally]]) -> None:
        self._db.executemany(
            """INSERT INTO tallies VALUES (?, ?, ?, ?, ?) ON CONFLICT (agent, outcome)
               DO UPDATE SET traces = traces + excluded.traces, example = excluded.example, hint = excluded.hint""",
            [(agent, t.outcome, t.traces, t.example, t.hint) for agent, some in tallies.items() for t in some],
        )

    def agents(self) -> list[str]:
        return [agent for (agent,) in self._db.execute("SELECT DISTINCT agent FROM tallies")]

    def take_tallies(self, agent: str) -> list[Tally]:
        rows = self._db.execute("SELECT outcome, traces, example, hint FROM tallies WHERE agent = ?", (agent,))
        tallies = [Tally(outcome=o, traces=n, example=e, hint=h) for o, n, e, h in rows]
        self._db.execute("DELETE FROM tallies WHERE agent = ?", (agent,))
        return tallies

    def add_candidates(self, candidates: Iterable[tuple[str, Candidate, Held]]) -> None:
        self._db.executemany(
            "INSERT INTO candidates VALUES (NULL, ?, ?, ?, ?, ?, ?)",
            [
                (held.trace_id, agent, held.conversation_id, held.delivered, c.SerializeToString(), held.content)
                for agent, c, held in candidates
            ],
        )

    def delete_candidates(self, trace_ids: Sequence[bytes]) -> None:
        self._among("DELETE FROM candidates WHERE trace_id IN ({})", trace_ids)

    def pool(self, agent: str) -> dict[bytes, bytes]:
        """Each candidate's record, by its trace ID."""
        query = """SELECT trace_id, record FROM candidates
                   WHERE agent = ? AND trace_id NOT IN (SELECT trace_id FROM shortlisted) ORDER BY id"""
        return dict(self._db.execute(query, (agent,)))

    def candidate_owners(self) -> list[tuple[bytes, str, str]]:
        """The trace ID, agent and conversation of every candidate."""
        return self._db.execute("SELECT trace_id, agent, conversation_id FROM candidates").fetchall()

    def candidate_bytes(self) -> int:
        return int(self._one("SELECT total(length(content)) FROM candidates"))

    def save_learned(self, agent: str, record: bytes, now: float) -> None:
        self._db.execute("INSERT OR REPLACE INTO learned VALUES (?, ?, ?)", (agent, now, record))

    def learned(self) -> dict[str, bytes]:
        return dict(self._db.execute("SELECT agent, record FROM learned ORDER BY at"))

    # Publications that have not reached the ledger

    def add_publication(self, publication: Publication) -> None:
        self._db.execute(
            "INSERT INTO publications SELECT ?, coalesce(max(id), 0), ? FROM undelivered",
            (publication.id, publication.SerializeToString()),
        )
        self._db.executemany(
            "INSERT INTO shortlisted VALUES (?, ?)",
            [(candidate.trace_id, publication.id) for candidate in publication.shortlist.candidates],
        )

    def unpublished(self) -> int:
        return int(self._one("SELECT count(*) FROM publications"))

    def next_publication(self, *, await_delivery: bool) -> tuple[Publication, list[Held]] | None:
        """The oldest. With `await_delivery`, only once the traces that settled before it are delivered."""
        row = self._db.execute("SELECT after_delivery, record FROM publications ORDER BY rowid LIMIT 1").fetchone()
        if not row or (await_delivery and self._one("SELECT EXISTS (SELECT 1 FROM undelivered WHERE id <= ?)", row[0])):
            return None
        publication = Publication.FromString(row[1])
        rows = self._db.execute(
            """SELECT trace_id, conversation_id,
                      delivered AND trace_id NOT IN (SELECT trace_id FROM undelivered WHERE id <= ?), content
               FROM shortlisted JOIN candidates USING (trace_id) WHERE publication = ?""",
            (row[0], publication.id),
        )
        return publication, [Held(t, conversation, bool(delivered), c) for t, conversation, delivered, c in rows]

    def delete_publication(self, publication_id: str) -> None:
        for statement in (
            "DELETE FROM candidates WHERE trace_id IN (SELECT trace_id FROM shortlisted WHERE publication = ?)",
            "DELETE FROM shortlisted WHERE publication = ?",
            "DELETE FROM publications WHERE id = ?",
        ):
            self._db.execute(statement, (publication_id,))

    # Traces on their way to Application Insights, with DELIVER=all

    def add_undelivered(self, traces: Iterable[tuple[bytes, bytes]]) -> None:
        self._db.executemany("INSERT INTO undelivered VALUES (NULL, ?, ?)", traces)

    def undelivered(self, after: int, most: int, most_bytes: int) -> list[tuple[int, bytes, bytes]]:
        """The oldest: their rows, trace IDs and contents."""
        found = []
        rows = self._db.execute("SELECT * FROM undelivered WHERE id > ? ORDER BY id LIMIT ?", (after, most))
        for row in rows:
            found.append(row)
            if (most_bytes := most_bytes - len(row[2])) <= 0:
                break
        rows.close()
        return found

    def undelivered_bytes(self) -> int:
        return int(self._one("SELECT total(length(content)) FROM undelivered"))

    def delete_undelivered(self, rows: Sequence[int]) -> int:
        """Returns the bytes freed."""
        sizes = self._among("SELECT length(content) FROM undelivered WHERE id IN ({})", rows)
        self._among("DELETE FROM undelivered WHERE id IN ({})", rows)
        return sum(size for (size,) in sizes)

    def _ruling_id(self, *ruling: str) -> int:
        self._db.execute("INSERT OR IGNORE INTO rulings VALUES (NULL, ?, ?, ?, ?)", ruling)
        return int(self._one("SELECT id FROM rulings WHERE (agent, outcome, reason, hint) = (?, ?, ?, ?)", *ruling))

    def _one(self, query: str, *parameters: object) -> Any:
        return self._db.execute(query, parameters).fetchone()[0]

    def _among(self, statement: str, values: Sequence[object]) -> list[Any]:
        rows: list[Any] = []
        for start in range(0, len(values), _PARAMETERS):
            some = values[start : start + _PARAMETERS]
            rows += self._db.execute(statement.format(",".join("?" * len(some))), some)
        return rows

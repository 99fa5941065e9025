"""The intake's schema and connection."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from otel_eval_forwarder import state
from otel_eval_forwarder.state import chunks

FILE_NAME = "intake.db"
VERSION = 1
_CACHE_KIB = 24 * 1024  # Trace IDs are random, so every batch touches their whole index: 25 bytes for each.

_SCHEMA = """
CREATE TABLE replica (id TEXT NOT NULL);
-- The windows that have been opened. The last is the current one.
CREATE TABLE windows (start INTEGER NOT NULL, "end" INTEGER NOT NULL, UNIQUE (start, "end"));
CREATE TABLE fragments (
    id INTEGER PRIMARY KEY, trace_id BLOB NOT NULL, items INTEGER NOT NULL, size INTEGER NOT NULL,
    digest INTEGER NOT NULL, content BLOB NOT NULL
);
CREATE TABLE parcels (id INTEGER PRIMARY KEY, trace_ids BLOB NOT NULL, content BLOB NOT NULL);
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


class IntakeFile:
    """Plain `sqlite3`, since this file is on the path of every trace."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state.private_file(state_dir, FILE_NAME)
        self._db = state.open_sqlite(self._path, [_SCHEMA])
        self._db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with self._db:
                yield
        except sqlite3.Error as error:
            raise state.failure(self._path, error) from None

    def run(self, statement: str, *parameters: object) -> sqlite3.Cursor:
        return self._db.execute(statement, parameters)

    def run_each(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        self._db.executemany(statement, rows)

    def one(self, query: str, *parameters: object) -> Any:
        return self._db.execute(query, parameters).fetchone()[0]

    def first(self, most_bytes: int, query: str, *parameters: object) -> list[Any]:
        """Rows whose last column is content, until they hold so many bytes of it."""
        found = []
        with closing(self._db.execute(query, parameters)) as rows:
            for row in rows:
                found.append(row)
                if (most_bytes := most_bytes - len(row[-1])) <= 0:
                    break
        return found

    def among(self, statement: str, values: Sequence[object], mark: str = "?") -> list[Any]:
        """Run a statement whose `{}` stands for a list, over any number of values."""
        rows: list[Any] = []
        for some in chunks(values):
            rows += self._db.execute(statement.format(",".join([mark] * len(some))), some)
        return rows

    def delete(self, table: str, column: str, values: Sequence[object]) -> int:
        """Returns the bytes of content that the rows held."""
        sizes = self.among(f"SELECT length(content) FROM {table} WHERE {column} IN ({{}})", values)
        self.among(f"DELETE FROM {table} WHERE {column} IN ({{}})", values)
        return sum(size for (size,) in sizes)

    def content_bytes(self, table: str) -> int:
        return int(self.one(f"SELECT total(length(content)) FROM {table}"))

    def scrub(self) -> None:
        """Leave no copy of deleted content in the write-ahead log."""
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._db.close()

"""The queue's SQLite file and its formats."""

import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from otel_eval_forwarder import state

FILE_NAME = "relay.db"
_FORMATS = (
    """
    CREATE TABLE exports (
        id INTEGER PRIMARY KEY AUTOINCREMENT,  -- Never reused: one may be dropped while it is being sent.
        signal TEXT NOT NULL,
        size INTEGER NOT NULL,
        packed BLOB NOT NULL
    );
    CREATE INDEX exports_by_signal ON exports (signal, id, size)
    """,
    # Columns are added in place, so that a full queue needs no room for a copy of itself.
    """
    ALTER TABLE exports RENAME COLUMN signal TO destination;
    ALTER TABLE exports ADD key BLOB NOT NULL DEFAULT x'';
    ALTER TABLE exports ADD trace_id BLOB NOT NULL DEFAULT x'';
    ALTER TABLE exports ADD turn_id BLOB NOT NULL DEFAULT x'';
    ALTER TABLE exports ADD queued_at REAL;
    ALTER TABLE exports ADD due_at REAL NOT NULL DEFAULT 0;
    ALTER TABLE exports ADD note TEXT NOT NULL DEFAULT '';
    ALTER TABLE exports ADD in_doubt INTEGER NOT NULL DEFAULT 0;
    UPDATE exports SET queued_at = strftime('%s');
    DROP INDEX exports_by_signal;
    CREATE INDEX exports_in_order ON exports (destination, due_at, id, size);
    CREATE INDEX exports_by_key ON exports (key);
    CREATE INDEX exports_by_age ON exports (queued_at);
    CREATE TABLE sent_spans (id INTEGER PRIMARY KEY, digest INTEGER NOT NULL UNIQUE, agent_of BLOB);
    CREATE INDEX agent_spans ON sent_spans (agent_of) WHERE agent_of IS NOT NULL;
    CREATE TABLE receipts (id INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, failure TEXT NOT NULL)
    """,
)


class QueueFile:
    def __init__(self, state_dir: Path) -> None:
        self._path = state.private_file(state_dir, FILE_NAME)
        self.db = state.open_sqlite(self._path, _FORMATS)
        self._lock = threading.RLock()

    @contextmanager
    def transaction(self, rolled_back: Callable[[], None] = lambda: None) -> Iterator[sqlite3.Connection]:
        with self._locked():
            try:
                with self.db:
                    yield self.db
            except BaseException:
                rolled_back()
                raise

    def read(self, query: str, *values: object) -> list[Any]:
        with self._locked():
            return self.db.execute(query, values).fetchall()

    def among(self, query: str, values: Sequence[object]) -> list[Any]:
        """Runs a query that has `IN ({})`."""
        slices = state.chunks(values)
        return [row for some in slices for row in self.read(query.format(",".join("?" * len(some))), *some)]

    def release_space(self) -> None:
        with self._locked():
            state.release_space(self.db)

    def close(self) -> None:
        with self._lock:
            self.db.close()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise state.failure(self._path, error) from None

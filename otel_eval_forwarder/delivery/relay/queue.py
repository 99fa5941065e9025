"""The exports that wait for the back end, in a SQLite file of their own."""

import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from otel_eval_forwarder import state
from otel_eval_forwarder.otlp.packing import pack, unpack
from otel_eval_forwarder.otlp.signals import Signal

FILE_NAME = "relay.db"
_SCHEMA = """
CREATE TABLE exports (
    id INTEGER PRIMARY KEY AUTOINCREMENT,  -- Never reused: one may be dropped while it is being sent.
    signal TEXT NOT NULL,
    size INTEGER NOT NULL,
    packed BLOB NOT NULL
);
CREATE INDEX exports_by_signal ON exports (signal, id, size)
"""
_ROW_BYTES = 64  # What SQLite adds to an export, so that tiny ones are bounded too.


@dataclass(frozen=True)
class Queued:
    id: int
    export: bytes


class Queue:
    """Thread-safe. A change is on disk when its call returns."""

    def __init__(self, state_dir: Path, limit: int) -> None:
        self._path, self._limit = state.private_file(state_dir, FILE_NAME), limit
        self._db = state.open_sqlite(self._path, [_SCHEMA])
        self._lock = threading.RLock()
        with self._transaction() as db:
            totals = db.execute("SELECT signal, count(*), sum(size) FROM exports GROUP BY signal").fetchall()
        self.waiting = Counter({Signal(signal): exports for signal, exports, _ in totals})
        self.size: int = sum(size for *_, size in totals)

    def put(self, signal: Signal, export: bytes) -> Counter[Signal]:
        """Returns what was dropped for room: the oldest exports, or this one if it can never fit."""
        packed = pack(export)
        size = len(packed) + _ROW_BYTES
        if size > self._limit:
            return Counter([signal])
        with self._lock:
            with self._transaction() as db:
                dropped = _make_room(db, self.size + size - self._limit)
                db.execute(
                    "INSERT INTO exports (signal, size, packed) VALUES (?, ?, ?)", (signal, size, packed)
                )
            self.waiting[signal] += 1
            self.size += size
            return self._forget(dropped)

    def oldest(self, signal: Signal, room: int) -> list[Queued]:
        """The oldest export, and as many of the next as fit into `room` bytes with it."""
        found: list[Queued] = []
        query = "SELECT id, packed FROM exports WHERE signal = ? ORDER BY id"
        with self._transaction() as db, closing(db.execute(query, (signal,))) as rows:
            for row, packed in rows:
                export = unpack(packed)
                room -= len(export)
                if room >= 0 or not found:
                    found.append(Queued(row, export))
                if room <= 0:
                    break
        return found

    def remove(self, exports: Sequence[Queued]) -> None:
        removed: list[tuple[str, int]] = []
        with self._lock:
            with self._transaction() as db:
                for queued in exports:
                    removed += db.execute("SELECT signal, size FROM exports WHERE id = ?", (queued.id,))
                    db.execute("DELETE FROM exports WHERE id = ?", (queued.id,))
            self._forget(removed)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _forget(self, rows: Sequence[tuple[str, int]]) -> Counter[Signal]:
        gone = Counter(Signal(signal) for signal, _ in rows)
        self.waiting.subtract(gone)
        self.size -= sum(size for _, size in rows)
        return gone

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.Error as error:
            raise state.failure(self._path, error) from None


def _make_room(db: sqlite3.Connection, needed: int) -> list[tuple[str, int]]:
    dropped = []
    while needed > 0:
        row, signal, size = db.execute("SELECT id, signal, size FROM exports ORDER BY id LIMIT 1").fetchone()
        db.execute("DELETE FROM exports WHERE id = ?", (row,))
        dropped.append((signal, size))
        needed -= size
    return dropped

"""The intake's SQLite file, and the room that is left for it."""

import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from otel_eval_forwarder import state
from otel_eval_forwarder.errors import StoreUnavailableError
from otel_eval_forwarder.intake.crashes import CrashLog

FILE_NAME = "intake.db"
FORMAT = 3
_CACHE_KIB = 24 * 1024  # Turn IDs are random, so every batch touches their whole index: 25 bytes for each.
_RESERVE_BYTES = 64 * 2**20  # Even deleting takes room, for the write-ahead log. So does choosing.
_SLACK_PAGES = 1024  # Free pages that are worth giving back: 4 MiB.


class IntakeFile:
    """Plain `sqlite3`, since this file is on the path of every trace. Not thread-safe."""

    def __init__(self, state_dir: Path, migrations: Sequence[state.Migration]) -> None:
        self._path = state.private_file(state_dir, FILE_NAME)
        self._db = state.open_sqlite(self._path, migrations)
        self._db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        try:
            self.crashes = CrashLog(state_dir)
        except OSError as error:
            raise StoreUnavailableError(f"Cannot write to {state_dir}: {error.strerror}.") from None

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

    def insert(self, statement: str, *parameters: object) -> int:
        """Returns the new row's ID."""
        return self._db.execute(statement, parameters).lastrowid or 0

    def one(self, query: str, *parameters: object) -> Any:
        """The first column of the first row, or None."""
        return next(iter(self._db.execute(query, parameters).fetchone() or ()), None)

    def first(self, most_bytes: int, query: str, *parameters: object) -> list[Any]:
        """Rows whose last column is content, until they hold `most_bytes` of it."""
        found = []
        with closing(self._db.execute(query, parameters)) as rows:
            for row in rows:
                found.append(row)
                if (most_bytes := most_bytes - len(row[-1])) <= 0:
                    break
        return found

    def among(self, statement: str, values: Iterable[object]) -> list[Any]:
        """Run a statement whose `{}` stands for a list, over any number of values."""
        return [
            row
            for some in state.chunks(list(values))
            for row in self._db.execute(statement.format(",".join("?" * len(some))), some)
        ]

    def delete(self, table: str, column: str, values: Sequence[object]) -> int:
        """Returns the bytes of content that the rows held."""
        sizes = self.among(f"SELECT length(content) FROM {table} WHERE {column} IN ({{}})", values)
        self.among(f"DELETE FROM {table} WHERE {column} IN ({{}})", values)
        return sum(size for (size,) in sizes)

    def content_bytes(self, table: str) -> int:
        return int(self.one(f"SELECT total(length(content)) FROM {table}"))

    def room(self) -> int:
        """The free bytes of its disk, less a reserve that lets the sidecar empty it again. Thread-safe."""
        disk = shutil.disk_usage(self._path)
        return disk.free - min(_RESERVE_BYTES, disk.total // 3)

    def release_space(self, *, always: bool = True) -> None:
        """Give free pages back to the disk. This commits the open transaction."""
        if always or self.one("PRAGMA freelist_count") >= _SLACK_PAGES:
            state.release_space(self._db)

    def close(self) -> None:
        self._db.close()
        self.crashes.close()

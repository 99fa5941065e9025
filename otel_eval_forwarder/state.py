"""The state directory, and the checks and migrations that every SQLite file in it gets."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError
from otel_eval_forwarder.kill_points import kill_point
from otel_eval_forwarder.settings import PREFIX

_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_INCREMENTAL = 2  # SQLite's number for that mode of `auto_vacuum`.

Migration = str | Callable[[sqlite3.Connection], None]
"""An SQL script, or a function that never commits. The Nth leads to format N. Released ones are fixed."""

T = TypeVar("T")


class StateInUseError(ForwarderError):
    """A sidecar runs on this state directory."""


def private_file(state_dir: Path, name: str) -> Path:
    """The path of a file that exists and that only this user can read."""
    path = state_dir / name
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
    except OSError as error:
        raise ForwarderError(
            f"Cannot use the state directory {state_dir}: {error.strerror}. Set {PREFIX}STATE_DIR."
        ) from None
    return path


@contextmanager
def exclusive(state_dir: Path) -> Iterator[None]:
    """Hold the state directory. The operating system lets go when the process dies."""
    lock = FileLock(private_file(state_dir, "serve.lock"), mode=0o600)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise StateInUseError(
            f"Another sidecar is using {state_dir}. Give each its own {PREFIX}STATE_DIR."
        ) from None
    except OSError as error:
        raise ForwarderError(f"Cannot lock the state directory {state_dir}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def damaged(path: Path) -> ForwarderError:
    return ForwarderError(
        f"{path} is damaged and was left untouched. Restore it from a backup, or move it away to start anew."
    )


def check_version(name: object, found: int, known: int) -> None:
    if found > known:
        raise ForwarderError(
            f"{name} has format {found}, from a newer otel-eval-forwarder; this one reads up to {known}. "
            "It was left untouched. Upgrade."
        )


def failure(path: Path, error: sqlite3.Error) -> ForwarderError:
    if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGED:
        return damaged(path)
    return StoreUnavailableError(f"Cannot use {path}: {error}.")


def read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True, timeout=10)


def check_integrity(path: Path) -> None:
    try:
        with closing(read_only(path)) as db:
            if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise damaged(path)
    except sqlite3.Error as error:
        raise failure(path, error) from None


def make_durable(db: sqlite3.Connection) -> None:
    """Commits reach the disk, readers never block the writer, and deleted content is overwritten."""
    if db.execute("PRAGMA page_count").fetchone() == (0,):  # It takes the write lock, so only in a new file.
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA synchronous = FULL")
    db.execute("PRAGMA secure_delete = ON")
    db.execute(f"PRAGMA journal_size_limit = {32 * 2**20}")


def open_sqlite(path: Path, migrations: Sequence[Migration]) -> sqlite3.Connection:
    """Open a file that one process writes, under a lock of its own, and bring it to the newest format."""
    check_integrity(path)
    try:
        with closing(read_only(path)) as reader:
            (found,) = reader.execute("PRAGMA user_version").fetchone()
        check_version(path, found, len(migrations))
        db = sqlite3.connect(path, timeout=10, check_same_thread=False)
        make_durable(db)
        for version, migration in enumerate(migrations[found:], found + 1):
            with db:  # The number is in the transaction too, so a kill leaves one format or the next.
                db.execute("BEGIN IMMEDIATE")
                run_script(db, migration) if isinstance(migration, str) else migration(db)
                db.execute(f"PRAGMA user_version = {version}")
                kill_point(f"migrating {path.name}")
        if db.execute("PRAGMA auto_vacuum").fetchone() != (_INCREMENTAL,):
            with suppress(sqlite3.OperationalError):  # It needs room for a copy. The next start tries again.
                db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
    except sqlite3.Error as error:
        raise failure(path, error) from None
    return db


def run_script(db: sqlite3.Connection, script: str) -> None:
    """Unlike `executescript`, this leaves the open transaction open."""
    statement = ""
    for part in script.split(";"):
        if sqlite3.complete_statement(statement := f"{statement}{part};"):
            db.execute(statement)
            statement = ""


def release_space(db: sqlite3.Connection) -> None:
    """Give free pages back to the file system, and empty the write-ahead log of deleted content."""
    db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")


def chunks(items: Sequence[T], size: int = 500) -> Iterator[Sequence[T]]:
    """Cut a list into slices that each fit into one SQL statement."""
    return (items[start : start + size] for start in range(0, len(items), size))

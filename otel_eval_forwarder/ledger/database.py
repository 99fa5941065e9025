"""Transactions on the ledger, in SQLite or PostgreSQL.

`write` holds one lock over the whole ledger, across processes and replicas. So
a check and the change that rests on it are atomic wherever they share a transaction. Keep network
calls outside of one: PostgreSQL ends a transaction that stalls.

A state directory never parts from its ledger unseen, since a new ledger would spend the day again.
"""

import logging
import secrets
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    StaticPool,
    Table,
    create_engine,
    event,
    exc,
    exists,
    func,
    make_url,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite

from otel_eval_forwarder import state
from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError, UsageError
from otel_eval_forwarder.kill_points import kill_point
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.clocks import DatabaseClock
from otel_eval_forwarder.ledger.migrations import format_of, migrate
from otel_eval_forwarder.ledger.overdue import OverdueTexts
from otel_eval_forwarder.ledger.tables import (
    lineage,
    metadata,
    new_replicas,
    redaction_keys,
    schema_version,
    signals,
    spending,
)
from otel_eval_forwarder.ledger.texts import has_masking, mask_reads
from otel_eval_forwarder.redaction import Redaction, open_redaction
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.state import private_file

log = logging.getLogger(__name__)

FILE_NAME = "ledger.db"
_INTAKE = "intake.db"
_LOCK_KEY = 0x6F74656C_6576616C  # "oteleval"
_STALL_SECONDS = 15  # How long a frozen replica can hold the lock.
_WAIT_SECONDS = 20  # How long a writer waits for it.


class Ledger:
    def __init__(self, settings: Settings, *, holds_state: bool = False) -> None:
        """PostgreSQL is reached at first use, so that a replica can start while it is down.

        `holds_state` is for the process that has locked the state directory. Only it may upgrade the ledger
        under older replicas, and only it carries `ledger.db` over into PostgreSQL.
        """
        self._settings, self._holds_state = settings, holds_state
        self._path: Path | None = None
        self._prepared, self._preparing = False, threading.Lock()
        self.clock = DatabaseClock()
        self._overdue: OverdueTexts | None = OverdueTexts(settings, self.clock.now)
        if settings.database_url:
            self._engine = _postgres(settings.database_url.get_secret_value())
        else:
            self._path = state.private_file(settings.state_dir, FILE_NAME)
            self._engine = _sqlite(self._path)
            if holds_state:
                state.check_integrity(self._path)
            self.prepare()

    @property
    def shared(self) -> bool:
        """Whether a fleet may be using it."""
        return self._path is None

    @contextmanager
    def read(self, *, overdue: bool = False) -> Iterator[Connection]:
        """Texts that are past their retention are hidden, unless `overdue` asks for them too."""
        self.prepare()
        with self._transaction(writing=False) as db:
            if self._overdue and not overdue:
                self._overdue.hide(db)
            yield db

    def write(self) -> AbstractContextManager[Connection]:
        self.prepare()
        return self._transaction(writing=True)

    def prepare(self) -> None:
        """Create or upgrade the schema, or refuse a ledger that must not be used."""
        with self._preparing:
            if self._prepared:
                return
            self.read_clock()
            self._upgrade()
            if self._holds_state:
                self._carry_over()
                with self._transaction(writing=False) as db:
                    _bind(db, self._name, self._settings.state_dir)
            if not has_masking(self._engine):
                with self._transaction(writing=False) as db:
                    key = db.scalar(select(redaction_keys.c.key).order_by(redaction_keys.c.place))
                self.mask_with(partial(open_redaction, self._settings, (key or secrets.token_hex()).encode))
            self._prepared = True

    def mask_with(self, make: Callable[[], Redaction]) -> None:
        """Have every text that is read masked by this redaction."""
        mask_reads(self._engine, make)

    def now(self) -> float:
        """The time for spending and retention. It reaches PostgreSQL first, if nothing has yet."""
        self.prepare()
        return self.clock.now()

    def read_clock(self) -> None:
        if self.shared:
            with self._transaction(writing=False) as db:
                self.clock.read(db)

    def check_integrity(self) -> None:
        if self._path:
            state.check_integrity(self._path)

    def scrub(self) -> None:
        """Give SQLite's free room back, and leave no copy of deleted content in its write-ahead log."""
        if self._path:
            try:
                with closing(sqlite3.connect(self._path, timeout=_WAIT_SECONDS)) as db:
                    state.release_space(db)
            except sqlite3.Error as error:
                raise state.failure(self._path, error) from None

    def close(self) -> None:
        self._engine.dispose()

    @property
    def _name(self) -> str:
        return str(self._path or f"The database at {PREFIX}DATABASE_URL")

    def _upgrade(self) -> None:
        state_dir = self._settings.state_dir
        with self._transaction(writing=False) as db:
            found = format_of(db)
        state.check_version(self._name, found, tables.VERSION)
        if found == tables.VERSION:
            return
        if not found and self._path and _has_content(state_dir / _INTAKE):
            raise _lost_ledger(self._name, state_dir)
        if found and not self._holds_state and self.is_in_use():
            raise ForwarderError(
                f"{self._name} is in use by an older otel-eval-forwarder, which could no longer send once "
                "it is upgraded. Upgrade `serve` first, or run this command from that release."
            )
        with self._transaction(writing=True) as db:
            migrate(db)

    def is_in_use(self) -> bool:
        """Whether a sidecar is running on it."""
        if self._path:
            try:
                with state.exclusive(self._settings.state_dir):
                    return False
            except state.StateInUseError:
                return True
        with self._transaction(writing=False) as db:  # A lease ends in the future.
            return (db.scalar(select(func.max(tables.signals.c.at))) or 0) > self.clock.now()

    def _carry_over(self) -> None:
        """Move `ledger.db` into PostgreSQL. The file is then deleted, since no purge would reach it."""
        path = self._settings.state_dir / FILE_NAME
        if self._path or not _has_content(path):
            return
        state.check_integrity(path)
        with ExitStack() as stack:
            stack.callback((engine := _sqlite(path)).dispose)
            with _transaction(engine, path, writing=True) as source:
                if found := format_of(source):
                    state.check_version(path, found, tables.VERSION)
                    migrate(source)
            if found:
                with (
                    _transaction(engine, path, writing=False) as source,
                    self._transaction(writing=True) as target,
                ):
                    _carry_over(source, target)
                kill_point("carrying the ledger over")
        for file in (path, *path.parent.glob(f"{FILE_NAME}-*")):
            file.unlink(missing_ok=True)
        log.info("Carried %s over into the database, and removed the file.", path)

    def _transaction(self, *, writing: bool) -> AbstractContextManager[Connection]:
        return _transaction(self._engine, self._path, writing=writing)


class MemoryLedger(Ledger):
    """A ledger that is never written to disk, for one thread of a command that stores nothing."""

    def __init__(self) -> None:
        self._path, self._prepared, self._preparing = Path(":memory:"), True, threading.Lock()
        self.clock, self._overdue = DatabaseClock(), None
        self._engine = create_engine(
            "sqlite://", connect_args={"isolation_level": None}, poolclass=StaticPool, hide_parameters=True
        )
        with self.write() as db:
            db.exec_driver_sql("PRAGMA temp_store = MEMORY")
            migrate(db)


def last_used(settings: Settings) -> float | None:
    """When `ledger.db` was last written, if there is one."""
    return max((path.stat().st_mtime for path in settings.state_dir.glob(f"{FILE_NAME}*")), default=None)


def insert(db: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return postgresql.insert(table) if db.dialect.name == "postgresql" else sqlite.insert(table)


def storable(text: str) -> str:
    """PostgreSQL's text cannot hold NUL."""
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


def refuse_if_left_behind(settings: Settings) -> None:
    """Refuse to spend from PostgreSQL while today's spending is still in a `ledger.db` beside it."""
    if settings.database_url and _has_content(path := settings.state_dir / FILE_NAME):
        raise ForwarderError(
            f"The database lacks what {path} has spent and picked. Start `serve` once with these settings, "
            f"which carries it over, or use another {PREFIX}STATE_DIR."
        )


@contextmanager
def ledger_in_use(settings: Settings) -> Iterator[Ledger]:
    """Open a ledger that a sidecar has used. On a new one, a command would do nothing and seem to work."""
    has_intake = _has_content(settings.state_dir / _INTAKE)
    if has_intake or settings.database_url or _has_content(settings.state_dir / FILE_NAME):
        with closing(Ledger(settings)) as ledger:
            with ledger.read() as db:
                signs = (new_replicas, tables.selections, tables.spending)
                is_used = has_intake or any(db.scalar(select(exists().select_from(one))) for one in signs)
            if is_used:
                yield ledger
                return
    place = "that database" if settings.database_url else settings.state_dir
    raise ForwarderError(
        f"Nothing was done: no sidecar has used {place}. "
        f"Set {PREFIX}STATE_DIR, or {PREFIX}DATABASE_URL, as for `serve`."
    )


@contextmanager
def _transaction(engine: Engine, path: Path | None, *, writing: bool) -> Iterator[Connection]:
    try:
        with engine.begin() as db:
            if path:
                db.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")
            elif writing:
                db.exec_driver_sql(
                    f"SET LOCAL idle_in_transaction_session_timeout = '{_STALL_SECONDS}s';"
                    f"SET LOCAL lock_timeout = '{_WAIT_SECONDS}s';"
                    f"SELECT pg_advisory_xact_lock({_LOCK_KEY})",
                    execution_options={"no_parameters": True},
                )
            yield db
    except exc.IntegrityError:
        raise
    except exc.DBAPIError as error:
        if path and isinstance(error.orig, sqlite3.Error):
            raise state.failure(path, error.orig) from None
        cause = str(error.orig).partition("\n")[0]  # Later lines can quote a row.
        raise StoreUnavailableError(f"Cannot use the database at {PREFIX}DATABASE_URL: {cause}") from None
    except exc.TimeoutError:
        raise StoreUnavailableError("Every connection to the ledger is busy.") from None


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _sqlite(path: Path) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"timeout": _WAIT_SECONDS, "isolation_level": None},
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def configure(db: sqlite3.Connection, _: Any) -> None:
        if not _has_content(path):
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        state.make_durable(db)

    return engine


def _postgres(url: str) -> Engine:
    try:
        return create_engine(
            make_url(url).set(drivername="postgresql+psycopg"),
            # Without prepared statements, a transaction pooler such as PgBouncer works.
            connect_args={"connect_timeout": 5, "tcp_user_timeout": 20_000, "prepare_threshold": None},
            pool_size=1,
            max_overflow=4,
            pool_pre_ping=True,
            hide_parameters=True,
        )
    except ImportError:
        raise UsageError(
            f"{PREFIX}DATABASE_URL needs the `postgres` extra: pip install '.[postgres]'"
        ) from None
    except (exc.ArgumentError, ValueError):
        raise UsageError(f"{PREFIX}DATABASE_URL is not a URL. Percent-encode its password.") from None


_FILE_NAME = "ledger.id"
_SLICE = 50  # Rows in memory at once. One may hold a turn's spans.


def _lost_ledger(name: object, state_dir: Path) -> ForwarderError:
    return ForwarderError(
        f"{name} is empty, or is not the ledger that {state_dir} was used with, so the budgets "
        "would be spent again. Restore the ledger, or the setting that names it. To start anew, move the "
        "whole state directory away."
    )


def _bind(db: Connection, name: object, state_dir: Path) -> None:
    """Refuse a ledger other than the one that the directory knows. Remember the first."""
    path, ids = private_file(state_dir, _FILE_NAME), set(db.scalars(select(lineage.c.id)))
    if not (known := path.read_text().strip()):
        path.write_text(min(ids))
    elif known not in ids:
        raise _lost_ledger(name, state_dir)


def _carry_over(source: Connection, target: Connection) -> None:
    """Add a ledger to one in PostgreSQL, once. Where both know a turn, the target's rows stay."""
    if set(source.scalars(select(lineage.c.id))) <= set(target.scalars(select(lineage.c.id))):
        return
    for table in metadata.sorted_tables:
        if table in (schema_version, signals):
            continue
        add = postgresql.insert(table)
        if table is spending:
            sums = {c.key: c + add.excluded[c.key] for c in table.c if not c.primary_key}
            add = add.on_conflict_do_update(index_elements=list(table.primary_key), set_=sums)
        else:
            add = add.on_conflict_do_nothing()
        for rows in source.execute(select(table)).partitions(_SLICE):
            target.execute(add, [dict(zip(table.c.keys(), row, strict=True)) for row in rows])

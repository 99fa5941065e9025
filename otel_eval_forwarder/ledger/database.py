"""Transactions on the ledger, in SQLite or PostgreSQL.

Writers take turns: `write` holds one lock over the whole ledger, across processes and replicas. So
a check and the change that rests on it are atomic wherever they share a transaction. Keep network
calls outside of one: PostgreSQL ends a transaction that stalls.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, exc, inspect, make_url, select
from sqlalchemy.dialects import postgresql, sqlite

from otel_eval_forwarder import state
from otel_eval_forwarder.errors import StoreUnavailableError, UsageError
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.settings import PREFIX, Settings

FILE_NAME = "ledger.db"
_LOCK_KEY = 0x6F74656C_6576616C  # "oteleval"
_STALL_SECONDS = 15  # How long a frozen replica can hold the lock.
_WAIT_SECONDS = 20  # How long a writer waits for it.


class Ledger:
    def __init__(self, settings: Settings) -> None:
        """Connects at first use, so that a replica can start while PostgreSQL is down."""
        self._path: Path | None = None
        self._checked = False
        if settings.database_url:
            self._engine = _postgres(settings.database_url.get_secret_value())
        else:
            self._path = state.private_file(settings.state_dir, FILE_NAME)
            self._engine = _sqlite(self._path)

    @property
    def shared(self) -> bool:
        """Whether a fleet may be using it."""
        return self._path is None

    def read(self) -> AbstractContextManager[Connection]:
        self.prepare()
        return self._transaction(writing=False)

    def write(self) -> AbstractContextManager[Connection]:
        self.prepare()
        return self._transaction(writing=True)

    def prepare(self) -> None:
        """Create the schema, or refuse one that this version cannot read."""
        if self._checked:
            return
        with self._transaction(writing=False) as db:
            found = _version(db)
        if found is None:
            with self._transaction(writing=True) as db:
                if (found := _version(db)) is None:
                    tables.metadata.create_all(db)
                    db.execute(tables.schema_version.insert().values(version=tables.VERSION))
        state.check_version(self._path or "The database", found or 0, tables.VERSION)
        self._checked = True

    def check_integrity(self) -> None:
        if self._path:
            state.check_integrity(self._path)

    def scrub(self) -> None:
        """Leave no copy of deleted content in SQLite's write-ahead log."""
        if self._path:
            with closing(sqlite3.connect(self._path, timeout=_WAIT_SECONDS)) as db:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self, *, writing: bool) -> Iterator[Connection]:
        try:
            with self._engine.begin() as db:
                if self._path:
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
            if self._path and isinstance(error.orig, sqlite3.Error):
                raise state.failure(self._path, error.orig) from None
            cause = str(error.orig).partition("\n")[0]  # Later lines can quote a row.
            raise StoreUnavailableError(f"Cannot use the database at {PREFIX}DATABASE_URL: {cause}") from None
        except exc.TimeoutError:
            raise StoreUnavailableError("Every connection to the ledger is busy.") from None


def insert(db: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return postgresql.insert(table) if db.dialect.name == "postgresql" else sqlite.insert(table)


def storable(text: str) -> str:
    """PostgreSQL's text cannot hold NUL."""
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


def _version(db: Connection) -> int | None:
    if not inspect(db).has_table(tables.schema_version.name):
        return None
    return int(db.execute(select(tables.schema_version.c.version)).scalar_one())


def _sqlite(path: Path) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"timeout": _WAIT_SECONDS, "isolation_level": None},
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def configure(db: sqlite3.Connection, _: Any) -> None:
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

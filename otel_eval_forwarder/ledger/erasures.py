"""The record of erasures, and of who has carried each out. It is also their proof."""

import msgspec
from sqlalchemy import ColumnElement, Connection, exists, func, select

from otel_eval_forwarder.ledger.database import insert
from otel_eval_forwarder.ledger.tables.erasures import erasure_reports, erasures, new_replicas

LEDGER = ""
"""Stands for the ledger among the replicas that report."""
CLOCK_SKEW_SECONDS = 60
KEPT_DAYS = 366  # Longer than any replica's disk should lie unused.


class Erasure(msgspec.Struct, frozen=True, kw_only=True):
    """A row of `erasures`."""

    id: str
    at: float
    kind: str
    salt: str
    digest: str
    masked: list[str]
    short_hash: int


class JudgedRun(msgspec.Struct, frozen=True, order=True):
    """A run that was given an erased turn."""

    judge: str
    eval_id: str
    run_id: str
    report_url: str
    trace_id: str


class Erased(msgspec.Struct, kw_only=True):
    """Trace IDs, and where copies had gone."""

    with_content: set[str] = set()
    picked: set[str] = set()
    """Also those whose content had gone before."""
    delivered: set[str] = set()
    """As Application Insights knows them."""
    runs: set[JudgedRun] = set()

    def __or__(self, other: "Erased") -> "Erased":
        return Erased(**{name: getattr(self, name) | getattr(other, name) for name in self.__struct_fields__})


class ErasureReport(msgspec.Struct, frozen=True):
    replica: str
    at: float
    found: Erased


def record(db: Connection, erasure: Erasure) -> None:
    db.execute(erasures.insert().values(msgspec.to_builtins(erasure)))


def report(db: Connection, erasure: Erasure, replica: str, found: Erased, now: float) -> None:
    values = {"erasure_id": erasure.id, "replica": replica, "at": now, "found": msgspec.to_builtins(found)}
    db.execute(insert(db, erasure_reports).values(values).on_conflict_do_nothing())


def reports_of(db: Connection, erasure: Erasure) -> list[ErasureReport]:
    query = select(erasure_reports).where(erasure_reports.c.erasure_id == erasure.id)
    rows = db.execute(query.order_by(erasure_reports.c.at))
    return [msgspec.convert(row, ErasureReport, from_attributes=True) for row in rows]


def recorded(db: Connection, *conditions: ColumnElement[bool]) -> list[Erasure]:
    """Oldest first."""
    rows = db.execute(select(erasures).where(*conditions).order_by(erasures.c.at))
    return [msgspec.convert(row, Erasure, from_attributes=True) for row in rows]


def resembling(db: Connection, erasure: Erasure) -> list[Erasure]:
    """Those that may have had the same subject."""
    return recorded(db, erasures.c.kind == erasure.kind, erasures.c.short_hash == erasure.short_hash)


def pending(db: Connection, replica: str) -> list[Erasure]:
    started_at = select(new_replicas.c.started_at).where(new_replicas.c.replica == replica).scalar_subquery()
    done = exists().where(erasure_reports.c.erasure_id == erasures.c.id, erasure_reports.c.replica == replica)
    return recorded(db, erasures.c.at >= func.coalesce(started_at, 0) - CLOCK_SKEW_SECONDS, ~done)


def register_new(db: Connection, replica: str, started_at: float) -> None:
    db.execute(
        insert(db, new_replicas).values(replica=replica, started_at=started_at).on_conflict_do_nothing()
    )


def prune_erasures(db: Connection, before: float) -> None:
    old = select(erasures.c.id).where(erasures.c.at < before)
    db.execute(erasure_reports.delete().where(erasure_reports.c.erasure_id.in_(old)))
    db.execute(erasures.delete().where(erasures.c.at < before))
    db.execute(new_replicas.delete().where(new_replicas.c.started_at < before))

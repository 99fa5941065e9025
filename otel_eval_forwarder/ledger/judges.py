"""What the ledger knows about the judges themselves: a Foundry project's evals, and whether a judge fails."""

from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum

from sqlalchemy import Connection, select

from otel_eval_forwarder.ledger.database import insert, storable
from otel_eval_forwarder.ledger.tables import evals, faults

FAILURES_IN_A_ROW = 3
"""Fewer are a hiccup, or one turn's fault."""
_THROTTLED_SECONDS = 300  # A judge that asks for a shorter wait is only busy.


def known_eval(db: Connection, fingerprint: str) -> str | None:
    eval_id: str | None = db.scalar(select(evals.c.eval_id).where(evals.c.fingerprint == fingerprint))
    return eval_id


def has_evals(db: Connection) -> bool:
    return db.scalar(select(evals.c.eval_id).limit(1)) is not None


def remember_eval(db: Connection, fingerprint: str, eval_id: str) -> str:
    """Returns the eval to use, which is another replica's if that came first."""
    db.execute(insert(db, evals).values(fingerprint=fingerprint, eval_id=eval_id).on_conflict_do_nothing())
    return known_eval(db, fingerprint) or eval_id


def forget_eval(db: Connection, eval_id: str) -> None:
    db.execute(evals.delete().where(evals.c.eval_id == eval_id))


class Stage(StrEnum):
    """Where a judge can fail. A fault lasts until its stage works again."""

    SEND = "send"
    POLL = "poll"
    SCORE = "score"


@dataclass(frozen=True)
class Fault:
    """A judge that keeps failing."""

    stage: Stage
    since: float
    cause: str
    """The cause and its fix, in words that quote nobody."""
    server_said: str = ""
    """The server's answer to a request that held no turn."""

    @property
    def text(self) -> str:
        said = f" The server said: {self.server_said}" if self.server_said else ""
        return f"{self.text_without_quotes}{said}"

    @property
    def text_without_quotes(self) -> str:
        since = datetime.fromtimestamp(self.since, UTC)
        return f"The judge has been failing since {since:%Y-%m-%d %H:%M} UTC, and picks wait. {self.cause}"


def record_failure(db: Connection, judge: str, fault: Fault, *, failures: int, throttled: bool) -> None:
    """Count further failures in a row. The fault keeps its first time, and gets the latest cause."""
    latest = {
        "cause": storable(fault.cause),
        "server_said": storable(fault.server_said),
        "throttled": throttled,
    }
    add = insert(db, faults).values(
        judge=judge, stage=fault.stage, since=fault.since, failures=failures, **latest
    )
    more = latest | {"failures": faults.c.failures + failures}
    db.execute(add.on_conflict_do_update(index_elements=list(faults.primary_key), set_=more))


def forget_faults(db: Connection, but_judge: str) -> None:
    db.execute(faults.delete().where(faults.c.judge != but_judge))


def record_success(db: Connection, judge: str, *stages: Stage) -> None:
    db.execute(faults.delete().where(faults.c.judge == judge, faults.c.stage.in_(stages)))


def current_fault(db: Connection, now: float) -> Fault | None:
    """The newest fault of the judge that the sidecar last used. A report needs none of its settings."""
    query = select(*faults.c["stage", "since", "cause", "server_said"]).where(
        faults.c.failures >= FAILURES_IN_A_ROW,
        ~faults.c.throttled | (faults.c.since <= now - _THROTTLED_SECONDS),
    )
    row = db.execute(query.order_by(faults.c.since.desc())).first()
    return Fault(Stage(row.stage), *row[1:]) if row else None

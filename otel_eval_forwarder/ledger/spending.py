"""Each UTC day's account of traces and tokens."""

from dataclasses import dataclass

from sqlalchemy import Connection, select

from otel_eval_forwarder.intake.windows import DAY_SECONDS
from otel_eval_forwarder.ledger.database import insert
from otel_eval_forwarder.ledger.tables import spending


@dataclass(frozen=True)
class Spent:
    traces: int = 0
    tokens: int = 0


def spent_on(db: Connection, at: float, *, dry_run: bool = False) -> Spent:
    """What the UTC day that holds `at` has spent."""
    columns = select(spending.c.traces, spending.c.tokens)
    row = db.execute(
        columns.where(spending.c.day == int(at // DAY_SECONDS), spending.c.dry_run == dry_run)
    ).first()
    return Spent(*row) if row else Spent()


def spend(db: Connection, at: float, *, traces: int = 0, tokens: int = 0, dry_run: bool = False) -> None:
    """Add to the account of the UTC day that holds `at`. A negative amount is a refund."""
    db.execute(
        insert(db, spending)
        .values(day=int(at // DAY_SECONDS), dry_run=dry_run, traces=traces, tokens=tokens)
        .on_conflict_do_update(
            index_elements=["day", "dry_run"],
            set_={"traces": spending.c.traces + traces, "tokens": spending.c.tokens + tokens},
        )
    )

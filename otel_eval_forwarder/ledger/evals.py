"""What the ledger remembers of a Foundry project: its evals, and the turns that `evaluate` had judged."""

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, select

from otel_eval_forwarder.ledger.database import insert
from otel_eval_forwarder.ledger.tables import evals, evaluated
from otel_eval_forwarder.state import chunks


def known(db: Connection, fingerprint: str) -> str | None:
    eval_id: str | None = db.scalar(select(evals.c.eval_id).where(evals.c.fingerprint == fingerprint))
    return eval_id


def any_known(db: Connection) -> bool:
    return db.scalar(select(evals.c.eval_id).limit(1)) is not None


def remember(db: Connection, fingerprint: str, eval_id: str) -> str:
    """Returns the eval to use, which is another replica's if that came first."""
    db.execute(insert(db, evals).values(fingerprint=fingerprint, eval_id=eval_id).on_conflict_do_nothing())
    return known(db, fingerprint) or eval_id


def forget(db: Connection, eval_id: str) -> None:
    db.execute(evals.delete().where(evals.c.eval_id == eval_id))


def mark_evaluated(db: Connection, turn_ids: Iterable[str], now: float) -> list[str]:
    """Keep the sidecar from picking them. Returns those that were not marked before."""
    marked: list[str] = []
    for some in chunks(sorted(set(turn_ids))):
        rows = insert(db, evaluated).values([{"turn_id": turn_id, "at": now} for turn_id in some])
        marked += db.scalars(rows.on_conflict_do_nothing().returning(evaluated.c.turn_id))
    return marked


def unmark_evaluated(db: Connection, turn_ids: Sequence[str]) -> None:
    for some in chunks(turn_ids):
        db.execute(evaluated.delete().where(evaluated.c.turn_id.in_(some)))

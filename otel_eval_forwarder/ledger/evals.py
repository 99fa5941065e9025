"""A Foundry project's evals, and what `evaluate` reads and writes of the turns that it names."""

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, and_, func, select

from otel_eval_forwarder.ledger.database import insert
from otel_eval_forwarder.ledger.states import PickState
from otel_eval_forwarder.ledger.tables import evals, evaluated, picks, selections
from otel_eval_forwarder.ledger.waiting import PickedTurn, picked_turns
from otel_eval_forwarder.state import chunks

_REAL = picks.c.state != PickState.DRY_RUN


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


def has_sampled(db: Connection) -> bool:
    """Whether this is a sidecar's ledger, and not the blank one of a release pipeline."""
    return db.scalar(select(selections.c.id).limit(1)) is not None


def separate_turns(db: Connection, trace_ids: Sequence[str]) -> list[PickedTurn]:
    """The picks of these traces that a run must name by trace IDs of their own."""
    groups = (and_(_REAL, picks.c.many_turns, picks.c.trace_id.in_(some)) for some in chunks(trace_ids))
    return [turn for which in groups for turn in picked_turns(db, which)]


def picks_in_conversations(db: Connection, conversation_ids: Sequence[str]) -> int:
    counts = (
        db.scalar(select(func.count()).where(_REAL, picks.c.conversation_id.in_(some)))
        for some in chunks(conversation_ids)
    )
    return sum(count or 0 for count in counts)

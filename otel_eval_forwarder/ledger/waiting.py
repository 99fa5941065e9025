"""The picks that wait for a run, in the groups that would share one."""

from collections import Counter
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, and_, func, select

from otel_eval_forwarder.intake.windows import DAY_SECONDS
from otel_eval_forwarder.ledger.tables import UNSENT, PickState, batches, picks


@dataclass(frozen=True)
class Group:
    """Picks that share a run."""

    selection_id: str
    agent: str
    kind: str
    size: int
    due_at: float
    chosen_at: float


def is_due(now: float) -> ColumnElement[bool]:
    return and_(picks.c.state == PickState.WAITING, picks.c.due_at <= now)


def ready(db: Connection, now: float, scope: ColumnElement[bool], patience: float) -> list[Group]:
    """A group waits up to `patience` seconds for its other picks, so that they make one run."""
    keys = (picks.c.selection_id, picks.c.agent, picks.c.kind)
    query = select(*keys, func.count(), func.min(picks.c.due_at), func.min(picks.c.chosen_at))
    groups = [Group(*row) for row in db.execute(query.where(is_due(now), scope).group_by(*keys))]
    later = select(*keys).where(picks.c.state.in_(UNSENT), picks.c.attempts == 0, ~is_due(now), scope)
    incomplete = {tuple(row) for row in db.execute(later.distinct())}
    return [
        g for g in groups if (g.selection_id, g.agent, g.kind) not in incomplete or g.due_at + patience <= now
    ]


def sent_today(db: Connection, now: float) -> Counter[tuple[str, str]]:
    """By agent and kind."""
    today = and_(batches.c.created_at >= now - now % DAY_SECONDS, batches.c.state != PickState.DRY_RUN)
    keys = (batches.c.agent, batches.c.kind)
    rows = db.execute(select(*keys, func.sum(batches.c.size)).where(today).group_by(*keys))
    return Counter({(agent, kind): int(size) for agent, kind, size in rows})

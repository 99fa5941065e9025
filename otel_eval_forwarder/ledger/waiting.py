"""The picks that wait for a run, in the groups that would share one."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, and_, exists, func, or_, select, true

from otel_eval_forwarder.ledger.picks import move
from otel_eval_forwarder.ledger.states import UNSENT, PickState
from otel_eval_forwarder.ledger.tables import batches, contents, evaluated, picks, selections
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.turns.summary import own_trace_id

Only = Collection[str] | None
"""The selections to act on, or None for all."""

ARRIVING = picks.c.state.in_((PickState.CHOSEN, PickState.DELIVERED))
_NEVER_DELIVERED = (picks.c.state == PickState.WAITING) & picks.c.skipped_delivery
_JUDGED = exists().where(evaluated.c.turn_id == picks.c.turn_id)


@dataclass(frozen=True)
class PickGroup:
    """Picks that share a run."""

    selection_id: str
    agent: str
    kind: str
    size: int
    due_at: float
    chosen_at: float


@dataclass(frozen=True)
class PickedTurn:
    turn_id: str
    trace_id: str
    many_turns: bool
    agent_span_id: str
    started_at: float

    @property
    def delivered_id(self) -> str:
        """The trace ID under which it is delivered, and by which a trace run names it."""
        if not self.many_turns:
            return self.trace_id
        return own_trace_id(bytes.fromhex(self.trace_id), bytes.fromhex(self.agent_span_id)).hex()


def any_due(db: Connection, now: float, only: Only) -> bool:
    return bool(db.scalar(select(exists().where(_due(now), among(only)))))


def any_misplaced(db: Connection, now: float, only: Only, *, arriving: bool) -> bool:
    """Whether `put_in_place` has anything to do."""
    misplaced = or_(_misdated(now), _NEVER_DELIVERED if arriving else ARRIVING)
    return bool(db.scalar(select(exists().where(misplaced, among(only)))))


def put_in_place(db: Connection, now: float, only: Only, *, arriving: bool) -> None:
    """Has each pick wait for just what today's judge needs. `arriving` is whether that is delivery."""
    db.execute(picks.update().where(_misdated(now)).values(chosen_at=now, changed_at=now, due_at=now))
    which, state = (_NEVER_DELIVERED, PickState.CHOSEN) if arriving else (ARRIVING, PickState.WAITING)
    skipped = picks.c.state == PickState.CHOSEN
    move(db, which & among(only), state, "", now, due_at=now, skipped_delivery=skipped)


def ready(db: Connection, now: float, only: Only, patience: float) -> list[PickGroup]:
    """A group waits up to `patience` seconds for its other picks, so that they make one run."""
    keys, scope = (picks.c.selection_id, picks.c.agent, picks.c.kind), among(only)
    query = select(*keys, func.count(), func.min(picks.c.due_at), func.min(picks.c.chosen_at))
    groups = [PickGroup(*row) for row in db.execute(query.where(_due(now), scope).group_by(*keys))]
    later = select(*keys).where(picks.c.state.in_(UNSENT), picks.c.attempts == 0, ~_due(now), scope)
    incomplete = {tuple(row) for row in db.execute(later.distinct())}
    return [
        g for g in groups if (g.selection_id, g.agent, g.kind) not in incomplete or g.due_at + patience <= now
    ]


def members(db: Connection, group: PickGroup, now: float, most: int) -> list[PickedTurn]:
    """Turn IDs say nothing of content, so a baseline that is cut in their order stays uniform."""
    return picked_turns(db, and_(_in(group, now), ~_JUDGED), most)


def picked_turns(db: Connection, which: ColumnElement[bool], most: int | None = None) -> list[PickedTurn]:
    query = select(*picks.c["turn_id", "trace_id", "many_turns", "agent_span_id", "started_at"]).where(which)
    return [PickedTurn(*row) for row in db.execute(query.order_by(picks.c.turn_id).limit(most))]


def content(db: Connection, turn_id: str) -> bytes | None:
    packed: bytes | None = db.scalar(select(contents.c.content).where(contents.c.turn_id == turn_id))
    return packed


def window_start(db: Connection, group: PickGroup) -> float:
    start = db.scalar(select(selections.c.window_start).where(selections.c.id == group.selection_id))
    return group.chosen_at if start is None else float(start)


def sent_today(db: Connection, now: float) -> Counter[tuple[str, str]]:
    """By agent and kind."""
    today = and_(batches.c.created_at >= now - now % DAY_SECONDS, batches.c.state != PickState.DRY_RUN)
    keys = (batches.c.agent, batches.c.kind)
    rows = db.execute(select(*keys, func.sum(batches.c.size)).where(today).group_by(*keys))
    return Counter({(agent, kind): int(size) for agent, kind, size in rows})


def explain_wait(db: Connection, only: Only, note: str, now: float) -> int:
    """Returns how many due picks did not have that note yet."""
    told = picks.update().where(_due(now), among(only), picks.c.note != note)
    return db.execute(told.values(note=note)).rowcount


def set_back(
    db: Connection, group: PickGroup, state: PickState, note: str, now: float, due_at: float
) -> None:
    move(db, _in(group, now), state, note, now, due_at=due_at)


def give_up(db: Connection, turn_id: str, state: PickState, note: str, now: float) -> None:
    move(db, and_(picks.c.turn_id == turn_id, _due(now)), state, note, now)


def expire_old(
    db: Connection, only: Only, oldest: float, redated_after: float | None, note: str, now: float
) -> int:
    """A turn that was over `redated_after` seconds old when it was chosen is dated by that choice."""
    old = picks.c.started_at < oldest
    if redated_after is not None:
        redated = picks.c.started_at < picks.c.chosen_at - redated_after
        old = and_(old, or_(~redated, picks.c.chosen_at < oldest))
    return move(db, and_(_due(now), among(only), old), PickState.EXPIRED, note, now)


def expire_evaluated(db: Connection, only: Only, note: str, now: float) -> None:
    move(db, and_(_due(now), among(only), _JUDGED), PickState.EXPIRED, note, now)


def _due(now: float) -> ColumnElement[bool]:
    return and_(picks.c.state == PickState.WAITING, picks.c.due_at <= now)


def _misdated(now: float) -> ColumnElement[bool]:
    """Picks made while the clock was far ahead would hold their part of the daily limit until then."""
    return and_(picks.c.state.in_(UNSENT), picks.c.changed_at > now + DAY_SECONDS)


def among(only: Only) -> ColumnElement[bool]:
    return true() if only is None else picks.c.selection_id.in_(only)


def _in(group: PickGroup, now: float) -> ColumnElement[bool]:
    return and_(_due(now), picks.c.selection_id == group.selection_id, picks.c.kind == group.kind)

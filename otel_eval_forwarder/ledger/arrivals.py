"""The picks that are on their way to Application Insights: those in `chosen` and `delivered`.

While a pick is here, `changed_at` is when its wait for ingestion began. Each write names the state that
was read, so a pick that someone else has moved on is left alone.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields

from sqlalchemy import ColumnElement, Connection, select

from otel_eval_forwarder.ledger.picks import move
from otel_eval_forwarder.ledger.states import PickState
from otel_eval_forwarder.ledger.tables import picks, selections
from otel_eval_forwarder.ledger.waiting import ARRIVING, Only, PickedTurn, among
from otel_eval_forwarder.state import chunks

_MOST = 1000  # As many as a run takes.


@dataclass(frozen=True)
class Arriving(PickedTurn):
    selection_id: str
    state: str
    note: str
    changed_at: float
    chosen_at: float
    due_at: float
    source: str | None

    @property
    def key(self) -> bytes:
        return bytes.fromhex(self.delivered_id)


def in_states(db: Connection, states: Collection[PickState]) -> list[Arriving]:
    return _read(db, picks.c.state.in_(states))


def due(db: Connection, now: float, only: Only) -> list[Arriving]:
    return _read(db, ARRIVING, picks.c.due_at <= now, among(only), most=_MOST)


def never_delivered(db: Connection, trace_ids: Collection[str]) -> set[str]:
    """Those under which DELIVER=chosen has delivered no pick, as far as retention remembers."""
    past_delivery = picks.c.state.in_((PickState.DELIVERED, PickState.WAITING)) | (picks.c.attempts > 0)
    # A turn's own trace ID is stored nowhere for the first turn of many, so all such picks are read.
    delivered = _read(db, past_delivery, picks.c.many_turns)
    for some in chunks(list(trace_ids)):
        delivered += _read(db, past_delivery, picks.c.turn_id.in_(some))
    return set(trace_ids) - {pick.delivered_id for pick in delivered}


def claim(db: Connection, some: Sequence[Arriving], now: float, until: float) -> list[Arriving]:
    """Those that are still due, and are now no one else's to deliver."""
    claimed: set[str] = set()
    for which in _as_read(some):
        change = picks.update().where(which, picks.c.due_at <= now).values(due_at=until)
        claimed.update(db.scalars(change.returning(picks.c.turn_id)))
    return [pick for pick in some if pick.turn_id in claimed]


def postpone(db: Connection, some: Sequence[Arriving], until: float, note: str) -> None:
    for which in _as_read(some):
        db.execute(picks.update().where(which).values(due_at=until, note=note))


def move_on(
    db: Connection, some: Sequence[Arriving], state: PickState, note: str, now: float, due_at: float
) -> None:
    for which in _as_read(some):
        move(db, which, state, note, now, due_at=due_at)


def separate(db: Connection, some: Sequence[Arriving], now: float) -> None:
    """Their traces have turned out to hold other turns, so each needs a copy under an ID of its own."""
    for which in _as_read(some):
        move(db, which, PickState.CHOSEN, "", now, due_at=now, many_turns=True)


def _read(db: Connection, *which: ColumnElement[bool], most: int | None = None) -> list[Arriving]:
    own = [picks.c[field.name] for field in fields(Arriving) if field.name != "source"]
    query = (
        select(*own, selections.c.source)
        .outerjoin_from(picks, selections, selections.c.id == picks.c.selection_id)
        .where(*which)
        .order_by(picks.c.due_at, picks.c.selection_id, picks.c.turn_id)
        .limit(most)
    )
    return [Arriving(**row) for row in db.execute(query).mappings()]


def _as_read(some: Sequence[Arriving]) -> Iterator[ColumnElement[bool]]:
    for state, many in {(pick.state, pick.many_turns) for pick in some}:
        for turn_ids in chunks([p.turn_id for p in some if (p.state, p.many_turns) == (state, many)]):
            yield picks.c.turn_id.in_(turn_ids) & (picks.c.state == state) & (picks.c.many_turns == many)

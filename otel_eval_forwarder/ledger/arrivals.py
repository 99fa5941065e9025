"""The picks whose jobs are on their way to Application Insights: those in `chosen` and `delivered`.

While a job is here, `changed_at` is when its wait for ingestion began. Each write names the state that
was read, so a job that someone else has moved on is left alone.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, exists, select

from otel_eval_forwarder.ledger.jobs import ARRIVING, OF_PICKS, JobFilter, move, noted
from otel_eval_forwarder.ledger.picks import PICKED_TURN, PickedTurn
from otel_eval_forwarder.ledger.states import NO_NOTE, JobState, Note
from otel_eval_forwarder.ledger.tables import PICK_JOB, jobs, picks, selections
from otel_eval_forwarder.state import chunks

_MOST = 1000  # As many as a run takes.


@dataclass(frozen=True)
class Arriving(PickedTurn):
    selection_id: str
    state: str
    note_code: str
    note_detail: str
    changed_at: float
    chosen_at: float
    due_at: float
    source: str

    @property
    def key(self) -> bytes:
        return bytes.fromhex(self.delivered_id)


def in_states(db: Connection, states: Collection[JobState]) -> list[Arriving]:
    return _read(db, jobs.c.state.in_(states))


def due(db: Connection, now: float, only: JobFilter) -> list[Arriving]:
    return _read(db, ARRIVING, jobs.c.due_at <= now, only.on(jobs), most=_MOST)


def never_delivered(db: Connection, trace_ids: Collection[str]) -> set[str]:
    """Those under which DELIVER=chosen has delivered no pick, as far as retention remembers."""
    past_delivery = jobs.c.state.in_((JobState.DELIVERED, JobState.WAITING)) | (jobs.c.attempts > 0)
    # A turn's own trace ID is stored nowhere for the first turn of many, so all such picks are read.
    delivered = _read(db, past_delivery, picks.c.many_turns)
    for some in chunks(list(trace_ids)):
        delivered += _read(db, past_delivery, picks.c.turn_id.in_(some))
    return set(trace_ids) - {pick.delivered_id for pick in delivered}


def claim(db: Connection, some: Sequence[Arriving], now: float, until: float) -> list[Arriving]:
    """Those that are still due, and are now no one else's to deliver."""
    claimed: set[str] = set()
    for which in _as_read(some):
        change = jobs.update().where(which, jobs.c.due_at <= now).values(due_at=until)
        claimed.update(db.scalars(change.returning(jobs.c.turn_id)))
    return [pick for pick in some if pick.turn_id in claimed]


def postpone(db: Connection, some: Sequence[Arriving], until: float, note: Note) -> None:
    for which in _as_read(some):
        db.execute(jobs.update().where(which).values(due_at=until, **noted(note)))


def move_on(
    db: Connection, some: Sequence[Arriving], state: JobState, note: Note, now: float, due_at: float
) -> None:
    for which in _as_read(some):
        move(db, which, state, note, now, due_at=due_at)


def separate(db: Connection, some: Sequence[Arriving], now: float) -> None:
    """Their traces have turned out to hold other turns, so each needs a copy under an ID of its own."""
    for which in _as_read(some):
        turn_ids = db.scalars(select(jobs.c.turn_id).where(which)).all()
        move(db, which, JobState.CHOSEN, NO_NOTE, now, due_at=now)
        db.execute(picks.update().where(picks.c.turn_id.in_(turn_ids)).values(many_turns=True))


def _read(db: Connection, *which: ColumnElement[bool], most: int | None = None) -> list[Arriving]:
    own = jobs.c["selection_id", "state", "note_code", "note_detail", "changed_at", "due_at"]
    query = (
        select(*PICKED_TURN, *own, picks.c.chosen_at, selections.c.source)
        .select_from(jobs.join(picks, PICK_JOB).join(selections, selections.c.id == picks.c.selection_id))
        .where(*which)
        .order_by(jobs.c.due_at, picks.c.selection_id, picks.c.turn_id)
        .limit(most)
    )
    return [Arriving(**row) for row in db.execute(query).mappings()]


def _as_read(some: Sequence[Arriving]) -> Iterator[ColumnElement[bool]]:
    for state, many in {(pick.state, pick.many_turns) for pick in some}:
        for turn_ids in chunks([p.turn_id for p in some if (p.state, p.many_turns) == (state, many)]):
            same = exists().where(PICK_JOB, picks.c.many_turns == many)
            yield OF_PICKS & jobs.c.turn_id.in_(turn_ids) & (jobs.c.state == state) & same

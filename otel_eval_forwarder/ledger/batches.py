"""The stored steps of a batch: one attempt to have some picks judged in one run.

    waiting --claim--> submitting --adopt--> submitted --end--> scored, missing, failed, expired
       ^-----release-------'                     '--(a turn that was not found)--> waiting

- A run is requested only after `claim` has committed, and only once for a batch key.
- Picks leave `submitting` for `waiting` only when it is known that no run exists.
- Every step checks the state that it starts from. Under the ledger's write lock, that makes it
  happen once, however many replicas try.
"""

import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, and_, exists, func, or_, select

from otel_eval_forwarder.ledger import spending
from otel_eval_forwarder.ledger.database import Ledger, insert, storable
from otel_eval_forwarder.ledger.judgements import Criteria, Judgement, Usage
from otel_eval_forwarder.ledger.picks import move
from otel_eval_forwarder.ledger.spending import spend
from otel_eval_forwarder.ledger.states import IN_A_RUN, PickState
from otel_eval_forwarder.ledger.tables import batches, calls, contents, picks
from otel_eval_forwarder.ledger.waiting import Only, PickedTurn, picked_turns
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.redaction import Redaction
from otel_eval_forwarder.state import chunks


@dataclass(frozen=True)
class Batch:
    key: str
    selection_id: str
    agent: str
    kind: str
    replica: str
    size: int
    created_at: float
    judge: str
    criteria: Criteria
    unclear_until: float
    """Only a listing begun after this can show that there is no run."""
    state: str = PickState.SUBMITTING
    run_id: str = ""
    note: str = ""


def due(db: Connection, now: float, only: Only, but_judges: Collection[str], most: int) -> list[Batch]:
    """One that is due in over a day was dated by a wrong clock, and is due too."""
    query = select(batches).where(
        batches.c.state.in_(IN_A_RUN), or_(batches.c.due_at <= now, batches.c.due_at > now + DAY_SECONDS)
    )
    if only is not None:
        query = query.where(batches.c.selection_id.in_(only))
    query = query.where(batches.c.judge.not_in(but_judges)).order_by(batches.c.due_at).limit(most)
    return [
        Batch(
            criteria=Criteria(*(row[field.name] for field in fields(Criteria))),
            **{field.name: row[field.name] for field in fields(Batch) if field.name != "criteria"},
        )
        for row in db.execute(query).mappings()
    ]


def count_open(db: Connection, judge: str) -> int:
    return db.scalar(select(func.count()).where(batches.c.state.in_(IN_A_RUN), batches.c.judge == judge)) or 0


def members(db: Connection, batch: Batch) -> list[PickedTurn]:
    return picked_turns(db, picks_of(batch))


def add(db: Connection, batch: Batch, **values: Any) -> None:
    row = asdict(batch)
    row |= row.pop("criteria") | values
    db.execute(batches.insert().values(row))


def claim(db: Connection, batch: Batch, turn_ids: Sequence[str], due_at: float) -> None:
    """The caller has seen, in this transaction, that the picks are waiting and the limit has room."""
    add(db, batch, due_at=due_at, run_id=None)
    spend(db, batch.created_at, traces=batch.size)
    for some in chunks(turn_ids):
        claimed = {"batch_key": batch.key, "attempts": picks.c.attempts + 1}
        move(db, picks.c.turn_id.in_(some), PickState.SUBMITTING, "", batch.created_at, **claimed)


def adopt(db: Connection, batch: Batch, run_id: str, report_url: str, now: float, due_at: float) -> bool:
    values = {"run_id": run_id, "report_url": report_url or None, "due_at": due_at, "note": ""}
    if adopted := update(db, batch, state=PickState.SUBMITTED, **values):
        move(db, picks_of(batch), PickState.SUBMITTED, "", now)
    return adopted


def hold(db: Connection, batch: Batch, note: str, unclear_until: float, due_at: float) -> None:
    """It is not known whether the run exists."""
    if update(db, batch, note=note, unclear_until=unclear_until, due_at=due_at):
        db.execute(picks.update().where(picks_of(batch)).values(note=note))


def release(db: Connection, batch: Batch, state: PickState, note: str, now: float, due_at: float) -> bool:
    """No run exists, so the batch is forgotten and its day gets the turns back."""
    if released := forget(db, batch):
        spend(db, batch.created_at, traces=-batch.size)
        move(
            db,
            picks_of(batch),
            state,
            note,
            now,
            due_at=due_at,
            batch_key=None,
            attempts=picks.c.attempts - 1,
        )
    return released


def forget(db: Connection, batch: Batch) -> bool:
    return bool(db.execute(batches.delete().where(_unchanged(batch))).rowcount)


def book(db: Connection, batch: Batch, usage: Usage, now: float) -> Usage:
    """Stores the run's use so far. Returns the part that is new, which the day's account gets."""
    columns = batches.c["input_tokens", "output_tokens", "tokens"]
    known = Usage(*db.execute(select(*columns).where(batches.c.key == batch.key)).one())
    if (new := usage.beyond(known)) != Usage():
        update(db, batch, **asdict(known + new))
        spend(db, now, tokens=new.tokens, output_tokens=new.output_tokens)
    return new


def refund_uncalled(db: Connection, batch: Batch) -> None:
    """At the end of a local run, its day gets back the turns that the model was never asked about."""
    if batch.judge == "local":
        called = select(func.count(calls.c.turn_id.distinct())).where(calls.c.batch_key == batch.key)
        size = db.scalar(called) or 0
        update(db, batch, size=size)
        spend(db, batch.created_at, traces=size - batch.size)


def retry(db: Connection, batch: Batch, retries: int, seconds: float, note: str, now: float) -> None:
    """The picks that are still in the batch were not judged. Each attempt adds `seconds` to their wait."""
    called = exists().where(calls.c.turn_id == picks.c.turn_id)  # By another replica, since the poll.
    again = and_(picks_of(batch), picks.c.attempts <= retries, ~called)
    move(db, again, PickState.WAITING, note, now, due_at=now + seconds * picks.c.attempts)


def end(db: Connection, batch: Batch, state: PickState, note: str, now: float) -> bool:
    """The picks that are still in the batch end with it, and are never sent again."""
    if ended := update(db, batch, state=state, note=note):
        move(db, picks_of(batch), state, note, now)
        db.execute(calls.delete().where(calls.c.batch_key == batch.key))
    return ended


def end_picks(db: Connection, batch: Batch, state: PickState, note: str, now: float) -> None:
    move(db, picks_of(batch), state, note, now)


def update(db: Connection, batch: Batch, **values: Any) -> bool:
    """False if the batch has moved on since it was read."""
    return bool(db.execute(batches.update().where(_unchanged(batch)).values(values)).rowcount)


def picks_of(batch: Batch) -> ColumnElement[bool]:
    return and_(picks.c.batch_key == batch.key, picks.c.state == batch.state)


def _unchanged(batch: Batch) -> ColumnElement[bool]:
    return and_(batches.c.key == batch.key, batches.c.state == batch.state)


# The journal of a batch's model calls, for a judge that has no server to ask afterwards.
#
# A call is stored before it is made, and is made only by whoever stored it. So it is bought at most once.

LOST = "The sidecar stopped during this call. It may have been billed, so it is not made again."


@dataclass(frozen=True)
class Caller:
    replica: str
    process: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Tells a replica from its earlier self, whose calls will never be answered."""


@dataclass(frozen=True)
class CallJournal:
    """Implements `judging.judge.Journal`."""

    ledger: Ledger
    batch_key: str
    model: str
    caller: Caller
    clock: Callable[[], float]
    redaction: Redaction

    def begin(self, turn_id: str, evaluator: str, seconds: float) -> bool:
        in_open_run = exists().where(
            picks.c.turn_id == turn_id,
            picks.c.batch_key == self.batch_key,
            picks.c.state == PickState.SUBMITTED,
        )
        with self.ledger.write() as db:
            if spending.current_pause(db) or not db.scalar(select(in_open_run)):
                return False
            row = insert(db, calls).values(
                turn_id=turn_id,
                evaluator=evaluator,
                batch_key=self.batch_key,
                replica=self.caller.replica,
                process=self.caller.process,
                lost_at=self.clock() + seconds,
            )
            return db.scalar(row.on_conflict_do_nothing().returning(calls.c.turn_id)) is not None

    def finish(self, turn_id: str, judgement: Judgement) -> None:
        with self.ledger.write() as db:
            # A reason may quote the conversation, so none is kept for a turn that was erased meanwhile.
            quotable = picks.join(contents, contents.c.turn_id == picks.c.turn_id)
            trace_id = db.scalar(
                select(picks.c.trace_id).select_from(quotable).where(picks.c.turn_id == turn_id)
            )
            answer = {
                "judgement": msgspec.to_builtins(replace(judgement, reason="")),
                "reason": storable(judgement.masked(self.redaction, trace_id).reason) if trace_id else "",
            }
            db.execute(calls.update().where(self._own(turn_id, judgement.evaluator)).values(answer))

    def cancel(self, turn_id: str, evaluator: str) -> None:
        with self.ledger.write() as db:
            db.execute(calls.delete().where(self._own(turn_id, evaluator)))

    def read(self) -> dict[tuple[str, str], Judgement | None]:
        with self.ledger.read() as db:
            rows = db.execute(select(calls).where(calls.c.batch_key == self.batch_key)).all()
        found: dict[tuple[str, str], Judgement | None] = {}
        for row in rows:
            restarted = row.replica == self.caller.replica and row.process != self.caller.process
            judgement = None
            if row.judgement:
                judgement = replace(msgspec.convert(row.judgement, Judgement), reason=row.reason)
            elif restarted or row.lost_at <= self.clock():
                judgement = Judgement(row.evaluator, "errored", None, LOST, self.model)
            found[row.turn_id, row.evaluator] = judgement
        return found

    def _own(self, turn_id: str, evaluator: str) -> ColumnElement[bool]:
        return and_(
            calls.c.turn_id == turn_id, calls.c.evaluator == evaluator, calls.c.process == self.caller.process
        )

"""The stored steps of a batch: one attempt to have some jobs judged in one run.

    waiting --claim--> submitting --adopt--> submitted --end--> scored, missing, failed, expired
       ^-----release-------'                     '--(a job that was certainly not billed)--> waiting

- A run is requested only after `claim` has committed, and only once for a batch key.
- Jobs leave `submitting` for `waiting` only when it is known that no run exists.
- Every step checks the state that it starts from. Under the ledger's write lock, that makes it
  happen once, however many replicas try.
"""

import math
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, and_, exists, func, or_, select, true

from otel_eval_forwarder.ledger import spending
from otel_eval_forwarder.ledger.database import Ledger, insert, storable
from otel_eval_forwarder.ledger.jobs import CALLED, JobFilter, move, noted
from otel_eval_forwarder.ledger.judgements import CriteriaSet, Judgement, Usage
from otel_eval_forwarder.ledger.scores import quotable
from otel_eval_forwarder.ledger.states import IN_A_RUN, MANUAL, NO_NOTE, UNFINISHED, JobState, Note
from otel_eval_forwarder.ledger.tables import batches, calls, jobs
from otel_eval_forwarder.model.windows import DAY_SECONDS, Window
from otel_eval_forwarder.redaction import Redaction
from otel_eval_forwarder.state import chunks

CallKey = tuple[str, str]
"""A subject's ID and an evaluator."""

_OVERDRAFT = 1.5  # Open runs reserve at most half of what a limit has left, so this much more still fits.


@dataclass(frozen=True, kw_only=True)
class Batch:
    key: str
    command: str
    selection_id: str
    agent: str
    kind: str
    replica: str
    size: int
    """The turns that the day is charged for it."""
    created_at: float
    criteria: CriteriaSet
    by_call: bool
    """Whether the judge makes the model's calls itself, and keeps them in a `CallJournal`."""
    estimates: Mapping[str, Mapping[str, Usage]]
    """What each subject and evaluator should use, going by its size alone."""
    unclear_until: float
    """Only a listing begun after this can show that there is no run."""
    state: str = JobState.SUBMITTING
    run_id: str = ""
    unlisted: bool = False


_COLUMNS: list[ColumnElement[Any]] = [batches.c[each.name] for each in fields(Batch) if each.name != "run_id"]
_COLUMNS.append(func.coalesce(batches.c.run_id, "").label("run_id"))
_USAGE = [batches.c[each.name] for each in fields(Usage)]


def due(db: Connection, now: float, only: JobFilter, but_judges: Collection[str], most: int) -> list[Batch]:
    """The open batches to follow now. One that is due in over a day was dated by a wrong clock."""
    is_due = or_(batches.c.due_at <= now, batches.c.due_at > now + DAY_SECONDS)
    return _read(db, only.on(batches) & is_due & batches.c.judge.not_in(but_judges), most)


def open_batches(db: Connection, only: JobFilter) -> list[Batch]:
    return _read(db, only.on(batches))


def _read(db: Connection, which: ColumnElement[bool], most: int | None = None) -> list[Batch]:
    query = select(*_COLUMNS).where(batches.c.state.in_(IN_A_RUN), which)
    rows = db.execute(query.order_by(batches.c.due_at).limit(most))
    return [msgspec.convert(row, Batch, from_attributes=True) for row in rows]


def count_open(db: Connection, judge: str, command: str) -> int:
    own = (batches.c.state.in_(IN_A_RUN), batches.c.judge == judge, batches.c.command == command)
    return db.scalar(select(func.count()).where(*own)) or 0


def members(db: Connection, batch: Batch) -> list[str]:
    return list(db.scalars(select(jobs.c.turn_id).where(jobs_of(batch)).order_by(jobs.c.turn_id)))


def sent_today(db: Connection, now: float) -> Counter[tuple[str, str]]:
    """Today's turns, by agent and kind."""
    today = and_(
        batches.c.created_at >= Window.at(now, DAY_SECONDS).start, batches.c.state != JobState.DRY_RUN
    )
    keys = (batches.c.agent, batches.c.kind)
    rows = db.execute(select(*keys, func.sum(batches.c.size)).where(today).group_by(*keys))
    return Counter({(agent, kind): int(size) for agent, kind, size in rows})


def count_done(db: Connection, command: str) -> int:
    """A command's subjects that have their end, or their first answer from the model."""
    answered = CALLED.where(calls.c.judgement.is_not(None))
    done = jobs.c.state.not_in(UNFINISHED) | answered
    return db.scalar(select(func.count()).where(jobs.c.command == command, done)) or 0


def used_by(db: Connection, command: str) -> Usage:
    rows = db.execute(select(*_USAGE).where(batches.c.command == command))
    return sum((Usage(*row) for row in rows), Usage())


def is_newest_scored(db: Connection, batch: Batch) -> bool:
    """Whether no later batch of its agent has been scored by other criteria."""
    later = (batches.c.created_at > batch.created_at, batches.c.criteria_set_id != batch.criteria.id)
    own = (batches.c.agent == batch.agent, batches.c.kind != MANUAL, batches.c.state == JobState.SCORED)
    return not db.scalar(select(exists().where(*later, *own)))


def is_refused_alone(db: Connection, batch: Batch) -> bool:
    """Whether this refused batch holds one job, and a run begun since its last refusal has got further.

    An earlier run shows nothing, since the judge's credit may have run out after it began.
    """
    refused_at = db.scalars(select(jobs.c.refused_at).where(jobs_of(batch))).all()
    if len(refused_at) != 1 or not refused_at[0]:
        return False
    further = batches.c.state == JobState.SCORED if batch.run_id else batches.c.run_id.is_not(None)
    later = (batches.c.created_at >= refused_at[0], batches.c.criteria_set_id == batch.criteria.id)
    return bool(db.scalar(select(exists().where(further, *later))))


def mark_refused(db: Connection, batch: Batch) -> None:
    """A job keeps its earlier date if it is refused in company, which shows nothing new about it."""
    news = true() if len(batch.estimates) == 1 else jobs.c.refused_at == 0
    just_after = math.nextafter(batch.created_at, math.inf)
    db.execute(jobs.update().where(jobs_of(batch), news).values(refused_at=just_after))


def claim(db: Connection, batch: Batch, reserved: Usage, due_at: float) -> None:
    """The caller has seen, in this transaction, that the jobs are waiting and the limits have room."""
    row = msgspec.to_builtins(batch) | {
        "judge": batch.criteria.judge,
        "criteria_set_id": batch.criteria.id,
        "reserved_input": reserved.input_tokens,
        "reserved_output": reserved.output_tokens,
        "due_at": due_at,
        "run_id": None,
    }
    db.execute(batches.insert().values(row))
    _charge(db, batch, batch.size)
    for some in chunks(list(batch.estimates)):
        own = (jobs.c.command == batch.command) & jobs.c.turn_id.in_(some)
        claimed = {"batch_key": batch.key, "attempts": jobs.c.attempts + 1}
        move(db, own, JobState.SUBMITTING, NO_NOTE, batch.created_at, **claimed)


def adopt(db: Connection, batch: Batch, run_id: str, report_url: str, now: float, due_at: float) -> bool:
    values = {"run_id": run_id, "report_url": report_url or None, "due_at": due_at}
    if adopted := update(db, batch, state=JobState.SUBMITTED, **values):
        move(db, jobs_of(batch), JobState.SUBMITTED, NO_NOTE, now)
    return adopted


def hold(db: Connection, batch: Batch, note: Note, unclear_until: float, due_at: float) -> None:
    """Keep the jobs in the batch while it is not known whether its run exists."""
    if update(db, batch, unclear_until=unclear_until, due_at=due_at):
        db.execute(jobs.update().where(jobs_of(batch)).values(noted(note)))


def release(db: Connection, batch: Batch, state: JobState, note: Note, now: float, due_at: float) -> bool:
    """No run exists, so the batch is deleted and its day gets the turns back."""
    if released := bool(db.execute(batches.delete().where(_unchanged(batch))).rowcount):
        _charge(db, batch, -batch.size)
        hand_back(db, batch, state, note, now, due_at, batch_key=None)
    return released


def hand_back(
    db: Connection, batch: Batch, state: JobState, note: Note, now: float, due_at: float, **more: Any
) -> None:
    """Take out the jobs that the judge never began. This attempt does not count."""
    unbegun = jobs_of(batch) & ~CALLED  # Another replica may have made a call since the poll.
    move(db, unbegun, state, note, now, due_at=due_at, attempts=jobs.c.attempts - 1, **more)


def retry(db: Connection, batch: Batch, retries: int, seconds: float, note: Note, now: float) -> None:
    """Have the jobs that the run did not find tried again. Each attempt adds `seconds` to their wait."""
    again = jobs_of(batch) & (jobs.c.attempts <= retries)
    move(db, again, JobState.WAITING, note, now, due_at=now + seconds * jobs.c.attempts)


def mark_scored(db: Connection, batch: Batch, notes: Mapping[str, Note], now: float) -> None:
    """Takes a note for each scored subject."""
    for subject_id, note in notes.items():
        move(db, jobs_of(batch) & (jobs.c.turn_id == subject_id), JobState.SCORED, note, now)


def end_jobs(db: Connection, batch: Batch, state: JobState, note: Note, now: float) -> None:
    """The jobs that are still in the batch are never sent again."""
    move(db, jobs_of(batch), state, note, now)


def end(db: Connection, batch: Batch, state: JobState, turns: int, now: float) -> None:
    """Close a batch. Its day is charged for `turns`, and its reservation lapses."""
    _charge(db, batch, turns - batch.size)
    update(db, batch, state=state, size=turns, due_at=now, estimates={})
    db.execute(calls.delete().where(calls.c.batch_key == batch.key))


def book(db: Connection, batch: Batch, usage: Usage, now: float) -> Usage:
    """Store what the run has used so far. Returns the part that is new, which the day's account gets."""
    known = Usage(*db.execute(select(*_USAGE).where(batches.c.key == batch.key)).one())
    if (new := usage.beyond(known)) != Usage():
        update(db, batch, **msgspec.to_builtins(known + new))
        spending.spend(
            db, now, tokens=new.tokens, output_tokens=new.output_tokens, cached_tokens=new.cached_tokens
        )
    return new


def call_usage(db: Connection, batch: Batch) -> dict[CallKey, Usage | None]:
    """What each call of a batch has used. None where that is unknown."""
    query = select(*calls.c["turn_id", "evaluator", "judgement"]).where(calls.c.batch_key == batch.key)
    return {
        (turn_id, evaluator): msgspec.convert(judgement, Judgement).usage if judgement else None
        for turn_id, evaluator, judgement in db.execute(query)
    }


def _is_overdrawn(db: Connection, batch: Batch) -> bool:
    """Calls with no answer count like the others. Input and output are compared apart, as they are priced."""
    usages = call_usage(db, batch).values()
    known = [usage for usage in usages if usage]
    used, most = sum(known, Usage()), _OVERDRAFT * len(known) / (len(usages) or 1)
    query = select(*batches.c["reserved_input", "reserved_output"]).where(batches.c.key == batch.key)
    reserved = Usage(*db.execute(query).first() or ())
    return (
        used.input_tokens > most * reserved.input_tokens or used.output_tokens > most * reserved.output_tokens
    )


def update(db: Connection, batch: Batch, **values: Any) -> bool:
    """False if the batch has moved on since it was read."""
    return bool(db.execute(batches.update().where(_unchanged(batch)).values(values)).rowcount)


def jobs_of(batch: Batch) -> ColumnElement[bool]:
    return and_(jobs.c.batch_key == batch.key, jobs.c.state == batch.state)


def _unchanged(batch: Batch) -> ColumnElement[bool]:
    return and_(batches.c.key == batch.key, batches.c.state == batch.state)


def _charge(db: Connection, batch: Batch, turns: int) -> None:
    manual = turns if batch.kind == MANUAL else 0
    spending.spend(db, batch.created_at, traces=turns - manual, manual=manual)


# The journal of a batch's model calls, for a judge that has no server to ask afterwards.
#
# A call is stored before it is made, and is made only by whoever stored it. So it is bought at most once.

LOST = "The sidecar stopped during this call. It may have been billed, so it is not made again."


@dataclass(frozen=True)
class Caller:
    replica: str
    process: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Tells a replica from its earlier self, whose calls will never be answered."""
    reasons: dict[CallKey, str] = field(default_factory=dict)
    """The judge's reasons for a command's jobs, which are never stored."""


@dataclass(frozen=True)
class CallJournal:
    """Implements `judging.judge.Journal`."""

    ledger: Ledger
    batch: Batch
    caller: Caller
    clock: Callable[[], float]
    redaction: Redaction
    limited: bool
    """Whether a limit on tokens or money holds the run to its reservation."""

    def is_overdrawn(self) -> bool:
        with self.ledger.read() as db:
            return self.limited and _is_overdrawn(db, self.batch)

    def begin(self, turn_id: str, evaluator: str, seconds: float) -> bool:
        in_open_run = exists().where(
            jobs.c.turn_id == turn_id, jobs.c.batch_key == self.batch.key, jobs.c.state == JobState.SUBMITTED
        )
        with self.ledger.write() as db:
            if spending.current_pause(db) or not db.scalar(select(in_open_run)):
                return False
            begun = exists().where(calls.c.batch_key == self.batch.key, calls.c.turn_id == turn_id)
            if self.limited and _is_overdrawn(db, self.batch) and not db.scalar(select(begun)):
                return False
            row = insert(db, calls).values(
                batch_key=self.batch.key,
                turn_id=turn_id,
                evaluator=evaluator,
                replica=self.caller.replica,
                process=self.caller.process,
                lost_at=self.clock() + seconds,
            )
            return db.scalar(row.on_conflict_do_nothing().returning(calls.c.turn_id)) is not None

    def finish(self, turn_id: str, judgement: Judgement) -> None:
        answer = {"judgement": msgspec.to_builtins(replace(judgement, reason=""))}
        with self.ledger.write() as db:
            if self.batch.command:
                self.caller.reasons[turn_id, judgement.evaluator] = judgement.reason
            elif trace_id := quotable(db, [turn_id]).get(turn_id):
                answer["reason"] = storable(judgement.masked(self.redaction, trace_id).reason)
            db.execute(calls.update().where(self._own(turn_id, judgement.evaluator)).values(answer))

    def cancel(self, turn_id: str, evaluator: str) -> None:
        with self.ledger.write() as db:
            db.execute(calls.delete().where(self._own(turn_id, evaluator)))

    def read(self) -> dict[CallKey, Judgement | None]:
        with self.ledger.read() as db:
            rows = db.execute(select(calls).where(calls.c.batch_key == self.batch.key)).all()
        found: dict[CallKey, Judgement | None] = {}
        for row in rows:
            key = row.turn_id, row.evaluator
            restarted = row.replica == self.caller.replica and row.process != self.caller.process
            if row.judgement:
                reason = self.caller.reasons.get(key, row.reason)
                found[key] = replace(msgspec.convert(row.judgement, Judgement), reason=reason)
            elif restarted or row.lost_at <= self.clock():
                found[key] = Judgement(row.evaluator, "errored", None, LOST)
            else:
                found[key] = None
        return found

    def _own(self, turn_id: str, evaluator: str) -> ColumnElement[bool]:
        own = (calls.c.batch_key == self.batch.key, calls.c.process == self.caller.process)
        return and_(*own, calls.c.turn_id == turn_id, calls.c.evaluator == evaluator)

"""Jobs. A job is one subject to be scored, and holds the state of that work.

Each pick has a job of the sidecar's own, whose `command` is empty. A user's command makes further jobs, for
any subject, and deletes them when it ends.

- A job is in one run at a time, and goes back to `waiting` only when it is known that nothing was billed.
- It goes back to `chosen` when Application Insights turns out to lack the copy that a trace run needs.
- `move` changes only jobs whose state allows it. Under the ledger's write lock, that makes each step
  happen once, however many replicas try.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, and_, exists, func, or_, select, true

from otel_eval_forwarder.ledger.database import storable
from otel_eval_forwarder.ledger.states import (
    IN_A_RUN,
    MANUAL,
    NO_NOTE,
    UNFINISHED,
    UNSENT,
    JobState,
    Note,
    NoteCode,
)
from otel_eval_forwarder.ledger.tables import PICK_JOB, batches, calls, evaluated, jobs, picks, selections
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.windows import DAY_SECONDS, Window

_S = JobState
_UNJUDGED = {_S.MISSING, _S.FAILED, _S.EXPIRED}

TRANSITIONS: dict[JobState, set[JobState]] = {
    _S.CHOSEN: {_S.CHOSEN, _S.DELIVERED, _S.WAITING, *_UNJUDGED},
    _S.DELIVERED: {_S.CHOSEN, _S.WAITING, *_UNJUDGED},
    _S.WAITING: {_S.CHOSEN, _S.WAITING, _S.SUBMITTING, _S.FAILED, _S.EXPIRED},
    _S.SUBMITTING: {_S.SUBMITTED, _S.SCORED, _S.WAITING, _S.FAILED, _S.EXPIRED},  # SCORED: all skipped.
    _S.SUBMITTED: {_S.SCORED, _S.WAITING, *_UNJUDGED},
    _S.SCORED: set(),
    _S.MISSING: set(),
    _S.FAILED: set(),
    _S.EXPIRED: set(),
    _S.DRY_RUN: set(),
}

_NO_MORE_ATTEMPTS = 1_000

OF_PICKS = jobs.c.command == ""
ARRIVING = jobs.c.state.in_((JobState.CHOSEN, JobState.DELIVERED))
CALLED = exists().where(calls.c.batch_key == jobs.c.batch_key, calls.c.turn_id == jobs.c.turn_id)
UNCALLED = and_(
    jobs.c.state.in_(IN_A_RUN), exists().where(batches.c.key == jobs.c.batch_key, batches.c.by_call), ~CALLED
)
"""The jobs in a run that is made call by call, which the model has not been asked about yet."""
_NEVER_DELIVERED = (jobs.c.state == JobState.WAITING) & jobs.c.skipped_delivery
_EVALUATED = OF_PICKS & exists().where(evaluated.c.turn_id == jobs.c.turn_id)


@dataclass(frozen=True)
class JobFilter:
    """Which jobs and batches a driver acts on."""

    command: str = ""
    selection_ids: Collection[str] | None = None

    def on(self, table: Table) -> ColumnElement[bool]:
        ids = self.selection_ids
        return and_(table.c.command == self.command, true() if ids is None else table.c.selection_id.in_(ids))


@dataclass(frozen=True)
class JobGroup:
    """Waiting jobs that can share a run."""

    command: str
    selection_id: str
    agent: str
    kind: str
    size: int
    due_at: float
    created_at: float


@dataclass(frozen=True)
class JobCounts:
    states: Counter[str]
    notes: Counter[tuple[str, str]]
    """By state and the note's text."""
    retrying: bool
    """Whether a turn that a run did not find is waiting for its next."""

    def count(self, *states: JobState) -> int:
        return sum(self.states[state] for state in states)


def noted(note: Note) -> dict[str, str]:
    """A note as a job's columns."""
    return {"note_code": note.code, "note_detail": storable(note.detail)}


def move(
    db: Connection, which: ColumnElement[bool], state: JobState, note: Note, now: float, **more: Any
) -> int:
    """Returns how many jobs moved."""
    sources = [source for source, targets in TRANSITIONS.items() if state in targets]
    change = jobs.update().where(which, jobs.c.state.in_(sources))
    return db.execute(change.values(state=state, changed_at=now, **noted(note), **more)).rowcount


def add_for_command(
    db: Connection, command: str, subjects: Iterable[tuple[str, str, str]], now: float
) -> None:
    """Takes each subject's ID, agent and group. Only jobs of one group share a run."""
    times = {"created_at": now, "changed_at": now, "due_at": now}
    rows = [{"turn_id": id_, "agent": agent, "selection_id": group} for id_, agent, group in subjects]
    db.execute(jobs.insert().values(command=command, kind=MANUAL, state=JobState.WAITING, **times), rows)


def end_command(db: Connection, command: str) -> None:
    """Delete a command's jobs. Its open runs are left to `serve`, which books their tokens."""
    db.execute(jobs.delete().where(jobs.c.command == command))
    db.execute(batches.update().where(batches.c.command == command).values(command=""))


def end_restored(db: Connection, now: float) -> int:
    """End the jobs of a restored backup that could be sent, since they may have been. Returns how many.

    A run that Foundry has is still followed to its end, but what it misses is not sent again.
    """
    by_call = exists().where(batches.c.key == jobs.c.batch_key, batches.c.by_call)
    has_run = (jobs.c.state == JobState.SUBMITTED) & ~by_call
    db.execute(jobs.update().where(has_run).values(attempts=_NO_MORE_ATTEMPTS))
    return move(db, ~has_run, JobState.EXPIRED, Note(NoteCode.RESTORED), now)


def count_picks(db: Connection, states: Collection[JobState]) -> int:
    return db.scalar(select(func.count()).where(OF_PICKS, jobs.c.state.in_(states))) or 0


def counts(db: Connection, only: JobFilter, now: float) -> JobCounts:
    keys = (jobs.c.state, jobs.c.note_code, jobs.c.note_detail)
    later = (jobs.c.state == JobState.WAITING, jobs.c.attempts > 0, jobs.c.due_at > now)
    found = JobCounts(Counter(), Counter(), bool(db.scalar(select(exists().where(only.on(jobs), *later)))))
    query = select(*keys, func.count()).where(only.on(jobs)).group_by(*keys)
    for state, code, detail, count in db.execute(query):
        found.states[state] += count
        if code:
            found.notes[state, Note(code, detail).text] += count
    return found


def open_selections(db: Connection, source: str, since: float) -> list[str]:
    """The selections of that source that were made since then, or that have unfinished jobs."""
    unfinished = select(jobs.c.selection_id).where(jobs.c.state.in_(UNFINISHED))
    wanted = (selections.c.chosen_at >= since) | selections.c.id.in_(unfinished)
    return list(db.scalars(select(selections.c.id).where(selections.c.source == source, wanted)))


# The jobs that wait for a run.


def any_due(db: Connection, now: float, only: JobFilter) -> bool:
    return bool(db.scalar(select(exists().where(_due(now), only.on(jobs)))))


def any_misplaced(db: Connection, now: float, only: JobFilter, *, arriving: bool) -> bool:
    """Whether `put_in_place` has anything to do."""
    misplaced = or_(_misdated(now), _NEVER_DELIVERED if arriving else ARRIVING)
    return bool(db.scalar(select(exists().where(misplaced, only.on(jobs)))))


def put_in_place(db: Connection, now: float, only: JobFilter, *, arriving: bool) -> None:
    """Move unsent jobs into delivery if the judge reads Application Insights, and otherwise out of it.

    Jobs that were dated by a clock far ahead are dated anew.
    """
    db.execute(picks.update().where(exists().where(PICK_JOB, _misdated(now))).values(chosen_at=now))
    db.execute(jobs.update().where(_misdated(now)).values(created_at=now, changed_at=now, due_at=now))
    which, state = (_NEVER_DELIVERED, JobState.CHOSEN) if arriving else (ARRIVING, JobState.WAITING)
    skipped = jobs.c.state == JobState.CHOSEN
    move(db, which & only.on(jobs), state, NO_NOTE, now, due_at=now, skipped_delivery=skipped)


def ready(db: Connection, now: float, only: JobFilter, patience: float) -> list[JobGroup]:
    """A group waits up to `patience` seconds for its other jobs to arrive, so that they make one run."""
    keys = (jobs.c.command, jobs.c.selection_id, jobs.c.agent, jobs.c.kind)
    query = select(*keys, func.count(), func.min(jobs.c.due_at), func.min(jobs.c.created_at))
    groups = [JobGroup(*row) for row in db.execute(query.where(_due(now), only.on(jobs)).group_by(*keys))]
    delayed = (jobs.c.state == JobState.WAITING) & (jobs.c.due_at > now) & (jobs.c.note_code == "")
    later = select(jobs.c.selection_id, jobs.c.kind).where(ARRIVING | delayed, only.on(jobs))
    incomplete = {tuple(row) for row in db.execute(later.distinct())}
    return [g for g in groups if (g.selection_id, g.kind) not in incomplete or g.due_at + patience <= now]


def members(db: Connection, group: JobGroup, now: float, most: int) -> list[str]:
    """The subjects of a group's due jobs. Those that the judge refused go last.

    IDs say nothing of content, so a baseline that is cut in their order stays uniform.
    """
    query = select(jobs.c.turn_id).where(in_group(group, now), ~_EVALUATED)
    return list(db.scalars(query.order_by(jobs.c.refused_at, jobs.c.turn_id).limit(most)))


def in_group(group: JobGroup, now: float, subject_ids: Collection[str] | None = None) -> ColumnElement[bool]:
    """A group's due jobs, or only those of some subjects."""
    own = JobFilter(group.command, [group.selection_id]).on(jobs) & (jobs.c.kind == group.kind)
    return and_(_due(now), own, true() if subject_ids is None else jobs.c.turn_id.in_(subject_ids))


def window_start(db: Connection, group: JobGroup) -> float | None:
    start = db.scalar(select(selections.c.window_start).where(selections.c.id == group.selection_id))
    return None if start is None else float(start)


def explain_wait(db: Connection, only: JobFilter, note: Note, now: float) -> int:
    """Give the due jobs this note. Returns how many had another code."""
    due = jobs.update().where(_due(now), only.on(jobs))
    return db.execute(due.where(jobs.c.note_code != note.code).values(noted(note))).rowcount


def reasons_to_wait(db: Connection, now: float) -> set[str]:
    """The codes with which picks were put off today."""
    today = (jobs.c.state == JobState.WAITING, jobs.c.changed_at >= Window.at(now, DAY_SECONDS).start)
    return set(db.scalars(select(jobs.c.note_code).where(OF_PICKS, *today).distinct()))


def expire_old(
    db: Connection, only: JobFilter, oldest: float, redated_after: float | None, note: Note, now: float
) -> int:
    """A turn that was over `redated_after` seconds old when it was chosen is dated by that choice.

    So is every conversation, since no judge looks for one in Application Insights.
    """
    old = picks.c.started_at < oldest
    if redated_after is not None:
        redated = picks.c.started_at < picks.c.chosen_at - redated_after
        old = and_(old, or_(~redated, picks.c.chosen_at < oldest))
    is_whole = exists().where(
        selections.c.id == picks.c.selection_id, selections.c.level == Level.CONVERSATION
    )
    old = and_(old, or_(picks.c.chosen_at < oldest, ~is_whole.correlate_except(selections)))
    return move(db, _due(now) & only.on(jobs) & exists().where(PICK_JOB, old), JobState.EXPIRED, note, now)


def expire_evaluated(db: Connection, only: JobFilter, note: Note, now: float) -> None:
    move(db, and_(_due(now), only.on(jobs), _EVALUATED), JobState.EXPIRED, note, now)


def _due(now: float) -> ColumnElement[bool]:
    return and_(jobs.c.state == JobState.WAITING, jobs.c.due_at <= now)


def _misdated(now: float) -> ColumnElement[bool]:
    """Jobs made while the clock was far ahead would hold their part of the daily limit until then."""
    return and_(jobs.c.state.in_(UNSENT), jobs.c.changed_at > now + DAY_SECONDS)

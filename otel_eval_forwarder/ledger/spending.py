"""Each UTC day's account, and the switch that pauses all spending."""

import math
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from typing import TypedDict

import msgspec
from sqlalchemy import ColumnElement, Connection, func, select

from otel_eval_forwarder.ledger.database import insert, storable
from otel_eval_forwarder.ledger.jobs import OF_PICKS, UNCALLED, count_picks, move
from otel_eval_forwarder.ledger.judgements import Usage
from otel_eval_forwarder.ledger.states import IN_A_RUN, MANUAL, NO_NOTE, UNSENT, JobState, Note, NoteCode
from otel_eval_forwarder.ledger.tables import batches, calls, jobs, pauses, spending
from otel_eval_forwarder.model.windows import DAY_SECONDS, Window

_RECENT_RUNS = 20


@dataclass(frozen=True)
class Spent:
    traces: int = 0
    """The turns that count against the daily limit."""
    tokens: int = 0
    output_tokens: int = 0
    """A part of `tokens`."""
    manual: int = 0
    """The turns that a user's own command had judged."""
    cached_tokens: int = 0
    """The part of the input that the judge's server had in its cache."""
    unreported: int = 0
    """The turns that may have been billed with no word of their tokens. `tokens` has an estimate for them."""

    @property
    def usage(self) -> Usage:
        return Usage(self.tokens - self.output_tokens, self.output_tokens)


class Measured(msgspec.Struct, frozen=True):
    """The tokens that a judge reported for some work, and what its size had suggested."""

    reported: Usage = Usage()
    estimated: Usage = Usage()

    def scale(self, estimate: Usage) -> Usage:
        """Correct another estimate by as much as this one was off."""
        real, guess = self.reported, self.estimated
        if not guess.input_tokens or not guess.output_tokens:
            return estimate
        return Usage(
            math.ceil(estimate.input_tokens * real.input_tokens / guess.input_tokens),
            math.ceil(estimate.output_tokens * real.output_tokens / guess.output_tokens),
        )


_COLUMNS = [spending.c[field.name] for field in fields(Spent)]
_USED = batches.c["input_tokens", "output_tokens"]


def spent_on(db: Connection, at: float, *, dry_run: bool = False) -> Spent:
    """What the UTC day that holds `at` has spent."""
    day = int(at // DAY_SECONDS)
    return spent_by_day(db, range(day, day + 1), dry_run=dry_run)[day]


def spent_by_day(db: Connection, days: range, *, dry_run: bool = False) -> dict[int, Spent]:
    """Days are counted from 1970."""
    query = select(spending.c.day, *_COLUMNS).where(
        spending.c.day.between(days[0], days[-1]), spending.c.dry_run == dry_run
    )
    return dict.fromkeys(days, Spent()) | {day: Spent(*row) for day, *row in db.execute(query)}


def spend(db: Connection, at: float, *, dry_run: bool = False, **amounts: int) -> None:
    """Add fields of `Spent` to the account of the UTC day that holds `at`. A negative amount is a refund."""
    added = asdict(Spent(**amounts))
    db.execute(
        insert(db, spending)
        .values(day=int(at // DAY_SECONDS), dry_run=dry_run, **added)
        .on_conflict_do_update(
            index_elements=["day", "dry_run"],
            set_={name: spending.c[name] + amount for name, amount in added.items()},
        )
    )


def unconfirmed(db: Connection, now: float) -> int:
    """Today's turns that count against the limit, though the judge is not known to have taken them."""
    unanswered = batches.c.by_call & batches.c.state.in_(IN_A_RUN) | (batches.c.state == JobState.SUBMITTING)
    begun = _today(now) & (batches.c.kind != MANUAL) & unanswered
    answered = (calls.c.batch_key == batches.c.key, calls.c.judgement.is_not(None))
    taken = db.scalar(select(func.count(calls.c.turn_id.distinct())).where(*answered, begun)) or 0
    return int(db.scalar(select(func.sum(batches.c.size)).where(begun)) or 0) - taken


def reserved(db: Connection, now: float) -> Usage:
    """What the open runs have reserved and not yet reported. Without `serve`, a command's run never ends."""
    current = batches.c.state.in_(IN_A_RUN) & ((batches.c.kind != MANUAL) | _today(now))
    rows = db.execute(select(*batches.c["reserved_input", "reserved_output"], *_USED).where(current))
    return sum((Usage(*row[:2]).beyond(Usage(*row[2:])) for row in rows), Usage())


def measured(db: Connection, criteria_set_id: str) -> Measured:
    """How the latest runs with these criteria compared with their estimates."""
    query = select(batches.c.measured).where(
        batches.c.criteria_set_id == criteria_set_id, batches.c.measured.is_not(None)
    )
    rows = db.scalars(query.order_by(batches.c.created_at.desc()).limit(_RECENT_RUNS))
    runs = [msgspec.convert(row, Measured) for row in rows]
    return Measured(sum((r.reported for r in runs), Usage()), sum((r.estimated for r in runs), Usage()))


def usual_turn(db: Connection) -> Usage | None:
    """The mean use of a pick in the latest scored runs. None before the first."""
    query = select(batches.c.size, *_USED).where(
        batches.c.state == JobState.SCORED, batches.c.kind != MANUAL, batches.c.input_tokens > 0
    )
    runs = db.execute(query.order_by(batches.c.created_at.desc()).limit(_RECENT_RUNS)).all()
    if not (turns := sum(run.size for run in runs)):
        return None
    return Usage(*(math.ceil(sum(run[column] for run in runs) / turns) for column in (1, 2)))


def _today(now: float) -> ColumnElement[bool]:
    return batches.c.created_at >= Window.at(now, DAY_SECONDS).start


# The switch that stops all spending, on every replica.


@dataclass(frozen=True)
class Pause:
    reason: str
    at: float

    @property
    def reply(self) -> dict[str, object]:
        return {"paused": True, "reason": self.reason}

    @property
    def note(self) -> str:
        why = f": {self.reason.rstrip('.')}" if self.reason else ""
        since = datetime.fromtimestamp(self.at, UTC)
        return f"Spending is paused since {since:%Y-%m-%d %H:%M} UTC{why}. `resume` restarts it."


class Resumed(TypedDict):
    paused: bool
    was_paused: bool
    waiting: int
    discarded: int


def current_pause(db: Connection) -> Pause | None:
    row = db.execute(select(pauses.c.reason, pauses.c.at).order_by(pauses.c.at)).first()
    return Pause(*row) if row else None


def pause(db: Connection, reason: str, now: float) -> Pause:
    """Pausing again can change only the reason."""
    earlier = current_pause(db) or Pause("", now)
    paused = Pause(storable(reason) or earlier.reason, earlier.at)
    db.execute(pauses.delete())
    db.execute(pauses.insert().values(reason=paused.reason, at=paused.at))
    return paused


def resume(db: Connection, now: float, *, discard: bool) -> Resumed:
    was_paused, discarded = bool(db.execute(pauses.delete()).rowcount), 0
    if was_paused and discard:
        discarded = move(
            db,
            OF_PICKS & (jobs.c.state.in_(UNSENT) | UNCALLED),
            JobState.EXPIRED,
            Note(NoteCode.DISCARDED),
            now,
        )
    elif was_paused:
        move(db, jobs.c.state == JobState.CHOSEN, JobState.CHOSEN, NO_NOTE, now)  # Their time starts anew.
    return Resumed(paused=False, was_paused=was_paused, waiting=count_picks(db, UNSENT), discarded=discarded)

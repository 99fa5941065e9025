"""Each UTC day's account, and the switch that pauses all spending."""

from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from typing import TypedDict

from sqlalchemy import ColumnElement, Connection, exists, func, select

from otel_eval_forwarder.ledger.database import insert, storable
from otel_eval_forwarder.ledger.picks import UNCALLED, move, unsent
from otel_eval_forwarder.ledger.states import IN_A_RUN, MANUAL, UNSENT, PickState, Verdict
from otel_eval_forwarder.ledger.tables import batches, calls, pauses, picks, scores, spending
from otel_eval_forwarder.model.windows import DAY_SECONDS

_RECENT_RUNS = 50


@dataclass(frozen=True)
class Spent:
    traces: int = 0
    """The turns that count against the daily limit."""
    tokens: int = 0
    output_tokens: int = 0
    """A part of `tokens`."""
    manual: int = 0
    """The turns that a user's own command had judged."""


_COLUMNS = [spending.c[field.name] for field in fields(Spent)]
_RUN = batches.c["size", "tokens", "output_tokens"]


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
    today, local = _today(now), batches.c.judge == "local"
    unanswered = ~local & (batches.c.state == PickState.SUBMITTING)
    begun = today & (unanswered | local & batches.c.state.in_(IN_A_RUN))
    called = select(func.count(calls.c.turn_id.distinct())).where(calls.c.batch_key == batches.c.key, begun)
    return _turns(db, begun) - (db.scalar(called) or 0)


def unreported(db: Connection, now: float) -> int:
    """Today's turns in runs that ended with no word of their tokens, and may have been billed."""
    judged = exists().where(
        picks.c.batch_key == batches.c.key,
        scores.c.turn_id == picks.c.turn_id,
        scores.c.verdict.in_((Verdict.PASS, Verdict.FAIL)),
    )
    billed = (batches.c.state == PickState.EXPIRED) | judged
    return _turns(db, _today(now) & (batches.c.tokens == 0) & billed)


def open_runs(db: Connection, now: float) -> list[Spent]:
    """What each run that has not ended has reported so far. Without `serve`, a manual one never ends."""
    current = (batches.c.kind != MANUAL) | _today(now)
    return [Spent(*row) for row in db.execute(select(*_RUN).where(batches.c.state.in_(IN_A_RUN), current))]


def recent_runs(db: Connection) -> list[Spent]:
    """The latest that were scored and reported their tokens."""
    query = select(*_RUN).where(batches.c.state == PickState.SCORED, batches.c.tokens > 0)
    return [Spent(*row) for row in db.execute(query.order_by(batches.c.due_at.desc()).limit(_RECENT_RUNS))]


def _today(now: float) -> ColumnElement[bool]:
    return batches.c.created_at >= now - now % DAY_SECONDS


def _turns(db: Connection, which: ColumnElement[bool]) -> int:
    return int(db.scalar(select(func.sum(batches.c.size)).where(which)) or 0)


# The switch that stops all spending, on every replica.

_DISCARDED = "Discarded by `resume --discard`, so it is never sent."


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
        discarded = move(db, picks.c.state.in_(UNSENT) | UNCALLED, PickState.EXPIRED, _DISCARDED, now)
    elif was_paused:
        move(db, picks.c.state == PickState.CHOSEN, PickState.CHOSEN, "", now)  # Their time starts anew.
    return Resumed(paused=False, was_paused=was_paused, waiting=unsent(db), discarded=discarded)

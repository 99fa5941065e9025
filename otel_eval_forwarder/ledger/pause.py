"""The switch that stops all spending, on every replica."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypedDict

from sqlalchemy import Connection, select

from otel_eval_forwarder.ledger.database import storable
from otel_eval_forwarder.ledger.picks import UNCALLED, move, unsent
from otel_eval_forwarder.ledger.states import UNSENT, PickState
from otel_eval_forwarder.ledger.tables import pauses, picks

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


def current(db: Connection) -> Pause | None:
    row = db.execute(select(pauses.c.reason, pauses.c.at).order_by(pauses.c.at)).first()
    return Pause(*row) if row else None


def pause(db: Connection, reason: str, now: float) -> Pause:
    """Pausing again can change only the reason."""
    earlier = current(db) or Pause("", now)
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

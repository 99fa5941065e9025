"""The limits of a UTC day, over all agents: turns, tokens, money and the pause."""

import math
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import msgspec
from sqlalchemy import Connection

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.ledger import pause
from otel_eval_forwarder.ledger.picks import unsent
from otel_eval_forwarder.ledger.spending import (
    Spent,
    open_runs,
    recent_runs,
    spent_on,
    unconfirmed,
    unreported,
)
from otel_eval_forwarder.settings import PREFIX, Settings

# What a turn is taken to use until a run has reported: several evaluators' prompts of some 2,000 tokens,
# each with a conversation of the same length. It errs high, since it guards a limit.
_FIRST_GUESS = Spent(traces=1, tokens=15_000, output_tokens=2_000)


class Stop(StrEnum):
    PAUSE = "pause"
    DAILY_LIMIT = "daily_limit"
    TOKEN_LIMIT = "token_limit"
    COST_LIMIT = "cost_limit"


_SETTINGS = {
    Stop.DAILY_LIMIT: "DAILY_LIMIT",
    Stop.TOKEN_LIMIT: "DAILY_TOKEN_LIMIT",
    Stop.COST_LIMIT: "DAILY_COST_LIMIT",
}


class Today(msgspec.Struct, frozen=True, kw_only=True):
    """Counts are of turns. Amounts of money are None without prices."""

    sent: int
    """Those that the judge has taken from the sidecar."""
    unconfirmed: int
    """In requests that got no answer, or next for the local judge. They count against the limit for now."""
    manual: int
    """Judged by a user's own command, outside the limit on turns."""
    dry_run: int
    waiting: int
    left: int
    """What the limits still allow, once the waiting picks have gone."""
    paced: bool
    """Whether half of the limit is used, so that the rest is spread over the day's remaining windows."""
    tokens: int
    unreported: int
    """Those whose runs reported no tokens, so that `tokens` and `cost` lack them."""
    cost: float | None
    open_cost: float | None
    """An estimate of what those have cost, and of what the open runs yet will."""
    stopped_by: Stop | None
    stopped: str
    """Why nothing is being sent, if so."""


@dataclass(frozen=True)
class Allowed:
    """The day's limit in turns, lowered to what its money buys, and how much of it is taken."""

    limit: int
    committed: int

    @property
    def left(self) -> int:
        return max(0, self.limit - self.committed)


def room(db: Connection, settings: Settings, now: float) -> tuple[int, str]:
    """How many more turns may be sent now, and a note for the picks that must wait."""
    turns, _, note = _Account(db, settings, now).room()
    return turns, note


def allowed(db: Connection, settings: Settings, now: float) -> Allowed:
    """For choosing. Picks that wait count as spent, and a dry run keeps an account of its own."""
    return _Account(db, settings, now).allowed()


def left_today(db: Connection, settings: Settings, now: float) -> int:
    """How many new picks the limits would let through today, were spending not paused."""
    account = _Account(db, settings, now)
    return max(0, account.tightest()[0] - account.waiting)


def refuse_if_paused(db: Connection) -> None:
    if paused := pause.current(db):
        raise ForwarderError(paused.note)


def today(db: Connection, settings: Settings, now: float) -> Today:
    account, unsure = _Account(db, settings, now), unconfirmed(db, now)
    spent, picks, (turns, stop, note) = account.spent, account.allowed(), account.room()
    return Today(
        sent=spent.traces - unsure,
        unconfirmed=unsure,
        manual=spent.manual,
        dry_run=account.dry_run,
        waiting=account.waiting,
        left=0 if account.out_of_tokens else picks.left,
        paced=picks.left > 0 and picks.committed >= math.ceil(picks.limit / 2),
        tokens=spent.tokens,
        unreported=account.unreported,
        cost=settings.cost(spent.tokens, spent.output_tokens),
        open_cost=account.open_cost if settings.priced else None,
        stopped_by=None if turns else stop,
        stopped="" if turns else note,
    )


class _Account:
    """The day as one transaction sees it. Each figure is read once, and only if it is needed."""

    def __init__(self, db: Connection, settings: Settings, now: float) -> None:
        self._db, self._settings, self._now = db, settings, now
        self.spent, limit = spent_on(db, now), settings.daily_token_limit
        self.out_of_tokens = limit is not None and self.spent.tokens >= limit

    def allowed(self) -> Allowed:
        settings, sent = self._settings, self.spent.traces
        if not settings.sending:
            return Allowed(settings.daily_limit, self.dry_run)
        return Allowed(int(min(settings.daily_limit, sent + self._affordable())), sent + self.waiting)

    def room(self) -> tuple[int, Stop, str]:
        """As `tightest`, with what to say once it is reached."""
        if paused := pause.current(self._db):
            return 0, Stop.PAUSE, paused.note
        turns, stop = self.tightest()
        note = f"{PREFIX}{_SETTINGS[stop]} is reached. Picks wait for the next UTC day"
        if stop is Stop.COST_LIMIT:
            note += ", or for the open runs to cost less than their estimate" if self._open_runs else ""
            note += f". A turn is taken to cost {self._settings.money(self._turn_cost)}"
        return turns, stop, f"{note}."

    def tightest(self) -> tuple[int, Stop]:
        """The turns that the tightest limit leaves, and which it is."""
        left = {
            Stop.TOKEN_LIMIT: 0 if self.out_of_tokens else math.inf,
            Stop.DAILY_LIMIT: max(0, self._settings.daily_limit - self.spent.traces),
            Stop.COST_LIMIT: self._affordable(),
        }
        stop = min(left, key=left.__getitem__)
        return int(left[stop]), stop

    @cached_property
    def waiting(self) -> int:
        return unsent(self._db)

    @cached_property
    def dry_run(self) -> int:
        return spent_on(self._db, self._now, dry_run=True).traces

    @cached_property
    def unreported(self) -> int:
        return unreported(self._db, self._now)

    @property
    def open_cost(self) -> float:
        to_come = sum(max(0, run.traces * self._turn_cost - self._cost(run)) for run in self._open_runs)
        return to_come + self.unreported * self._turn_cost

    @cached_property
    def _open_runs(self) -> list[Spent]:
        return open_runs(self._db, self._now)

    @cached_property
    def _turn_cost(self) -> float:
        runs = recent_runs(self._db) or [_FIRST_GUESS]
        return sum(map(self._cost, runs)) / sum(run.traces for run in runs)

    def _affordable(self) -> float:
        """How many more turns the day's money buys."""
        if (limit := self._settings.daily_cost_limit) is None or not self._turn_cost:
            return math.inf
        return max(0, (limit - self._cost(self.spent) - self.open_cost) // self._turn_cost)

    def _cost(self, spent: Spent) -> float:
        return self._settings.cost(spent.tokens, spent.output_tokens) or 0

"""The limits of a UTC day, over all agents: turns, tokens, money and the pause."""

import math
from dataclasses import dataclass
from enum import StrEnum

import msgspec
from sqlalchemy import Connection

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.ledger import pause
from otel_eval_forwarder.ledger.picks import unsent
from otel_eval_forwarder.ledger.spending import Spent, open_runs, recent_runs, spent_on, unconfirmed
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
    """In requests that got no answer. They count against the limit until it is known that no run exists."""
    manual: int
    """Judged by a user's own command, outside the limit on turns."""
    dry_run: int
    waiting: int
    left: int
    """What the limits still allow, once the waiting picks have gone."""
    paced: bool
    """Whether half of the limit is used, so that the rest is spread over the day's remaining windows."""
    tokens: int
    cost: float | None
    open_cost: float | None
    """An estimate of what the open runs will yet cost."""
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
    turns, _, note = _room(db, settings, spent_on(db, now))
    return turns, note


def allowed(db: Connection, settings: Settings, now: float) -> Allowed:
    """For choosing. Picks that wait count as spent, and a dry run keeps an account of its own."""
    if not settings.sending:
        return Allowed(settings.daily_limit, spent_on(db, now, dry_run=True).traces)
    spent = spent_on(db, now)
    limit = min(settings.daily_limit, spent.traces + _affordable(db, settings, spent))
    return Allowed(int(limit), spent.traces + unsent(db))


def left_today(db: Connection, settings: Settings, now: float) -> int:
    """How many new picks could be sent at once."""
    return max(0, room(db, settings, now)[0] - unsent(db))


def refuse_if_paused(db: Connection) -> None:
    if paused := pause.current(db):
        raise ForwarderError(paused.note)


def today(db: Connection, settings: Settings, now: float) -> Today:
    spent, unsure, account = spent_on(db, now), unconfirmed(db, now), allowed(db, settings, now)
    turns, stop, note = _room(db, settings, spent)
    return Today(
        sent=spent.traces - unsure,
        unconfirmed=unsure,
        manual=spent.manual,
        dry_run=spent_on(db, now, dry_run=True).traces,
        waiting=unsent(db),
        left=0 if stop is Stop.TOKEN_LIMIT else account.left,
        paced=account.left > 0 and account.committed >= math.ceil(account.limit / 2),
        tokens=spent.tokens,
        cost=settings.cost(spent.tokens, spent.output_tokens),
        open_cost=_open_cost(db, settings, _turn_cost(db, settings)) if settings.priced else None,
        stopped_by=None if turns else stop,
        stopped="" if turns else note,
    )


def _room(db: Connection, settings: Settings, spent: Spent) -> tuple[int, Stop, str]:
    """The tightest limit: the turns that it leaves, which it is, and what to say once it is reached."""
    if paused := pause.current(db):
        return 0, Stop.PAUSE, paused.note
    out_of_tokens = settings.daily_token_limit is not None and spent.tokens >= settings.daily_token_limit
    left = {
        Stop.TOKEN_LIMIT: 0 if out_of_tokens else math.inf,
        Stop.DAILY_LIMIT: max(0, settings.daily_limit - spent.traces),
        Stop.COST_LIMIT: _affordable(db, settings, spent),
    }
    stop = min(left, key=left.__getitem__)
    until = "the next UTC day"
    if stop is Stop.COST_LIMIT and open_runs(db):
        until += ", or for the open runs to cost less than their estimate"
    return int(left[stop]), stop, f"{PREFIX}{_SETTINGS[stop]} is reached. Picks wait for {until}."


def _affordable(db: Connection, settings: Settings, spent: Spent) -> float:
    """How many more turns the day's money buys."""
    if settings.daily_cost_limit is None:
        return math.inf
    each = _turn_cost(db, settings)
    left = settings.daily_cost_limit - _cost(settings, spent) - _open_cost(db, settings, each)
    return max(0, left // each) if each else math.inf


def _turn_cost(db: Connection, settings: Settings) -> float:
    runs = recent_runs(db) or [_FIRST_GUESS]
    return sum(_cost(settings, run) for run in runs) / sum(run.traces for run in runs)


def _open_cost(db: Connection, settings: Settings, each: float) -> float:
    return sum(max(0, run.traces * each - _cost(settings, run)) for run in open_runs(db))


def _cost(settings: Settings, spent: Spent) -> float:
    return settings.cost(spent.tokens, spent.output_tokens) or 0

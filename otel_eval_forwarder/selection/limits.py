"""The account of a UTC day, over all agents, and its limits on turns, tokens and money.

A job's tokens are reserved from its size before it is sent, and settled when its run ends. Every figure about
what is left, and every decision to send, follows from this one account.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import msgspec
from sqlalchemy import Connection

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.ledger import jobs, spending
from otel_eval_forwarder.ledger.judgements import Usage
from otel_eval_forwarder.ledger.spending import Measured
from otel_eval_forwarder.ledger.states import NO_NOTE, UNSENT, Note, NoteCode
from otel_eval_forwarder.settings import PREFIX, Settings

# A turn's use until a run has reported, for the figure of turns left: three evaluators and a short exchange.
_FIRST_GUESS = Usage(7_000, 600)
# The share of what is left that may be on its way at once. With a half, estimates can be off by a factor of
# two. Until the judge has reported for these criteria, they can be off by a hundred.
_SHARE_IN_FLIGHT, _UNMEASURED_SHARE = 0.5, 0.01


class Stop(StrEnum):
    PAUSE = "pause"
    DAILY_LIMIT = "daily_limit"
    TOKEN_LIMIT = "token_limit"
    COST_LIMIT = "cost_limit"

    @property
    def setting(self) -> str:
        return f"{PREFIX}DAILY_{self.name.removeprefix('DAILY_')}"


class Today(msgspec.Struct, frozen=True, kw_only=True):
    """Counts are of turns. Amounts of money are None without prices."""

    sent: int
    """The turns that the judge has taken from the sidecar."""
    unconfirmed: int
    """Turns that the judge has not answered for yet. They count against the limit for now."""
    manual: int
    """Turns that a user's own command had judged, outside the limits."""
    dry_run: int
    waiting: int
    left: int
    """What the tightest limit still allows, once the waiting picks have gone."""
    left_by: Stop
    """That limit."""
    paced: bool
    """Whether half of the limit is used, so that the rest is spread over the day's remaining windows."""
    tokens: int
    cached_tokens: int
    reserved_tokens: int
    """What the open runs are expected to use, beyond what they have reported."""
    unreported: int
    """Turns that may have been billed with no word of their tokens. `tokens` and `cost` estimate them."""
    cost: float | None
    open_cost: float | None
    """The price of the reserved tokens."""
    stopped_by: Stop | None
    stopped: str
    """Why nothing is being sent, if so."""


@dataclass(frozen=True)
class Allowed:
    """The day's limit in turns, lowered to what its tokens and money buy, and how much of it is taken."""

    limit: int
    committed: int


@dataclass(frozen=True)
class _Limit:
    """A limit on tokens or on money."""

    stop: Stop
    most: float
    amount: Callable[[Usage], float]


class Account:
    """The day as one transaction sees it. Each figure is read once, and only if it is needed."""

    def __init__(self, db: Connection, settings: Settings, now: float) -> None:
        self._db, self._settings, self._now = db, settings, now
        self._spent = spending.spent_on(db, now)
        limits = (
            (Stop.TOKEN_LIMIT, settings.daily_token_limit, lambda usage: usage.tokens),
            (Stop.COST_LIMIT, settings.daily_cost_limit, lambda usage: self._cost(usage) or 0),
        )
        self._limits = [_Limit(stop, most, amount) for stop, most, amount in limits if most is not None]

    @property
    def tightest(self) -> Stop:
        room = self._room(self._usual_turn or _FIRST_GUESS)
        return min(room, key=room.__getitem__)

    @property
    def left(self) -> int:
        """How many new picks the limits would let through today, were spending not paused."""
        return max(0, min(self._room(self._usual_turn).values()) - self._waiting)

    def allowed(self) -> Allowed:
        """For choosing. Picks that wait count as spent, and a dry run keeps an account of its own."""
        if not self._settings.sending:
            return Allowed(self._settings.daily_limit, self._dry_run)
        sent = self._spent.traces
        return Allowed(sent + min(self._room(self._usual_turn).values()), sent + self._waiting)

    def turns_to_send(self) -> tuple[int, Note]:
        """How many turns to share among the waiting jobs, and if none, why. `reserve` has the last word."""
        if paused := spending.current_pause(self._db):
            return 0, Note(NoteCode.PAUSE, paused.note)
        room = self._room(self._usual_turn)
        # A short turn may fit where a usual one does not.
        turns = min(room.values()) or room[Stop.DAILY_LIMIT]
        return turns, NO_NOTE if turns else Note(NoteCode.DAILY_LIMIT)

    def reserve(self, estimate: Usage, measured: Measured) -> Note | None:
        """Reserve one job's tokens. If they don't fit, returns why. An empty note means: not yet."""
        wanted, held = measured.scale(estimate), self._reserved
        for limit in self._limits:
            if limit.amount(wanted) > limit.most:
                return Note(NoteCode.TOO_COSTLY, limit.stop.setting)
            if limit.amount(self._spent.usage + wanted) > limit.most:
                return Note(NoteCode(limit.stop))
        # A judge that used less than the estimates may have passed over what made those turns long.
        caution = min(1, measured.reported.tokens / (measured.estimated.tokens or 1))
        share = max(_UNMEASURED_SHARE, _SHARE_IN_FLIGHT * caution)
        for limit in self._limits if held.tokens else ():
            if limit.amount(held + wanted) > share * (limit.most - limit.amount(self._spent.usage)):
                return NO_NOTE
        self._reserved = held + wanted
        return None

    def today(self) -> Today:
        spent, unsure, picks = self._spent, spending.unconfirmed(self._db, self._now), self.allowed()
        stop, tightest = self._stop(), self.tightest
        left = self._room(self._usual_turn or _FIRST_GUESS)[tightest] - self._waiting
        if not self._settings.sending:
            left = picks.limit - picks.committed
        return Today(
            sent=spent.traces - unsure,
            unconfirmed=unsure,
            manual=spent.manual,
            dry_run=self._dry_run,
            waiting=self._waiting,
            left=max(0, left),
            left_by=tightest,
            paced=left > 0 and picks.committed >= math.ceil(picks.limit / 2),
            tokens=spent.tokens,
            cached_tokens=spent.cached_tokens,
            reserved_tokens=self._reserved.tokens,
            unreported=spent.unreported,
            cost=self._cost(spent.usage),
            open_cost=self._cost(self._reserved),
            stopped_by=stop,
            stopped=self._why(stop) if stop else "",
        )

    def _stop(self) -> Stop | None:
        if spending.current_pause(self._db):
            return Stop.PAUSE
        turn, held_by = self._usual_turn or Usage(1), jobs.reasons_to_wait(self._db, self._now)
        for limit in self._limits:
            if limit.stop in held_by or limit.amount(self._spent.usage + turn) > limit.most:
                return limit.stop
        return Stop.DAILY_LIMIT if self._spent.traces >= self._settings.daily_limit else None

    def _why(self, stop: Stop) -> str:
        if paused := spending.current_pause(self._db):
            return paused.note
        waiting = f", and the {self._waiting:,} already picked wait for it" if self._waiting else ""
        return f"{stop.setting} is reached. Turns are not picked until the next UTC day{waiting}."

    def _room(self, turn: Usage | None) -> dict[Stop, int]:
        """How many more such turns each limit buys. With no turn to go by, only a spent limit binds."""
        room = {Stop.DAILY_LIMIT: max(0, self._settings.daily_limit - self._spent.traces)}
        for limit in self._limits:
            left = limit.most - limit.amount(self._spent.usage + self._reserved)
            if left <= 0 or (turn and limit.amount(turn)):
                room[limit.stop] = int(left // limit.amount(turn)) if turn and left > 0 else 0
        return room

    def _cost(self, usage: Usage) -> float | None:
        return self._settings.cost(usage.tokens, usage.output_tokens)

    @cached_property
    def _reserved(self) -> Usage:
        return spending.reserved(self._db, self._now)

    @cached_property
    def _usual_turn(self) -> Usage | None:
        return spending.usual_turn(self._db) if self._limits else None

    @cached_property
    def _waiting(self) -> int:
        return jobs.count_picks(self._db, UNSENT)

    @cached_property
    def _dry_run(self) -> int:
        return spending.spent_on(self._db, self._now, dry_run=True).traces


def today(db: Connection, settings: Settings, now: float) -> Today:
    return Account(db, settings, now).today()


def refuse_if_paused(db: Connection) -> None:
    if paused := spending.current_pause(db):
        raise ForwarderError(paused.note)

"""Every rule about spending: the day's limits, each agent's budget for a window, and their shares."""

import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import msgspec
from sqlalchemy import Connection
from xxhash import xxh3_64_intdigest

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.ledger import spending
from otel_eval_forwarder.ledger.picks import unsent
from otel_eval_forwarder.ledger.selections import REQUEST, chosen_in, seen_before, valid_in
from otel_eval_forwarder.ledger.shortlists import Waiting
from otel_eval_forwarder.ledger.spending import (
    Spent,
    open_runs,
    recent_runs,
    spent_on,
    unconfirmed,
    unreported,
)
from otel_eval_forwarder.ledger.states import Kind
from otel_eval_forwarder.ledger.waiting import PickGroup
from otel_eval_forwarder.model.windows import DAY_SECONDS, Window
from otel_eval_forwarder.sampling.choice import Quota, split_budget
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.settings import PREFIX, Settings, agent_names

# The limits of a UTC day, over all agents: turns, tokens, money and the pause.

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
    if paused := spending.current_pause(db):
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
        if paused := spending.current_pause(self._db):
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


# Guards against agent keys that never repeat, each of which would otherwise bring a budget of its own.

ONE_OFF_HINT = (
    "New agent keys with one turn each share one budget. If they are one agent, give it a name that lasts, "
    f"and keep IDs out of {PREFIX}AGENT_KEY_ATTRIBUTES."
)


def held_back(
    valid: Mapping[str, int], known: Container[str], spent: Mapping[str, int], settings: Settings
) -> set[str]:
    """The keys that get no pick. A key is trusted from its second turn, or if a setting names it.

    `valid` and `spent` are each key's turns and picks in this window, and `known` are earlier ones' keys.
    """
    one_offs = [
        agent
        for agent, turns in valid.items()
        if turns == 1 and agent not in known and settings.agent_budgets.keys().isdisjoint(agent_names(agent))
    ]
    one_offs.sort(key=lambda agent: (not spent.get(agent), xxh3_64_intdigest(agent.encode(), settings.seed)))
    return set(one_offs[settings.budget :]) if settings.budget else set()


# Spreads the daily limit over the day and among agents.
#
# Running dry at the same hour each day would leave the evening out of every pass rate. So only the
# first half of the limit is spent freely, and each window gets an equal part of the rest.


def allowance(limit: int, committed: int, windows_left: int, rng: random.Random) -> int:
    """How many picks this window may make. `windows_left` counts this one."""
    free = max(0, math.ceil(limit / 2) - committed)
    rest = max(0, limit - committed - free)
    # Rounding at random keeps a part of less than one pick from becoming none, or one, every time.
    return free + math.floor(rest / windows_left + rng.random())


def apportion(wanted: Mapping[str, Quota], allowed: int, rng: random.Random) -> dict[str, Quota]:
    """Every agent's baseline is served before any agent's diverse picks."""
    baseline = _share_equally({agent: quota.baseline for agent, quota in wanted.items()}, allowed, rng)
    allowed -= sum(baseline.values())
    diverse = _share_equally({agent: quota.diverse for agent, quota in wanted.items()}, allowed, rng)
    return {agent: Quota(baseline[agent], diverse[agent]) for agent in wanted}


def _share_equally(wanted: Mapping[str, int], supply: int, rng: random.Random) -> dict[str, int]:
    """Small wishes are met in full; the others get equal parts, and the remainder goes by lot."""
    queue = sorted(wanted, key=lambda agent: (-wanted[agent], agent))
    shares = {}
    while queue and wanted[queue[-1]] <= supply // len(queue):
        agent = queue.pop()
        shares[agent] = wanted[agent]
        supply -= wanted[agent]
    rng.shuffle(queue)
    for place, agent in enumerate(queue):
        shares[agent] = supply // len(queue) + (place < supply % len(queue))
    return shares


def ration(groups: Sequence[PickGroup], sent: Mapping[tuple[str, str], int], supply: int) -> list[PickGroup]:
    """The groups to send, cut to their shares, in the order to send them.

    Baselines are served before any diverse pick. Each turn goes to the agent that has had the fewest
    today, for its oldest selection. A group that failed is due later, so it goes behind the others.
    """
    shares: Counter[PickGroup] = Counter()
    for kind in (Kind.BASELINE, Kind.DIVERSE):
        queues: defaultdict[str, list[PickGroup]] = defaultdict(list)
        for group in sorted(groups, key=lambda group: -group.chosen_at):
            if group.kind == kind:
                queues[group.agent].append(group)
        next_up = sorted((sent.get((agent, kind), 0), agent) for agent in queues)
        while supply and next_up:
            had, agent = heapq.heappop(next_up)
            oldest = queues[agent][-1]
            shares[oldest] += 1
            supply -= 1
            if shares[oldest] == oldest.size:
                queues[agent].pop()
            if queues[agent]:
                heapq.heappush(next_up, (had + 1, agent))
    return sorted(
        (replace(group, size=size) for group, size in shares.items()), key=lambda group: group.due_at
    )


# How many picks each agent may make in a window.


@dataclass(frozen=True)
class Grant:
    quota: Quota
    limited: int
    """The picks that the day's limits cut from the budget."""
    earlier: int
    """The picks that the agent has had in the window. The grant holds only while this does."""
    one_off: bool

    @property
    def cut_by(self) -> Reason | None:
        return Reason.ONE_OFF if self.one_off else Reason.DAILY_LIMIT if self.limited else None


def grants(
    db: Connection, settings: Settings, window: Window, waiting: Mapping[str, Waiting], now: float
) -> dict[str, Grant]:
    spent, day = chosen_in(db, window, dry_run=not settings.sending), allowed(db, settings, now)
    valid = valid_in(db, window) + Counter({agent: one.valid for agent, one in waiting.items()})
    known = seen_before(db, window, [agent for agent, turns in valid.items() if turns == 1])
    one_offs = held_back(valid, known, spent, settings)
    wanted = {}
    for agent, one in waiting.items():
        left = 0 if agent in one_offs else max(0, settings.budget_for(agent) - spent[agent])
        wanted[agent] = split_budget(left, settings.baseline_share).within(one.candidates)
    # A flush draws on its window's part of the day, so flushing often gains nothing.
    earlier = min(day.committed, spent.total())
    windows_left = math.ceil((DAY_SECONDS - now % DAY_SECONDS) / settings.window_seconds)
    rng = random.Random(f"{settings.seed} {window}")
    supply = max(0, allowance(day.limit, day.committed - earlier, windows_left, rng) - earlier)
    return {
        agent: Grant(quota, wanted[agent].total - quota.total, spent[agent], agent in one_offs)
        for agent, quota in sorted(apportion(wanted, supply, rng).items())
    }


def requests_left(db: Connection, settings: Settings, window: Window, agent: str) -> int:
    """Requests have an allowance of their own."""
    used = chosen_in(db, window, agent, source=REQUEST, dry_run=not settings.sending)[agent]
    return max(0, settings.request_budget - used)

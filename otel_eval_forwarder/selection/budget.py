"""Each agent's budget for a window, and how the day's limit is shared among windows and agents."""

import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import Connection
from xxhash import xxh3_64_intdigest

from otel_eval_forwarder.ledger.jobs import JobGroup
from otel_eval_forwarder.ledger.selections import REQUEST, chosen_in, seen_before, valid_in
from otel_eval_forwarder.ledger.shortlists import Waiting
from otel_eval_forwarder.ledger.states import Kind
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.windows import DAY_SECONDS, Window
from otel_eval_forwarder.sampling.choice import Quota, split_budget
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.selection.limits import Account
from otel_eval_forwarder.settings import PREFIX, Settings, agent_names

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


def ration(groups: Sequence[JobGroup], sent: Mapping[tuple[str, str], int], supply: int) -> list[JobGroup]:
    """The groups to send, cut to their shares, in the order to send them.

    Baselines are served before any diverse pick. Each turn goes to the agent that has had the fewest
    today, for its oldest selection. A group that failed is due later, so it goes behind the others.
    """
    shares: Counter[JobGroup] = Counter()
    for kind in (Kind.BASELINE, Kind.DIVERSE):
        queues: defaultdict[str, list[JobGroup]] = defaultdict(list)
        for group in sorted(groups, key=lambda group: -group.created_at):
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
    db: Connection,
    settings: Settings,
    window: Window,
    waiting: Mapping[str, Waiting],
    now: float,
    level: Level = Level.TURN,
) -> dict[str, Grant]:
    spent = chosen_in(db, window, dry_run=not settings.sending, level=level)
    valid = valid_in(db, window, level) + Counter({agent: one.valid for agent, one in waiting.items()})
    known = seen_before(db, window, [agent for agent, turns in valid.items() if turns == 1])
    one_offs = held_back(valid, known, spent, settings)
    wanted = {}
    for agent, one in waiting.items():
        left = 0 if agent in one_offs else max(0, settings.budget_for(agent) - spent[agent])
        wanted[agent] = split_budget(left, settings.baseline_share).within(one.candidates)
    rng = random.Random(f"{settings.seed} {window}")
    supply = _left_in_window(db, settings, now, spent.total(), rng)
    return {
        agent: Grant(quota, wanted[agent].total - quota.total, spent[agent], agent in one_offs)
        for agent, quota in sorted(apportion(wanted, supply, rng).items())
    }


def _left_in_window(
    db: Connection, settings: Settings, now: float, made: int, rng: random.Random, share: float = 1
) -> int:
    """What remains of a share of this window's part of the day, after the picks that it has `made`.

    So choosing often, as `flush` and requests do, gains nothing.
    """
    day = Account(db, settings, now).allowed()
    earlier = min(day.committed, made)
    windows_left = math.ceil((DAY_SECONDS - now % DAY_SECONDS) / settings.window_seconds)
    return max(
        0, math.ceil(share * allowance(day.limit, day.committed - earlier, windows_left, rng)) - earlier
    )


def room_for_requests(db: Connection, settings: Settings, window: Window, now: float) -> int:
    """All agents' requests get at most half of a window's part of the day, so that baselines keep theirs."""
    made = chosen_in(db, window, source=REQUEST, dry_run=not settings.sending).total()
    return _left_in_window(db, settings, now, made, random.Random(f"{settings.seed} {window}"), share=0.5)


def requests_left(db: Connection, settings: Settings, window: Window, agent: str) -> int:
    """Requests have an allowance of their own."""
    used = chosen_in(db, window, agent, source=REQUEST, dry_run=not settings.sending)[agent]
    return max(0, settings.request_budget - used)

"""Spreads the daily limit over the day and among agents.

Running dry at the same hour each day would leave the evening out of every pass rate. So only the
first half of the limit is spent freely, and each window gets an equal part of the rest.
"""

import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from otel_eval_forwarder.ledger.states import Kind
from otel_eval_forwarder.ledger.waiting import PickGroup
from otel_eval_forwarder.sampling.choice import Quota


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

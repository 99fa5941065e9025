"""Spreads the daily limit over the day and among agents.

Running dry at the same hour each day would leave the evening out of every pass rate. So only the
first half of the limit is spent freely, and each window gets an equal part of the rest.
"""

import math
import random
from collections.abc import Mapping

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

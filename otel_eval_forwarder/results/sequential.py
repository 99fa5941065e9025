"""The difference of two rates, with an interval that holds however often it is looked at.

The width follows Robbins's normal mixture boundary, which a random walk ever crosses with the stated chance.
Each rate's own limits are Clopper-Pearson's at that width, and they are joined as Newcombe does.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

from otel_eval_forwarder.results.estimate import limits

_TIGHTEST_FROM = 8  # With this, the boundary is tightest at 100 to 500 verdicts for each version.
_MOST_VERDICTS = 1_000_000


@dataclass(frozen=True)
class Observed:
    rate: float
    size: float
    """The effective sample size, above 0."""


def difference(old: Observed, new: Observed, risk: float) -> tuple[float, float]:
    """The limits of new less old. `risk` is the chance that they ever miss the truth."""
    progress = 1 / (1 / old.size + 1 / new.size) / _TIGHTEST_FROM
    width = math.sqrt((1 + 1 / progress) * math.log((1 + progress) / risk**2))
    tail = max(NormalDist().cdf(-width), 1e-15)
    (old_low, old_high), (new_low, new_high) = (limits(one.rate, one.size, tail) for one in (old, new))
    change = new.rate - old.rate
    return (
        change - math.hypot(new.rate - new_low, old_high - old.rate),
        change + math.hypot(new_high - new.rate, old.rate - old_low),
    )


def size_to_decide(old: Observed, new: Observed, risk: float, margin: float) -> float:
    """The size that each needs, if the rates stay, to show a drop or to rule out one beyond the margin."""
    size = min(old.size, new.size)
    while size < _MOST_VERDICTS:
        size = 1.15 * size + 1
        old, new = (replace(one, size=max(one.size, size)) for one in (old, new))
        low, high = difference(old, new, risk)
        if high < 0 or low > -margin:
            break
    return size

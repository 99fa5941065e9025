"""The pass rate of all valid traffic, estimated from the baseline.

Each selection is a stratum. Its judged baseline picks share its valid count equally as their weight, and
the skipped ones then drop out. The interval is Clopper-Pearson's on Kish's effective sample size.

The sums are taken in the database, so a month of selections never passes through the interpreter that the
receiver runs on.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

from sqlalchemy import ColumnElement, Double, FromClause, cast, func

_TAIL = 0.025  # On each side of a 95% interval.


@dataclass(frozen=True)
class Estimate:
    rate: float
    low: float
    high: float
    effective_n: float


def weighted_sums(strata: FromClause) -> list[ColumnElement[Any]]:
    """The arguments of `estimate`, over rows that have `valid`, `passed`, `failed` and `skipped`."""
    scored = strata.c.passed + strata.c.failed
    weight = cast(strata.c.valid, Double) / cast(func.nullif(scored + strata.c.skipped, 0), Double)
    return [
        func.sum(weight * strata.c.passed).label("passing"),
        func.sum(weight * strata.c.failed).label("failing"),
        func.sum(weight * weight * scored).label("squares"),
    ]


def estimate(passing: float | None, failing: float | None, squares: float | None) -> Estimate | None:
    """From the weights of the picks that passed and failed, and the sum of their squares."""
    if passing is None or failing is None or not squares:
        return None
    total = passing + failing
    rate, size = passing / total, total**2 / squares
    return Estimate(rate, *limits(rate, size), size)


def limits(rate: float, size: float, tail: float = _TAIL) -> tuple[float, float]:
    """Clopper-Pearson's, with this chance left out on each side."""
    from scipy.special import betaincinv  # Slow to load, and most commands never need it.

    hits, misses = size * rate, size * (1 - rate)
    low = float(betaincinv(hits, misses + 1, tail)) if hits else 0.0
    high = float(betaincinv(hits + 1, misses, 1 - tail)) if misses else 1.0
    return low, high


# The difference of two rates, with an interval that holds however often it is looked at.
#
# The width follows Robbins's normal mixture boundary, which a random walk crosses with the stated chance.
# Each rate's own limits are Clopper-Pearson's at that width, and they are joined as Newcombe does.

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

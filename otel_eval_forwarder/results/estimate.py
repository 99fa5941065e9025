"""The pass rate of all valid traffic, estimated from the baseline.

Each selection is a stratum. Its judged baseline picks share its valid count equally as their weight, and
the skipped ones then drop out. The interval is Clopper-Pearson's on Kish's effective sample size.

The sums are taken in the database, so a month of selections never passes through the interpreter that the
receiver runs on.
"""

from dataclasses import dataclass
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

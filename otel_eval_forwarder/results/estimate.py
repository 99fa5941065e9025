"""The pass rate of all valid traffic, estimated from the baseline.

Each round is a stratum. Its judged baseline picks share its valid count equally as their weight, and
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
    from scipy.special import betaincinv  # Tens of megabytes, which a sidecar without scores never needs.

    total = passing + failing
    rate, size = passing / total, total**2 / squares
    passes, fails = size * rate, size * failing / total
    low = float(betaincinv(passes, fails + 1, _TAIL)) if passes else 0.0
    high = float(betaincinv(passes + 1, fails, 1 - _TAIL)) if fails else 1.0
    return Estimate(rate, low, high, size)

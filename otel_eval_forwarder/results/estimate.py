"""The statistics of rates: one rate's interval, and the difference of two.

A rate's interval is Clopper-Pearson's on Kish's effective sample size. A difference joins two intervals as
Newcombe does. To stay valid however often it is looked at, it takes its width from Robbins's normal mixture
boundary, which a random walk ever crosses with the stated chance. That is cautious enough for Jeffreys's
limits, which are narrower than Clopper-Pearson's near a rate of 100%.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

_TAIL = 0.025  # On each side of a 95% interval.
_TIGHTEST_FROM = 5  # With this, the boundary is tightest at 60 to 300 verdicts on each side.
_MOST_VERDICTS = 1_000_000


@dataclass(frozen=True)
class Estimate:
    rate: float
    low: float
    high: float
    effective_n: float

    def diluted(self, share: float, rest: float) -> "Estimate":
        """The rate of a whole, of which this estimate covers a share and the rest has a known rate."""
        rate, low, high = (share * one + (1 - share) * rest for one in (self.rate, self.low, self.high))
        return Estimate(rate, low, high, self.effective_n)


@dataclass(frozen=True)
class Observed:
    rate: float
    size: float
    """The effective sample size, above 0."""

    def estimate(self, tail: float = _TAIL, *, jeffreys: bool = False) -> Estimate:
        """The rate with Clopper-Pearson's or Jeffreys's limits, which leave out this chance on each side."""
        from scipy.special import betaincinv  # Slow to load, and most commands never need it.

        hits, misses = self.size * self.rate, self.size * (1 - self.rate)
        towards, against = (0.5, 0.5) if jeffreys else (0, 1)
        low = float(betaincinv(hits + towards, misses + against, tail)) if hits else 0.0
        high = float(betaincinv(hits + against, misses + towards, 1 - tail)) if misses else 1.0
        return Estimate(self.rate, low, high, self.size)

    def between(self, unknown: float) -> Estimate:
        """The rate with limits that hold whichever way a further share of the sample would have gone."""
        least, size = self.rate * (1 - unknown), self.size / (1 - unknown) if unknown < 1 else self.size
        worst, best = Observed(least, size), Observed(min(1, least + unknown), size)
        return Estimate(
            self.rate, min(self.rate, worst.estimate().low), max(self.rate, best.estimate().high), self.size
        )


def observed(passing: float, failing: float, squares: float) -> Observed | None:
    """A rate from the weights of the picks that passed and failed, and the sum of their squares."""
    total = passing + failing
    return Observed(passing / total, total**2 / squares) if total and squares else None


def within_known(found: Estimate | None, passed: int, failed: int, unknown: float) -> Estimate | None:
    """Narrow an estimate to the rates that are possible, given the known verdicts and the unjudged turns."""
    if not passed + failed:
        return found
    total = passed + failed + unknown
    least, most = passed / total, (passed + unknown) / total
    if not unknown:
        return Estimate(least, least, least, total)
    if not found:
        return None
    low, high = max(found.low, least), min(found.high, most)
    if low >= high:  # The draw was unlucky, and only the known verdicts are left to go by.
        low, high = least, most
    return Estimate(min(max(found.rate, low), high), low, high, found.effective_n)


def join(old: Estimate, new: Estimate) -> tuple[float, float]:
    """The limits of new less old, from each one's own limits."""
    change = new.rate - old.rate
    return (
        change - math.hypot(new.rate - new.low, old.high - old.rate),
        change + math.hypot(new.high - new.rate, old.rate - old.low),
    )


def standard_errors(old_size: float, new_size: float, risk: float) -> float:
    """How many standard errors a difference must exceed, for it ever to do so by chance with this risk."""
    progress = 1 / (1 / old_size + 1 / new_size) / _TIGHTEST_FROM
    return math.sqrt((1 + 1 / progress) * math.log((1 + progress) / risk**2))


def sequential(old: Observed, new: Observed, risk: float) -> tuple[Estimate, Estimate]:
    """Both rates with limits so wide that, once joined, they ever miss the truth with only this risk."""
    tail = max(NormalDist().cdf(-standard_errors(old.size, new.size, risk)), 1e-15)
    return old.estimate(tail, jeffreys=True), new.estimate(tail, jeffreys=True)


def difference(old: Observed, new: Observed, risk: float) -> tuple[float, float]:
    """The limits of new less old. `risk` is the chance that they ever miss the truth."""
    return join(*sequential(old, new, risk))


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

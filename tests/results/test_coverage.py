"""How often the interval holds the true rate, by seeded simulation. `pytest -s` prints the figures.

Each trial is a day of windows. The true rate is that of the day's own traces, the picks are drawn from
them without replacement, and the product's own pacing decides how many a window gets.
"""

import random
from dataclasses import dataclass

import numpy as np
import pytest
from sqlalchemy import Column, Integer, MetaData, Table, create_engine, select

from otel_eval_forwarder.results.estimate import estimate, weighted_sums
from otel_eval_forwarder.selection.budget import allowance

TRIALS = 4000
DAY = np.arange(24)
EVEN = np.full(24, 500)
# From 20 traces at night to 5,000 at noon.
UNEVEN = (20 * 250 ** np.sin(np.pi * DAY / 24) ** 2).astype(int)
SPIKE = np.where(DAY == 14, 50_000, 200)


@dataclass(frozen=True)
class Case:
    traffic: np.ndarray
    rate: float | np.ndarray
    baseline: int = 5
    errored: float = 0
    skipped: float = 0
    daily_limit: int | None = None
    """For this agent's baseline alone."""


CASES = {
    "even windows": Case(EVEN, 0.8),
    "a rate of one half": Case(EVEN, 0.5),
    "few picks: 5 in all": Case(EVEN[:1], 0.8),
    "few picks: 1 in each of 3 windows": Case(EVEN[:3], 0.7, baseline=1),
    "many picks: 100 a window": Case(UNEVEN + 200, 0.8, baseline=100),
    "uneven windows": Case(UNEVEN, 0.8),
    "uneven windows, worse when busy": Case(UNEVEN, np.where(UNEVEN > 2000, 0.6, 0.97)),
    "one window holds 92%, and is worse": Case(SPIKE, np.where(DAY == 14, 0.5, 0.95)),
    "30% errored": Case(UNEVEN, 0.8, errored=0.3),
    "70% errored": Case(UNEVEN, 0.8, errored=0.7),
    "half skipped": Case(UNEVEN, 0.8, skipped=0.5),
    "a binding limit, worse evenings": Case(UNEVEN + 200, np.where(DAY >= 14, 0.6, 0.95), daily_limit=60),
    "a limit that leaves windows out": Case(EVEN, 0.8, daily_limit=20),
    "a rate of 97%": Case(UNEVEN, 0.97),
    "a rate of 99%": Case(UNEVEN, 0.99),
    "a rate of 99.9%": Case(EVEN, 0.999),
    "99%, failing only when busy": Case(UNEVEN, np.where(UNEVEN > 2000, 0.988, 1)),
}


def paced(case, rng):
    spent, picks = 0, []
    for left in range(len(case.traffic), 0, -1):
        picks.append(min(case.baseline, allowance(case.daily_limit, spent, left, rng)))
        spent += picks[-1]
    return picks


def simulate(case):
    """Each trial's true rate, and its estimate."""
    rng, lots = np.random.default_rng(1), random.Random(1)
    valid = np.tile(case.traffic, (TRIALS, 1))
    skippable = rng.binomial(valid, case.skipped)
    good = rng.binomial(valid - skippable, case.rate)
    picks = np.array([paced(case, lots) for _ in valid]) if case.daily_limit else case.baseline
    judged = rng.binomial(np.minimum(valid, picks), 1 - case.errored)
    skipped = rng.hypergeometric(skippable, valid - skippable, judged)
    passed = rng.hypergeometric(good, valid - skippable - good, judged - skipped)
    trial = np.indices(valid.shape)[0]
    columns = {"trial": trial, "valid": valid, "passed": passed, "skipped": skipped}
    columns["failed"] = judged - skipped - passed
    strata = Table("strata", MetaData(), *(Column(name, Integer) for name in columns))
    with create_engine("sqlite://").begin() as db:
        strata.create(db)
        rows = list(zip(*(column.ravel().tolist() for column in columns.values()), strict=True))
        db.exec_driver_sql("INSERT INTO strata VALUES (?, ?, ?, ?, ?)", rows)
        sums = db.execute(select(*weighted_sums(strata)).group_by(strata.c.trial).order_by(strata.c.trial))
        return zip(good.sum(1) / (valid - skippable).sum(1), [estimate(*row) for row in sums], strict=True)


@pytest.mark.parametrize("name", CASES)
def test_the_interval_holds_the_true_rate_at_least_94_times_in_100(name):
    trials = list(simulate(CASES[name]))
    held = np.mean([found.low <= truth <= found.high for truth, found in trials])
    bias = np.mean([found.rate - truth for truth, found in trials])
    width = np.mean([found.high - found.low for _, found in trials])
    print(f"\n| {name} | {held:.1%} | {100 * bias:+.1f} | {100 * width:.0f} |", end="")
    assert held >= 0.94
    assert abs(bias) < 0.015

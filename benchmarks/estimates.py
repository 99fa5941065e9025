"""How often a pass rate's interval holds the true rate, by seeded simulation.

    python -m benchmarks.estimates

Each trial is a day of windows. The true rate is that of the day's own turns, the picks are drawn from them
without replacement, and the product's own pacing, weights and interval are used.
"""

import argparse
import random
from dataclasses import dataclass

import numpy as np
from sqlalchemy import Column, Integer, MetaData, Table, Text, create_engine, literal, null, select

from otel_eval_forwarder.results.weights import Sums, sum_columns, weighted
from otel_eval_forwarder.selection.budget import allowance

DAY = np.arange(24)
EVEN = np.full(24, 500)
# From 20 traces at night to 5,000 at noon.
UNEVEN = (20 * 250 ** np.sin(np.pi * DAY / 24) ** 2).astype(int)
SPIKE = np.where(DAY == 14, 50_000, 200)
QUIET = np.where(DAY == 14, 100, 20)
PICKS = (
    *(("baseline", verdict) for verdict in ("pass", "fail", "skipped", "errored")),
    *(("diverse", verdict) for verdict in ("pass", "fail")),
)


@dataclass(frozen=True)
class Case:
    traffic: np.ndarray
    rate: float | np.ndarray
    baseline: int = 5
    diverse: int = 0
    """Further picks in each window. Up to half of them find a failure, while any is left."""
    errored: float = 0
    withheld: float = 0
    """The share of the baseline's failures that the judge errors on."""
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
    "the judge errors on most failures": Case(UNEVEN, 0.6, withheld=0.9),
    "half skipped": Case(UNEVEN, 0.8, skipped=0.5),
    "a binding limit, worse evenings": Case(UNEVEN + 200, np.where(DAY >= 14, 0.6, 0.95), daily_limit=60),
    "a limit that leaves windows out": Case(EVEN, 0.8, daily_limit=20),
    "a rate of 97%": Case(UNEVEN, 0.97),
    "a rate of 99%": Case(UNEVEN, 0.99),
    "a rate of 99.9%": Case(EVEN, 0.999),
    "99%, failing only when busy": Case(UNEVEN, np.where(UNEVEN > 2000, 0.988, 1)),
    "20 diverse picks, half of which fail": Case(UNEVEN, 0.9, diverse=20),
    "30 turns a window, 25 of them judged": Case(np.full(24, 30), 0.8, diverse=20),
    "all judged but one bad window": Case(QUIET, np.where(DAY == 14, 0.5, 0.99), diverse=20),
}


def paced(case, rng):
    spent, picks = 0, []
    for left in range(len(case.traffic), 0, -1):
        picks.append(min(case.baseline, allowance(case.daily_limit, spent, left, rng)))
        spent += picks[-1]
    return picks


def stratum_sums(strata):
    """The `Sums` of each row of `strata`, which has its valid turns and then its picks of each of `PICKS`."""
    distinct, places = np.unique(strata.reshape(-1, strata.shape[-1]), axis=0, return_inverse=True)
    columns = {"selection_id": Integer, "valid": Integer, "kind": Text, "verdict": Text}
    table = Table("picks", MetaData(), *(Column(*column) for column in columns.items()))
    rows = [
        (place, valid, *pick)
        for place, (valid, *counts) in enumerate(distinct.tolist())
        for pick, count in zip(PICKS, counts, strict=True)
        for _ in range(count)
    ]
    found = np.zeros((len(distinct), len(Sums._fields)))
    with create_engine("sqlite://").begin() as db:
        table.create(db)
        db.exec_driver_sql("INSERT INTO picks VALUES (?, ?, ?, ?)", rows)
        same = literal("").label("criteria_id"), literal(1.0).label("upstream"), null().label("score")
        picks = weighted(select(table, *same))
        query = select(picks.c.selection_id, *sum_columns(picks)).group_by(picks.c.selection_id)
        for place, *sums in db.execute(query):
            found[place, :-1] = [each or 0 for each in sums]
    found[:, -1] = distinct[:, 0] * (Sums(*found.T).n + Sums(*found.T).skipped > 0)
    return found[places.ravel()].reshape(*strata.shape[:-1], -1)


def coverage(case, trials):
    """The share of trials whose interval held the true rate, the mean error and the mean width."""
    rng, lots = np.random.default_rng(1), random.Random(1)
    valid = np.tile(case.traffic, (trials, 1))
    skippable = rng.binomial(valid, case.skipped)
    good = rng.binomial(valid - skippable, case.rate)
    bad = valid - skippable - good
    picks = np.array([paced(case, lots) for _ in valid]) if case.daily_limit else case.baseline
    drawn = np.minimum(valid, picks)
    judged = rng.binomial(drawn, 1 - case.errored)
    skipped = rng.hypergeometric(skippable, valid - skippable, judged)
    passed = rng.hypergeometric(good, bad, judged - skipped)
    failed = judged - skipped - passed
    others = np.minimum(case.diverse, valid - drawn)
    found = np.maximum(np.minimum(bad - failed, others // 2), others - good + passed)
    withheld = rng.binomial(failed, case.withheld) if case.withheld else 0
    failed, errored = failed - withheld, drawn - judged + withheld
    strata = np.stack([valid, passed, failed, skipped, errored, others - found, found], axis=-1)
    estimates = [Sums(*day).estimate(case.traffic.sum()) for day in stratum_sums(strata).sum(1).tolist()]
    rate, low, high = np.array([(one.rate, one.low, one.high) for one in estimates]).T
    truth = good.sum(1) / (valid - skippable).sum(1)
    return np.mean((low <= truth) & (truth <= high)), np.mean(rate - truth), np.mean(high - low)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=4000)
    trials = parser.parse_args().trials
    print("| Case | Held | Bias | Width |\n|---|---|---|---|")
    for name, case in CASES.items():
        held, bias, width = coverage(case, trials)
        print(f"| {name} | {held:.1%} | {100 * bias:+.1f} | {100 * width:.0f} |")


if __name__ == "__main__":
    main()

"""How soon `compare` shows a drop, and how often it is wrong, by seeded simulation.

    python -m benchmarks.comparisons [--runs 10]

Most figures draw the baselines' verdicts directly, and put them to the product's tests after every window.
`--runs` also takes whole runs through the sampler, the ledger and `compare`, at about 20 s each.
"""

import argparse
import random
import statistics
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from otel_eval_forwarder.demo.bookshop import visits
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.results.assessment import assess
from otel_eval_forwarder.results.comparison import (
    BETTER_LEVEL,
    FISHER_LEVEL,
    MARGIN,
    RATES_LEVEL,
    Verdicts,
    fails_alone,
    fisher,
    worse_versions,
)
from otel_eval_forwarder.results.estimate import Observed, difference
from otel_eval_forwarder.selection.offline import OfflineSampler
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.summary import Summary
from tests.results.history import HOUR, NOON
from tests.sampling.driving import scored
from tests.support.traffic import WORDS

MONTH, DAY, LONGEST = 720, 24, 80
_WORTH_A_TEST = 2  # In standard errors. No test decides on less, so the slow one is skipped.


class Split(NamedTuple):
    """The baseline picks of each window on each version, and the old one's picks from before."""

    old: float
    new: float
    earlier: int = 0
    earlier_weight: float = 1
    """How many turns an earlier pick stands for, against a later one."""


SPLITS = (Split(10, 10), Split(10, 10, 120, 4), Split(0, 10, 3000), Split(9, 1, 100))
SIDE_BY_SIDE = {
    "each version has its own budget": Split(10, 10, 120, 4),
    "they share one budget": Split(5, 5, 120, 2),
}


def first_decision(rates, split, decided, sign, *, shift=0.0, windows=MONTH, trials=2000):
    """The first window of each trial in which `decided(old, new)` holds, or infinity.

    It can hold only where the difference of the rates, plus `shift`, has this sign.
    """
    rng, steps = np.random.default_rng(0), np.arange(1, windows + 1)
    passed = [
        rng.binomial(each, rate, (trials, windows)).cumsum(1)
        for each, rate in zip(split, rates, strict=False)
    ]
    weight = split.earlier * split.earlier_weight + split.old * steps
    old = (split.earlier_weight * rng.binomial(split.earlier, rates[0], (trials, 1)) + passed[0]) / weight
    old_size, new_size = (
        weight**2 / (split.earlier * split.earlier_weight**2 + split.old * steps),
        split.new * steps,
    )
    new = passed[1] / new_size
    error = np.sqrt(old * (1 - old) / old_size + new * (1 - new) / new_size)
    near = sign * (new - old + shift) > _WORTH_A_TEST * error * (new_size > 30)

    def holds(trial, at):
        return decided(Observed(old[trial, at], old_size[at]), Observed(new[trial, at], new_size[at]))

    firsts = (next((at + 1 for at in np.flatnonzero(near[t]) if holds(t, at)), np.inf) for t in range(trials))
    return np.fromiter(firsts, float)


def windows_to_show(split, evaluators=1, trials=2000):
    """The median for a drop from 95% to 85%, where so many evaluators fail some turns."""

    def worse(old, new):
        return difference(old, new, RATES_LEVEL / evaluators)[1] < 0

    return np.median(first_decision((0.95, 0.85), split, worse, -1, windows=LONGEST, trials=trials))


def called_different(rate, split, **size):
    """The share of equal versions whose pass rates are ever called worse or better."""
    worse = first_decision(
        (rate, rate), split, lambda *both: difference(*both, RATES_LEVEL)[1] < 0, -1, **size
    )
    better = first_decision(
        (rate, rate), split, lambda *both: difference(*both, BETTER_LEVEL)[0] > 0, 1, **size
    )
    return np.isfinite(np.minimum(worse, better)).mean()


def wrongly_approved(rate, split, **size):
    """The share of versions that are worse by the margin, and are ever called no worse."""

    def no_worse(old, new):
        return difference(old, new, RATES_LEVEL)[0] > -MARGIN

    return np.isfinite(first_decision((rate, rate - MARGIN), split, no_worse, 1, shift=MARGIN, **size)).mean()


def blamed_for_a_kind(failing, old_n, trials=10_000):
    """The share of equal versions that are ever called worse for a kind, with two more verdicts a window."""

    @cache
    def blamed(old_failed, new_failed, new_n):
        old, new = Verdicts(old_n - old_failed, old_failed), Verdicts(new_n - new_failed, new_failed)
        return fails_alone(new, old) and fisher(old, new) <= FISHER_LEVEL

    rng = np.random.default_rng(0)
    olds, news = rng.binomial(old_n, failing, trials), rng.binomial(2, failing, (trials, 40)).cumsum(1)
    return statistics.fmean(
        any(blamed(old, failed, 2 * window) for window, failed in enumerate(new, 1))
        for old, new in zip(olds.tolist(), news.tolist(), strict=True)
    )


def whole_run(seed, *, templated, own_budgets):
    """The windows until version 2 is called worse, with 200 turns a window and the default settings."""
    rng, turns, failed = random.Random(seed), {}, {}
    for window in range(DAY + LONGEST):
        texts = (
            [one.text for one in visits(200, 1, rng)]
            if templated
            else [" ".join(rng.sample(WORDS, 9)) for _ in range(200)]
        )
        for text in texts:
            turn_id, at = rng.randbytes(16), NOON + (window + 0.5) * HOUR
            version = "2" if window >= DAY and rng.random() < 0.5 else "1"
            summary = Summary(
                turn_id=turn_id,
                trace_id=turn_id,
                agent=f"shop:{version}" if own_budgets else "shop",
                labels=(("version", version),),
                outcome=Outcome.ELIGIBLE,
                user_text=text,
                answer=f"Here is what I found about {text}",
                started_at=at - 1,
                ended_at=at,
            )
            turns[turn_id], failed[turn_id] = (
                (summary, pack(b"")),
                rng.random() < {"1": 0.05, "2": 0.15}[version],
            )
    sampler = OfflineSampler(turns, Settings(seed=seed))
    for count, sampled in enumerate(sampler.windows(HOUR), 1 - DAY):
        for one in sampled:
            picked = [pick.summary.turn_id for pick in one.picks]
            sampler.learn(one, {turn_id: scored(judge=failed[turn_id]) for turn_id in picked})
        if count > 0:
            assess(sampler.ledger, sampled[0].window.end)
            with sampler.ledger.read() as db:
                if worse_versions(db):
                    return count
    return float("inf")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=0)
    runs = parser.parse_args().runs
    for name, split in SIDE_BY_SIDE.items():
        medians = ", ".join(f"{windows_to_show(split, evaluators):g}" for evaluators in (1, 2, 3))
        print(f"Median windows with 1, 2 and 3 evaluators, where {name}: {medians}", flush=True)
    cases = list(product((0.5, 0.9, 0.99), SPLITS))
    for name, shares in (
        ("Equal pass rates called different", (called_different(*case) for case in cases)),
        ("A drop of the margin called no worse", (wrongly_approved(*case) for case in cases)),
        (
            "Blamed for a kind",
            (blamed_for_a_kind(*case) for case in product((0.5, 0.7, 0.9), (2, 5, 10, 20))),
        ),
    ):
        found = list(shares)
        print(f"{name}: {statistics.fmean(found):.1%} on average, {max(found):.1%} at worst", flush=True)
    for own_budgets in (True, False) if runs else ():
        found = sorted(whole_run(seed, templated=seed % 2, own_budgets=own_budgets) for seed in range(runs))
        print(f"Whole runs, {own_budgets=}: median {statistics.median(found):g} of {found}", flush=True)


if __name__ == "__main__":
    main()

"""Simulates judges, people and their sittings, and compares the people's pass rate with the truth.

`pytest -s` prints the figures that docs/reviews.md gives.
"""

import random
from dataclasses import replace
from statistics import mean

import pytest

from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.results.review_queue import MIN_REVIEWS, BaselineVerdict, reviewed_rate

TRIALS = 400


def simulate(rng, true_rates, caught, false_alarms, reviews):
    """Each day has a true rate, 120 baseline picks of unequal weight, and a sitting with some reviews."""
    baseline = []
    for day, (true_rate, count) in enumerate(zip(true_rates, reviews, strict=True)):
        drawn = rng.sample(range(120), count)
        for pick in range(120):
            good, at = rng.random() < true_rate, day * DAY_SECONDS + pick
            passed = rng.random() >= (false_alarms if good else caught)
            verdict = BaselineVerdict((1, 2, 4)[pick % 3], at, passed, cohort=("shop", day))
            baseline.append(
                replace(verdict, person_passed=good, reviewed_at=at + 200) if pick in drawn else verdict
            )
    return reviewed_rate("coherence", "", baseline)


@pytest.mark.parametrize(
    ("name", "true_rates", "caught", "false_alarms", "reviews"),
    [
        ("lenient, 20 reviews", [0.6], 0.27, 0.03, [20]),
        ("lenient, 100 reviews", [0.6] * 2, 0.27, 0.03, [50, 50]),
        ("passes everything", [0.8], 0, 0, [50]),
        ("strict", [0.95], 0.9, 0.3, [50]),
        ("right", [0.9], 1, 0, [50]),
        ("lenient, a drop after most reviews", [0.9, 0.5], 0.27, 0.03, [80, 20]),
    ],
)
def test_the_interval_covers_the_rate_that_people_would_give(name, true_rates, caught, false_alarms, reviews):
    rng, truth = random.Random(name), mean(true_rates)
    found = [simulate(rng, true_rates, caught, false_alarms, reviews) for _ in range(TRIALS)]
    covered = mean(rate.low <= truth <= rate.high for rate in found)
    estimate, judged = mean(rate.pass_rate for rate in found), mean(rate.judge_pass_rate for rate in found)
    width = mean(rate.high - rate.low for rate in found)
    print(
        f"\n{name}: true {truth:.1%}, judge {judged:.1%}, people {estimate:.1%}, {width=:.0%}, {covered=:.1%}"
    )
    assert covered >= 0.94
    assert estimate == pytest.approx(truth, abs=0.025)
    assert width < 3 / sum(reviews) ** 0.5


def test_too_few_reviews_give_no_rate():
    found = simulate(random.Random(0), [0.6], 0.27, 0.03, [MIN_REVIEWS - 1])
    assert (found.n, found.pass_rate, found.low) == (MIN_REVIEWS - 1, None, None)


def test_reviews_do_not_speak_for_traffic_that_they_were_not_drawn_from():
    reviewed = [BaselineVerdict(1, at, True, True, reviewed_at=100) for at in range(25)]
    later = [BaselineVerdict(1, at, False) for at in range(200, 225)]
    later += [BaselineVerdict(1, at, False, cohort=("another version", 0)) for at in range(50)]
    found = reviewed_rate("coherence", "", reviewed + later)
    assert (found.pass_rate, found.judge_pass_rate, found.coverage) == (1, 1, 0.25)

"""Short runs of the simulations whose figures are in docs/results.md."""

from statistics import fmean

import pytest

from benchmarks.comparisons import (
    SIDE_BY_SIDE,
    SPLITS,
    blamed_for_a_kind,
    called_different,
    windows_to_show,
    wrongly_approved,
)
from benchmarks.estimates import CASES, coverage


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.baseline < 100])
def test_the_interval_holds_the_true_rate(name):
    held, bias, _ = coverage(CASES[name], 300)
    assert held >= 0.93
    assert abs(bias) < 0.03 or CASES[name].withheld


def test_a_drop_from_95_to_85_percent_shows_in_a_median_of_16_windows():
    assert windows_to_show(SIDE_BY_SIDE["each version has its own budget"], trials=300) <= 16


@pytest.mark.parametrize("rate", [0.5, 0.9, 0.99])
def test_compare_is_seldom_wrong_though_asked_after_every_window(rate):
    size = {"windows": 100, "trials": 250}
    different = fmean(called_different(rate, split, **size) for split in SPLITS)
    blamed = max(blamed_for_a_kind(min(rate, 0.9), old_n, 1000) for old_n in (2, 5, 10, 20))
    assert different + blamed <= 0.05
    assert fmean(wrongly_approved(rate, split, **size) for split in SPLITS) <= 0.025

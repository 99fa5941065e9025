"""Short runs of the simulations whose figures are in docs/results.md."""

import pytest

from benchmarks.estimates import CASES, coverage


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.baseline < 100])
def test_the_interval_holds_the_true_rate(name):
    held, bias, _ = coverage(CASES[name], 300)
    assert held >= 0.93
    assert abs(bias) < 0.03

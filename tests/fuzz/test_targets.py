"""A short, seeded run of what `make fuzz` does at length."""

import random

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_read_or_refused_and_never_crashes(name):
    results = {TARGETS[name](random.Random(seed)) for seed in range(150)}
    assert "read" in results
    assert results - {"read"}

import random

from hypothesis import given
from hypothesis import strategies as st

from otel_eval_forwarder.sampling.choice import Quota
from otel_eval_forwarder.selection.budget import allowance, apportion

QUOTAS = st.dictionaries(st.text("abc", max_size=2), st.builds(Quota, st.integers(0, 9), st.integers(0, 40)))


def day(limit, wanted, windows, seed=0):
    rng, spent = random.Random(seed), []
    for left in range(windows, 0, -1):
        spent.append(min(wanted, allowance(limit, sum(spent), left, rng)))
    return spent


@given(st.integers(0, 2000), st.integers(0, 500), st.integers(1, 100), st.integers())
def test_a_day_never_passes_its_limit(limit, wanted, windows, seed):
    assert sum(day(limit, wanted, windows, seed)) <= limit


def test_the_first_half_is_free_and_the_rest_lasts_until_midnight():
    spent = day(1000, 250, 24)
    assert spent[:2] == [250, 250]
    assert set(spent[2:]) <= {22, 23}
    assert sum(spent) == 1000


@given(QUOTAS, st.integers(0, 200))
def test_what_is_allowed_is_shared_fairly_with_baselines_first(wanted, allowed):
    given_out = apportion(wanted, allowed, random.Random(0))

    def total(quotas):
        return sum(quota.baseline + quota.diverse for quota in quotas.values())

    assert total(given_out) == min(allowed, total(wanted))
    for agent, quota in given_out.items():
        assert quota.baseline <= wanted[agent].baseline
        assert quota.diverse <= wanted[agent].diverse
        if quota.baseline < wanted[agent].baseline:
            assert all(o.baseline <= quota.baseline + 1 and not o.diverse for o in given_out.values())
        if quota.diverse < wanted[agent].diverse:
            assert all(other.diverse <= quota.diverse + 1 for other in given_out.values())

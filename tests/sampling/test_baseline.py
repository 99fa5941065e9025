import random
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from otel_eval_forwarder.sampling.choice import Quota, choose
from tests.sampling.driving import AGENT, Selected, entries, new_sampler, offer
from tests.sampling.texts import junk, requests


def baseline(parts, size, seed):
    """Each part is one replica's traffic."""
    shortlists = []
    for part in parts:
        sampler = new_sampler(size, share=1, seed=seed)
        offer(sampler, part)
        shortlists.append(sampler.drain(AGENT, shortlist=len(parts) > 1))
    decisions = choose(shortlists, b"", Quota(size, 0), seed=seed).decisions
    return [decision.turn_id for decision in decisions if decision.kind == "baseline"]


@pytest.mark.parametrize("cuts", [[0, 60], [0, 1, 8, 60]], ids=["one process", "uneven replicas"])
def test_every_valid_trace_is_equally_likely_be_it_a_duplicate_or_junk(cuts):
    rng = random.Random(0)
    offered = entries(requests(20, rng) + ["my boiler is cold"] * 30 + [junk(rng) for _ in range(10)])
    parts = [offered[start:end] for start, end in pairwise(cuts)]
    drawn = Counter(turn_id for seed in range(150) for turn_id in baseline(parts, 8, seed))
    counts = [drawn[entry.summary.turn_id] for entry in offered]
    assert sum(counts) == 150 * 8
    assert chisquare(counts).pvalue > 0.01
    assert sum(counts[20:50]) / sum(counts) == pytest.approx(0.5, abs=0.05)


@settings(max_examples=20)
@given(st.lists(st.integers(0, 700), max_size=5), st.integers(1, 30), st.integers(0, 2**63 - 1))
def test_a_fleet_draws_what_one_process_would_however_traffic_is_split_and_ordered(cuts, size, seed):
    rng = random.Random(seed)
    offered = entries(requests(700, rng))
    shuffled, bounds = rng.sample(offered, len(offered)), [0, *sorted(cuts), 700]
    parts = [shuffled[start:end] for start, end in pairwise(bounds)]
    assert baseline(parts, size, seed) == baseline([offered], size, seed)


def test_a_baseline_that_runs_out_of_draws_is_not_topped_up_with_unusual_traces():
    traffic = requests(1000, random.Random(0))
    drawn = set(baseline([entries(traffic)], 100, seed=0))
    selected = Selected(traffic, 10, share=0.5, exclude=drawn)
    assert [pick.kind for pick in selected.picks] == ["diverse"] * 10

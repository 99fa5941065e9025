import random
from collections import Counter
from itertools import pairwise
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from otel_eval_forwarder.sampling.choice import Quota, choose, draw, split_budget
from tests.sampling.driving import AGENT, Selected, entries, new_sampler, offer
from tests.sampling.texts import junk, request_about, requests
from tests.support.traffic import sentence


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


@settings(max_examples=10)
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


def restarted(before, after):
    """The baseline of 2,000 turns, one in twenty of them rare, with a restart after the last but 100."""
    rng = random.Random(0)
    offered = entries(sentence(n) if n % 20 == 0 else request_about("rent", rng) for n in range(1, 2001))
    stored, sampler = offer(new_sampler(**before), offered[:1900]), new_sampler(**after)
    sampler.restore(AGENT, stored.values(), b"")
    offer(sampler, offered[1900:], stored)
    quota = split_budget(after["budget"], after["share"])
    decisions = choose([sampler.drain(AGENT)], b"", quota, seed=after.get("seed", 0)).decisions
    assert sum(bool(decision.kind) for decision in decisions) == after["budget"]
    return [decision.turn_id for decision in decisions if decision.kind == "baseline"]


@pytest.mark.parametrize(("share", "seed", "least"), [(0.2, 0, 9), (0.2, 7, 9), (0, 0, 0)])
def test_a_restart_with_a_larger_budget_or_another_seed_adds_no_contender_to_the_baseline(share, seed, least):
    drawn = restarted({"budget": 10, "share": share}, {"budget": 80, "share": 0.5, "seed": seed})
    numbers = {n.to_bytes(16): draw(n.to_bytes(16), seed if n > 1900 else 0) for n in range(1, 2001)}
    assert drawn == sorted(numbers, key=numbers.get)[: len(drawn)]
    assert len(drawn) >= least


def test_a_requested_turn_is_drawn_as_any_other_and_is_no_diverse_pick():
    traffic = requests(100, random.Random(0))
    free = [pick.turn_id for pick in Selected(traffic, 10, share=0.5).picks]
    picks = [pick.turn_id for pick in Selected(traffic, 10, share=0.5, requested=set(free)).picks]
    assert (picks[:5], len(picks)) == (free[:5], 10)
    assert not set(picks[5:]) & set(free)


def test_a_withdrawn_turn_can_be_offered_again_and_is_no_duplicate_of_itself():
    sampler, offered = new_sampler(5, share=0.2), entries(["my boiler is cold", "where can I park"])
    sampler.offer(AGENT, offered)
    sampler.withdraw(AGENT, offered[0].summary.turn_id)
    admission = sampler.offer(AGENT, offered[:1])
    assert (admission.duplicates, len(admission.admitted), sampler.drain(AGENT).learned.valid) == ({}, 1, 2)


def test_the_places_of_near_copies_go_to_the_draw_in_its_order():
    traffic = [f"where is order {n}" for n in range(300)] + ["may I put solar panels on our roof"]
    selected = Selected(traffic, 25, share=0.2, suspect_share=0)
    drawn = [pick.turn_id for pick in selected.picks if pick.kind == "baseline"]
    assert drawn == baseline([entries(traffic)], 24, seed=0)
    assert selected.decision_on(traffic[-1]).kind == "diverse"


@pytest.mark.parametrize(("share", "drawn"), [(0.2, 15), (0, 0)])
def test_an_undecided_version_gives_half_of_farthest_firsts_places_to_the_baseline(share, drawn):
    traffic = [sentence(n) for n in range(3000)]
    picks = Selected(traffic, 25, share=share, suspect_share=0, undecided=True).picks
    assert len(picks) == 25
    assert [p.turn_id for p in picks if p.kind == "baseline"] == baseline([entries(traffic)], 15, 0)[:drawn]


@pytest.mark.parametrize("undecided", [False, True])
def test_a_baseline_that_grows_gives_rare_requests_their_true_share(undecided):
    rare = [sentence(n) for n in range(6)]
    traffic, shares = rare + [f"where is order {n}" for n in range(24)], []
    for seed in range(200):
        selected = Selected(traffic, 12, share=0.2, seed=seed, suspect_share=0, undecided=undecided)
        picks = zip(selected.texts, selected.picks, strict=True)
        shares.append(fmean(text in rare for text, pick in picks if pick.kind == "baseline"))
    assert fmean(shares) == pytest.approx(0.2, abs=0.03)

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_eval_forwarder.sampling.choice import Quota, choose, split_budget
from otel_eval_forwarder.sampling.reasons import Reason
from tests.sampling.driving import AGENT, Selected, new_sampler
from tests.sampling.texts import junk, requests

TEXTS = st.one_of(
    st.text(st.characters(exclude_categories=()), min_size=1, max_size=20),
    st.sampled_from([*requests(12, random.Random(0)), "?", "12345", "yes", "word " * 3000]),
)
TRACES = st.fixed_dictionaries(
    {"user_text": TEXTS},
    optional={
        "earlier_text": TEXTS,
        "answer": TEXTS,
        "tools": st.sampled_from([("search",), ("search", "book")]),
        "tool_error": st.just(True),
        "steps": st.just(40),
    },
)


@pytest.mark.parametrize(
    ("budget", "share", "baseline"),
    [(25, 0.2, 5), (13, 0.2, 3), (2, 0.01, 1), (25, 0, 0), (25, 1, 25), (0, 0.2, 0)],
)
def test_the_baseline_is_its_share_rounded_and_at_least_one(budget, share, baseline):
    assert split_budget(budget, share) == Quota(baseline, budget - baseline)


@settings(max_examples=120)
@given(st.lists(TRACES, max_size=30), st.integers(0, 20), st.sampled_from([0, 0.2, 1]), st.integers(1, 3))
def test_the_budget_is_never_exceeded_and_is_filled_while_distinct_traces_remain(
    traffic, budget, share, replicas
):
    selected = Selected(traffic, budget, share=share, replicas=replicas)
    kinds = {
        turn_id: frozenset((one | {"answer": ""}).items())
        for turn_id, one in zip(selected.summaries, traffic, strict=True)
    }
    picked = [kinds[pick.turn_id] for pick in selected.picks]
    baseline = min(len(traffic), split_budget(budget, share).baseline)

    assert len({pick.turn_id for pick in selected.picks}) == len(picked) <= budget
    assert len(picked) == budget or set(picked) == set(kinds.values())
    assert [pick.kind for pick in selected.picks] == ["baseline"] * baseline + ["diverse"] * len(
        picked[baseline:]
    )
    assert all(picked[place] not in picked[:place] for place in range(baseline, len(picked)))


@pytest.mark.parametrize("budget", [1, 160, 1200])
def test_the_budget_is_filled_from_a_pool_that_overflowed(budget):
    assert len(Selected([f"where is order {n}" for n in range(8000)], budget, share=0.2).picks) == budget


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(1, 260))
def test_junk_is_picked_only_after_every_request(seed, budget):
    rng = random.Random(seed)
    real = requests(200, rng)
    selected = Selected(real + [junk(rng) for _ in range(20)], budget)
    first = min(budget, len(set(real)))
    assert set(selected.texts[:first]) <= set(real)
    assert len(selected.picks) == min(budget, len(set(real)) + 20)
    assert {pick.reason for pick in selected.picks[first:]} <= {Reason.JUNK_FILL}


def test_traces_judged_before_are_replaced_in_both_kinds_of_pick():
    traffic = requests(1000, random.Random(0))
    judged = {pick.turn_id for pick in Selected(traffic, 10, share=0.5).picks}
    again = Selected(traffic, 10, share=0.5, exclude=judged)
    assert [pick.kind for pick in again.picks] == ["baseline"] * 5 + ["diverse"] * 5
    assert {d.reason for d in again.decisions if d.turn_id in judged} == {Reason.ALREADY_PICKED}


def test_a_trace_that_two_replicas_offer_is_picked_once():
    [shortlist] = Selected(requests(6, random.Random(0)), 10, share=0.5).shortlists
    decisions = choose([shortlist, shortlist], b"", Quota(5, 5), seed=0).decisions
    assert sorted(d.turn_id for d in decisions) == sorted(c.turn_id for c in shortlist.candidates)


def test_a_selection_without_traffic_picks_nothing():
    assert not choose([new_sampler(10).drain(AGENT)], b"", Quota(2, 8), seed=0).decisions

import random
import tracemalloc
from string import ascii_lowercase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_eval_forwarder.sampling.choice import Quota, choose
from tests.sampling.driving import AGENT, Selected, entries, new_sampler, offer
from tests.sampling.texts import requests


def never_repeating(count, words, rng):
    return [" ".join("".join(rng.choices(ascii_lowercase, k=6)) for _ in range(words)) for _ in range(count)]


@settings(max_examples=12)
@given(st.integers(0, 60), st.integers(1, 3000), st.integers(40, 700))
def test_the_callers_store_is_the_pool_and_stays_within_its_bound(budget, count, batch):
    sampler, store = new_sampler(budget, share=0.2), {}
    offered = entries(requests(count, random.Random(count)))
    for start in range(0, count, batch):
        offer(sampler, offered[start : start + batch], store)
        assert len(store) <= 2 * max(150, 5 * budget) + budget + 8
    assert {candidate.turn_id for candidate in sampler.drain(AGENT).candidates} == set(store)


@settings(max_examples=10)
@given(st.lists(st.integers(100, 20_000), min_size=1, max_size=4))
def test_the_stored_bytes_of_all_agents_stay_within_their_bound(sizes):
    sampler, store, rng = new_sampler(10, share=0.2, stored_bytes=2_000_000), {}, random.Random(0)
    for number, size in enumerate(sizes):
        offer(sampler, entries(requests(400, rng), 1000 * number, size), store, agent=str(number))
        assert sum(candidate.size for candidate in store.values()) <= 2_000_000
    for number in range(len(sizes)):
        decisions = choose([sampler.drain(str(number))], b"", Quota(2, 8), seed=0).decisions
        assert sum(bool(decision.kind) for decision in decisions) == 10


def test_many_agents_share_one_bound_on_memory_and_each_fills_its_budget():
    offered = entries(never_repeating(300, 20, random.Random(0)))
    offer(new_sampler(5), offered)  # Caches fill outside the measurement.
    sampler = new_sampler(5, memory_bytes=2**20)
    tracemalloc.start()
    for agent in range(20):
        sampler.offer(str(agent), offered)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2 * 2**20
    assert all(5 <= len(sampler.drain(str(agent)).candidates) < 100 for agent in range(20))


def test_what_is_learned_stops_growing_when_no_word_repeats():
    sampler, rng = new_sampler(5), random.Random(0)
    for part in range(3):
        sampler.offer(AGENT, entries(never_repeating(1000, 60, rng), 1000 * part))
        assert len(sampler.learned(AGENT)) < 700_000


def test_ten_times_the_traffic_admits_fewer_than_three_times_the_candidates():
    def admitted(count):
        sampler = new_sampler(25, share=0.2)
        offered = entries([f"{text} {n}" for n, text in enumerate(requests(count, random.Random(0)))])
        return sum(len(sampler.offer(AGENT, offered[i : i + 100]).admitted) for i in range(0, count, 100))

    assert admitted(20_000) < 3 * admitted(2000)


@pytest.mark.parametrize("field", ["user_text", "earlier_text"])
def test_a_candidate_is_small_and_holds_no_text(field):
    [text] = never_repeating(1, 30_000, random.Random(0))
    tools = tuple(f"tool_{n}" for n in range(200))
    [shortlist] = Selected([{"user_text": "confidential", "tools": tools, field: text}], 1).shortlists
    assert shortlist.candidates[0].ByteSize() < 1024
    assert not any(word.encode() in shortlist.SerializeToString() for word in ("confid", "tool_", text[-6:]))

import random

from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate
from otel_eval_forwarder.sampling.choice import Quota, choose
from otel_eval_forwarder.sampling.farthest_first import (
    REMEMBERED_PICKS,
    REMEMBERED_SELECTIONS,
    recall,
    remember,
)
from otel_eval_forwarder.sampling.reasons import Reason
from tests.sampling.driving import AGENT, Selected, entries, new_sampler, offer
from tests.sampling.texts import requests, topics_in

BOILER = "my boiler makes a strange knocking sound"


def after(selections, memory):
    for number in range(selections):
        memory = remember(memory, [Candidate(turn_id=bytes([number]))])
    return memory


def test_later_windows_go_to_other_topics():
    rng, memory, remembering, forgetting = random.Random(0), b"", [], []
    for window in range(4):
        traffic = requests(1000, rng)
        selected = Selected(traffic, 5, memory=memory, first_id=1000 * window)
        memory = selected.memory
        remembering += selected.texts
        forgetting += Selected(traffic, 5).texts
    assert len(topics_in(remembering)) >= len(topics_in(forgetting)) + 5


def test_a_pick_fades_until_it_is_forgotten():
    memory = Selected([BOILER], 1).memory
    picks = [
        Selected([BOILER], 1, memory=after(age, memory), first_id=2).picks[0]
        for age in (0, 24, 47, REMEMBERED_SELECTIONS)
    ]
    assert 0 == picks[0].distance < picks[1].distance < picks[2].distance < picks[3].distance == 1
    assert [pick.reason for pick in picks] == [Reason.REPEAT_FILL] * 3 + [Reason.FARTHEST]


def test_a_selection_without_picks_does_not_age_the_memory():
    memory = Selected([BOILER], 1).memory
    assert Selected([BOILER], 1, memory=memory, first_id=2, min_distance=0.5).memory == memory


def test_the_memory_keeps_only_the_newest_picks():
    memory = b""
    for number in range(5):
        memory = remember(memory, [Candidate(turn_id=bytes([number]))] * 200)
    remembered = recall(memory)
    assert len(remembered) == REMEMBERED_PICKS
    assert {old.pick.turn_id[0] for old in remembered} == {2, 3, 4}


def picks_of(sampler):
    decisions = choose([sampler.drain(AGENT)], b"", Quota(4, 16), seed=0).decisions
    return [decision.turn_id for decision in decisions if decision.kind]


def test_a_restart_within_a_window_keeps_the_baseline_and_the_topics():
    traffic = requests(3000, random.Random(0))
    offered = entries(traffic)
    unbroken, restarted = new_sampler(20, share=0.2), new_sampler(20, share=0.2)
    stored = offer(unbroken, offered[:2500])
    restarted.restore(AGENT, stored.values(), unbroken.learned(AGENT))
    offer(unbroken, offered[2500:], dict(stored))
    offer(restarted, offered[2500:], stored)

    expected, found = picks_of(unbroken), picks_of(restarted)
    assert found[:4] == expected[:4]
    reached = [len(topics_in(traffic[int.from_bytes(t) - 1] for t in picks)) for picks in (found, expected)]
    assert reached[0] >= reached[1] - 1


def test_a_crash_before_anything_learned_was_saved_loses_no_candidate():
    offered = entries(requests(200, random.Random(0)))
    crashed, restarted = new_sampler(20, share=0.2), new_sampler(20, share=0.2)
    restarted.restore(AGENT, offer(crashed, offered).values(), b"")
    expected, found = picks_of(crashed), picks_of(restarted)
    assert (found[:4], len(found)) == (expected[:4], 20)


def test_what_was_learned_in_earlier_windows_survives_a_restart():
    before = new_sampler(5)
    offer(before, entries(requests(1000, random.Random(0))))
    before.drain(AGENT)

    def takes_mash_for_junk(learned):
        sampler = new_sampler(5)
        sampler.restore(AGENT, [], learned)
        offer(sampler, entries(["sdfgh qwxzk jkqsd"]))
        return choose([sampler.drain(AGENT)], b"", Quota(0, 5), seed=0).decisions[0].junk

    assert takes_mash_for_junk(before.learned(AGENT))
    assert not takes_mash_for_junk(b"")

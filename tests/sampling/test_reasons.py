import random
from itertools import product
from pathlib import Path

import pytest

from otel_eval_forwarder.sampling.reasons import Reason
from tests.sampling.driving import AGENT, Selected, entries, new_sampler
from tests.sampling.texts import junk, requests
from tests.support.traffic import sentence

BOILER, BOILER_AGAIN = "the boiler in the kitchen is cold", "The boiler in the kitchen is cold!"
PARKING = "where can visitors park"


def test_every_candidate_gets_one_decision_and_picks_come_first():
    rng = random.Random(0)
    selected = Selected([*requests(100, rng), junk(rng)], 10, share=0.2)
    [shortlist] = selected.shortlists
    assert sorted(d.turn_id for d in selected.decisions) == sorted(c.turn_id for c in shortlist.candidates)
    assert [d.reason for d in selected.decisions[:10]] == [Reason.BASELINE] * 2 + [Reason.FARTHEST] * 8
    assert {Reason.BUDGET_SPENT, Reason.JUNK} <= {d.reason for d in selected.decisions[10:]}


def test_a_decision_names_its_nearest_pick_and_the_distance_to_it():
    first, second, left = Selected([BOILER, BOILER_AGAIN, PARKING], 2).decisions
    boiler = next(pick for pick in (first, second) if int.from_bytes(pick.turn_id) < 3)
    assert not first.HasField("distance")
    assert (second.distance, second.nearest) == (1, b"")
    assert (left.reason, left.distance, left.nearest) == (Reason.BUDGET_SPENT, 0, boiler.turn_id)


def test_the_nearest_pick_may_be_an_earlier_windows():
    earlier = Selected([BOILER], 1)
    decision = Selected([BOILER_AGAIN], 1, memory=earlier.memory, first_id=2).decision_on(BOILER_AGAIN)
    assert decision.nearest == earlier.picks[0].turn_id


def test_a_duplicate_has_the_same_text_context_and_path_within_one_agents_window():
    same = {"user_text": BOILER}
    offered = entries([same, same, same | {"tool_error": True}, same | {"earlier_text": "hello"}])
    sampler = new_sampler(5)
    assert sampler.offer(AGENT, offered).duplicates == {
        offered[1].summary.turn_id: offered[0].summary.turn_id
    }
    assert not sampler.offer("another", offered[:1]).duplicates
    sampler.drain(AGENT)
    assert not sampler.offer(AGENT, offered[:1]).duplicates


def test_a_spare_draw_that_copies_a_pick_is_called_a_duplicate():
    reasons = [decision.reason for decision in Selected([BOILER] * 3, 5, share=0.2).decisions]
    assert reasons == [Reason.BASELINE, Reason.DUPLICATE, Reason.DUPLICATE]


def test_picks_stand_for_the_traffic_that_is_much_like_them():
    selected = Selected([f"{BOILER} since day {n}" for n in range(900)] + [PARKING] * 100, 2)
    assert 900 < sum(pick.stands_for for pick in selected.picks) <= 1000
    assert 50 < selected.decision_on(PARKING).stands_for < 200


def test_a_word_in_common_does_not_make_requests_alike():
    traffic = [f"boiler {sentence(n)}" if n % 3 else sentence(n) for n in range(300)]
    assert max(pick.stands_for for pick in Selected(traffic, 5, share=1).picks) == 1


def test_a_pick_stands_for_no_turn_that_it_has_nothing_in_common_with():
    words = ["".join(letters) for letters in product("bcdfghklmn", "aeiou", "prstvwxyz")]
    traffic = [" ".join(words[start : start + 3]) for start in range(0, 450, 3)]
    assert [pick.stands_for for pick in Selected(traffic, 15, share=0.2).picks] == [1] * 15


def test_a_least_distance_leaves_repeats_and_junk_unpicked():
    traffic = [BOILER, BOILER_AGAIN, PARKING, "4815162342"]
    assert len(Selected(traffic, 10).picks) == 4
    reasons = [decision.reason for decision in Selected(traffic, 10, min_distance=0.3).decisions]
    assert sorted(reasons) == [Reason.FARTHEST, Reason.FARTHEST, Reason.JUNK, Reason.TOO_NEAR]


@pytest.mark.parametrize("least", [0.2, 0.6, 0.9])
def test_no_diverse_pick_is_nearer_than_the_least_distance(least):
    selected = Selected(requests(150, random.Random(0)), 150, share=0.02, min_distance=least)
    distances = [pick.distance for pick in selected.picks if pick.kind == "diverse"]
    assert min(distances) >= least
    assert {d.reason for d in selected.decisions if not d.kind} <= {Reason.TOO_NEAR, Reason.DUPLICATE}


def test_a_least_distance_does_not_touch_the_baseline():
    selected = Selected([BOILER] * 5 + ["12345"] * 5, 10, share=1, min_distance=0.9)
    assert [pick.reason for pick in selected.picks] == [Reason.BASELINE] * 10


@pytest.mark.parametrize("reason", Reason)
def test_the_manual_gives_each_reason_in_its_own_words(reason):
    manual = (Path(__file__).parents[2] / "docs" / "sampling.md").read_text(encoding="utf-8")
    assert f"| `{reason}` | {reason.text} |" in manual

import random
import uuid

import pytest

from otel_eval_forwarder.sampling.choice import most_diverse
from otel_eval_forwarder.sampling.reasons import Reason
from tests.sampling.driving import Selected, entries
from tests.sampling.texts import (
    JAPANESE,
    JAPANESE_FRAMES,
    TOPICS,
    junk,
    request_about,
    requests,
    skewed_topics,
    topics_in,
)

RARE = "may I put solar panels on our roof"


@pytest.fixture(params=range(3))
def rng(request):
    return random.Random(request.param)


def test_nearly_every_pick_goes_to_another_topic_of_skewed_traffic(rng):
    traffic = requests(3000, rng)
    assert len(topics_in(rng.sample(traffic, 20))) <= 12
    assert len(topics_in(Selected(traffic, 20).texts)) >= 18


def test_a_template_with_ids_and_changing_fields_hides_no_topics(rng):
    traffic = [
        f"Assist this tenant politely, following our handbook, and never promise compensation. "
        f"Session {uuid.UUID(bytes=rng.randbytes(16))}, via {rng.choice(['web', 'app', 'phone'])}: {text} "
        f"Keep your reply short."
        for text in requests(3000, rng)
    ]
    assert len(topics_in(Selected(traffic, 20).texts)) >= 18


def test_japanese_topics_are_told_apart(rng):
    topic_of = {}
    traffic = []
    for topic in skewed_topics(JAPANESE, 1000, rng):
        traffic.append(rng.choice(JAPANESE_FRAMES).format(*rng.sample(JAPANESE[topic], 2)))
        topic_of[traffic[-1]] = topic
    assert {topic_of[text] for text in Selected(traffic, 8).texts} == set(JAPANESE)


def test_ten_replicas_reach_the_topics_of_one_process(rng):
    traffic = requests(3000, rng)
    alone, fleet = (len(topics_in(Selected(traffic, 20, replicas=n).texts)) for n in (1, 10))
    assert fleet >= 0.95 * alone


@pytest.mark.parametrize("place", [0, 5000, 10_000])
def test_a_rare_request_outlives_a_flood(place):
    rng = random.Random(place)
    flood = [f"{request_about('rent', rng)}, reference {n}" for n in range(10_000)]
    flood.insert(place, RARE)
    assert RARE in Selected(flood, 5).texts


@pytest.mark.parametrize(
    "newcomers",
    [
        [RARE] * 3,
        ["来客用の駐車場はありますか", "駐車場の料金を教えて", "駐車場を解約したい"],
        ["Где находится парковка", "Сколько стоит парковка", "Мне нужна парковка для гостей"],
    ],
    ids=["topic", "Japanese", "Russian"],
)
def test_a_newcomer_is_found_among_junk(newcomers, rng):
    noise = [junk(rng) for _ in range(100)]
    traffic = requests(3000, rng) + noise + newcomers
    rng.shuffle(traffic)
    picked = set(Selected(traffic, 20).texts)
    assert picked & set(newcomers)
    assert not picked & set(noise)


def test_junk_that_looks_like_a_language_gets_one_pick_in_twenty(rng):
    babble = ["".join(chr(0x4E00 + rng.randrange(9000)) for _ in range(8)) for _ in range(100)]
    assert len(set(Selected(requests(2000, rng) + babble, 20).texts) & set(babble)) == 1


@pytest.mark.parametrize(
    "odd", [{"tool_error": True}, {"tools": ("escalate",)}, {"steps": 40}], ids=["error", "tool", "runaway"]
)
def test_a_common_text_is_picked_for_an_unusual_path(odd, rng):
    usual = {"tools": ("search",), "steps": 3}
    common = usual | {"user_text": request_about("heating", rng)}
    traffic = [usual | {"user_text": text} for text in requests(2000, rng)] + [common] * 500
    selected = Selected([*traffic, common | odd], 10, share=0.2, suspect_share=0)
    reasons = {pick.turn_id: pick.reason for pick in selected.picks}
    assert reasons[list(selected.summaries)[-1]] == Reason.NEW_PATH


def test_tool_errors_take_at_most_a_quarter_of_farthest_first_however_many_tools_fail(rng):
    traffic = [
        {"user_text": request_about(topic, rng), "tools": (topic,), "tool_error": rng.random() < 0.05}
        for topic in rng.choices(list(TOPICS), k=2000)
    ]
    assert 1 <= sum(summary.tool_error for summary in Selected(traffic, 12, suspect_share=0).picked) <= 3


def test_a_bare_consent_is_told_apart_by_what_came_before(rng):
    traffic = [
        {"user_text": "yes, go ahead", "earlier_text": f"{text} \nShall I open a case?"}
        for text in requests(2000, rng)
    ]
    selected = Selected(traffic, 20)
    assert len(topics_in(summary.earlier_text for summary in selected.picked)) >= 15  # At random: about 7.
    assert not any(pick.junk for pick in selected.picks)


def test_the_most_diverse_of_some_turns_cover_their_topics_and_end_with_duplicates():
    traffic = requests(300, random.Random(0))
    turns = [entry.summary for entry in entries(traffic)]
    assert len(topics_in(traffic[place] for place in most_diverse(turns, 10))) >= 9
    assert most_diverse([turns[0], turns[0], turns[1]], 5)[-1] == 1
    assert most_diverse([], 5) == []

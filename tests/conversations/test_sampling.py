"""Conversations are drawn, kept, closed and chosen, by one replica and by two."""

import random
import statistics

import pytest

from otel_eval_forwarder.ledger import conversations, tables
from otel_eval_forwarder.ledger.retention import prune
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.turns.conversations import subject_id
from otel_eval_forwarder.turns.stored import stored_turn
from tests.support.chats import chat, said, turn
from tests.support.replica import DAY, HOUR, NEVER_CALLED
from tests.support.traffic import child_span, export, trace_id

IDLE = 1800


@pytest.fixture
def sampler(replica):
    defaults = {"conversation_budget": 10, "budget": 0, "foundry_endpoint": NEVER_CALLED, "judge": "inline"}
    return lambda **settings: replica(**defaults | settings)


@pytest.fixture
def pair(sampler, database_url, tmp_path):
    return [sampler(database_url=database_url, state_dir=tmp_path / name) for name in "ab"]


def run(replicas, seconds, every=HOUR / 2):
    """Let time pass with every replica running."""
    for _ in range(int(seconds // every)):
        replicas[0].time.advance(every)
        for one in [*replicas, *replicas[:-1]]:
            one.step()


def selections(one):
    return [row for row in one.selections if row.level == "conversation"]


def refusals(one):
    own = {row.id for row in selections(one)}
    return {row.hint_code: row.traces for row in one.rows(tables.refusals) if row.selection_id in own}


def requests(one, name):
    (row,) = (row for row in one.rows(tables.contents) if row.turn_id == subject_id(name).hex())
    whole = stored_turn(subject_id(name), row.content)
    return [message.text.split()[1] for message in whole.messages if message.role == "user"]


def picked(one):
    return sorted(pick.conversation_id for pick in one.picks)


def test_with_no_budget_nothing_is_kept(replica):
    one = replica()
    one.take(export(chat("c")))
    run([one], 2 * HOUR)
    assert not one.rows(tables.conversations) + one.rows(tables.conversation_feeds) + selections(one)
    assert one.intake.drawn_bytes == 0


def test_a_conversation_crosses_windows_restarts_and_versions(sampler):
    one = sampler()
    for place in range(6):
        one.send(export([turn("c", place, attributes={"gen_ai.agent.version": str(1 + place // 3)})]))
        one.restart()
        one.wait(HOUR / 4)
        assert not one.picks
    run([one], 2 * HOUR)
    assert [(pick.agent, pick.state) for pick in one.picks] == [("support:2", "waiting")]
    assert requests(one, "c") == [f"c-{place}" for place in range(6)]
    assert [(row.valid, row.chosen) for row in selections(one)] == [(1, 1)]


def test_turns_are_in_the_order_of_their_times_and_come_once(sampler):
    one, spans = sampler(), chat("c", 4)
    for span in [*reversed(spans), spans[1]]:
        one.take(export([span]))
    run([one], HOUR)
    assert requests(one, "c") == ["c-0", "c-1", "c-2", "c-3"]


def test_the_two_budgets_are_apart_and_a_flush_renews_neither(sampler):
    one = sampler(budget=4, conversation_budget=3, conversation_idle_seconds=60)
    for names in ("abcde", "fghij"):
        one.take(export(span for name in names for span in chat(name)))
        one.wait(61)
        one.chooser.flush()
    chosen = {
        level: sum(s.chosen for s in one.selections if s.level == level) for level in ("turn", "conversation")
    }
    assert chosen == {"turn": 4, "conversation": 3}
    assert [row.valid for row in selections(one)] == [5, 5]


def test_a_flush_ends_no_conversation_early(sampler):
    one = sampler()
    one.take(export(chat("c")))
    one.chooser.flush()
    assert not one.picks


def test_an_agent_whose_own_budget_is_0_has_no_conversation_judged(sampler):
    one = sampler(agent_budgets={"quiet": 0})
    one.take(export([*chat("a", agent="quiet"), *chat("b")]))
    run([one], HOUR)
    assert picked(one) == ["b"]


@pytest.mark.parametrize("later", [HOUR, 3 * DAY])
def test_one_that_resumes_is_counted_but_not_bought_again(sampler, later):
    one, spans = sampler(), chat("c", 4, recall=9)
    one.take(export(spans[:2]))
    run([one], HOUR)
    one.wait(later)
    prune(one.ledger, one.settings, one.time.now)
    one.take(export(spans[2:]))
    run([one], HOUR)
    assert picked(one) == ["c"]
    assert requests(one, "c") == ["c-0", "c-1"]
    assert refusals(one) == {"resumed": 1}


def test_one_that_lost_a_turn_is_counted_and_its_place_goes_to_another(sampler):
    one = sampler(conversation_budget=2)
    cut = turn("a", 1, attributes={"gen_ai.input.messages": '[{"role": "user", "parts": [{"type": "te'})
    one.take(export([turn("a", 0), cut, turn("a", 2), *chat("b"), *chat("c")]))
    run([one], HOUR)
    assert picked(one) == ["b", "c"]
    assert refusals(one) == {"lost_turn": 1}


def test_what_is_left_of_a_turn_and_the_applications_sampling_both_mean_a_loss(sampler):
    one = sampler(conversation_budget=10)
    sampled = turn("sampled", 0)
    sampled.trace_state = "ot=th:8"
    orphan = child_span("rootless-1", attributes={"gen_ai.conversation.id": "rootless"})
    one.take(export([sampled, turn("rootless", 0), orphan, *(turn(f"n{n}", 0) for n in range(14))]))
    one.wait(one.settings.trace_timeout_seconds)
    run([one], HOUR)
    assert refusals(one) == {"lost_turn": 2}
    assert [row.agent for row in selections(one)] == ["support"]
    assert [pick.kind for pick in one.picks].count("baseline") >= 3


def test_turns_that_only_a_trace_run_would_refuse_are_in_it(sampler):
    one, spans = sampler(judge="traces"), chat("c")
    for place, span in enumerate(spans, 1):
        span.trace_id, span.span_id = spans[0].trace_id, bytes([place] * 8)
    one.take(export(spans))
    run([one], HOUR)
    assert requests(one, "c") == ["c-0", "c-1", "c-2"]


def test_one_that_cannot_be_read_holds_up_no_other(sampler):
    one, turns = sampler(), tables.conversation_turns
    one.take(export([*chat("a"), *chat("b")]))
    with one.ledger.write() as db:
        db.execute(turns.update().where(turns.c.conversation_id == "a").values(content=b"damaged"))
    run([one], 2 * HOUR)
    assert (picked(one), refusals(one)) == (["b"], {"lost_turn": 1})


def test_an_excluded_turn_keeps_its_conversation_from_the_judge(sampler):
    one = sampler(exclude_attributes="private=yes")
    one.take(export([turn("a", 0), turn("a", 1, attributes={"private": "yes"}), *chat("b")]))
    run([one], HOUR)
    assert (picked(one), refusals(one)) == (["b"], {"excluded_turn": 1})


def test_suspicious_ones_get_the_places_beside_the_baseline(sampler):
    one = sampler(conversation_budget=6)
    again = [said("user", "Where is my refund for order 7?"), said("assistant", "Let me see.")]
    odd = [
        *chat("long", 15),
        *chat("again", [again] * 2),
        turn("crash", 0),
        turn("crash", 1, [said("user", "Hm?")]),
    ]
    one.take(export([*(span for n in range(100) for span in chat(f"n{n}", 2)), *odd, *chat("down", 2)]))
    feedback = turn("down", 1, attributes={"user.feedback": "thumbs_down"})
    one.take(export([feedback]))
    run([one], HOUR)
    causes = {
        pick.conversation_id: list(Decision.FromString(pick.decision).suspicion.causes) for pick in one.picks
    }
    wanted = {"long": ["very_long"], "again": ["repeated"], "crash": ["failed_turn"], "down": ["thumbs_down"]}
    drawn = {pick.conversation_id: [] for pick in one.picks if pick.kind == "baseline"}
    assert (wanted | drawn).items() <= causes.items()
    assert len(causes) == 6
    assert 1 <= len(drawn) <= 3


def test_conversations_teach_the_turns_sampler_nothing(sampler):
    one = sampler(budget=5)
    one.take(export(chat("c")))
    run([one], HOUR)
    families = {row.turn_id: row.family for row in one.rows(tables.examples)}
    assert families.pop(subject_id("c").hex()) != "support"
    assert set(families.values()) == {"support"}


def test_a_narrowed_draw_bounds_storage_and_favours_neither_long_nor_short(sampler, monkeypatch):
    monkeypatch.setattr(conversations, "MOST_TURNS", 300)
    one, rng = sampler(conversation_budget=500, baseline_share=1), random.Random(0)
    lengths = {f"n{n}": 1 + 5 * (n % 2) for n in range(400)}
    starts = {name: rng.randrange(7 - length) for name, length in lengths.items()}
    for step in range(6):
        one.take(export(turn(n, step - at) for n, at in starts.items() if 0 <= step - at < lengths[n]))
        assert len(one.rows(tables.conversation_turns)) <= 300
        one.wait(20)
    one.take(export(chat("small", agent="other")))
    run([one], HOUR)
    drawn = [name for name in picked(one) if name != "small"]
    assert all(len(requests(one, name)) == lengths[name] for name in drawn)
    assert drawn == sorted(n for n in lengths if conversations.depth(subject_id(n), one.settings.seed) >= 3)
    assert 2.5 < statistics.mean(lengths[name] for name in drawn) < 4.5
    assert {row.agent: row.valid for row in selections(one)} == {"support": 8 * len(drawn), "other": 1}
    run([one], 6 * HOUR, every=HOUR)
    assert not one.rows(tables.conversation_draws)


def test_after_the_draw_widens_no_conversation_is_taken_without_its_start(sampler):
    one = sampler(conversation_budget=100)
    with one.ledger.write() as db:
        narrow = {"halvings": 2, "earlier": 2, "earlier_until": one.time.now + 600}
        db.execute(tables.conversation_draws.insert().values(family="support", **narrow))
    for place in range(2):
        one.wait(20)
        one.take(export(turn(f"n{n}", place) for n in range(40)))
        one.wait(600)
    assert len(one.rows(tables.conversations)) == 40
    run([one], HOUR)
    assert 0 < len(one.picks) < 20
    assert all(len(requests(one, name)) == 2 for name in picked(one))


def test_an_endless_conversation_keeps_its_two_ends(sampler, monkeypatch):
    monkeypatch.setattr(conversations, "LONGEST_TURNS", 6)
    one = sampler()
    for places in (range(9), range(9, 10), range(10, 20)):
        one.take(export(turn("c", place) for place in places))
        one.wait(20)
        assert len(one.rows(tables.conversation_turns)) == 6
    run([one], HOUR)
    assert requests(one, "c") == [f"c-{place}" for place in (0, 1, 2, 17, 18, 19)]
    assert b"14 of the 20 turns" in unpack(one.rows(tables.contents)[0].content)


@pytest.mark.parametrize(
    ("kind", "value", "stage"),
    [
        ("conversation", "c", "open"),
        ("user", "ann", "in the intake"),
        ("user", "ann", "picked"),
        ("trace", trace_id("c-1").hex(), "open"),
        ("trace", trace_id("c-1").hex(), "picked"),
        ("agent", "billing", "picked"),
    ],
)
def test_a_purge_of_any_turn_erases_the_conversation(sampler, kind, value, stage):
    one = sampler()
    hers = turn("c", 1, agent="billing", attributes={"user.id": "ann"})
    one.send(export([turn("c", 0), hers, turn("c", 2), *chat("other")]))
    one.time.advance(one.settings.settle_seconds)
    one.settle()
    run([one], {"in the intake": 0, "open": HOUR / 2, "picked": HOUR}[stage])
    receipt = one.purge(kind, value)
    run([one], HOUR)
    assert trace_id("c-1").hex() in receipt.trace_ids or subject_id("c").hex() in receipt.trace_ids
    assert [row.turn_id for row in one.rows(tables.contents)] == [subject_id("other").hex()]
    assert {(row.conversation_id, row.user_id) for row in one.rows(tables.conversation_turns)} <= {
        ("other", ""),
        ("", ""),
    }
    assert [pick.conversation_id for pick in one.picks if pick.state == "waiting"] == ["other"]
    assert subject_id("c").hex() not in [row.turn_id for row in one.rows(tables.examples)]


def test_retention_leaves_nothing_of_a_conversation(sampler):
    one = sampler(conversation_budget=1, dry_run=True)
    one.take(export([*chat("a"), *chat("b")]))
    run([one], HOUR)
    one.take(export(chat("open")))
    one.wait(20)
    one.time.advance((one.settings.retention_days + 9) * DAY)
    prune(one.ledger, one.settings, one.time.now)
    assert not one.rows(tables.conversations) + one.rows(tables.conversation_turns)


def test_two_replicas_make_one_conversation_and_wait_for_each_other(pair):
    first, second = pair
    run(pair, HOUR / 2)
    for place, span in enumerate(chat("c", 4)):
        pair[place % 2].send(export([span]))
        if place < 3:
            run(pair, 30, every=10)
    run([first], HOUR / 2 + 300, every=IDLE / 6)  # The second is down, with the last turn on its disk.
    second.restart()
    run(pair, 2 * HOUR)
    assert requests(first, "c") == ["c-0", "c-1", "c-2", "c-3"]
    assert len(first.picks) == 1


def test_a_replica_that_is_lost_with_traces_leaves_its_conversations_unjudged(
    sampler, database_url, tmp_path
):
    quick = {"database_url": database_url, "conversation_idle_seconds": 30, "window_seconds": 60}
    first, second = pair = [sampler(state_dir=tmp_path / name, **quick) for name in "ab"]
    first.send(export([turn("c", 0)]))
    run(pair, 20, every=10)
    second.send(export([turn("c", 1)]))
    second.chooser.publish()
    run([first], 120, every=20)
    first.send(export(chat("later")))
    run([first], 120, every=20)
    assert (picked(first), refusals(first)) == (["later"], {"lost_turn": 1})

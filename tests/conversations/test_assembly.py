"""A conversation is put together with every message once, however its spans record the history."""

import json
import re

import pytest

from otel_eval_forwarder.model.outcomes import Hint
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.turns.conversations import Conversation, Member, subject_id
from otel_eval_forwarder.turns.row_formats import conversation_row
from otel_eval_forwarder.turns.stored import stored_turn
from otel_eval_forwarder.turns.summary import Rules
from otel_eval_forwarder.turns.values import MAX_CONTENT
from tests.support.chats import chat, exchange, lookup, said, turn
from tests.support.traffic import export


def assembled(spans):
    return Conversation([Member(one.trace_id, pack(export([one]))) for one in spans], Rules(delivering=True))


def judged(spans):
    """What a judge is given, after the conversation has been stored."""
    return conversation_row(stored_turn(subject_id("c"), assembled(spans).content()))


def texts(row):
    return [item["text"] for message in row["messages"] for item in message["content"] if "text" in item]


def marks(row):
    return re.findall(r"(?:ask|result|answer) c-\d+", json.dumps(row["messages"]))


def in_full(places):
    return [f"{kind} c-{place}" for place in places for kind in ("ask", "result", "answer")]


@pytest.mark.parametrize("recall", [0, 1, 2, 99])
def test_every_message_is_there_once_whatever_the_spans_repeat(recall):
    row = judged(chat("c", 5, recall=recall))
    assert marks(row) == in_full(range(5))
    assert [message["role"] for message in row["messages"]] == ["user", "assistant", "tool", "assistant"] * 5
    assert [tool["name"] for tool in row["tool_definitions"]] == ["lookup"]


@pytest.mark.parametrize("recall", [0, 1, 99])
def test_the_same_words_said_again_are_kept(recall):
    again = [said("user", "yes"), said("assistant", "Are you sure?")]
    assert texts(judged(chat("c", [again] * 4, recall=recall))) == ["yes", "Are you sure?"] * 4


@pytest.mark.parametrize("lost", [0, 2])
def test_a_full_history_stands_in_for_a_turn_that_never_came(lost):
    spans = chat("c", 5, recall=99)
    del spans[lost]
    assert marks(judged(spans)) == in_full(range(5))


def test_a_history_without_tool_calls_cannot():
    words = [[one[0], one[-1]] for one in (exchange("c", place) for place in range(2))]
    first, third = turn("c", 0), turn("c", 2, history=[*words[0], *words[1]])
    assert assembled([first, third]).obstacle is Hint.LOST_TURN
    assert marks(judged([first, turn("c", 1, history=words[0]), third])) == in_full(range(3))


@pytest.mark.parametrize(
    "history",
    [
        [said("user", "Summary of the talk so far."), said("assistant", "Noted.")],
        [said("user", "Context: the handbook. Question: something"), said("assistant", "answer c-0.")],
    ],
)
def test_a_reworded_history_adds_nothing(history):
    assert len(texts(judged([turn("c", 0), turn("c", 1, history=history)]))) == 4


def test_a_value_that_each_trace_masks_differently_is_the_same_message():
    def greeting(mask):
        return [said("user", f"I am [EMAIL_{mask}]"), said("assistant", f"Hello [EMAIL_{mask}]")]

    history = [*greeting("2bbbbbbb"), *exchange("c", 1)]
    found = texts(judged([turn("c", 0, greeting("1aaaaaaa")), turn("c", 2, history=history)]))
    assert [text.split()[0] for text in found[1:]] == ["I", "Hello", "ask", "answer", "ask", "answer"]
    assert "different mask in each turn" in found[0]


def test_a_template_around_each_request_hides_neither_a_difference_nor_a_repeat():
    def summary(*questions):
        asks = (f"{'Follow the handbook. ' * 150}Customer: {text}\nBe kind." for text in questions)
        return assembled(chat("c", [[said("user", ask), said("assistant", "ok")] for ask in asks])).summary(
            "a"
        )

    first, other = (
        summary("Where is my parcel?", "Can I pay by card?"),
        summary("Where is my parcel?", "Cancel it."),
    )
    assert first.user_text != other.user_text
    assert first.repeated < 0.3
    assert summary("Hello", "Where is my parcel", "Where is my parcel").repeated == 1


def test_unanswered_turns_are_in_it_and_it_never_ends_on_the_user():
    crashed = turn("c", 2, [said("user", "Are you there?")], attributes={"error.type": "TimeoutError"})
    crashed.status.code = 2
    row = judged([turn("c", 0), turn("c", 1, [said("user", "Hello?")]), crashed])
    assert texts(row)[2:5] == ["Hello?", "[The agent gave no answer.]", "Are you there?"]
    assert "TimeoutError" in texts(row)[-1]
    assert row["messages"][-1]["role"] == "assistant"


@pytest.mark.parametrize("words", [[], [said("assistant", "I will transfer you.")]])
def test_a_turn_that_ends_on_a_tools_result_says_nothing_twice(words):
    row = judged([turn("c", 0, [said("user", "A human, please."), *words, *lookup("1", "Transferred")])])
    assert [json.dumps(row["messages"]).count(text) for text in ("Transferred", "I will")] == [1, len(words)]
    assert row["messages"][-1]["role"] == "assistant"


def test_an_opening_greeting_does_not_shift_the_answers():
    row = judged([turn("c", 0, history=[said("assistant", "Welcome!")]), turn("c", 1)])
    assert [message["role"] for message in row["messages"][:3]] == ["user", "assistant", "user"]
    assert texts(row).count("Welcome!") == 1


def test_the_instructions_and_every_turns_passages_are_in_one_system_message():
    def found(text):
        return {
            "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "Be brief."}]),
            "gen_ai.retrieval.documents": json.dumps([{"content": text}]),
        }

    row = judged(
        [turn("c", 0, attributes=found("Bags fly free.")), turn("c", 1, attributes=found("No pets."))]
    )
    (system,) = (json.dumps(message) for message in row["messages"] if message["role"] == "system")
    assert [system.count(text) for text in ("Be brief.", "Bags fly free.", "No pets.")] == [1, 1, 1]


def test_calls_that_reuse_an_id_keep_their_own_results():
    spans = [
        turn("c", n, [said("user", f"q{n}"), *lookup("1", f"r{n}"), said("assistant", "ok")]) for n in (0, 1)
    ]
    results = [message for message in judged(spans)["messages"] if message["role"] == "tool"]
    assert len({message["tool_call_id"] for message in results}) == 2
    assert [message["content"][0]["tool_result"] for message in results] == ["r0", "r1"]


def test_one_that_is_too_long_loses_its_middle_and_says_so():
    wordy = [
        [said("user", f"ask c-{n}"), said("assistant", f"answer c-{n} " + "word " * 2000)] for n in range(60)
    ]
    row = judged(chat("c", wordy))
    kept = [int(mark.split("-")[1]) for mark in marks(row) if mark.startswith("ask")]
    assert kept == [*range(len(kept) - len(kept) // 2), *range(60 - len(kept) // 2, 60)]
    assert 20 < len(kept) < 30
    assert f"{60 - len(kept)} of the 60 turns, from the middle" in texts(row)[0]
    assert sum("middle of this conversation is left out" in text for text in texts(row)) == 1
    assert len(json.dumps(row["messages"])) < MAX_CONTENT * 1.1


def test_long_tool_data_is_cut_before_any_turn_goes():
    heavy = [
        [said("user", f"ask c-{n}"), *lookup(str(n), "row " * 20_000), said("assistant", "ok")]
        for n in range(9)
    ]
    row = judged(chat("c", heavy))
    assert marks(row) == [f"ask c-{n}" for n in range(9)]
    assert "the ends of long tool data" in texts(row)[0]

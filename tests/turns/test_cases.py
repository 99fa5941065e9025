"""Inputs of the kinds that users of similar tools have reported."""

import json
from pathlib import Path

import pytest

from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.json_encoding import to_protobuf
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.repair import judged_copy
from otel_eval_forwarder.turns.row_formats import agent_row, evaluation_row
from otel_eval_forwarder.turns.stored import reopen
from otel_eval_forwarder.turns.summary import Rules
from tests.turns.builders import TRACE_ID, judged_span, summary

FOLDER = Path(__file__).parents[1] / "fixtures" / "cases"
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))
RULES = Rules(delivering=True)


def sent(name):
    """An export of one trace is its bundle."""
    return to_protobuf(Signal.TRACES, (FOLDER / name).read_bytes(), Rejections())


def read(name):
    (only,) = read_turns(TRACE_ID, sent(name), RULES)
    return only.summary


@pytest.mark.parametrize("name", EXPECTED)
def test_the_reading(name):
    expected, found = EXPECTED[name], read(name)
    assert found.outcome == expected["outcome"].replace("valid", "eligible")
    assert (found.agent, found.user_text) == (expected["agent"], expected["user_text"])
    assert found.answer == expected.get("answer", found.answer)
    assert list(found.tools) == expected.get("tools", list(found.tools))


@pytest.mark.parametrize("name", [name for name, case in EXPECTED.items() if case["outcome"] == "valid"])
def test_each_judge_gets_the_request_and_an_answer(name):
    alone = summary(judged_span(judged_copy(TRACE_ID, sent(name), RULES)))
    row = agent_row(reopen(TRACE_ID, sent(name), model_calls=False).turn())
    assert (alone.outcome, alone.agent) == ("eligible", EXPECTED[name]["agent"])
    assert alone.user_text == row["query_text"] == EXPECTED[name]["user_text"]
    assert alone.answer == row["response_text"] == row["response"][-1]["content"][-1]["text"]
    assert len(json.dumps(row)) < 5000


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("answer-is-tool-call.json", "41.2"),
        ("answer-is-tool-call-b.json", "Parcel 55120 is at the north depot"),
    ],
)
def test_a_tool_gives_the_answer(name, words):
    assert words in read(name).answer


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("content-ref.json", "not fetched"),
        ("no-user-message.json", "a judge needs one"),
        ("pause-read-as-answer.json", "paused"),
    ],
)
def test_the_hint_names_the_cause(name, words):
    assert words in read(name).hint


def test_a_server_side_call_is_among_the_tool_calls():
    row = evaluation_row(reopen(TRACE_ID, sent("server-tool-call.json"), model_calls=False).turn())
    assert [(made["name"], made["arguments"]) for made in row["tool_calls"]] == [("search_docs", {"q": "x"})]

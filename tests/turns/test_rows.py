import json

import pytest

from otel_eval_forwarder.turns.row_formats import chat_row, evaluation_row
from tests.turns.builders import (
    ANSWER,
    ANSWERED,
    ASKED,
    DEFINITIONS,
    QUESTION,
    agent,
    call,
    result,
    text,
    turn_of,
)
from tests.turns.captures import VALID

FUNCTION = {"name": "lookup", "parameters": {"type": "object"}}
HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
TURN = turn_of(
    agent(
        [text("system", "Be brief."), *HISTORY, *ASKED],
        [call(), result({"state": "shipped"}), *ANSWERED],
        {DEFINITIONS: [FUNCTION]},
    )
)


def test_an_evaluation_row():
    made = {"type": "tool_call", "tool_call_id": "c1", "name": "lookup", "arguments": {"order": 7}}
    assert evaluation_row(TURN) == {
        "query": QUESTION,
        "response": ANSWER,
        "tool_calls": [made | {"tool_result": {"state": "shipped"}}],
        "tool_definitions": [{"type": "function", **FUNCTION}],
        "history": HISTORY,
        "context": '{"state":"shipped"}',
    }


def test_a_chat_row():
    made = {"id": "c1", "type": "function", "function": {"name": "lookup", "arguments": '{"order":7}'}}
    assert chat_row(TURN) == {
        "messages": [
            {"role": "system", "content": "Be brief."},
            *HISTORY,
            {"role": "user", "content": QUESTION},
            {"role": "assistant", "content": None, "tool_calls": [made]},
            {"role": "tool", "tool_call_id": "c1", "content": '{"state":"shipped"}'},
            {"role": "assistant", "content": ANSWER},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
    }


def test_calls_that_share_an_id_keep_their_own_results():
    turn = turn_of(agent(ASKED, [call(), result("one"), call(), result("two"), *ANSWERED]))
    assert [made["tool_result"] for made in evaluation_row(turn)["tool_calls"]] == ["one", "two"]


@pytest.mark.parametrize("capture", VALID, ids=str)
def test_every_valid_capture_gives_both_rows(capture):
    turn, expected = capture.turn, capture.expected
    row, chat = json.loads(json.dumps([evaluation_row(turn), chat_row(turn)]))
    assert (row["query"], row["response"]) == (expected["user_text"], expected["final_answer"])
    assert [made["name"] for made in row["tool_calls"]] == expected["tool_names"]
    assert chat["messages"][-1] == {"role": "assistant", "content": expected["final_answer"]}

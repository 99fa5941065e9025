import json

import pytest

from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.row_formats import agent_row, chat_row, evaluation_row, turn_from_row
from otel_eval_forwarder.turns.stored import reopen, write_turn
from otel_eval_forwarder.turns.summary import Rules
from tests.turns.builders import (
    ANSWER,
    ANSWERED,
    ASKED,
    DEFINITIONS,
    QUESTION,
    TRACE_ID,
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


def whole_turn():
    inputs = [
        text("system", "We ship in 2 days."),
        text("assistant", "Welcome!"),
        text("user", "Hi"),
        call(call_id="c0"),
        result("open", "c0"),
        text("assistant", "Hello"),
        *ASKED,
    ]
    found = {
        "gen_ai.retrieval.documents": [
            {"content": "Order 7 left on Monday."},
            {"content": "Islands take a week."},
        ]
    }
    return turn_of(agent(inputs, [call(), result(), *ANSWERED], found))


@pytest.mark.parametrize("make_row", [agent_row, evaluation_row, chat_row])
def test_a_row_read_back_and_stored_gives_the_same_row(make_row):
    row = json.loads(json.dumps(make_row(whole_turn())))
    turn = reopen(TRACE_ID, write_turn(turn_from_row(row), TRACE_ID, "support:2"), model_calls=False).turn()
    assert make_row(turn) == row
    assert (turn.user_text, turn.answer, turn.tools) == (QUESTION, ANSWER, ("lookup",))
    assert turn.passages[-2:] == whole_turn().passages


def test_a_written_turn_keeps_its_agent():
    (only,) = read_turns(TRACE_ID, write_turn(whole_turn(), TRACE_ID, "support:2", 5), Rules())
    assert (only.summary.agent, only.summary.outcome, only.summary.ended_at) == ("support:2", "eligible", 5)


@pytest.mark.parametrize(
    ("row", "read"),
    [
        ({"query": QUESTION}, (QUESTION, "", ())),
        (
            {"query": '{"order": 7}', "response": {"state": "shipped"}},
            ('{"order": 7}', '{"state":"shipped"}', ()),
        ),
        ({"query_text": QUESTION, "context": ["One.", "Two."]}, (QUESTION, "", ("One.", "Two."))),
        ({"messages": [{"role": "user", "content": QUESTION}]}, (QUESTION, "", ())),
        ({"response": ANSWER}, ("", "", ())),
    ],
)
def test_a_row_that_a_person_wrote_is_read(row, read):
    turn = turn_from_row(row)
    assert (turn.user_text, turn.answer, turn.passages) == read

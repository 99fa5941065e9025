"""What Microsoft's evaluators are given, as a delivered span and as a row."""

import base64
import json
import random

import pytest

from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.repair import LEFT_OUT
from otel_eval_forwarder.turns.row_formats import agent_row
from otel_eval_forwarder.turns.summary import rules_from
from tests.turns.builders import (
    ANSWER,
    ANSWERED,
    ASKED,
    DEFINITIONS,
    INPUT,
    OUTPUT,
    QUESTION,
    agent,
    call,
    copy_of,
    judged_span,
    parts_of,
    result,
    span,
    spans_of,
    summary,
    text,
    tool,
    turn_of,
)
from tests.turns.captures import VALID

PHOTO = base64.b64encode(random.Random(0).randbytes(200_000)).decode()
HISTORY = [
    text("system", "Be brief."),
    text("user", "Hi"),
    call("greet", call_id="g"),
    result("hey", "g"),
    text("assistant", "Hello"),
]


def written(*spans, **rules):
    return {a.key: a.value.string_value for a in judged_span(copy_of(*spans, **rules)).attributes}


def said(role, words):
    return {"role": role, "content": [{"type": "text", "text": words}]}


def test_an_agent_row():
    definition = {"type": "function", "name": "lookup", "description": "Finds it.", "parameters": {}}
    inputs = [HISTORY[0], HISTORY[1], HISTORY[-1], *ASKED]
    made = {"type": "tool_call", "tool_call_id": "c1", "name": "lookup", "arguments": {"order": 7}}
    assert agent_row(turn_of(agent(inputs, [call(), result(), *ANSWERED], {DEFINITIONS: [definition]}))) == {
        "query": [
            said("system", "Be brief."),
            said("user", "Hi"),
            said("assistant", "Hello"),
            said("user", QUESTION),
        ],
        "response": [
            {"role": "assistant", "content": [made]},
            {
                "role": "tool",
                "tool_call_id": "c1",
                "content": [{"type": "tool_result", "tool_result": "shipped"}],
            },
            said("assistant", ANSWER),
        ],
        "tool_calls": [made],
        "tool_definitions": [definition],
        "query_text": QUESTION,
        "response_text": ANSWER,
        "context": "shipped",
    }


def test_a_rows_conversation_opens_with_the_user():
    query = agent_row(turn_of(agent([text("assistant", "Welcome!"), *ASKED])))["query"]
    assert [message["role"] for message in query] == ["user", "assistant", "user"]
    assert "Welcome!" in query[1]["content"][0]["text"]


def test_earlier_turns_are_delivered_as_neither_request_nor_answer():
    system, background, request = json.loads(written(agent([*HISTORY, *ASKED]))[INPUT])
    assert (system, background["role"], request) == (text("system", "Be brief."), "user", ASKED[0])
    for words in ("[user] Hi", "greet(", "hey", "[assistant] Hello"):
        assert words in background["parts"][0]["content"]


@pytest.mark.parametrize(
    "spans",
    [
        [agent(ASKED, [call()], parent=9), agent([result()], number=2, parent=9)],
        [agent(), tool(2), agent([text("user", "Inner")], number=3, name="expert", parent=2)],
        [span(1, "invoke_workflow", {INPUT: ASKED, OUTPUT: ANSWERED}), span(2, "chat", parent=1)],
    ],
    ids=["tool loop", "sub-agent", "workflow"],
)
def test_the_copy_has_one_agent_span_with_the_whole_turn(spans):
    export = copy_of(*spans)
    alone = summary(judged_span(export))
    assert (alone.outcome, alone.user_text, alone.answer) == ("eligible", QUESTION, ANSWER)
    assert len(spans_of(export)) == len(spans)


def test_calls_get_ids_object_arguments_and_definitions():
    thought = {"role": "assistant", "parts": [{"type": "reasoning", "content": "Hm."}]}
    outputs = [
        thought,
        call("sql", "SELECT 1", None),
        result("1", None),
        call(call_id=None),
        result("2", None),
    ]
    spans = agent(ASKED, [*outputs, *ANSWERED], {DEFINITIONS: [{"type": "custom", "name": "sql"}]})
    attributes, row = written(spans), agent_row(turn_of(spans))
    calls, results = (parts_of(attributes[OUTPUT], kind) for kind in ("tool_call", "tool_call_response"))
    assert [made["arguments"] for made in calls] == [{"input": "SELECT 1"}, {"order": 7}]
    assert [made["id"] for made in calls] == [one["id"] for one in results] == ["call_1", "call_2"]
    assert json.loads(attributes[DEFINITIONS]) == row["tool_definitions"]
    assert [list(one["parameters"]["properties"]) for one in row["tool_definitions"]] == [
        ["input"],
        ["order"],
    ]
    assert "Hm." not in attributes[OUTPUT] + str(row)


@pytest.mark.parametrize("capture", VALID, ids=str)
def test_only_protected_attributes_keep_the_prompt(capture):
    protected = (INPUT, OUTPUT, "gen_ai.tool.call.arguments", "gen_ai.tool.call.result")
    for copy in spans_of(capture.copy):
        for holder in (copy, *copy.events):
            rest = b"".join(a.SerializeToString() for a in holder.attributes if a.key not in protected)
            assert capture.expected["user_text"].encode() not in rest
            assert capture.expected["final_answer"].encode() not in rest


@pytest.mark.parametrize(
    "spans",
    [
        [agent([{"role": "user", "parts": [*ASKED[0]["parts"], {"type": "blob", "content": PHOTO}]}])],
        [
            agent(
                [
                    {
                        "role": "user",
                        "parts": [*ASKED[0]["parts"], {"type": "uri", "uri": f"data:;base64,{PHOTO}"}],
                    }
                ]
            )
        ],
        [agent(ASKED, [call(), result({"screenshot": PHOTO}), *ANSWERED])],
    ],
    ids=["blob", "data URI", "tool result"],
)
def test_media_bytes_are_left_out_and_that_is_said(spans):
    attributes, row = written(*spans), agent_row(turn_of(*spans))
    assert attributes[LEFT_OUT] == "the content of attachments"
    for copy in (attributes[INPUT] + attributes[OUTPUT], json.dumps(row)):
        assert len(copy) < 2000
        assert all(words in copy for words in (QUESTION, ANSWER, "the content of attachments"))


@pytest.mark.parametrize("limit", [4096, 60_000, 262_144])
@pytest.mark.parametrize("filler", ["word ", '"語\n'])
def test_whatever_is_long_fits_the_limit_and_keeps_the_question_and_the_answer(limit, filler):
    long = filler * 100_000
    chat = [text(role, filler * 900) for _ in range(100) for role in ("user", "assistant")]
    for inputs, outputs in [
        ([*chat, *ASKED], ANSWERED),
        ([text("system", long), *ASKED], ANSWERED),
        ([text("user", long + QUESTION)], [text("assistant", ANSWER + long)]),
        (ASKED, [call(arguments={"file": long}), result(long), *ANSWERED]),
    ]:
        assert summary(agent(inputs, outputs), delivering=True).outcome == "eligible"
        attributes = written(agent(inputs, outputs), max_content=limit)
        row = agent_row(turn_of(agent(inputs, outputs)), limit)
        sides = [attributes[INPUT], attributes[OUTPUT]]
        sides += [
            json.dumps(row[k], ensure_ascii=False, separators=(",", ":")) for k in ("query", "response")
        ]
        assert all(len(side.encode()) <= limit for side in sides)
        assert all(words in side for words, side in zip([QUESTION, ANSWER] * 2, sides, strict=True))
        assert attributes[LEFT_OUT] in sides[0]
        assert attributes[LEFT_OUT] in sides[2]


PROJECT = {"foundry_endpoint": "https://a.services.ai.azure.com/api/projects/p"}


@pytest.mark.parametrize(
    ("variables", "outcome"),
    [
        ({}, "eligible"),
        (PROJECT, "content_elsewhere"),
        ({"judge": "traces"}, "content_elsewhere"),
        ({"deliver": "off"}, "content_elsewhere"),
        (PROJECT | {"deliver": "chosen"}, "eligible"),
        (PROJECT | {"judge": "inline"}, "eligible"),
        ({"judge": "local", "deliver": "off"}, "eligible"),
    ],
    ids=str,
)
def test_only_trace_runs_without_delivery_refuse_content_elsewhere(variables, outcome):
    rules = rules_from(Settings(**variables))
    found = summary(
        agent(None, None), span(2, "chat", {INPUT: ASKED, OUTPUT: ANSWERED}, parent=1), **vars(rules)
    )
    assert (found.outcome, found.needs_copy) == (outcome, True)
    assert not summary(agent(), **vars(rules)).needs_copy

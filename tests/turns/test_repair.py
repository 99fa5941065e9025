import json

import pytest

from otel_eval_forwarder.turns.judged import CUT_MARK
from otel_eval_forwarder.turns.repair import LEFT_OUT, ORIGINAL_ID, REPAIRED
from otel_eval_forwarder.turns.values import MAX_CONTENT
from tests.turns.builders import (
    ANSWER,
    ANSWERED,
    ASKED,
    DEFINITIONS,
    INPUT,
    OUTPUT,
    QUESTION,
    Structured,
    agent,
    attributes_of,
    call,
    chat,
    copy_of,
    log,
    parts_of,
    result,
    span,
    span_id,
    spans_of,
    text,
    tool,
)

ID = "gen_ai.agent.id"
UUID = "8161c2ee-b734-4646-8713-cc8e36f9e555"


def written(*items):
    attributes = attributes_of(copy_of(*items), span_id(1))
    assert max(map(len, attributes.values())) <= MAX_CONTENT
    return attributes


def test_the_turn_is_written_as_the_conventions_spell_it_and_marked():
    definition = {"name": "lookup", "parameters": {"type": "object"}}
    context = {
        DEFINITIONS: [{"type": "function", "function": definition}],
        "gen_ai.system_instructions": "Be brief.",
    }
    attributes = written(
        agent(None, None),
        chat(2, ASKED, [call(arguments='{"order": 7}')], context),
        tool(3, response="shipped"),
        chat(4, None, ANSWERED),
    )
    assert json.loads(attributes[INPUT]) == [text("system", "Be brief."), *ASKED]
    assert json.loads(attributes[OUTPUT]) == [call(), result(), *ANSWERED]
    assert json.loads(attributes[DEFINITIONS]) == [{"type": "function", "description": "", **definition}]
    assert attributes[REPAIRED] == f"{INPUT},{OUTPUT},{DEFINITIONS},{ID}"


@pytest.mark.parametrize(
    "spans",
    [
        [agent(attributes={ID: "support:1"}), tool(2)],
        [agent(ASKED, None), chat(2, ASKED)],
        [agent(json.dumps(ASKED)[:30])],
        [span(1), chat(2, ASKED, ANSWERED)],
        [],
    ],
    ids=["nothing to mend", "no answer", "truncated", "no agent span", "no span"],
)
def test_other_traces_pass_as_they_are(spans):
    assert spans_of(copy_of(*spans)) == spans


def test_an_excluded_trace_passes_as_it_is():
    assert spans_of(copy_of(agent(), deny_agents=("support",))) == [agent()]


@pytest.mark.parametrize(
    ("attributes", "stable", "original"),
    [
        ({}, "support", None),
        ({"gen_ai.agent.version": "2"}, "support:2", None),
        ({ID: UUID}, "support", UUID),
        ({ID: "agent"}, "support", "agent"),
        ({ID: "weather-agent-v1"}, "weather-agent-v1", None),
        ({ID: UUID, "gen_ai.agent.version": "2"}, UUID, None),
    ],
)
def test_the_agent_id_is_stable(attributes, stable, original):
    found = written(agent(attributes=attributes))
    assert (found[ID], found.get(ORIGINAL_ID)) == (stable, original)


def test_structured_messages_become_json_and_their_attachments_are_mentioned():
    picture = {"type": "blob", "modality": "image", "content": b"\x89PNG"}
    attributes = written(agent(Structured([{"role": "user", "parts": [*ASKED[0]["parts"], picture]}])))
    system, request = json.loads(attributes[INPUT])
    assert (request, "attachments" in system["parts"][0]["content"]) == (ASKED[0], True)


def test_long_tool_results_are_shortened_and_every_step_stays():
    tools = [tool(n, arguments={"page": n}, response='"語' * 50_000, call_id=str(n)) for n in range(2, 8)]
    output = written(agent(), *tools)[OUTPUT]
    assert [part["arguments"]["page"] for part in parts_of(output, "tool_call")] == list(range(2, 8))
    assert [part["response"].endswith(CUT_MARK) for part in parts_of(output, "tool_call_response")] == [
        True
    ] * 6
    assert json.loads(output)[-1] == ANSWERED[0]


def test_of_too_many_steps_the_latest_stay():
    tools = [tool(n, arguments={"page": n}, response="x" * 200, call_id=str(n)) for n in range(2, 2000)]
    messages = json.loads(written(agent(), *tools)[OUTPUT])
    assert 1000 < len(messages) < 2 * len(tools)
    assert messages[0]["role"] == "assistant"
    assert messages[-3:] == [
        call(arguments={"page": 1999}, call_id="1999"),
        result("x" * 200, "1999"),
        *ANSWERED,
    ]


def test_of_too_long_a_history_the_oldest_goes():
    earlier = [
        log(1, "gen_ai.user.message", {"content": str(n) * 100_000 + "?"}, time=n) for n in range(1, 5)
    ]
    request = log(1, "gen_ai.user.message", {"content": QUESTION}, time=9)
    attributes = written(agent(None), *earlier, request)
    system, background, asked = (part["content"] for part in parts_of(attributes[INPUT], "text"))
    assert [str(n) * 100_000 in background for n in range(1, 5)] == [False, False, True, True]
    assert (asked, attributes[LEFT_OUT]) == (QUESTION, "the 2 oldest messages")
    assert "the 2 oldest messages" in system


def test_a_text_that_outgrows_the_limit_as_json_is_shortened():
    choice = log(1, "gen_ai.choice", {"message": {"content": ANSWER + "\x01" * 100_000}})
    (part,) = parts_of(written(agent(ASKED, None), choice)[OUTPUT], "text")
    assert part["content"].startswith(ANSWER)
    assert part["content"].endswith(CUT_MARK)


def test_of_too_many_definitions_those_of_called_tools_stay():
    def offering(number, name):
        return chat(number, attributes={DEFINITIONS: [{"name": name, "description": "x" * 100_000}]})

    offers = [offering(n, name) for n, name in enumerate(["a", "b", "c", "lookup"], 2)]
    definitions = json.loads(written(agent(ASKED, [call(), *ANSWERED]), *offers)[DEFINITIONS])
    assert [definition["name"] for definition in definitions] == ["lookup", "a"]


def test_the_arguments_of_a_tool_that_ran_stay_readable_if_they_are_no_json():
    export = copy_of(agent(), tool(2, arguments="{'order': 7}"))
    (written,) = parts_of(attributes_of(export, span_id(1))[OUTPUT], "tool_call")
    assert written["arguments"] in ({"order": 7}, {"input": "{'order': 7}"})


def test_an_answer_that_repeats_a_tools_words_is_kept():
    export = copy_of(agent([*ASKED, call(), text("tool", ANSWER)]))
    assert json.loads(attributes_of(export, span_id(1))[OUTPUT])[-1] == text("assistant", ANSWER)

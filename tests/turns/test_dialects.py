"""One conversation, in every spelling, has one normal form."""

import json

import pytest

from otel_eval_forwarder.turns.dialects import may_matter
from otel_eval_forwarder.turns.messages import Text, ToolCall, ToolResult
from tests.turns.builders import (
    ANSWER,
    ANSWERED,
    ASKED,
    INPUT,
    OUTPUT,
    QUESTION,
    Structured,
    agent,
    call,
    chat,
    log,
    result,
    span,
    summary,
    text,
    tool,
    turn_of,
)

NORMAL = [
    ("user", (Text(QUESTION),)),
    ("assistant", (ToolCall("c1", "lookup", {"order": 7}),)),
    ("tool", (ToolResult("c1", "shipped"),)),
    ("assistant", (Text(ANSWER),)),
]
ORDER = {"order": 7}
FUNCTION = {"name": "lookup", "arguments": json.dumps(ORDER)}
CALLS = [{"id": "c1", "type": "function", "function": FUNCTION}]
STEPS = [call(), result(), *ANSWERED]

SPELLINGS = {
    "conventions": [*ASKED, *STEPS],
    "one assistant message": [*ASKED, {"role": "assistant", "parts": [m["parts"][0] for m in STEPS]}],
    "chat completions": [
        {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
        {"role": "assistant", "content": None, "tool_calls": CALLS},
        {"role": "tool", "tool_call_id": "c1", "content": "shipped"},
        {"role": "assistant", "content": ANSWER},
    ],
    "responses": [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        {"type": "function_call", "id": "fc_1", "call_id": "c1", **FUNCTION},
        {"type": "function_call_output", "call_id": "c1", "output": "shipped"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]},
    ],
    "anthropic": [
        {"role": "user", "content": QUESTION},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c1", "name": "lookup", "input": ORDER}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "shipped"}]},
        {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]},
    ],
    "gemini": [
        {"role": "user", "parts": [{"text": QUESTION, "function_call": None}]},
        {"role": "model", "parts": [{"functionCall": {"id": "c1", "name": "lookup", "args": ORDER}}]},
        {"role": "user", "parts": [{"functionResponse": {"id": "c1", "response": "shipped"}}]},
        {"role": "model", "parts": [{"text": ANSWER}]},
    ],
    "bedrock": [
        {"role": "user", "content": [{"text": QUESTION}]},
        {
            "role": "assistant",
            "content": [{"toolUse": {"toolUseId": "c1", "name": "lookup", "input": ORDER}}],
        },
        {"role": "user", "content": [{"toolResult": {"toolUseId": "c1", "content": [{"text": "shipped"}]}}]},
        {"role": "assistant", "content": [{"text": ANSWER}]},
    ],
    "langchain": [
        {"type": "human", "content": QUESTION},
        {"type": "ai", "tool_calls": [{"id": "c1", "name": "lookup", "args": ORDER}]},
        {"type": "tool", "tool_call_id": "c1", "content": "shipped"},
        {"type": "ai", "content": ANSWER},
    ],
    "langchain, dumped, with its call twice": [
        {"lc": 1, "id": ["langchain", "HumanMessage"], "kwargs": {"content": QUESTION}},
        {
            "type": "AIMessageChunk",
            "content": [{"type": "tool_use", "id": "c1", "name": "lookup", "input": ORDER}],
            "tool_calls": [{"id": "c1", "name": "lookup", "args": ORDER}],
        },
        {"type": "tool", "data": {"tool_call_id": "c1", "content": "shipped"}},
        {"type": "ai", "data": {"content": ANSWER}},
    ],
    "vercel": [
        {"role": "user", "content": QUESTION},
        {
            "role": "assistant",
            "content": [{"type": "tool-call", "toolCallId": "c1", "toolName": "lookup", "input": ORDER}],
        },
        {
            "role": "tool",
            "content": [
                {"type": "tool-result", "toolCallId": "c1", "output": {"type": "text", "value": "shipped"}}
            ],
        },
        {"role": "assistant", "content": ANSWER},
    ],
    "a server's tool": [
        *ASKED,
        {
            "role": "assistant",
            "parts": [
                {
                    "type": "server_tool_call",
                    "id": "c1",
                    "name": "lookup",
                    "server_tool_call": {"arguments": ORDER},
                },
                {
                    "type": "server_tool_call_response",
                    "id": "c1",
                    "server_tool_call_response": {"output": "shipped"},
                },
            ],
        },
        *ANSWERED,
    ],
    "responses, with a hosted tool": [
        *ASKED,
        {"type": "mcp_call", "id": "c1", "output": "shipped", **FUNCTION},
        *ANSWERED,
    ],
    "blocks in a string": [
        {"role": "user", "content": json.dumps([{"type": "text", "text": QUESTION}])},
        *STEPS[:2],
        {"role": "assistant", "content": repr([{"type": "text", "text": ANSWER}])},
    ],
    "nested call, roles in capitals": [
        text("USER", QUESTION),
        {"role": "AuthorRole.ASSISTANT", "parts": [{"type": "tool_call", "content": CALLS[0]}]},
        *STEPS[1:],
    ],
    "python reprs": [
        *ASKED,
        text(
            "assistant",
            f"ResponseFunctionToolCall(arguments={json.dumps(ORDER)!r}, call_id='c1', name='lookup')",
        ),
        result(),
        text("assistant", repr({"annotations": [], "text": ANSWER, "type": "output_text"})),
    ],
}
BODIES = [
    ("gen_ai.user.message", {"content": QUESTION}),
    ("gen_ai.assistant.message", {"tool_calls": CALLS}),
    ("gen_ai.tool.message", {"id": "c1", "content": "shipped"}),
    ("gen_ai.choice", {"index": 0, "message": {"content": ANSWER}}),
]
DETAILS = "gen_ai.client.inference.operation.details"
BARE = agent(None, None, time=(0, 9))
PLACES = {
    "model calls": [BARE, chat(2, ASKED, [call()]), chat(3, [*ASKED, call(), result()], ANSWERED)],
    "the last model call": [BARE, chat(3, [*ASKED, call(), result()], ANSWERED)],
    "a tool span": [agent(), tool(2, arguments=ORDER, response="shipped", call_id="c1")],
    "all at once": [
        agent(ASKED, STEPS),
        chat(2, ASKED, [call()]),
        tool(3, arguments=ORDER, response="shipped", call_id="c1"),
        chat(4, [*ASKED, call(), result()], ANSWERED),
    ],
    "two instrumentations": [
        BARE,
        chat(2, ASKED, [call()]),
        chat(3, ASKED, [call()], parent=2),
        tool(4, response="shipped"),
        chat(5, None, ANSWERED),
        chat(6, None, ANSWERED, parent=5),
    ],
    "a span event": [agent(None, None, events=[(DETAILS, {INPUT: ASKED, OUTPUT: STEPS})])],
    "span events with bodies": [
        agent(None, None, events=[(n, {"gen_ai.event.content": b}) for n, b in BODIES])
    ],
    "a log record": [BARE, log(1, DETAILS, None, {INPUT: Structured(ASKED), OUTPUT: Structured(STEPS)})],
    "log records out of order": [
        BARE,
        *reversed([log(1, n, b, time=t) for t, (n, b) in enumerate(BODIES, 1)]),
    ],
    "bridged log records": [BARE, *(log(1, "", json.dumps(b), {"event.name": n}) for n, b in BODIES)],
}


def normal_form(*items):
    return [(message.role, message.parts) for message in turn_of(*items).messages]


@pytest.mark.parametrize(
    "encode", [json.dumps, Structured, lambda ms: Structured([json.dumps(m) for m in ms])]
)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_turn(spelling, encode):
    request, *response = SPELLINGS[spelling]
    span = agent(encode([request]), encode(response))
    assert normal_form(span) == NORMAL
    assert summary(span).outcome == "eligible"


@pytest.mark.parametrize("place", PLACES)
def test_every_place_gives_the_same_turn(place):
    assert normal_form(*PLACES[place]) == NORMAL


@pytest.mark.parametrize(
    "fields",
    [
        {"text": ANSWER},
        {"role": "agent", "contents": [{"kind": "text", "text": ANSWER}]},
        {"content": json.dumps([{"type": "text", "text": ANSWER}], indent=2)},
        {"content": json.dumps({"type": "text", "text": ANSWER})},
    ],
)
def test_a_text_is_found_wherever_a_message_has_it(fields):
    assert summary(agent(ASKED, [{"role": "assistant"} | fields])).answer == ANSWER


def test_half_an_emoji_and_nan_are_read():
    found = summary(
        agent(json.dumps([text("user", "Hi \ud83d")]), [call(arguments={"n": float("nan")}), *ANSWERED])
    )
    assert (found.outcome, found.user_text) == ("eligible", "Hi ?")


def test_a_hosted_tool_is_known_by_its_type():
    search = {"role": "assistant", "parts": [{"type": "tool_call", "content": {"type": "file_search_call"}}]}
    assert summary(agent(ASKED, [search, *ANSWERED])).tools == ("file_search_call",)


def test_a_structured_result_of_pydantic_ai_is_the_answer():
    attributes = {"pydantic_ai.all_messages": [*ASKED, call("final_result")], "final_result": '{"order": 7}'}
    assert turn_of(agent(None, None, attributes)).answer == '{"order": 7}'


def test_an_answer_in_json_is_not_taken_for_blocks():
    events = [
        ("gen_ai.user.message", {"content": QUESTION}),
        ("gen_ai.choice", {"message": '[{"order": 7}]'}),
    ]
    assert turn_of(agent(None, None, events=events)).answer == '[{"order": 7}]'


SAID = [{"role": "user", "content": QUESTION}]
REPLY = {"role": "assistant", "content": ANSWER}
ATTRIBUTES = {
    "plain text": {INPUT: QUESTION, OUTPUT: ANSWER},
    "lists of texts": {INPUT: [QUESTION], OUTPUT: [ANSWER]},
    "choices": {INPUT: SAID, OUTPUT: [{"index": 0, "message": REPLY}]},
    "a model's payloads": {INPUT: {"input": QUESTION, "model": "small"}, OUTPUT: {"output": [REPLY]}},
    "candidates": {INPUT: SAID, OUTPUT: {"candidates": [{"content": {"parts": [{"text": ANSWER}]}}]}},
    "python literals": {INPUT: repr(SAID), OUTPUT: repr([REPLY])},
    "python objects": {
        INPUT: repr(SAID)[:-1] + ", Message(role='system', content='Be kind.')]",
        OUTPUT: ANSWER,
    },
    "numbered": {"gen_ai.prompt.0.content": QUESTION, "gen_ai.completion.0.content": ANSWER},
    "sentry": {"gen_ai.request.messages": SAID, "gen_ai.response.text": [ANSWER]},
    "semantic kernel": {"gen_ai.agent.invocation_input": SAID, "gen_ai.agent.invocation_output": [REPLY]},
    "any-agent": {INPUT: SAID, "gen_ai.output": ANSWER},
}


@pytest.mark.parametrize("form", ATTRIBUTES)
def test_readable_attributes_are_read_and_need_a_copy(form):
    found = summary(agent(None, None, ATTRIBUTES[form]), delivering=True)
    assert (found.outcome, found.user_text, found.answer, found.needs_copy) == (
        "eligible",
        QUESTION,
        ANSWER,
        True,
    )


def function(given, returned):
    return span(
        1,
        None,
        {
            "langfuse.observation.type": "agent",
            "langfuse.observation.input": given,
            "langfuse.observation.output": returned,
        },
        name="support",
    )


@pytest.mark.parametrize(
    "given",
    [
        QUESTION,
        {"prompt": "You are polite.", "question": QUESTION},
        {"args": ["user-17", QUESTION], "kwargs": {}},
        {"args": ["user-17"], "kwargs": {"user_message": QUESTION}},
        {"args": ["<shop.Agent object at 0x7f5ff0868bd0>", {"message": QUESTION}], "kwargs": {}},
        {"args": ["user-17", SAID], "kwargs": {}},
        {"messages": [["user", QUESTION]]},
        {"messages": QUESTION},
        {"input": QUESTION, "chat_history": [{"role": "user", "content": "Hello"}, REPLY]},
        {
            "contents": [{"role": "user", "parts": [{"text": QUESTION}]}],
            "config": {"system_instruction": "Be kind."},
        },
        {"data": {"prompt_builder": {"query": QUESTION}}},
    ],
)
def test_the_request_is_found_among_a_functions_arguments(given):
    assert summary(function(given, ANSWER)).user_text == QUESTION


@pytest.mark.parametrize(
    "returned",
    [
        json.dumps(ANSWER),
        {"question": QUESTION, "text": QUESTION, "answer": ANSWER},
        {"messages": [*SAID, REPLY]},
        {"choices": [{"message": REPLY}]},
        {"candidates": [{"content": {"role": "model", "parts": [{"text": ANSWER}]}}]},
        {"output": {"message": {"role": "assistant", "content": [{"text": ANSWER}]}}},
        {"type": "message", "role": "assistant", "content": [{"type": "text", "text": ANSWER}]},
        {"object": "response", "output": [{"type": "reasoning"}, REPLY]},
    ],
)
def test_the_answer_is_found_in_what_a_function_returns(returned):
    assert summary(function({"question": QUESTION}, returned)).answer == ANSWER


def test_a_function_that_returns_nothing_is_answered_by_its_model_call():
    assert summary(function(QUESTION, "null"), chat(2, ASKED, ANSWERED)).answer == ANSWER


def test_a_hint_does_not_ask_for_content_that_is_there():
    found = summary(function({"ticket": 7}, {"closed": True}))
    assert found.outcome == "no_content"
    assert "is recorded" in found.hint


def test_uploaded_content_is_not_blamed_on_a_switch():
    assert "uploaded" in summary(agent(None, None, {f"{INPUT}_ref": "gs://bucket/1.json"})).hint


def test_free_text_is_a_tools_input_but_broken_json_is_not():
    outcomes = [
        summary(agent(ASKED, [call(arguments=given), *STEPS[1:]])).outcome
        for given in ("SELECT 1", '{"order": ')
    ]
    assert outcomes == ["eligible", "malformed_tool_call"]


@pytest.mark.parametrize(
    ("response", "asked"), [("shipped", QUESTION), ("Final result processed.", "And the invoice?")]
)
def test_a_text_beside_a_result_is_the_tools_unless_that_closed_a_turn(response, asked):
    mixed = {"role": "user", "parts": result(response)["parts"] + text("user", "And the invoice?")["parts"]}
    assert summary(agent([*ASKED, call(), mixed])).user_text == asked


def test_ordinary_spans_do_not_matter():
    attributes = {"db.operation.name": "SELECT", "http.route": "/chat", "session.id": "1", "user.id": "ann"}
    assert not may_matter(span(1, None, attributes).SerializeToString())

"""How a run ends, and what its summary and its page then show."""

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from otel_eval_forwarder.model.outcomes import Hint
from otel_eval_forwarder.turns.judged import tied
from otel_eval_forwarder.turns.messages import ToolCall, ToolResult
from otel_eval_forwarder.turns.row_formats import agent_row, evaluation_row
from tests.turns.builders import (
    ANSWER,
    ANSWERED,
    ASKED,
    FAILED,
    QUESTION,
    agent,
    call,
    chat,
    result,
    span,
    summary,
    text,
    tool,
    turn_of,
)

CHECKING = text("assistant", "Checking.")
TIMED_OUT = {"status": Status(code=Status.STATUS_CODE_ERROR, message="No reply in 5 s")}


def saying(*parts, reason="stop"):
    return [{"role": "assistant", "parts": [*CHECKING["parts"], *parts], "finish_reason": reason}]


def step(n, response="shipped", **fields):
    return chat(2 * n, ASKED, [call(call_id=f"c{n}")]), tool(2 * n + 1, response=response, **fields)


def parts(turn, kind):
    return [part for message in tied(turn.response) for part in message.parts if isinstance(part, kind)]


@pytest.mark.parametrize(
    "spans",
    [
        [agent(ASKED, [call(), result(ANSWER)])],
        [agent(ASKED, [CHECKING, call(), result(ANSWER)])],
        [agent(ASKED, [*ANSWERED, call("save"), result("ok")])],
        [agent(ASKED, [call()]), tool(2, response=ANSWER)],
        [agent(ASKED, None), chat(2, ASKED, [CHECKING, call()]), tool(3, response=ANSWER)],
        [agent(ASKED, None), chat(2, ASKED, [call("reply", {"text": ANSWER})]), tool(3, "reply")],
        [agent(ASKED, [call("final_answer", {"answer": ANSWER})])],
        [agent(ASKED, [call(), result(), call("reply", call_id="c2"), result(ANSWER, "c2")])],
        [agent(ASKED, [call(), result("Error: no such order"), call(call_id="c2"), result(ANSWER, "c2")])],
        [agent(ASKED, None), *step(1, status=FAILED), *step(2, ANSWER)],
    ],
)
def test_a_run_may_rightly_end_on_a_tool(spans):
    found = summary(*spans, delivering=True)
    assert (found.outcome, found.answer) == ("eligible", ANSWER)


@pytest.mark.parametrize(
    "spans",
    [
        [agent(ASKED, [call(), result()], status=FAILED)],
        [agent(ASKED, None), chat(2, ASKED, [call()]), tool(3, response="Error", status=FAILED)],
        [agent(ASKED, None), chat(2, ASKED, [CHECKING, call()]), tool(3, response="ok"), chat(4)],
        [agent(ASKED, None), chat(2, ASKED, [call()]), tool(3, response="ok"), chat(4, status=FAILED)],
        [agent(ASKED, [call(), result(), call(call_id="c2"), result(call_id="c2")])],
        [agent(ASKED, None), *step(1), *step(2), *step(3)],
        [agent(ASKED, [call(), result()], {"gen_ai.response.finish_reasons": ["max_turns"]})],
    ],
    ids=[
        "agent failed",
        "tool failed",
        "model said nothing",
        "model failed",
        "loop",
        "loop in spans",
        "limit",
    ],
)
def test_a_run_that_breaks_off_after_a_tool_is_unanswered(spans):
    found = summary(*spans, delivering=True)
    assert (found.outcome, found.answer) == ("no_response", "")
    assert found.hint_code != Hint.PAUSED


@pytest.mark.parametrize(
    "spans",
    [
        [agent(ASKED, [call()])],
        [agent(ASKED, [CHECKING, call()])],
        [agent(ASKED, [call(), result(), call("purge", call_id="c2")])],
        [
            agent(
                ASKED,
                [
                    {"role": "assistant", "parts": call()["parts"] + call("purge", call_id="c2")["parts"]},
                    result(),
                ],
            )
        ],
        [agent(ASKED, None), chat(2, ASKED, [CHECKING, call()])],
        [agent(ASKED, saying({"type": "function_approval_request", "function_call": {"name": "purge"}}))],
        [agent(ASKED, saying(*call()["parts"], {"type": "tool-approval-request", "toolCallId": "c1"}))],
        [
            agent(
                ASKED,
                saying({"type": "mcp_approval_request", "name": "purge"}),
            )
        ],
        [agent(ASKED, saying(reason="suspended"))],
        [agent(ASKED, None, events=[("gen_ai.choice", {"message": "Wait.", "finish_reason": "interrupt"})])],
    ],
)
def test_a_pause_is_neither_an_answer_nor_a_crash(spans):
    found = summary(*spans, delivering=True)
    assert (found.outcome, found.hint_code, found.error) == ("no_response", Hint.PAUSED, "")


@pytest.mark.parametrize(
    "picture",
    [
        {"type": "output_image", "url": "https://example.com/a.png"},
        {"type": "image-url", "url": "https://example.com/a.png"},
        {"type": "data", "media_type": "image/png", "uri": "data:image/png;base64,iVBORw=="},
        {"type": "image_generation_call", "status": "completed"},
        {"type": "server_tool_call_response", "server_tool_call_response": {"type": "image_generation"}},
    ],
)
def test_a_picture_is_an_answer_however_it_is_spelled(picture):
    turn = turn_of(agent(ASKED, [{"role": "assistant", "parts": [picture]}]))
    assert agent_row(turn)["response"][-1]["content"][-1]["text"].startswith("[An attachment")


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ({"type": "server_tool_call", "server_tool_call": {"type": "web_search"}}, "web_search"),
        ({"type": "mcp_server_tool_call", "tool_name": "docs", "arguments": {"query": "orders"}}, "docs"),
        ({"executable_code": {"code": "print(7)"}}, "code_execution"),
        ({"type": "custom_tool_call", "name": "jq", "input": '{"order": .id}'}, "jq"),
    ],
)
def test_hosted_and_free_text_calls_are_kept(part, name):
    found = summary(agent(ASKED, [{"role": "assistant", "parts": [part]}, *ANSWERED]))
    assert (found.outcome, found.tools) == ("eligible", (name,))


def test_a_resumed_run_has_the_call_that_waited_once():
    turn = turn_of(agent([*ASKED, call()], None), tool(2, response="ok"), chat(3, None, ANSWERED))
    assert (turn.tools, turn.answer, parts(turn, ToolResult)) == (
        ("lookup",),
        ANSWER,
        [ToolResult("c1", "ok")],
    )


def test_a_crashed_turn_has_its_request_and_its_error():
    spans = agent(ASKED, None, status=FAILED), chat(2, attributes={"error.type": "TimeoutError"}, **TIMED_OUT)
    found, turn = summary(*spans), turn_of(*spans)
    assert found.error == found.hint_detail == "TimeoutError"
    assert (turn.user_text, turn.error) == (QUESTION, "TimeoutError: No reply in 5 s")


def test_a_crash_that_recorded_no_message_still_names_its_error():
    found = summary(agent(None, None, {"error.type": "TimeoutError"}))
    assert found.outcome == "no_content"
    assert found.hint.startswith("The agent failed with TimeoutError and recorded no message.")


def test_an_error_type_that_may_quote_the_user_stays_out_of_the_hint():
    found = summary(agent(ASKED, None, {"error.type": f"Could not answer {QUESTION}"}))
    assert found.hint_detail == "an error"


def test_a_tool_of_which_only_the_name_is_known_is_shown_but_not_judged():
    turn = turn_of(agent(), tool(2, "ping"), tool(3, "fetch", **TIMED_OUT))
    ping, fetch = parts(turn, ToolCall)
    assert [(made.name, made.recorded) for made in (ping, fetch)] == [("ping", False), ("fetch", False)]
    assert parts(turn, ToolResult) == [ToolResult(fetch.id, None, failed=True, error="No reply in 5 s")]
    assert turn.response[-1].text == ANSWER
    assert evaluation_row(turn)["tool_calls"] == agent_row(turn)["tool_calls"] == []


def test_tool_spans_add_what_the_agent_span_leaves_out():
    turn = turn_of(
        agent(ASKED, [call(), call("pay", call_id="c2"), *ANSWERED]),
        tool(2, response="shipped", call_id="c1"),
        tool(3, "pay", **TIMED_OUT),
        tool(4, "audit", {"level": 1}, "logged"),
    )
    results = {one.id: (one.response, one.error) for one in parts(turn, ToolResult)}
    assert [(made.name, results[made.id]) for made in parts(turn, ToolCall)] == [
        ("lookup", ("shipped", "")),
        ("pay", (None, "No reply in 5 s")),
        ("audit", ("logged", "")),
    ]
    assert "No reply in 5 s" in str(agent_row(turn)["response"])


@pytest.mark.parametrize("ids", [("a", "b"), (None, None)])
def test_parallel_calls_keep_their_own_results(ids):
    calls = [call(arguments={"order": n}, call_id=call_id) for n, call_id in enumerate(ids, 1)]
    later_first = [
        tool(3, arguments={"order": 2}, response="two"),
        tool(4, arguments={"order": 1}, response="one"),
    ]
    turn = turn_of(agent(), chat(2, ASKED, calls), *later_first)
    results = {one.id: one.response for one in parts(turn, ToolResult)}
    assert [results[made.id] for made in parts(turn, ToolCall)] == ["one", "two"]


@pytest.mark.parametrize("holder", range(3))
def test_the_conversation_and_the_user_are_found_on_any_span(holder):
    named = [{"session.id": "s1", "enduser.id": "u1"} if n == holder else {} for n in range(3)]
    found = summary(
        span(9, None, named[0]), agent(attributes=named[1], parent=9), chat(2, attributes=named[2])
    )
    assert (found.conversation_id, found.user_id) == ("s1", "u1")


def test_the_samplers_signals():
    inputs = [text("user", "Where is my parcel?"), CHECKING, *ASKED]
    outputs = [call(), result(), call(), result(), ANSWERED[0] | {"finish_reason": "length"}]
    found = summary(agent(inputs, outputs, time=(3, 8)), resource={"service.version": "1.2"})
    assert (found.loops, found.cut_off, found.repeated, found.latency, dict(found.labels)["version"]) == (
        1,
        True,
        0.6,
        5,
        "1.2",
    )
    plain = summary(agent())
    assert (plain.loops, plain.cut_off, plain.repeated) == (0, False, 0)


def test_a_call_in_a_users_message_is_judged_as_the_assistants():
    mixed = {"role": "user", "parts": text("user", "Hello")["parts"] + call()["parts"]}
    query = agent_row(turn_of(agent([mixed, result(), *ANSWERED, *ASKED])))["query"]
    assert [(m["role"], item["type"]) for m in query[:3] for item in m["content"]] == [
        ("user", "text"),
        ("assistant", "tool_call"),
        ("tool", "tool_result"),
    ]

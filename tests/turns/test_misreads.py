"""Inputs that look sound, and would give the judge less than the agent had, or bill a turn twice."""

import json

import pytest
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope

from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.turns.dialects import may_matter
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.row_formats import agent_row
from otel_eval_forwarder.turns.summary import Rules
from tests.turns.builders import (
    ANSWER,
    ANSWERED,
    ASKED,
    FAILED,
    INPUT,
    OUTPUT,
    QUESTION,
    TRACE_ID,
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
    turns,
)

KIND = "openinference.span.kind"
ORDER = {"order": 7}


def saying(*parts):
    return {"role": "assistant", "parts": list(parts)}


def steps(turn):
    return [(made.name, made.arguments) for made in turn.calls], [given.response for given in turn.results]


def hosted(tool, **details):
    return {
        "type": "server_tool_call",
        "id": "h1",
        "name": tool,
        "server_tool_call": {"type": tool, **details},
    }


FOUND = [{"text": "shipped"}]


@pytest.mark.parametrize(
    ("parts", "arguments"),
    [
        (
            [hosted("file_search", queries=["order 7"], results=FOUND, status="completed")],
            {"queries": ["order 7"]},
        ),
        ([hosted("web_search", action={"query": "order 7", "sources": FOUND})], {"query": "order 7"}),
        ([{"type": "code_interpreter_call", "id": "h1", "code": "f(7)", "outputs": FOUND}], {"code": "f(7)"}),
        (
            [
                {
                    "type": "tool_call",
                    "content": {
                        "type": "file_search_call",
                        "id": "h1",
                        "details": {"queries": ["7"], "results": FOUND},
                    },
                }
            ],
            {"queries": ["7"]},
        ),
        (
            [
                hosted("maps", place="depot"),
                {
                    "type": "server_tool_call_response",
                    "id": "h1",
                    "server_tool_call_response": {"type": "maps", "places": FOUND},
                },
            ],
            {"place": "depot"},
        ),
    ],
)
def test_a_hosted_tool_has_its_arguments_and_result(parts, arguments):
    row = agent_row(turn_of(agent(ASKED, [saying(*parts), *ANSWERED])))
    assert [made["arguments"] for made in row["tool_calls"]] == [arguments]
    assert "shipped" in row["context"]


def test_openinference_s_hosted_call_is_read_from_the_raw_response():
    search = {"type": "file_search_call", "id": "h1", "queries": ["order 7"], "results": FOUND}
    answer = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}
    numbered = {"role": "assistant", "tool_calls.0.tool_call.function.name": "file_search_call"}
    attributes = {f"llm.output_messages.0.message.{key}": value for key, value in numbered.items()}
    attributes |= {KIND: "LLM", "output.value": {"output": [search, answer]}}
    turn = turn_of(agent(), span(2, None, attributes, parent=1))
    assert steps(turn) == ([("file_search", {"queries": ["order 7"]})], [FOUND])


SUMMARY = {"type": "compaction", "content": "The order is number 7."}


@pytest.mark.parametrize(
    "inputs",
    [
        [saying(SUMMARY), *ASKED],
        [{"role": "system", "parts": [SUMMARY]}, *ASKED],
        [{"role": "user", "parts": [SUMMARY]}, *ASKED],
        [{"role": "user", "parts": [SUMMARY, *ASKED[0]["parts"]]}],
        [SUMMARY, *ASKED],
    ],
)
def test_a_summary_of_earlier_turns_is_history_and_stands_in_no_system_message(inputs):
    row = agent_row(turn_of(agent(inputs)))
    assert row["query_text"] == QUESTION
    assert (
        json.dumps([message for message in row["query"] if message["role"] != "system"]).count("number 7")
        == 1
    )


def workflow(name, attributes=None):
    return span(9, "invoke_workflow", {"gen_ai.workflow.name": name} | (attributes or {}), time=(0, 9))


@pytest.mark.parametrize(
    ("spans", "names"),
    [
        ([workflow("refunds"), agent(parent=9)], ["refunds"]),
        ([workflow("refunds", {INPUT: ASKED, OUTPUT: ANSWERED}), agent(parent=9)], ["refunds"]),
        (
            [
                workflow("refunds"),
                agent(parent=9),
                agent([text("user", "And the next?")], number=2, parent=9),
            ],
            ["refunds"] * 2,
        ),
        ([workflow("Agent workflow"), agent(parent=9)], ["support"]),
        ([workflow("support"), agent(attributes={"gen_ai.agent.version": "2"}, parent=9)], ["support:2"]),
    ],
)
def test_a_named_workflow_names_its_turns(spans, names):
    assert [one.summary.agent for one in turns(*spans)] == names


@pytest.mark.parametrize("step", ["ReActSingleInputOutputParser", "format_agent_scratchpad"])
def test_a_step_that_calls_no_model_names_no_agent(step):
    kind, content = (
        "langfuse.observation.type",
        {"langfuse.observation.input": QUESTION, "langfuse.observation.output": ANSWER},
    )
    root, inner = (
        span(1, None, {kind: "agent"} | content, name="AgentExecutor"),
        span(2, None, {kind: "agent"}, parent=1, name=step),
    )
    assert summary(root, inner, chat(3, ASKED, ANSWERED)).agent == "shop"


def by_libraries(*groups):
    whole = Bundle()
    for number, spans in enumerate(groups):
        scope = InstrumentationScope(name=f"library {number}").SerializeToString()
        whole.spans.add().scopes.add(scope=scope, items=[one.SerializeToString() for one in spans])
    return [
        one.summary
        for one in read_turns(TRACE_ID, whole.SerializeToString(), Rules(model_calls_as_turns=True))
    ]


def loop(number, parent, *, content=True, late=0):
    sides = [(ASKED, [call()]), ([*ASKED, call(), result()], ANSWERED)] if content else [(None, None)] * 2
    usage = {"gen_ai.usage.input_tokens": 10}
    return [
        chat(number + n, *sides[n], usage, parent=parent, time=(10 * n + 2 + late, 10 * n + 8))
        for n in (0, 1)
    ]


ROOT = span(99, time=(0, 30))


@pytest.mark.parametrize(
    ("framework", "client"),
    [
        ([agent(parent=99, time=(1, 20)), *loop(2, 1)], loop(4, 99, late=1)),
        ([agent(parent=99, time=(1, 20)), *loop(2, 1)], loop(4, 1, late=1)),
        ([agent(parent=99, time=(1, 20)), *loop(2, 1)], loop(4, 99, late=1, content=False)),
        ([agent(ASKED, [call(), result(), *ANSWERED], parent=99, time=(1, 20))], loop(4, 99)),
        (loop(2, 99), loop(4, 99, late=1)),
        (
            [agent(parent=99, time=(1, 20)), *loop(2, 1)],
            [agent(number=7, parent=99, time=(2, 21)), *loop(4, 7, late=1)],
        ),
    ],
    ids=[
        "beside the agent",
        "beside the calls",
        "no content",
        "the only calls",
        "no agent",
        "two frameworks",
    ],
)
def test_work_that_two_instrumentations_record_is_one_turn(framework, client):
    (only,) = by_libraries([ROOT, *framework], client)
    assert (only.user_text, only.answer, only.tools, only.input_tokens) == (QUESTION, ANSWER, ("lookup",), 20)


def test_another_request_at_the_same_time_is_a_turn_of_its_own():
    other = chat(4, [text("user", "Name this chat.")], [text("assistant", "Orders")], parent=99, time=(3, 7))
    assert len(by_libraries([ROOT, agent(parent=99, time=(1, 20)), *loop(2, 1)], [other])) == 2


TEXT_CALLS = {
    'Thought: I must look.\nAction: lookup\nAction Input: {"order": 7}': ("lookup", ORDER),
    "I must look.\nAction: lookup\nAction Input: order 7": ("lookup", "order 7"),
    'Thought: Look.\nAction:\n```json\n{"action": "lookup", "action_input": {"order": 7}}\n```': (
        "lookup",
        ORDER,
    ),
    "Thought 1: Look.\nAction 1: lookup[7]": ("lookup", "7"),
    '<tool_call>{"name": "lookup", "arguments": {"order": 7}}</tool_call>': ("lookup", ORDER),
    "Thought: Look.\n<code>print(lookup(7))</code>": ("code_execution", {"code": "print(lookup(7))"}),
}


@pytest.mark.parametrize("written", TEXT_CALLS)
@pytest.mark.parametrize(
    "returned", ["Observation: shipped", "<tool_response>\nshipped\n</tool_response>", "shipped"]
)
@pytest.mark.parametrize(
    "above", [span(1), agent(None, None), agent()], ids=["no agent", "empty agent", "agent"]
)
def test_a_call_in_text_is_a_call_and_the_user_message_after_it_its_result(written, returned, above):
    asking = text("assistant", written)
    answering = text("assistant", f"Thought: That will do.\nFinal Answer: {ANSWER}")
    spans = above, chat(2, ASKED, [asking]), chat(3, [*ASKED, asking, text("user", returned)], [answering])
    found = summary(*spans, model_calls_as_turns=True)
    assert (found.user_text, found.answer) == (QUESTION, ANSWER)
    assert steps(turn_of(*spans)) == ([TEXT_CALLS[written]], ["shipped"])
    assert "Thought" not in json.dumps(agent_row(turn_of(*spans)))


def test_a_labelled_result_of_a_call_in_an_unknown_form_is_no_new_request():
    asking, returned = (
        text("assistant", "```python\nprint(lookup(7))\n```"),
        "exitcode: 0\nCode output: shipped",
    )
    spans = span(1), chat(2, ASKED, [asking]), chat(3, [*ASKED, asking, text("user", returned)], ANSWERED)
    found = summary(*spans, model_calls_as_turns=True)
    assert (found.user_text, found.answer, turn_of(*spans).passages) == (QUESTION, ANSWER, (returned,))


@pytest.mark.parametrize(
    "answer",
    [
        "Action: call the depot\nOwner: you",
        "Six times seven is 42.\nFinal Answer: 42",
        "Thought: a walk might help.",
        "Code:\n```py\nprint(7)\n```",
        "**Filtered to 3 flights.**",
        "*Omitted for brevity*",
        "[Filtered results]",
        "__Masked singers__",
    ],
)
def test_an_answer_that_only_resembles_a_call_or_a_placeholder_stays_whole(answer):
    found = summary(agent(ASKED, None), chat(2, ASKED, [text("assistant", answer)]))
    assert (found.answer, found.tools) == (answer, ())


@pytest.mark.parametrize("label", ["Output:", "Ergebnis:", "Beobachtung:", "Observation :", "実行結果\uff1a"])
def test_what_an_agent_s_code_printed_is_no_request(label):
    code = text("assistant", "Let me check.\n```python\nprint(status(7))\n```")
    turn = turn_of(agent([*ASKED, code, text("user", f"{label} at the depot")]))
    assert (turn.user_text, turn.passages) == (ASKED[0]["parts"][0]["content"], (f"{label} at the depot",))


def test_a_user_s_own_result_is_a_request():
    asked = "Result: it never came. Refund me."
    assert summary(agent([*ASKED, *ANSWERED, text("user", asked)])).user_text == asked


def test_a_user_s_own_observation_is_a_request():
    asked = "Observation: the box is dented. Can I return it?"
    assert summary(agent([*ASKED, *ANSWERED, text("user", asked)])).user_text == asked


def event(number, name, attributes, **fields):
    return span(number, None, {KIND: "TOOL"} | attributes, parent=1, name=f"tool.lookup.{name}", **fields)


STARTED, ENDED = {"tool.parameters": ORDER}, {"output.value": "shipped"}


@pytest.mark.parametrize(
    ("spans", "count"),
    [
        ([event(2, "start", STARTED), event(3, "success", ENDED), event(4, "finish", {})], 1),
        (
            [
                event(2, "start-1", STARTED),
                event(3, "success-1", ENDED),
                event(4, "start-2", STARTED),
                event(5, "success-2", ENDED),
            ],
            2,
        ),
        ([tool(2, arguments=ORDER, call_id="a"), tool(3, response="shipped", call_id="a")], 1),
        ([tool(2, "lookup", ORDER, "shipped", "a"), tool(3, "lookup", ORDER, "shipped", "a")], 2),
    ],
)
def test_the_events_of_a_call_are_one_call(spans, count):
    turn = turn_of(agent(), *spans)
    assert steps(turn) == ([("lookup", ORDER)] * count, ["shipped"] * count)


def test_a_call_fails_if_one_of_its_events_does():
    found = summary(agent(), event(2, "start", STARTED), event(3, "error", {}, status=FAILED))
    assert (found.tools, found.failed_tools) == (("lookup",), ("lookup",))


def reasons(*listed):
    return {"gen_ai.response.finish_reasons": Structured(list(listed))}


@pytest.mark.parametrize(
    ("spans", "paused"),
    [
        ([agent(attributes=reasons("pause_turn"))], True),
        ([agent(attributes={"gen_ai.response.finish_reasons": ["tool_call", "requires_action"]})], True),
        ([agent(), chat(2, attributes=reasons("PAUSE_TURN"))], True),
        ([agent(attributes=reasons("stop")), chat(2, attributes=reasons("pause_turn"))], True),
        ([agent(), chat(2, attributes=reasons("pause_turn")), chat(3, attributes=reasons("stop"))], False),
        ([agent(attributes=reasons("pause_turn", "stop"))], False),
    ],
)
def test_a_turn_is_paused_if_its_last_finish_reason_says_so(spans, paused):
    assert summary(*spans).hint_code == ("paused" if paused else "")


MCP_ERROR = {"content": [{"type": "text", "text": "No such order"}], "isError": True}


@pytest.mark.parametrize(
    ("response", "failed"),
    [
        (MCP_ERROR, True),
        (json.dumps(MCP_ERROR), True),
        ("meta=None content=[TextContent(type='text', text='No')] structuredContent=None isError=True", True),
        (MCP_ERROR | {"isError": False}, False),
        ({"jobs": [MCP_ERROR]}, False),
    ],
)
def test_mcp_s_error_flag_is_a_tool_error(response, failed):
    for spans in (
        [agent(ASKED, [call(), result(response), *ANSWERED])],
        [agent(), tool(2, "lookup", ORDER, response)],
    ):
        assert (summary(*spans).tool_error, turn_of(*spans).results[0].failed) == (failed, failed)


@pytest.mark.parametrize(
    "output",
    [
        {"content": ANSWER},
        [{"content": ANSWER}],
        [{"parts": ANSWERED[0]["parts"]}],
        {"role": None, "text": ANSWER},
    ],
)
def test_an_output_without_a_role_is_the_assistant_s(output):
    assert summary(agent(ASKED, output), delivering=True).answer == ANSWER


def test_a_call_that_only_the_next_prompt_shows_is_read():
    def llm(number, messages, output=None):
        return span(number, "chat", {"input": messages, "output": output}, parent=1)

    spans = span(1, None, {"turn.number": 1}), llm(2, ASKED), llm(3, [*ASKED, call(), result()], ANSWER)
    assert (summary(*spans).answer, steps(turn_of(*spans))) == (ANSWER, ([("lookup", ORDER)], ["shipped"]))


def test_a_function_s_payload_that_was_moved_to_a_log_record_is_read():
    sides = {"input": ("user", {"question": QUESTION}), "output": ("assistant", {"answer": ANSWER})}
    body = {
        side: {"messages": [{"role": role, "content": json.dumps(payload)}]}
        for side, (role, payload) in sides.items()
    }
    found = summary(span(1, None, {KIND: "AGENT"}), record := log(1, "", body))
    assert (found.user_text, found.answer) == (QUESTION, ANSWER)
    assert may_matter(record.SerializeToString())


def test_claude_code_without_detailed_tracing_has_not_failed():
    asked = span(
        1, None, {"span.type": "interaction", "user_prompt": QUESTION}, name="claude_code.interaction"
    )
    said = span(2, None, {"span.type": "llm_request"}, parent=1, name="claude_code.llm_request")
    assert summary(asked, said).outcome == "no_content"
    assert "ENABLE_BETA_TRACING_DETAILED" in summary(asked, said).hint


OWN = {
    "acme.said": "Where is my order now",
    "acme.reply": "Shipped.",
    "acme.tier": "gold",
    "db.query.text": "select a from b",
}


@pytest.mark.parametrize(
    ("spans", "outcome", "named"),
    [
        ([agent(None, None, OWN)], "no_content", "acme.reply, acme.said"),
        ([agent(None, None), chat(2, events=[("acme", OWN)])], "no_content", "acme.reply, acme.said"),
        ([agent(ASKED, None, OWN)], "no_content", "acme.reply"),
        ([agent(None, ANSWERED, {"acme.prompt.0.text": QUESTION})], "no_content", "acme.prompt.N.text"),
        ([span(1, None, OWN)], "no_agent_span", "acme.reply"),
    ],
)
def test_text_in_unknown_attributes_is_named_and_content_is_not_blamed(spans, outcome, named):
    found = summary(*spans)
    assert (found.outcome, found.hint_detail) == (outcome, named)
    assert named in found.hint
    assert INPUT in found.hint
    assert "turn on" not in found.hint.lower()


def test_an_agent_that_crashed_is_unanswered_whatever_else_it_recorded():
    assert summary(agent(ASKED, None, OWN, status=FAILED)).outcome == "no_response"


@pytest.mark.parametrize(
    ("state", "resource", "outcome"),
    [
        ("ot=th:8, eval_forwarder=replay", {}, "filtered"),
        ("", {"eval_forwarder.replay": "ab"}, "filtered"),
        ("my_eval_forwarder=replay", {}, "eligible"),
    ],
)
def test_a_replay_s_turn_is_no_part_of_production(state, resource, outcome):
    assert summary(span(9, trace_state=state), agent(parent=9), resource=resource).outcome == outcome


def test_the_hint_names_an_unknown_attribute_that_holds_only_two_words():
    assert "acme.in" in summary(agent(None, None, {"acme.in": "pool hours"})).hint

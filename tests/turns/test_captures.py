import json

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.turns.dialects import is_content
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.stored import reopen
from otel_eval_forwarder.turns.summary import Rules
from tests.turns.builders import DEFINITIONS, INPUT, OUTPUT, attributes_of, bundle, parts_of, spans_of
from tests.turns.captures import CAPTURES, VALID

every_capture = pytest.mark.parametrize("capture", CAPTURES.values(), ids=str)
every_valid_capture = pytest.mark.parametrize("capture", VALID, ids=str)


def outcome_as_sent(capture):
    expected = capture.expected
    if not capture.has_content:
        return "no_content"
    if not capture.is_valid:
        return "truncated" if capture.scenario == "truncated" else "no_response"
    in_place = capture.framework == "agentserver" or (
        expected["content_location"].endswith(f"agent_span.attr:{INPUT}")
        and expected["answer_location"].endswith(f"agent_span.attr:{OUTPUT}")
    )
    return "eligible" if in_place else "content_elsewhere"


def drop(items, unwanted):
    for item in list(filter(unwanted, items)):
        items.remove(item)


def test_no_capture_is_overlooked():
    assert len(CAPTURES) == 118 + 6
    assert len({capture.framework for capture in VALID}) == 13 + 1


@every_capture
def test_agent_outcome_and_texts(capture):
    expected, summary = capture.expected, capture.read().summary
    version = {"explicit_id": ":3"}.get(capture.scenario, ":7" * (capture.framework == "agentserver"))

    assert capture.read().finished
    assert summary.agent == (expected["agent_name"] or "travel-app") + version
    assert summary.agent_span_id.hex() == expected["agent_span_id"]
    assert summary.outcome == outcome_as_sent(capture)
    assert bool(summary.hint) == (summary.outcome != "eligible")
    if capture.has_content and capture.scenario != "truncated":
        assert summary.user_text == expected["user_text"]
        assert list(summary.tools) == expected["tool_names"]
        assert summary.tool_error == (capture.scenario == "tool_error")
        assert capture.turn.answer == (expected["final_answer"] or "")


@every_capture
def test_delivery_makes_every_readable_capture_eligible(capture):
    outcome = "eligible" if capture.is_valid else outcome_as_sent(capture)
    assert capture.read(delivering=True).summary.outcome == outcome


@pytest.mark.parametrize(
    ("name", "switch"),
    [
        ("agent-framework/no_content", "ENABLE_SENSITIVE_DATA=true"),
        ("agentserver/no_content", "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"),
        ("autogen/plain", "AutoGen records no messages"),
        ("azure-ai-projects/no_content", "CAPTURE_MESSAGE_CONTENT=true"),
        ("google-adk/no_content", "CAPTURE_MESSAGE_CONTENT=SPAN_AND_EVENT"),
        ("google-adk-legacy/no_content", "ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS"),
        ("langchain-azure-ai/no_content", "enable_content_recording=True"),
        ("openai-agents/no_content", "CAPTURE_MESSAGE_CONTENT=SPAN_ONLY"),
        ("openai-agents-v2/no_content", "CAPTURE_MESSAGE_CONTENT=span_and_event"),
        ("pydantic-ai/no_content", "include_content=True"),
        ("semantic-kernel/no_content", "ENABLE_OTEL_DIAGNOSTICS_SENSITIVE=true"),
        ("strands/no_content", "gen_ai_unredacted_attributes"),
        ("strands-latest/no_content", "gen_ai_unredacted_attributes"),
        ("strands-latest-attrs/no_content", "gen_ai_unredacted_attributes"),
        ("vercel-ai/no_content", "recordInputs"),
    ],
)
def test_the_hint_names_the_frameworks_own_switch(name, switch):
    assert switch in CAPTURES[name].read().summary.hint


@every_valid_capture
def test_the_repaired_agent_span_is_scorable_alone(capture):
    expected = capture.expected
    agent_id = bytes.fromhex(expected["agent_span_id"])
    export = capture.copy
    written = attributes_of(export, agent_id)
    (alone,) = [span for span in spans_of(export) if span.span_id == agent_id]
    summary = read_turns(capture.trace_id, bundle(alone), Rules())[0].summary

    assert (summary.outcome, summary.user_text) == ("eligible", expected["user_text"])
    assert [p["content"].strip() for p in parts_of(written[OUTPUT], "text")] == [expected["final_answer"]]
    calls, results = (parts_of(written[OUTPUT], kind) for kind in ("tool_call", "tool_call_response"))
    assert [call["name"] for call in calls] == expected["tool_names"]
    assert all(isinstance(call["arguments"], dict) for call in calls)
    if str(capture) != "openai-agents-v2/multi_agent":  # It records no result of a handoff.
        assert [result["id"] for result in results] == [call["id"] for call in calls]
    if capture.scenario == "tool":
        assert "Light rain" in json.dumps(results[0]["response"])
    assert not parts_of(written[INPUT], "tool_call")
    assert written["gen_ai.agent.id"] in (summary.agent, expected["agent_id"], "travel-app")


@every_capture
def test_repair_touches_nothing_but_agent_spans_attributes_and_unprotected_prompts(capture):
    trace = capture.trace
    export = capture.copy
    assert len(spans_of(export)) == capture.expected["span_count"]
    for group in export.resource_spans:
        for scope in group.scope_spans:
            for copy in scope.spans:
                sent = trace.spans[copy.span_id]
                original = type(copy).FromString(sent.item)
                if capture.is_valid and sent.invokes_agent:
                    del original.attributes[:], copy.attributes[:]
                drop(original.events, lambda event, sent=sent: is_content(event.name, sent))
                for holder in (original, *original.events):
                    drop(holder.attributes, lambda attribute, sent=sent: is_content(attribute.key, sent))
                assert copy == original
                assert group.resource == type(group.resource).FromString(sent.group.resource)
                assert scope.scope == type(scope.scope).FromString(sent.scope.scope)


@pytest.mark.parametrize(
    "capture",
    [
        c
        for c in VALID
        if c.scenario == "tool"
        and c.framework not in ("azure-ai-projects", "openai-agents-v2", "strands", "strands-latest")
    ],
    ids=str,
)
def test_tool_definitions_are_written_flat(capture):
    written = attributes_of(capture.copy, capture.read().summary.agent_span_id)
    (definition,) = json.loads(written[DEFINITIONS])
    assert (definition["type"], definition["name"]) == ("function", capture.expected["tool_names"][0])
    assert "city" in definition["parameters"]["properties"]


@pytest.mark.parametrize(
    "capture",
    [c for c in VALID if c.scenario == "multi_turn" and c.framework != "azure-ai-projects"],
    ids=str,
)
def test_a_follow_up_is_delivered_with_its_history(capture):
    turn = capture.turn
    assert [(m.role, m.text) for m in turn.history] == [
        ("user", capture.expected["earlier_user_text"]),
        ("assistant", "The old town and the harbour museum."),
    ]
    instructions = "You are a concise travel assistant."
    if capture.framework == "openai-agents-v2":  # It records none, and none may be invented.
        assert instructions.encode() not in capture.bundle(Signal.TRACES)
        assert turn.instructions == ""
    else:
        assert turn.instructions.startswith(instructions)


@pytest.mark.parametrize("name", ["google-adk/event_only", "openai-agents/event_only"])
def test_log_records_are_joined_whichever_comes_first(name):
    capture = CAPTURES[name]
    spans, logs = capture.bundle(Signal.TRACES), capture.bundle(Signal.LOGS)
    summaries = [
        read_turns(capture.trace_id, b, Rules())[0].summary for b in (spans + logs, logs + spans + logs)
    ]
    assert summaries[0] == summaries[1]
    assert summaries[0].user_text == capture.expected["user_text"]
    assert read_turns(capture.trace_id, spans, Rules())[0].summary.outcome == "no_content"


@pytest.mark.parametrize("name", ["agent-framework/tool", "google-adk-legacy/tool", "semantic-kernel/tool"])
def test_one_log_record_for_each_message_is_enough(name):
    capture = CAPTURES[name]
    spans = spans_of(capture.copy)
    for span in spans:
        kept = [a for a in span.attributes if a.key in ("gen_ai.operation.name", "gen_ai.agent.name")]
        del span.attributes[:]
        span.attributes.extend(kept)
    turn = reopen(capture.trace_id, bundle(*spans) + capture.bundle(Signal.LOGS), model_calls=False).turn()
    assert (turn.user_text, turn.answer) == (capture.expected["user_text"], capture.expected["final_answer"])
    assert [message.role for message in turn.response] == ["assistant", "tool", "assistant"]
    assert list(turn.tools) == capture.expected["tool_names"]


@pytest.mark.parametrize("capture", [c for c in VALID if len(c.read().turn_spans.agents) > 1], ids=str)
def test_a_handoff_or_tool_loop_is_not_complete_before_its_last_agent(capture):
    trace, agents = capture.trace, capture.read().turn_spans.agents
    between = agents[-1].view.start
    ended = [Span.FromString(span.item) for span in trace.spans.values() if span.view.end <= between]
    assert agents[0].id in {span.span_id for span in ended}
    assert not read_turns(capture.trace_id, bundle(*ended), Rules())[0].finished

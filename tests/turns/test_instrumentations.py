"""Every recording of another instrumentation is read as what really happened."""

import json
import random

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_eval_forwarder.model.outcomes import Hint
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.turns.dialects import may_matter
from otel_eval_forwarder.turns.dialects.conventions import OTHER
from otel_eval_forwarder.turns.messages import ToolResult
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.repair import judged_copy
from otel_eval_forwarder.turns.summary import Rules
from tests.turns.builders import DEFINITIONS, INPUT, OUTPUT, bundle, spans_of
from tests.turns.instrumentations import RECORDINGS

# What a library left out of its export.
NO_SPAN = {"litellm/no_content"}
NO_QUESTION = {"openai-agents-openinference/llm_error", "openlit/llm_error"}
NO_NAME = {"llamaindex-openinference/no_content", "smolagents-openinference/llm_error"}
NO_HISTORY = {"llamaindex-openinference/multi_turn"}
NO_RESULT = {"openlit/responses_api"}
NO_DEFINITIONS = ("openai-otel-v2", "openlit/responses_api", "haystack")

ALL = [recording for name, recording in RECORDINGS.items() if name not in NO_SPAN]
SPOKEN = [r for r in ALL if r.scenario != "no_content" and str(r) not in NO_QUESTION]
ANSWERED = [r for r in SPOKEN if r.expected["final_answer"]]
SWITCHES = {
    "openinference": "OPENINFERENCE_HIDE_INPUTS",
    "openllmetry": "TRACELOOP_TRACE_CONTENT",
    "langsmith": "LANGSMITH_HIDE_INPUTS",
    "langfuse": "LANGFUSE_OBSERVE_DECORATOR_IO_CAPTURE_ENABLED",
    "litellm": "turn_off_message_logging",
    "mastra": "hideInput",
    "otel-v2-latest": "CAPTURE_MESSAGE_CONTENT=SPAN_ONLY",
    "otel-v2": "CAPTURE_MESSAGE_CONTENT=true",
    "openlit": "capture_message_content",
    "vercel": "recordInputs",
}


def each(recordings, *scenarios):
    chosen = [r for r in recordings if not scenarios or r.scenario in scenarios]
    return pytest.mark.parametrize("recording", chosen, ids=str)


def results_of(turn):
    return [part for message in turn.response for part in message.parts if type(part) is ToolResult]


def test_no_recording_is_overlooked():
    assert (len({r.framework for r in RECORDINGS.values()}), len(RECORDINGS)) == (24, 145)


@each(ALL)
def test_agent_session_and_user(recording):
    summary, expected = recording.summary, recording.expected
    name = None if str(recording) in NO_NAME else expected["agent_name"]
    assert summary.agent == (name or "travel-app")
    assert summary.conversation_id == (expected["session_id"] or "")
    assert summary.user_id == ("traveller" if recording.framework.startswith(("agno", "mastra")) else "")


@each(SPOKEN)
def test_request_answer_and_tools(recording):
    summary, expected = recording.summary, recording.expected
    assert summary.outcome == ("eligible" if expected["final_answer"] else "no_response")
    assert (summary.user_text, summary.answer) == (expected["user_text"], expected["final_answer"] or "")
    assert list(summary.tools) == expected["tool_names"]
    assert summary.tool_error == (recording.scenario == "tool_error")
    assert bool(summary.error) == (recording.scenario == "llm_error")
    assert (summary.hint_code == Hint.PAUSED) == (recording.scenario == "paused")


@each(ANSWERED, "tool", "streaming", "parallel_tools", "custom_graph", "responses_api", "chat_completions")
def test_calls_and_results_have_no_envelope(recording):
    turn = recording.turn
    assert all(call.arguments.keys() == {"city"} for call in turn.calls)
    wanted = [(call.id, f"Light rain, 14 C in {call.arguments['city']}") for call in turn.calls]
    assert wanted
    assert [(r.id, r.response) for r in results_of(turn)] == ([] if str(recording) in NO_RESULT else wanted)


@each(ANSWERED, "tool_error")
def test_a_tools_error_is_in_its_result(recording):
    (result,) = results_of(recording.turn)
    assert result.failed
    assert "No such city" in f"{result.response} {result.error}"


@each(
    [r for r in ANSWERED if not str(r).startswith(NO_DEFINITIONS)],
    "tool",
    "responses_api",
    "chat_completions",
)
def test_definitions_and_instructions(recording):
    (definition,) = recording.turn.definitions
    assert definition["name"] == "get_weather"
    assert definition["description"].endswith("Get the current weather for a city.")
    if recording.framework != "mastra":  # It records no schema.
        assert definition["parameters"]["properties"].keys() == {"city"}
    if not recording.framework.startswith("smolagents"):  # Its prompt is its own.
        assert "You are a concise travel assistant." in recording.turn.instructions


@each([r for r in ANSWERED if str(r) not in NO_HISTORY], "multi_turn")
def test_history(recording):
    assert [(message.role, message.text) for message in recording.turn.history] == [
        ("user", recording.expected["earlier_user_text"]),
        ("assistant", "The old town and the harbour museum."),
    ]


@each(ALL, "no_content")
def test_the_hint_names_the_librarys_own_switch(recording):
    summary = recording.summary
    assert summary.outcome == "no_content"
    assert next(switch for name, switch in SWITCHES.items() if name in recording.framework) in summary.hint


@each(ANSWERED)
def test_the_judged_copy_has_one_agent_span_with_the_whole_turn(recording):
    copy = judged_copy(recording.trace_id, recording.whole, Rules(model_calls_as_turns=True))
    (agent,) = [
        s for s in spans_of(copy) if any(a.value.string_value == "invoke_agent" for a in s.attributes)
    ]
    alone, expected = read_turns(recording.trace_id, bundle(agent), Rules())[0].summary, recording.expected
    assert (alone.user_text, alone.answer) == (expected["user_text"], expected["final_answer"])
    assert (list(alone.tools), alone.needs_copy) == (expected["tool_names"], False)
    # Application Insights protects only the conventions' own attributes.
    protected = (INPUT, OUTPUT, DEFINITIONS, "gen_ai.system_instructions", "gen_ai.tool.call.")
    others = [a for span in spans_of(copy) for a in span.attributes if not a.key.startswith(protected)]
    said = (expected["user_text"], expected["final_answer"], "Light rain, 14 C")
    assert [a.key for a in others if any(text in a.value.string_value for text in said)] == []


@each(ALL)
def test_the_cheap_test_misses_no_span_that_matters(recording):
    spans = recording.trace.spans.values()
    assert all(may_matter(span.item) for span in spans if span.kind is not OTHER)
    assert any(span.kind is not OTHER for span in spans)


@each([r for r in ANSWERED if r.expected.get("agent_span_name") == "POST /chat"], "plain")
def test_model_calls_alone_are_a_turn_only_if_asked_for(recording):
    summary = recording.read(delivering=True).summary
    assert summary.outcome == "no_agent_span"
    assert "MODEL_CALLS_AS_TURNS" in summary.hint


ODD_VALUES = [None, 7, True, "", "x", [], {}, [[]], [None], [{}], {"role": 1}, {"type": []}, "{", "[{'a"]


def spoiled(value, rng):
    """The value with one of its branches replaced."""
    if value and isinstance(value, dict | list) and rng.random() < 0.8:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = spoiled(value[key], rng)
        return value
    return json.loads(json.dumps(rng.choice(ODD_VALUES)))


@each(ALL, "tool")
def test_spoiled_attributes_raise_nothing(recording):
    rng, rules = random.Random(str(recording)), Rules(delivering=True, model_calls_as_turns=True)
    for _ in range(15):
        export = ExportTraceServiceRequest.FromString(recording.export(Signal.TRACES))
        values = [a.value for span in spans_of(export) for a in span.attributes]
        for value in rng.sample(values, len(values) // 5):
            is_json = value.string_value.startswith(('{"', '[{"'))
            value.string_value = json.dumps(spoiled(json.loads(value.string_value) if is_json else None, rng))
        whole = export.SerializeToString()  # An export is a bundle.
        assert read_turns(recording.trace_id, whole, rules)
        assert spans_of(judged_copy(recording.trace_id, whole, rules))

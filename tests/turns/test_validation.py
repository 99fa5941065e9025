import json

import pytest

from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.summary import Rules
from otel_eval_forwarder.turns.values import MAX_CONTENT
from tests.turns.builders import (
    ANSWER,
    ANSWERED,
    ASKED,
    DEFINITIONS,
    FAILED,
    QUESTION,
    TRACE_ID,
    Structured,
    agent,
    bundle,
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

PICTURE = {"type": "uri", "modality": "image", "uri": "https://example.com/parcel.png"}


def test_a_trace_without_an_agent_span_goes_by_its_service():
    found = summary(span(1), chat(2, ASKED, ANSWERED))
    assert (found.outcome, found.agent, found.ended_at) == ("no_agent_span", "shop", 3)


@pytest.mark.parametrize(
    ("name", "attributes", "key"),
    [
        ("support", {"gen_ai.agent.version": "2", "gen_ai.agent.id": "x"}, "support:2"),
        ("support", {"gen_ai.agent.version": 2}, "support:2"),
        ("support:2", {"gen_ai.agent.version": "2"}, "support:2"),
        ("support", {"gen_ai.agent.id": "support:2"}, "support:2"),
        ("support", {"gen_ai.agent.id": "urn:agents:2"}, "support"),
        ("support", {"gen_ai.agent.id": "support:8161c2ee-b734-4646-8713-cc8e36f9e555"}, "support"),
        (" ", {"gen_ai.agent.id": "weather-v1"}, "weather-v1"),
        (None, {}, "shop"),
        (None, {"gen_ai.agent.id": "8161c2ee-b734-4646-8713-cc8e36f9e555"}, "shop"),
        ("8161C2EEB73446468713CC8E36F9E555", {}, "shop"),
        ("support-8161c2ee-b734-4646-8713-cc8e36f9e555", {"gen_ai.agent.version": "2"}, "support:2"),
        ("support_8161c2ee", {}, "support"),
        ("support (1790000000123)", {}, "support"),
        ("support 2026-12-01T10:00:00Z", {}, "support"),
        ("support/01JF8Z3K5QW7XN2M9RT4VB6YCD", {}, "support"),
        ("V1StGXR8Z5jdHi6BmyT3x", {}, "shop"),
        *(
            (name, {}, name)
            for name in ("gpt4o-2", "support-20261201", "Tier2SupportAgentV3", "defaced-faceade")
        ),
        ("a\0b\n\x1b[2J", {}, "a\ufffdb\ufffd\ufffd[2J"),
    ],
)
def test_the_agent_key(name, attributes, key):
    assert summary(agent(name=name, attributes=attributes)).agent == key


def test_key_attributes_come_from_the_span_or_its_resource():
    found = summary(
        agent(attributes={"tier": 1}), resource={"env": "prod"}, key_attributes=("env", "x", "tier")
    )
    assert found.agent == "support [env=prod] [tier=1]"


def test_long_keys_are_bounded_and_stay_apart():
    keys = {summary(agent(name="n" * 5000 + end)).agent for end in "ab"}
    assert [len(key) for key in keys] == [200, 200]


@pytest.mark.parametrize(
    ("rules", "setting"),
    [
        ({"deny_agents": ("support",)}, "DENY_AGENTS"),
        ({"deny_agents": ("sup*:?",)}, "DENY_AGENTS"),
        ({"deny_agents": ("support:2 [env=prod]",)}, "DENY_AGENTS"),
        ({"deny_agents": ("support:3", "supp")}, None),
        ({"allow_agents": ("billing",)}, "ALLOW_AGENTS"),
        ({"allow_agents": ("billing", "support")}, None),
        ({"allow_agents": ("support",), "deny_agents": ("*:2",)}, "DENY_AGENTS"),
        ({"exclude_attributes": (("url.path", "/health*"),)}, "EXCLUDE_ATTRIBUTES"),
        ({"exclude_attributes": (("env", "prod"),)}, "EXCLUDE_ATTRIBUTES"),
        ({"exclude_attributes": (("synthetic", "true"),)}, "EXCLUDE_ATTRIBUTES"),
        ({"exclude_attributes": (("absent", "*"), ("url.path", "/chat"))}, None),
    ],
)
def test_filters(rules, setting):
    root = span(2, attributes={"url.path": "/healthz", "synthetic": True})
    versioned = agent(attributes={"gen_ai.agent.version": "2"}, parent=2)
    found = summary(root, versioned, resource={"env": "prod"}, key_attributes=("env",), **rules)
    assert found.outcome == ("filtered" if setting else "eligible")
    assert found.hint == (f"EVAL_FORWARDER_{setting} excludes it." if setting else "")


def test_the_user_text_is_the_users_last_own_message():
    inputs = [text("system", "Be brief."), text("user", "Hi"), text("assistant", "Hello"), *ASKED]
    found = summary(agent([*inputs, call(), result(role="user")]))
    assert (found.user_text, found.earlier_text, found.tools) == (QUESTION, "Hi\nHello", ("lookup",))


@pytest.mark.parametrize(
    "inputs",
    [
        [{"role": "user", "parts": [PICTURE, *ASKED[0]["parts"], {"type": "never_heard_of"}]}],
        [*ASKED, {"role": "user", "parts": [PICTURE]}],
        [
            *ASKED,
            text("assistant", "?"),
            text("user", "Validation feedback:\nno\n\nFix the errors and try again."),
        ],
    ],
)
def test_attachments_and_generated_messages_are_not_the_user_text(inputs):
    assert summary(agent(inputs)).user_text == QUESTION


@pytest.mark.parametrize(
    "inputs",
    [
        *(None, "", "[]", "null", "[REDACTED]", "<redacted>"),
        *([text("user", c)] for c in ("", " \n", None, "[redacted]", "<elided>", "[Scrubbed due to 'auth']")),
        [text("user", "Earlier"), text("assistant", "Yes"), text("user", "[REDACTED]")],
        [text("user", "Earlier"), text("assistant", "Yes"), {"role": "user", "parts": [PICTURE]}],
        [text("system", "Be brief.")],
        [result()],
    ],
)
def test_no_readable_user_text_is_no_content(inputs):
    assert summary(agent(inputs)).outcome == "no_content"


@pytest.mark.parametrize(
    "junk", ["asdfgh", "***", "redacted", "Why is it [REDACTED]?", "{", "[1, 2", "😀", "\0"]
)
def test_junk_is_valid(junk):
    assert summary(agent([text("user", junk)])).outcome == "eligible"


@pytest.mark.parametrize(
    "outputs",
    [
        *(None, "[]", [text("assistant", " ")], [call()]),
        [{"role": "assistant", "parts": [{"type": "reasoning", "content": "Hm."}]}],
    ],
)
def test_a_turn_without_an_answer_is_no_response(outputs):
    found = summary(agent([text("user", "Hi"), text("assistant", "Hello"), *ASKED], outputs))
    assert (found.outcome, found.user_text) == ("no_response", QUESTION)


def test_words_before_a_tool_call_and_a_crash_are_no_answer():
    outputs = [text("assistant", "Let me check."), call()]
    assert summary(agent(ASKED, outputs, status=FAILED)).outcome == "no_response"
    assert summary(agent(ASKED, None, status=FAILED), chat(2, ASKED, ANSWERED)).outcome == "no_response"


def test_a_redacted_answer_is_not_held_against_the_agent():
    assert summary(agent(ASKED, [text("assistant", "[REDACTED]")])).outcome == "no_content"


@pytest.mark.parametrize("part", [PICTURE, {"type": "refusal", "refusal": "I can't help with that."}])
def test_a_picture_or_a_refusal_is_an_answer(part):
    assert summary(agent(ASKED, [{"role": "assistant", "parts": [part]}])).outcome == "eligible"


@pytest.mark.parametrize("side", ["inputs", "outputs"])
@pytest.mark.parametrize(
    "value",
    [
        *(42, '{"a": 1}', "[1]", "[null]", "[[]]", "[{}]"),
        *("[{'role': 'user'}]", '[{"role": 5, "parts": []}]', '[{"role": "user", "parts": "words"}]'),
        "[" * 100_000 + "]" * 100_000,
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_no_list_of_messages_is_a_broken_session(side, value):
    assert summary(agent(**{side: value}), delivering=True).outcome == "broken_session"


@pytest.mark.parametrize(
    "value", [ASKED[0], {"messages": ASKED}, json.dumps(json.dumps(ASKED)), Structured(ASKED[0])]
)
def test_messages_outside_an_array_need_delivery(value):
    assert summary(agent(value), delivering=True).outcome == "eligible"
    found = summary(agent(value))
    assert (found.outcome, found.user_text) == ("broken_session", QUESTION)
    assert "EVAL_FORWARDER_DELIVER" in found.hint


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_json_cut_at_any_point_is_truncated(side, ensure_ascii):
    arguments = {"n": -1.5e-7, "yes": True, "no": None}
    whole = json.dumps([text("user", 'Ça "va"\n😀'), call(arguments=arguments)], ensure_ascii=ensure_ascii)
    outcomes = {summary(agent(**{side: whole[:length]})).outcome for length in range(1, len(whole))}
    assert outcomes == {"truncated"}


@pytest.mark.parametrize("mark", ["...", "…", "...[truncated]"])
def test_a_cut_that_leaves_a_mark_is_truncated(mark):
    assert {summary(agent(json.dumps(ASKED)[:n] + mark)).outcome for n in (17, 60)} == {"truncated"}


def test_cut_tool_definitions_are_truncated():
    assert summary(agent(attributes={DEFINITIONS: '[{"name": "look'})).outcome == "truncated"


def test_a_cut_on_a_child_span_matters_only_if_it_is_the_source():
    cut = chat(2, json.dumps(ASKED)[:50], json.dumps([call()])[:60])
    assert summary(agent(), cut).outcome == "eligible"
    assert summary(agent(None, None), cut).outcome == "truncated"


def test_plain_text_is_truncated_if_json_beside_it_was_cut_to_the_same_length():
    def strands(limit):
        events = [("gen_ai.user.message", {"content": "Hi"}), ("gen_ai.choice", {"message": "x" * 200})]
        blocks = json.dumps([{"text": "x" * 900}])[:limit]
        return summary(
            agent(None, None, events=events), chat(2, events=[("gen_ai.choice", {"message": blocks})])
        )

    assert (strands(200).outcome, strands(300).outcome) == ("truncated", "content_elsewhere")


@pytest.mark.parametrize("character", ["x", "語"])
def test_the_size_limit_counts_characters(character):
    room = MAX_CONTENT - len(json.dumps([text("user", "")]))
    outcomes = [summary(agent([text("user", character * n)])).outcome for n in (room, room + 1)]
    assert outcomes == ["eligible", "too_large"]


@pytest.mark.parametrize(
    "spans",
    [
        [agent(ASKED, [call(), result("x" * 3_000_000), *ANSWERED])],
        [agent(Structured([text("user", '"' * 140_000)]))],
    ],
)
def test_what_application_insights_would_cut_is_too_large(spans):
    assert summary(*spans).outcome == "too_large"
    assert summary(*spans, delivering=True).outcome == "eligible"


def test_the_size_of_a_child_span_refuses_nothing():
    assert summary(agent(), tool(2, response="x" * 3_000_000)).outcome == "eligible"


@pytest.mark.parametrize("spans", [[agent(None, None)], []])
def test_a_trace_past_its_limits_names_them(spans):
    found = read_turns(TRACE_ID, bundle(*spans) + Bundle(overflowed=True).SerializeToString(), Rules())[
        0
    ].summary
    assert found.outcome == "too_large"
    assert "EVAL_FORWARDER_MAX_TRACE_SPANS or EVAL_FORWARDER_MAX_TRACE_BYTES" in found.hint


@pytest.mark.parametrize("bad", [call(None), call(""), call(" "), call(7), call(arguments='{"order": ')])
def test_a_malformed_call_spoils_only_its_own_turn(bad):
    malformed = "malformed_tool_call"
    assert summary(agent(ASKED, [bad, result(), *ANSWERED])).outcome == malformed
    assert summary(agent([*ASKED, bad, result()])).outcome == malformed
    assert summary(agent(), chat(2, ASKED, [bad])).outcome == malformed
    assert summary(agent([text("user", "Hi"), bad, result(), *ASKED])).outcome == "eligible"


@pytest.mark.parametrize(
    "steps",
    [
        [call(), result(), call(), result()],
        [call(), result(""), call(call_id="c2"), result(None, "c2")],
        [call(call_id=None), call(call_id=None)],
        [call(arguments=" "), call(arguments="[REDACTED]")],
    ],
)
def test_reused_ids_empty_results_and_missing_arguments_are_valid(steps):
    found = summary(agent(ASKED, [*steps, *ANSWERED]))
    assert (found.outcome, found.tools) == ("eligible", ("lookup", "lookup"))


def test_a_failed_tool_that_the_agent_answers_is_valid():
    found = summary(agent(), chat(2), tool(3, status=FAILED), chat(4))
    assert (found.outcome, found.tools, found.tool_error, found.steps) == ("eligible", ("lookup",), True, 3)


@pytest.mark.parametrize(("inputs", "outputs"), [(None, None), (ASKED, None), ("[]", ANSWERED)])
def test_content_that_foundry_cannot_see_needs_delivery(inputs, outputs):
    spans = agent(inputs, outputs), chat(2, ASKED, ANSWERED)
    assert summary(*spans).outcome == "content_elsewhere"
    assert summary(*spans, delivering=True).outcome == "eligible"


def test_an_answer_that_repeats_an_earlier_one_is_still_the_answer():
    turn = turn_of(agent([*ASKED, *ANSWERED, *ASKED], [*ANSWERED, *ANSWERED]))
    assert [message.text for message in turn.response] == [ANSWER]


def test_an_output_that_holds_the_whole_conversation_gives_only_this_turn():
    history = [text("user", "Hi"), call(None), text("assistant", "Hello"), *ASKED]
    assert [m.text for m in turn_of(agent(history, [*history, *ANSWERED])).response] == [ANSWER]


def test_an_earlier_answer_that_is_echoed_does_not_answer_this_turn():
    inputs = [*ASKED, *ANSWERED, text("user", "And the other one?")]
    assert summary(agent(inputs, [*ANSWERED, call()])).outcome == "no_response"
    found = summary(agent(inputs, [*ANSWERED, call()]), chat(2, inputs, [text("assistant", "Soon.")]))
    assert found.outcome == "content_elsewhere"


def test_log_records_without_spans_are_not_blamed_on_instrumentation():
    found = summary(log(1, "gen_ai.user.message", {"content": QUESTION}))
    assert found.outcome == "no_agent_span"
    assert "Only its log records" in found.hint

"""What a turn is counted under: its labels, its tokens and its weight."""

import pytest

from otel_eval_forwarder.model.outcomes import Hint, Outcome
from otel_eval_forwarder.turns.hints import hint_text
from tests.turns.builders import ANSWERED, ASKED, FAILED, agent, call, chat, result, span, summary, text, tool
from tests.turns.captures import CAPTURES
from tests.turns.instrumentations import RECORDINGS


def usage(given, made, model="small"):
    counts = {"gen_ai.usage.input_tokens": given, "gen_ai.usage.output_tokens": made}
    return counts | {"gen_ai.request.model": model}


def test_a_turn_has_its_version_last_model_environment_and_each_tool_once():
    calls = [call("b", call_id="1"), call("a", call_id="2"), call("b", call_id="3")]
    found = summary(
        agent(outputs=[*calls, *ANSWERED]),
        chat(2, attributes=usage(1, 1, "router")),
        chat(3, attributes=usage(1, 1, "large")),
        resource={"service.version": "7", "deployment.environment.name": "test"},
    )
    assert found.labels == (
        ("environment", "test"),
        ("model", "large"),
        ("tool", "a"),
        ("tool", "b"),
        ("version", "7"),
    )
    assert found.service == "shop"


def test_the_agents_version_comes_before_the_services():
    found = summary(agent(attributes={"gen_ai.agent.version": "2"}), resource={"service.version": "7"})
    assert found.labels == (("version", "2"),)


def test_a_named_attribute_is_found_on_any_span_or_the_resource_and_is_bounded():
    found = summary(
        span(9, attributes={"customer.tier": "gold", "note": "x" * 9000}),
        agent(parent=9),
        resource={"region": "north", "customer.tier": "none"},
        label_attributes=("customer.tier", "region", "note", "absent"),
    )
    labels = dict(found.labels)
    assert len(labels.pop("note")) == 200
    assert labels == {"customer.tier": "gold", "region": "north"}


def test_tokens_count_each_call_once_and_those_inside_tools():
    found = summary(
        agent(attributes=usage(9000, 9000)),
        chat(2, attributes=usage(10, 1)),
        chat(3, attributes=usage(10, 1), parent=2),
        tool(4),
        chat(5, attributes=usage("100", 20.0), parent=4),
    )
    assert (found.input_tokens, found.output_tokens) == (110, 21)


@pytest.mark.parametrize(("sent", "read"), [(5, 5), (-5, 0), ("many", 0), (float("nan"), 0), (2**62, 0)])
def test_without_model_calls_the_agent_span_has_the_tokens(sent, read):
    assert summary(agent(attributes=usage(sent, 1))).input_tokens == read


@pytest.mark.parametrize(
    "name",
    [
        "vercel-ai-5",
        "langfuse",
        "mlflow",
        "litellm",
        "openai-openinference",
        "langgraph-langsmith",
    ],
)
def test_each_dialect_has_its_model_and_tokens(name):
    found = (CAPTURES | RECORDINGS)[f"{name}/plain"].read(model_calls_as_turns=True).summary
    assert (found.input_tokens, found.output_tokens) == (42, 12)
    assert dict(found.labels)["model"].startswith("gpt-")


@pytest.mark.parametrize(
    ("state", "attributes", "weight"),
    [
        ("", {}, 1),
        ("ot=th:0", {}, 1),
        ("ot=th:8", {}, 2),
        ("vendor=1, ot=rv:0123456789abcd;th:c", {}, 4),
        ("ot=th:e6666666666666", {}, 10),
        ("ot=th:ffffffffffffff", {}, 1e6),
        ("not=th:8,ot=th:xyz", {}, 1),
        ("", {"_MS.sampleRate": 12.5}, 8),
        ("", {"_MS.sampleRate": "20"}, 5),
        ("", {"microsoft.sample_rate": 50}, 2),
        ("", {"_MS.sampleRate": 0}, 1),
        ("", {"_MS.sampleRate": 100.0}, 1),
        ("ot=th:8", {"_MS.sampleRate": 50.0}, 4),
    ],
)
def test_a_sampled_turn_stands_for_those_that_were_dropped(state, attributes, weight):
    assert summary(agent(attributes=attributes, trace_state=state)).weight == pytest.approx(weight)
    root = span(9, attributes=attributes, trace_state=state)
    assert summary(root, agent(parent=9)).weight == pytest.approx(weight)


def test_the_failed_tools_are_named():
    failed = result(call_id="2")
    failed["parts"][0]["is_error"] = True
    outputs = [call("a", call_id="1"), call("b", call_id="2"), failed, call("c", call_id="3"), *ANSWERED]
    found = summary(agent(outputs=outputs), tool(2, "a", status=FAILED), tool(3, "c"))
    assert (found.tool_error, found.failed_tools) == (True, ("a", "b"))


def test_the_earlier_requests_are_the_users_alone():
    history = [text("user", "One"), text("assistant", "Two"), text("user", "Three"), *ANSWERED]
    assert summary(agent([*history, *ASKED])).earlier_requests == "One\nThree"


@pytest.mark.parametrize("code", Hint)
def test_every_hint_has_words(code):
    words = hint_text(Outcome.NO_RESPONSE, code.value, "{detail}")
    assert words
    assert (words == Outcome.NO_RESPONSE.hint) == (code is Hint.NONE)

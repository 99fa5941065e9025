"""One recorded turn of each further pairing of a library and an instrumentation."""

import pytest

from otel_eval_forwarder.turns.judged import judgeable
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.repair import judged_copy
from otel_eval_forwarder.turns.stored import reopen
from otel_eval_forwarder.turns.summary import Rules
from otel_eval_forwarder.turns.values import leniently
from tests.turns import captures
from tests.turns.builders import INPUT, OUTPUT, TRACE_ID, spans_of

RULES = Rules(delivering=True, model_calls_as_turns=True)
SCENARIOS = {
    "plain": ("Which month is best for a walking holiday in Ghent?", [], "May is mild and dry."),
    "tool": ("Do I need an umbrella in Ghent?", ["Ghent"], "Yes, light rain is expected."),
    "parallel": ("Is it drier in Ghent or in Bruges?", ["Ghent", "Bruges"], "It rains in both."),
}
UNNAMED = ("anthropic", "bedrock", "gemini", "dspy-react", "lcel")
every_recording = pytest.mark.parametrize(
    "path", sorted(captures.FOLDER.with_name("siblings").glob("*.pb")), ids=lambda path: path.stem
)


@every_recording
def test_agent_request_and_answer(path):
    question, _, answer = SCENARIOS[path.suffixes[0][1:]]
    (found,) = (turn.summary for turn in read_turns(TRACE_ID, path.read_bytes(), RULES))
    name = "TripPlanner" if path.name.startswith("dspy") else "trip_planner"
    assert found.agent == ("travel-app" if path.name.startswith(UNNAMED) else name)
    assert (found.outcome, found.user_text, found.answer) == ("eligible", question, answer)


@every_recording
def test_each_call_has_its_own_result(path):
    turn = judgeable(reopen(TRACE_ID, path.read_bytes(), model_calls=True).turn())
    results = {result.id: leniently(result.response) for result in turn.results}
    is_gemini = path.name.startswith(("gemini", "google"))  # Its API takes only objects.
    assert [
        (call.name, call.arguments, results[call.id]["result"] if is_gemini else results[call.id])
        for call in turn.calls
    ] == [
        ("get_weather", {"city": city}, f"Light rain, 14 C in {city}")
        for city in SCENARIOS[path.suffixes[0][1:]][1]
    ]
    assert {definition["name"] for definition in turn.definitions} <= {"get_weather"}


@every_recording
def test_the_judged_copy_has_prompts_only_where_they_are_protected(path):
    question, _, answer = SCENARIOS[path.suffixes[0][1:]]
    spans = spans_of(judged_copy(TRACE_ID, path.read_bytes(), RULES))
    holders = {
        attribute.key
        for span in spans
        for attribute in span.attributes
        if question in attribute.value.string_value or answer in attribute.value.string_value
    }
    assert holders == {INPUT, OUTPUT}

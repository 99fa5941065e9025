"""Traces that Foundry reads as the application sent them, so that one turn can be several items."""

import json
import time
from contextlib import closing

import pytest

from otel_eval_forwarder.appinsights.ingestion import Deliverer
from otel_eval_forwarder.settings import load_settings
from tests.support.traffic import agent_span, request, trace_id

CALL = {"type": "tool_call", "id": "c1", "name": "rate", "arguments": {"to": "EUR"}}
RESULT = [{"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "0.9"}]}]
WHOLE = {}
CALLING = {"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [CALL]}])}
ANSWERING = {"gen_ai.input.messages": json.dumps(RESULT)}


@pytest.fixture
def judge(command, foundry, insights):
    """Evaluates one trace that has an agent span for each set of attributes."""

    def run(evaluator, *spans):
        made = (
            agent_span(0, attributes=attributes, span_id=bytes([n] * 8), end=time.time() - 600)
            for n, attributes in enumerate(spans, 1)
        )
        with closing(Deliverer(load_settings(), None)) as deliverer:
            deliverer.deliver(request(made))
        return command("evaluate", "traces", trace_id(0).hex(), "--evaluators", evaluator, "--json")

    return run


def test_steps_that_are_no_whole_turn_do_not_change_its_verdict(judge, foundry):
    foundry.flaw = lambda request, answer: "" if answer else "It says nothing."
    assert judge("coherence", WHOLE, CALLING, ANSWERING).rows[0]["verdict"] == "pass"


def test_a_turn_that_no_span_holds_whole_gets_no_verdict_but_the_fix(judge):
    ran = judge("coherence", CALLING, ANSWERING)
    assert ran.rows[0]["verdict"] == "errored"
    assert "DELIVER=chosen" in ran.err


@pytest.mark.parametrize(
    ("definitions", "verdict"),
    [([], "skipped"), ([{"name": "rate"}], "errored"), ([{"name": "rate", "parameters": {}}], "pass")],
)
def test_a_tool_evaluator_needs_whole_definitions_and_skips_without_any(judge, definitions, verdict):
    ran = judge("tool_call_accuracy", CALLING | {"gen_ai.tool.definitions": json.dumps(definitions)})
    assert ran.rows[0]["verdict"] == verdict

import json
from operator import attrgetter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_eval_forwarder.judging.foundry.replies import read_item, read_run, verdicts
from otel_eval_forwarder.ledger.judgements import CriteriaSet, Usage
from otel_eval_forwarder.model.criteria import Criteria

PASS, FAIL = {"passed": True, "score": 5}, {"passed": False, "score": 2}
SKIPPED, ERRORED = {"status": "skipped"}, {"status": "errored"}


CALL = [{"role": "assistant", "parts": [{"type": "text", "content": "Wait."}, {"type": "tool_call"}]}]
NO_REQUEST = {"passed": False, "sample": {"error": {"message": "(UserError) Query list cannot be empty."}}}
NO_TOOLS = {"status": "error", "reason": "Tool definitions input is required but not provided."}

CRITERIA = CriteriaSet(
    "traces", "eval", {"violence": Criteria(evaluator="violence", judge="traces", lower_is_better=True)}
)


def item(result, response="An answer.", name="coherence", **more):
    source = {"trace_id": "t", "response": response, **more}
    return read_item({"datasource_item": source, "results": [{"name": name, **result}]})


def combined(*items):
    (judgement,) = verdicts(items, CRITERIA, attrgetter("trace_id"))["t"]
    return judgement


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        ({"passed": True, "sample": {"error": {}}}, "pass"),
        ({"passed": True, "sample": {"error": {"code": None, "message": ""}}}, "pass"),
        ({"label": "Passed"}, "pass"),
        ({"label": "failed", "status": None}, "fail"),
        ({"passed": False, "sample": {"error": {"code": "FAILED_EXECUTION"}}}, "errored"),
        ({"passed": False, "status": "error"}, "errored"),
        ({"passed": True, "label": "not_applicable"}, "skipped"),
        ({"passed": False, "label": "skipped"}, "skipped"),
        ({"status": "completed", "score": None}, "errored"),
        ({"score": 5}, "errored"),
        (NO_TOOLS, "skipped"),
        ({**FAIL, "reason": "No tool calls found, though one was needed."}, "fail"),
    ],
)
def test_an_error_comes_first_then_a_skip_and_no_verdict_is_no_pass(result, verdict):
    assert item(result).judgements[0].verdict == verdict


@pytest.mark.parametrize(
    ("items", "verdict"),
    [
        ([item(PASS), item(FAIL), item(ERRORED)], "fail"),
        ([item(PASS), item(ERRORED)], "errored"),
        ([item(SKIPPED), item(PASS)], "pass"),
        ([item(FAIL, ""), item(FAIL, []), item(FAIL, "[]"), item(PASS)], "pass"),
        ([item(FAIL, "")], "fail"),
        ([item(PASS), item(NO_REQUEST)], "pass"),
        ([item(PASS), item(FAIL, query=[{"role": "system"}])], "pass"),
        ([item(FAIL, CALL), item(FAIL, json.dumps(CALL)), item(PASS, "[1] is the source.")], "pass"),
        ([item(FAIL, CALL), item(NO_REQUEST)], "errored"),
        ([item(FAIL, CALL)], "fail"),
        ([item(FAIL, CALL, "tool_selection"), item(NO_REQUEST, name="tool_selection")], "fail"),
    ],
)
def test_a_trace_fails_if_any_item_with_a_response_does(items, verdict):
    assert combined(*items).verdict == verdict


@pytest.mark.parametrize(("name", "worst"), [("coherence", 1), ("violence", 3)])
def test_a_trace_keeps_its_worst_score(name, worst):
    assert combined(*(item({"passed": True, "score": n}, name=name) for n in (2, 1, 3))).score == worst


def test_a_run_sums_its_models_tokens_and_keeps_only_a_web_link():
    usage = [{"total_tokens": 100}, {"prompt_tokens": 20, "completion_tokens": 3}]
    run = read_run({"status": "Cancelled", "per_model_usage": usage, "report_url": "file:///report"})
    assert (run.final, run.usage.tokens, run.report_url) == (True, 123, "")


@pytest.mark.parametrize(
    "rows",
    [
        {"a": 1, "b": 2, "azure_ai_evaluation": 3},
        {"a": 1, "azure_ai_evaluation": 3},
        {"a": 1, "b": 2, "azure_ai_evaluation": 0},
        {"azure_ai_evaluation": 3},
    ],
)
def test_the_row_that_repeats_the_total_is_not_added_to_it(rows):
    usage = [{"model_name": k, "prompt_tokens": 90 * n, "completion_tokens": 10 * n} for k, n in rows.items()]
    assert read_run({"per_model_usage": usage}).usage == Usage(270, 30)


KEYS = ["status", "error", "message", "sample", "results", "datasource_item", "score", "passed", "name"]
KEYS += ["per_model_usage", "total_tokens", "result_counts", "total", "metadata"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["", "a\0", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=5))
def test_a_reply_of_any_shape_gives_values_that_can_be_stored(reply):
    run, found = read_run(reply), read_item(reply)
    assert 0 <= run.usage.tokens < 2**63
    texts = [run.error, found.error, *(each.evaluator + each.reason for each in found.judgements)]
    assert b"\0" not in "".join(texts).encode()


def test_a_composite_evaluator_s_verdict_is_its_overall_result():
    results = [
        {"name": "output_quality", "metric": "fluency", "passed": False, "score": 2},
        {"name": "output_quality", "metric": "output_quality", "passed": False, "score": 0},
    ]
    (only,) = read_item({"results": results}).judgements
    assert (only.evaluator, only.verdict, only.score) == ("output_quality", "fail", 0)

"""Inputs of the kinds that users of similar tools have reported."""

import json
from pathlib import Path

import pytest

from otel_eval_forwarder.appinsights.connection import CONTENT_COLUMNS
from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.json_encoding import to_protobuf
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.repair import judged_copy
from otel_eval_forwarder.turns.row_formats import agent_row, evaluation_row
from otel_eval_forwarder.turns.stored import reopen
from otel_eval_forwarder.turns.summary import Rules
from tests.turns.builders import TRACE_ID, judged_span, spans_of, summary

FOLDER = Path(__file__).parents[1] / "fixtures" / "cases"
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))
RULES = Rules(delivering=True, model_calls_as_turns=True)
VALID = [name for name, case in EXPECTED.items() if case["outcome"] == "valid"]


def exports_of(name):
    """A case's binary exports by signal. Its file has one of spans, and perhaps one of log records."""
    text, exports = (FOLDER / name).read_text(encoding="utf-8").strip(), {Signal.LOGS: b""}
    while text:
        export, end = json.JSONDecoder().raw_decode(text)
        signal = Signal.LOGS if "resourceLogs" in export else Signal.TRACES
        exports[signal], text = to_protobuf(signal, text[:end].encode(), Rejections()), text[end:].strip()
    return exports


def sent(name):
    groups = {signal: Bundle.FromString(export).spans for signal, export in exports_of(name).items()}
    return Bundle(spans=groups[Signal.TRACES], logs=groups[Signal.LOGS]).SerializeToString()


def read(name):
    (only,) = read_turns(TRACE_ID, sent(name), RULES)
    return only.summary


@pytest.mark.parametrize("name", EXPECTED)
def test_the_reading(name):
    expected, found = EXPECTED[name], read(name)
    assert (found.outcome, found.agent) == (
        expected["outcome"].replace("valid", "eligible"),
        expected["agent"],
    )
    assert found.user_text == expected["user_text"]
    assert found.answer == expected.get("answer", found.answer)
    assert list(found.tools) == expected.get("tools", list(found.tools))


@pytest.mark.parametrize("name", VALID)
def test_each_judge_gets_the_request_an_answer_and_the_evidence(name):
    expected, copy = EXPECTED[name], judged_copy(TRACE_ID, sent(name), RULES)
    alone, row = summary(judged_span(copy)), agent_row(reopen(TRACE_ID, sent(name), model_calls=True).turn())
    assert (alone.outcome, alone.agent) == ("eligible", expected["agent"])
    assert alone.user_text == row["query_text"] == expected["user_text"]
    assert alone.answer == row["response_text"] == row["response"][-1]["content"][-1]["text"].strip()
    assert len(json.dumps(row)) < 5000
    delivered = " ".join(attribute.value.string_value for attribute in judged_span(copy).attributes)
    for words in expected.get("judge_sees", []):
        assert words in delivered
        assert words in json.dumps([row["query"], row["response"]])
    assert expected.get("passage", "") in row["context"]
    assert expected.get("passage", "") in json.dumps(row["query"])
    assert not [words for words in expected.get("judge_lacks", []) if words in delivered + json.dumps(row)]


@pytest.mark.parametrize("name", VALID)
def test_no_attribute_that_application_insights_leaves_unprotected_keeps_what_was_said(name):
    copy = judged_copy(TRACE_ID, sent(name), RULES)
    said = [
        read(name).user_text,
        read(name).answer,
        *EXPECTED[name].get("judge_sees", []),
        EXPECTED[name].get("passage"),
    ]
    holders = [holder for span in spans_of(copy) for holder in (span, *span.events)]
    unprotected = str([a for holder in holders for a in holder.attributes if a.key not in CONTENT_COLUMNS])
    assert [words for words in said if words and words in unprotected] == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("answer-is-tool-call.json", "41.2"),
        ("answer-is-tool-call-b.json", "Parcel 55120 is at the north depot"),
    ],
)
def test_a_tool_gives_the_answer(name, words):
    assert words in read(name).answer


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("content-ref.json", "not fetched"),
        ("no-user-message.json", "a judge needs one"),
        ("pause-read-as-answer.json", "paused"),
    ],
)
def test_the_hint_names_the_cause(name, words):
    assert words in read(name).hint


def test_a_server_side_call_is_among_the_tool_calls():
    row = evaluation_row(reopen(TRACE_ID, sent("server-tool-call.json"), model_calls=False).turn())
    assert [(made["name"], made["arguments"]) for made in row["tool_calls"]] == [("search_docs", {"q": "x"})]

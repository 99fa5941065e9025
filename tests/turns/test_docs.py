"""The pages on frameworks and outcomes say what the code and the captures do."""

import json
import re
from pathlib import Path

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.turns.dialects.conventions import AGENT
from otel_eval_forwarder.turns.hints import hint_text
from otel_eval_forwarder.turns.messages import calls_in
from tests.turns import instrumentations
from tests.turns.builders import ANSWER, QUESTION, spans_of, summary
from tests.turns.captures import CAPTURES, FOLDER
from tests.turns.instrumentations import RECORDINGS

DOCS = Path(__file__).parents[2] / "docs"
FRAMEWORKS_PAGE = (DOCS / "frameworks.md").read_text(encoding="utf-8")


def tables(page):
    found = re.findall(r"^\|---.*\n((?:\|.*\n)+)", page.replace("`", ""), re.MULTILINE)
    return [[[cell.strip() for cell in row.split("|")[1:-1]] for row in rows.splitlines()] for rows in found]


def in_full(cell):
    cell = re.sub(r"\bCAPTURE\b", "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", cell)
    return re.sub(r"\bOPT_IN\b", "OTEL_SEMCONV_STABILITY_OPT_IN", cell)


_, CAPTURED, RECORDED, _ = tables((FOLDER.parent / "README.md").read_text(encoding="utf-8"))
LISTED = {name: rest for name, *rest in tables(FRAMEWORKS_PAGE)[0]}
ROWS = {folder: list(map(in_full, [name, version, *LISTED[name]])) for name, version, folder in CAPTURED}
OTHER_ROWS = {row[-1]: row[:-1] for row in RECORDED}
every_row = pytest.mark.parametrize("framework", ROWS)


def agent_spans(capture):
    return [span for span in capture.trace.spans.values() if span.kind is AGENT]


def switch_of(framework):
    spans = agent_spans(CAPTURES[f"{framework}/plain"])
    return hint_text(Outcome.NO_CONTENT, *min(spans, key=lambda span: span.view.start).content_hint())


def test_the_outcomes_are_the_closed_list():
    listed = tables((DOCS / "outcomes.md").read_text(encoding="utf-8"))[0]
    assert listed == [[outcome, outcome.meaning, outcome.hint] for outcome in Outcome]


def test_every_captured_framework_has_a_row():
    assert set(ROWS) == {capture.framework for capture in CAPTURES.values()}
    assert set(OTHER_ROWS) == {recording.framework for recording in RECORDINGS.values()}


@every_row
def test_a_row_has_the_version_and_variables_that_were_captured(framework):
    name, version, content, _ = ROWS[framework]
    recorded = json.loads((FOLDER / framework / "expected.json").read_text(encoding="utf-8"))
    assert version in recorded["packages"].values()
    for variable, value in recorded["scenarios"]["plain"]["env"].items():
        assert f"{variable}={value}" in name + content or variable.startswith("FOUNDRY_AGENT_")


@every_row
def test_the_rows_of_a_framework_name_every_setting_of_its_hint(framework):
    hint = switch_of(framework)
    said = " ".join(" ".join(row) for other, row in ROWS.items() if switch_of(other) == hint)
    assert [setting for setting in re.findall(r"\w+=\w*|record[A-Z]\w+", hint) if setting not in said] == []


@every_row
def test_a_row_says_whether_delivery_is_needed(framework):
    capture = CAPTURES[f"{framework}/tool"]
    sent = [side for span in agent_spans(capture) for side in (span.inputs(), span.outputs())]
    calls = [call for messages, in_place in sent if in_place for call in calls_in(messages)]
    needs = {
        "eligible": "no" if calls else "for tool calls",
        "content_elsewhere": "yes",
        "no_content": "no content",
    }
    assert ROWS[framework][-1] == needs[capture.read().summary.outcome]


@pytest.mark.parametrize("framework", OTHER_ROWS)
def test_a_row_of_another_instrumentation_says_what_was_recorded(framework):
    _, library, version, named_after, _ = OTHER_ROWS[framework]
    recorded = json.loads((instrumentations.FOLDER / framework / "expected.json").read_text(encoding="utf-8"))
    recording = RECORDINGS[f"{framework}/plain"]
    assert version in recorded["packages"].values()
    assert library.split()[0] in str(tables(FRAMEWORKS_PAGE)[1])
    assert recording.summary.needs_copy
    assert (named_after == "Model calls only") == (recording.read().summary.outcome == "no_agent_span")


def test_the_example_of_an_agent_span_is_eligible(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace.get_tracer", provider.get_tracer)
    example = {}
    exec(re.search(r"```python\n(.*?)```", FRAMEWORKS_PAGE, re.DOTALL)[1], example)
    example["traced"](lambda _: ANSWER, QUESTION)
    found = summary(*spans_of(encode_spans(exporter.get_finished_spans())))
    assert (found.agent, found.outcome, found.user_text) == ("support", "eligible", QUESTION)

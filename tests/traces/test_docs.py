"""The pages on frameworks and outcomes say what the code and the captures do."""

import json
import re
from pathlib import Path

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_eval_forwarder.traces.conversation import calls_in
from otel_eval_forwarder.traces.dialects import conventions
from otel_eval_forwarder.traces.frameworks import SWITCHES, content_switch
from otel_eval_forwarder.traces.outcomes import Outcome
from otel_eval_forwarder.traces.summary import Rules
from otel_eval_forwarder.traces.validation import read
from tests.traces.builders import ANSWER, QUESTION, spans_of, summary
from tests.traces.captures import CAPTURES, FOLDER

DOCS = Path(__file__).parents[2] / "docs"
FRAMEWORKS_PAGE = (DOCS / "frameworks.md").read_text(encoding="utf-8")


def first_table(page):
    rows = re.search(r"^\|---.*\n((?:\|.*\n)+)", page, re.MULTILINE)[1].replace("`", "")
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows.splitlines()]


ROWS = {row[-1]: row[:-1] for row in first_table(FRAMEWORKS_PAGE)}
every_row = pytest.mark.parametrize("framework", ROWS)


def switch_of(framework):
    return content_switch(CAPTURES[f"{framework}/plain"].trace.agents[0])


def test_the_outcomes_are_the_closed_list():
    listed = first_table((DOCS / "outcomes.md").read_text(encoding="utf-8"))
    assert listed == [[outcome, outcome.meaning, outcome.hint] for outcome in Outcome]


def test_every_captured_framework_and_every_switch_has_a_row():
    assert set(ROWS) == {capture.framework for capture in CAPTURES.values()}
    assert set(map(switch_of, ROWS)) == set(SWITCHES.values())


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
    trace = CAPTURES[f"{framework}/tool"].trace
    calls = [call for span in trace.agents for call in calls_in(conventions.inputs(span))]
    calls += [call for span in trace.agents for call in calls_in(conventions.outputs(span))]
    needs = {
        "eligible": "no" if calls else "for tool calls",
        "content_elsewhere": "yes",
        "no_content": "no content",
    }
    assert ROWS[framework][-1] == needs[read(trace, Rules()).outcome]


def test_the_example_of_an_agent_span_is_eligible(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace.get_tracer", provider.get_tracer)
    example = {}
    exec(re.search(r"```python\n(.*?)```", FRAMEWORKS_PAGE, re.DOTALL)[1], example)
    example["traced"](lambda _: ANSWER, QUESTION)
    found = summary(*spans_of(encode_spans(exporter.get_finished_spans())))
    assert (found.agent, found.outcome, found.user_text) == ("support", "eligible", QUESTION)

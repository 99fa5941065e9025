"""Scores while the user waits."""

import json
import time
from contextlib import closing

import pytest

from otel_eval_forwarder.app.judging import open_command
from otel_eval_forwarder.demo.standins import JUDGE_MODEL
from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.judging.judge import Subject
from otel_eval_forwarder.ledger import spending, tables
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.spending import spent_on
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.settings import Settings
from tests.standins.model import MODEL, ModelStandIn
from tests.support.traffic import agent_span, export, trace_id

TOOL_USE = {
    "gen_ai.output.messages": json.dumps(
        [
            {
                "role": "assistant",
                "parts": [{"type": "tool_call", "id": "c", "name": "find", "arguments": {}}],
            },
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": "Sent."}]},
            {"role": "assistant", "parts": [{"type": "text", "content": "It was sent."}]},
        ]
    ),
    "gen_ai.tool.definitions": json.dumps([{"type": "function", "name": "find", "parameters": {}}]),
}


def subject(number, agent, **options):
    id_, packed = trace_id(number).hex(), pack(export([agent_span(number, agent, **options)]))
    return Subject(id_, agent, lambda: packed, id_)


CASES = [subject(1, "support"), subject(2, "support", attributes=TOOL_USE), subject(3, "sales")]


@pytest.fixture
def model():
    with ModelStandIn() as stand_in:
        yield stand_in


@pytest.fixture
def settings(request, model, foundry, tmp_path):
    return Settings(
        judge=getattr(request, "param", "local"),
        judge_url=model.url,
        judge_model=MODEL,
        foundry_endpoint=foundry.endpoint,
        foundry_model=JUDGE_MODEL,
        evaluators="coherence,tool_call_accuracy",
        poll_seconds=0.05,
        judge_concurrency=1,
        state_dir=tmp_path / "state",
    )


def spent(settings):
    with closing(Ledger(settings)) as ledger, ledger.read() as db:
        return spent_on(db, time.time())


def verdicts(judged):
    return [[score.verdict for _, score in judged[each.id]] for each in CASES]


@pytest.mark.parametrize("settings", ["local", "inline", "traces"], indirect=True)
def test_each_turn_is_scored_and_counts_in_the_day_s_figures(settings, model, foundry):
    model.inject(429, retry_after=0)
    foundry.inject("create_run", 504, applied=True)
    steps = []
    with open_command(settings, lambda line: None) as judging:
        judged = judging.judge(CASES, steps.append)
    assert verdicts(judged) == [["pass", "skipped"], ["pass", "pass"], ["pass", "skipped"]]
    assert (len(model.judged), len(foundry.runs)) == ((4, 0) if settings.judge == "local" else (0, 2))
    assert sum(steps) == spent(settings).manual == 3
    assert spent(settings).tokens == judging.usage.tokens > 0


@pytest.mark.parametrize("settings", ["inline"], indirect=True)
def test_a_run_that_one_evaluator_fails_is_made_again_without_it(settings, foundry):
    foundry.run_error = "The evaluator 'builtin.tool_call_accuracy' is invalid."
    foundry.on_run_created = lambda _: setattr(foundry, "run_error", None)
    with open_command(settings, print) as judging:
        judged = judging.judge(CASES[:2])
    assert [[score.verdict for _, score in scores] for scores in judged.values()] == [["pass", "errored"]] * 2
    assert foundry.billed().total() == spent(settings).manual == 2


def test_the_most_that_it_can_spend_is_known_beforehand(settings, model):
    with open_command(settings, lambda line: None) as judging:
        calls, usage = judging.ceiling(CASES)
        assert model.requests == []
        judging.judge(CASES)
    most = sum(
        each.body["max_tokens"] + sum(len(message["content"].encode()) for message in each.body["messages"])
        for each in model.billed
    )
    assert (calls, most <= usage.tokens < 1.2 * most) == (4, True)


def test_scores_that_were_paid_for_outlive_a_failure(settings, model):
    model.on_request = lambda request: setattr(model, "outage", 401)
    with pytest.raises(ForwarderError, match="JUDGE_API_KEY"), open_command(settings, print) as judging:
        windows = judging.judge(CASES), judging.judge(CASES)
    assert [len(judged) for judged in windows] == [1, 0]
    assert (spent(settings).manual, spent(settings).tokens) == (1, judging.usage.tokens)


def test_it_leaves_no_job_and_no_text_in_the_ledger(settings, model):
    stored = []
    with open_command(settings, print) as judging:
        model.on_request = lambda _: stored.extend(rows(judging.ledger, tables.calls))
        judged = judging.judge(CASES)
        assert not any(rows(judging.ledger, table) for table in (tables.jobs, tables.calls, tables.scores))
    assert all(score.reason for scores in judged.values() for _, score in scores)
    assert {call.reason for call in stored} == {""}


def rows(ledger, table):
    with ledger.read() as db:
        return db.execute(table.select()).all()


def test_a_pause_stops_it(settings, model):
    with closing(Ledger(settings)) as ledger, ledger.write() as db:
        spending.pause(db, "audit", time.time())
    with pytest.raises(ForwarderError, match="paused"), open_command(settings, print) as judging:
        judging.judge(CASES)
    assert (model.requests, spent(settings).manual) == ([], 0)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"judge": "traces", "foundry_endpoint": None}, "JUDGE=local"),
        ({"judge": "inline", "foundry_endpoint": None}, "FOUNDRY_PROJECT_ENDPOINT"),
        ({"judge_url": None}, "JUDGE_URL"),
        ({"dry_run": True}, "DRY_RUN"),
    ],
)
def test_a_judge_that_cannot_answer_now_names_the_fix(settings, given, words):
    with pytest.raises(UsageError, match=words), open_command(settings.model_copy(update=given), print):
        pass

"""Scores while the user waits."""

import time
from contextlib import closing

import pytest

from otel_eval_forwarder.demo.standins import JUDGE_MODEL
from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.judging.now import judge_now
from otel_eval_forwarder.ledger import spending
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.spending import spent_on
from tests.local.jobs import case, tool_case
from tests.standins.foundry import FoundryStandIn

CASES = {"support": [case(1), tool_case(2)], "sales": [case(3)]}


@pytest.fixture
def foundry(monkeypatch):
    with FoundryStandIn() as stand_in:
        for name, value in stand_in.environment().items():
            monkeypatch.setenv(name, value)
        yield stand_in


@pytest.fixture
def settings(request, settings_with, foundry):
    return settings_with(
        judge=getattr(request, "param", "local"),
        foundry_endpoint=foundry.endpoint,
        foundry_model=JUDGE_MODEL,
        evaluators="coherence,tool_call_accuracy",
        poll_seconds=0.05,
        judge_concurrency=1,
    )


def spent(settings):
    with closing(Ledger(settings)) as ledger, ledger.read() as db:
        return spent_on(db, time.time())


def verdicts(judged):
    return [[score.verdict for score in judged[each.turn_id]] for some in CASES.values() for each in some]


@pytest.mark.parametrize("settings", ["local", "inline"], indirect=True)
def test_each_turn_is_scored_and_counts_in_the_day_s_figures(settings, model, foundry):
    model.inject(429, retry_after=0)
    foundry.inject("create_run", 504, applied=True)
    steps = []
    with judge_now(settings, lambda line: None) as judging:
        judged = judging.judge(CASES, steps.append)
    assert verdicts(judged) == [["pass", "skipped"], ["pass", "pass"], ["pass", "skipped"]]
    assert (len(model.billed), len(foundry.runs)) == {"local": (4, 0), "inline": (0, 2)}[settings.judge]
    assert sum(steps) == spent(settings).manual == 3
    assert spent(settings).tokens == judging.usage.tokens > 0


@pytest.mark.parametrize("settings", ["inline"], indirect=True)
def test_a_run_that_one_evaluator_fails_is_made_again_without_it(settings, foundry):
    foundry.run_error = "The evaluator 'builtin.tool_call_accuracy' is invalid."
    foundry.on_run_created = lambda _: setattr(foundry, "run_error", None)
    with judge_now(settings, print) as judging:
        judged = judging.judge({"support": CASES["support"]})
    assert [[score.verdict for score in scores] for scores in judged.values()] == [["pass", "errored"]] * 2
    assert foundry.billed().total() == spent(settings).manual == 2


def test_the_most_that_it_can_spend_is_known_beforehand(settings, model):
    with judge_now(settings, lambda line: None) as judging:
        calls, usage = judging.ceiling(CASES)
        assert model.requests == []
        judging.judge(CASES)
    most = sum(
        each.body["max_tokens"] + sum(len(message["content"].encode()) for message in each.body["messages"])
        for each in model.billed
    )
    assert (calls, usage.tokens) == (4, most)


def test_scores_that_were_paid_for_outlive_a_failure(settings, model):
    model.on_request = lambda request: setattr(model, "outage", 401)
    with pytest.raises(ForwarderError, match="JUDGE_API_KEY"), judge_now(settings, print) as judging:
        windows = judging.judge(CASES), judging.judge(CASES)
    assert [len(judged) for judged in windows] == [1, 0]
    assert (spent(settings).manual, spent(settings).tokens) == (1, judging.usage.tokens)


def test_a_pause_stops_it(settings, model):
    with closing(Ledger(settings)) as ledger, ledger.write() as db:
        spending.pause(db, "audit", time.time())
    with pytest.raises(ForwarderError, match="paused"), judge_now(settings, print) as judging:
        judging.judge(CASES)
    assert (model.requests, spent(settings).manual) == ([], 0)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"judge": "traces"}, "JUDGE=local"),
        ({"judge": "inline"}, "FOUNDRY_PROJECT_ENDPOINT"),
        ({"judge_url": None}, "JUDGE_URL"),
        ({"dry_run": True}, "DRY_RUN"),
    ],
)
def test_a_judge_that_cannot_answer_now_names_the_fix(settings_with, given, words):
    with pytest.raises(UsageError, match=words), judge_now(settings_with(**given), print):
        pass

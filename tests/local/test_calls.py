"""Each call is bought once, whatever the model's server does."""

import threading
from dataclasses import replace

import pytest

from otel_eval_forwarder.judging.judge import Cause, JudgeError
from tests.local.jobs import case, until
from tests.support.environment import free_port

CASES = [case(number) for number in range(6)]


def verdicts(report):
    return sorted(score.verdict for scores in report.ending.judged.values() for score in scores)


def test_calls_run_a_few_at_a_time_and_polls_do_not_wait_for_them(runner, model):
    release = threading.Event()
    model.on_request = lambda request: release.wait()
    judge = runner(judge_concurrency=3)
    job = judge.job(CASES)
    until(lambda: not judge.judge.poll(job, job.key).ending and len(model.billed) == 3)
    release.set()
    assert verdicts(judge.finish(job)) == ["pass"] * 6
    assert (model.most_at_once, len(model.billed)) == (3, 6)


def test_retry_after_holds_every_call_and_every_new_run(runner, model, time):
    model.inject(429, retry_after=500)
    judge = runner(judge_concurrency=1)
    job = judge.job(CASES)
    assert judge.until_failure(job).retry_after == 500
    time.advance(499)
    assert (judge.until_failure(job).cause, len(model.requests)) == (Cause.THROTTLED, 1)
    with pytest.raises(JudgeError):
        judge.job(CASES)
    assert verdicts(judge.finish(job)) == ["pass"] * 6
    assert len(model.billed) == 6


@pytest.mark.parametrize(
    ("status", "message", "words"),
    [
        (401, "", "JUDGE_API_KEY"),
        (404, "", "JUDGE_MODEL"),
        (307, "", "JUDGE_URL"),
        (503, "Loading model", "busy"),
        (429, "insufficient_quota", "no credit"),
        (400, "Unsupported parameter: 'max_tokens'", "JUDGE_REASONING"),
    ],
)
def test_a_refusal_that_any_turn_would_get_loses_none(runner, model, status, message, words):
    model.inject(status, message=message, retry_after="Thu, 01 Jan 2026 00:00:00 GMT", times=7)
    judge = runner()
    job = judge.job(CASES)
    assert words in str(judge.until_failure(job))
    assert verdicts(judge.finish(job)) == ["pass"] * 6
    assert len(model.billed) == 6


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"status": None}, "cut off"),
        ({"status": 504}, "HTTP 504"),
        ({"status": 200}, "not a chat completion"),
        ({"status": 400, "message": "It exceeds the available context size"}, "does not fit"),
    ],
)
def test_a_call_that_may_have_been_billed_is_errored_and_not_repeated(runner, model, fault, words):
    model.inject(**fault, applied=True)
    judge = runner()
    report = judge.finish(judge.job(CASES))
    assert verdicts(report) == ["errored"] + ["pass"] * 5
    assert len(model.billed) == 6
    assert words in "".join(report.ending.advice.values())


def test_a_call_that_hangs_is_given_up(runner, model):
    model.inject(200, delay=60, applied=True)
    (score,) = runner(judge_timeout_seconds=0.1).scores(CASES[0])
    assert (score.verdict, "JUDGE_TIMEOUT_SECONDS" in score.reason) == ("errored", True)


def test_an_outage_behind_a_gateway_costs_only_the_calls_that_met_it(runner, model, time):
    model.outage = 502
    judge = runner(judge_concurrency=1)
    job = judge.job(CASES)
    for _ in range(4):
        time.advance(judge.until_failure(job).retry_after + 0.001)
    model.outage = None
    assert verdicts(judge.finish(job)) == ["errored"] + ["pass"] * 5


def test_turns_are_handed_back_if_the_model_never_comes_up(runner):
    judge = runner(judge_url=f"http://127.0.0.1:{free_port()}/v1", run_timeout_seconds=10)
    ending = judge.finish(judge.job(CASES)).ending
    assert (ending.judged, ending.rest) == ({}, "waiting")
    assert "Cannot connect" in ending.note


def test_a_turn_that_was_erased_meanwhile_is_not_sent(runner, model):
    judge = runner()
    ending = judge.finish(judge.job([CASES[0], replace(CASES[1], content=lambda: None)])).ending
    assert (list(ending.judged), len(model.requests)) == ([CASES[0].id], 1)
    assert "removed" in ending.note


def test_a_call_that_another_process_began_is_not_made(runner, model):
    judge = runner()
    job = judge.job(CASES[:2])
    job.journal.begin(CASES[0].id, "coherence", 60)
    until(lambda: not judge.judge.poll(job, job.key).ending and any(job.journal.read().values()))
    assert (judge.judge.poll(job, job.key).ending, len(model.billed)) == (None, 1)

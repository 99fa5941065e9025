"""Each call is bought once, whatever the model's server does."""

import re
import threading
from collections import Counter
from dataclasses import replace

import pytest

from otel_eval_forwarder.judging.judge import Cause, JudgeError
from otel_eval_forwarder.judging.local.calls import Concurrency
from otel_eval_forwarder.ledger import spending
from otel_eval_forwarder.ledger.judgements import Usage
from otel_eval_forwarder.settings import Settings
from tests.local.jobs import case, tool_case, until
from tests.standins.model import WEB_PAGE
from tests.support.environment import free_port

CASES = [case(number) for number in range(6)]


def verdicts(report):
    return sorted(score.verdict for scores in report.ending.judged.values() for score in scores)


def limits(seconds_for, calls=100, **settings):
    """The limit under which each call runs, given a call's time with so many running."""
    concurrency, seen = Concurrency(Settings(**settings)), []
    for _ in range(calls):
        seen.append(concurrency.limit)
        concurrency.answered(seconds_for(concurrency.limit), concurrency.limit)
    return Counter(seen)


def test_calls_widen_only_while_that_helps():
    assert limits(lambda running: 5) == {1: 3, 2: 3, 4: 94}
    assert limits(lambda running: 5, judge_concurrency=3) == {1: 3, 2: 3, 3: 94}
    assert limits(lambda running: 5 * running) == {1: 91, 2: 9}
    assert limits(lambda running: 5 * max(1, running / 2), judge_concurrency=16) == {1: 3, 2: 88, 4: 9}


def test_calls_never_widen_so_far_that_a_queue_would_time_them_out():
    assert limits(lambda running: 50 * running) == {1: 100}


def test_calls_start_one_at_a_time_and_polls_do_not_wait_for_them(runner, model):
    together = threading.Barrier(2)
    model.on_request = lambda request: len(model.billed) in (4, 5) and together.wait()
    model.slots, judge = threading.Semaphore(2), runner()
    job = judge.job(CASES)
    with model.slots, model.slots:
        until(lambda: not judge.judge.poll(job, job.key).ending and model.billed)
        assert len(model.billed) == 1
    assert verdicts(judge.finish(job)) == ["pass"] * 6
    assert (model.most_at_once, len(model.billed)) == (2, 6)


def test_retry_after_holds_every_call_and_every_new_run(runner, model, time):
    model.inject(429, retry_after=50)
    judge = runner()
    job = judge.job(CASES)
    judge.until_failure(job)
    time.advance(49)
    assert (judge.until_failure(job).cause, len(model.requests)) == (Cause.THROTTLED, 1)
    with pytest.raises(JudgeError):
        judge.job(CASES)
    assert verdicts(judge.finish(job)) == ["pass"] * 6
    assert len(model.judged) == 6


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "credit"),
        (401, "JUDGE_API_KEY"),
        (404, "JUDGE_MODEL"),
        (307, "JUDGE_URL"),
        (429, "quota"),
        (500, "server fails"),
        (502, "server fails"),
        (503, "busy"),
        (WEB_PAGE, "web page"),
    ],
)
def test_while_the_judge_is_at_fault_turns_wait_and_nothing_is_charged(runner, model, time, status, words):
    model.outage, judge = status, runner()
    job = judge.job(CASES)
    judge.wait(job, 120)
    assert words in str(judge.until_failure(job))
    with pytest.raises(JudgeError, match=words):
        judge.job(CASES)
    assert (job.journal.read(), judge.tests_spent) == ({}, 0)
    assert [request.is_test for request in model.requests].count(False) == 1
    assert len(model.requests) < 25
    model.outage, model.formats, mended = None, ["json_schema"], time.now
    report = judge.finish(job)
    assert time.now - mended < 31
    assert (verdicts(report), len(model.judged)) == (["pass"] * 6, 6)
    assert report.usage.tokens + judge.tests_spent == model.tokens


def test_no_test_call_is_made_during_a_pause(runner, model, time):
    model.outage, judge = 401, runner()
    judge.wait(job := judge.job(CASES), 5)
    with judge.ledger.write() as db:
        spending.pause(db, "", time.now)
    made = len(model.requests)
    judge.wait(job, 100)
    assert len(model.requests) == made


@pytest.mark.parametrize(
    ("fault", "words", "usage"),
    [
        ({"status": None}, "cut off", None),
        ({"status": 504}, "HTTP 504", None),
        ({"status": 500}, "failed on this turn", None),
        ({"status": 200}, "failed on this turn", None),
        ({"status": 400}, "refuses this turn", Usage()),
    ],
)
def test_a_turn_s_own_failure_is_errored_and_not_repeated(runner, model, fault, words, usage):
    model.inject(**fault, applied=True, when=lambda body: len(model.requests) == 2)
    judge = runner()
    report = judge.finish(judge.job(CASES))
    assert (verdicts(report), len(model.judged)) == (["errored"] + ["pass"] * 5, 6)
    assert words in report.ending.advice[CASES[1].id]
    assert report.ending.judged[CASES[1].id][0].usage == usage


def test_a_call_that_hangs_is_given_up(runner, model):
    model.inject(200, delay=60, applied=True)
    (score,) = runner(judge_timeout_seconds=0.1).scores(CASES[0])
    assert (score.verdict, "JUDGE_TIMEOUT_SECONDS" in score.reason) == ("errored", True)


def test_a_gateway_that_times_out_costs_only_the_call_that_met_it(runner, model):
    model.outage, judge = 504, runner()
    judge.wait(job := judge.job(CASES), 60)
    model.outage = None
    assert verdicts(judge.finish(job)) == ["errored"] + ["pass"] * 5


def test_a_model_that_gives_no_verdicts_is_seldom_paid_and_spoils_three_turns(runner, model):
    model.reply, judge = lambda prompt: "Nice answer!", runner()
    judge.wait(job := judge.job(CASES), 1800)
    assert "no verdict" in str(judge.until_failure(job))
    assert len(model.billed) < 20
    model.reply = model.verdict
    assert verdicts(judge.finish(job)) == ["errored"] * 3 + ["pass"] * 3


def test_a_turn_that_is_too_large_for_the_rate_limit_holds_up_no_other(runner, model, time):
    model.tokens_a_minute, judge, began = 5000, runner(), time.now
    job = judge.job([large := case(9, text="parcel " * 3000), *CASES])
    judge.wait(job, 2)
    assert len(model.judged) == 6
    report = judge.finish(job)
    assert verdicts(report) == ["errored"] + ["pass"] * 6
    assert "too large for the rate limit" in report.ending.advice[large.id]
    assert 60 <= time.now - began < 120


def test_a_rate_limit_that_lets_calls_through_is_no_fault(runner, model, time):
    model.inject(429, retry_after=50, times=9, when=lambda body: len(model.requests) % 3 == 2)
    judge = runner()
    job = judge.job(CASES)
    while not judge.judge.poll(job, job.key).ending:
        until(lambda: not judge.judge._pool.busy)
        time.advance(20)
    assert len(model.judged) == 6


def test_a_turn_that_fits_the_rate_limit_waits_however_long_others_use_it(runner, model):
    judge = runner()
    judge.scores(case(9, text="parcel " * 100))
    model.inject(429, when=lambda body: "2 + 2" not in str(body), times=15)
    assert [score.verdict for score in judge.scores(CASES[0])] == ["pass"]


@pytest.mark.parametrize(
    ("server", "settings"),
    [
        ({"formats": ["json_schema"]}, {}),
        ({"formats": ["json_object"]}, {}),
        ({"formats": []}, {}),
        ({"refuses": ["temperature"]}, {}),
        ({"refuses": ["max_tokens", "temperature"], "thinking_tokens": 6000}, {}),
        ({"refuses": ["max_tokens"], "formats": ["json_schema"], "context": 8192}, {}),
        ({"refuses": ["max_tokens"], "tokens_a_minute": 10_000}, {}),
        ({"refuses": ["max_completion_tokens"], "context": 32_768}, {"judge_reasoning": True}),
        ({"context": 4096}, {}),
    ],
    ids=str,
)
def test_a_server_s_parameters_are_found_with_no_setting(runner, model, tmp_path, server, settings):
    vars(model).update(server)
    (rubrics := tmp_path / "rubrics.yaml").write_text("polite: It is polite.")
    judge = runner(evaluators="tool_call_accuracy", rubrics_file=rubrics, **settings)
    scores = judge.scores(tool_case(1), tool_case(2))
    assert ([score.verdict for score in scores], len(model.judged)) == (["pass"] * 4, 4)
    assert sum(score.usage.tokens for score in scores) + judge.tests_spent == model.tokens


def test_a_model_that_thinks_gets_room_and_any_other_a_small_cap(runner, model):
    runner().scores(*CASES[:2])
    model.thinking_tokens, judge = 3000, runner()
    scores = judge.scores(*CASES[:2])
    model.thinking_tokens = 20_000
    scores += judge.scores(*CASES[2:4])
    assert [score.verdict for score in scores] == ["pass", "pass", "errored", "pass"]
    assert [request.cap for request in model.billed] == [4000, 800, 4000, 16_000, 16_000, 32_000]
    assert scores[0].usage.output_tokens > 3000


def test_a_reply_with_no_usage_leaves_its_cost_to_the_estimate(runner, model):
    model.usage = lambda true: None
    assert [(score.verdict, score.usage) for score in runner().scores(CASES[0])] == [("pass", None)]


@pytest.mark.parametrize(
    ("context", "overflow", "words"),
    [
        (4096, "cut", 1300),
        (4096, "cut", 9000),
        (4096, "halve", 1300),
        (5000, "cut", 1800),
        (4321, "cut", 9000),
    ],
)
def test_a_verdict_on_a_cut_prompt_never_counts(runner, model, context, overflow, words):
    model.context, model.overflow, judge = context, overflow, runner()
    turns = [case(n, text="parcel7 " * (words + n)) for n in (7, 8)]
    scores = judge.scores(CASES[0], *turns, CASES[1])
    assert [score.verdict for score in scores] == ["pass", "errored", "errored", "pass"]
    assert re.search("cut the prompt to .*OLLAMA_CONTEXT_LENGTH", scores[1].reason)
    assert (scores[1].usage.tokens > 0, len(model.billed)) == (True, 4 + 2)
    model.context = 32_768
    assert [score.verdict for score in judge.scores(*turns)] == ["pass"] * 2


@pytest.mark.parametrize("context", [4096, 100_000])
def test_a_false_alarm_does_not_hide_a_later_cut(runner, model, context):
    model.context, model.overflow, judge = context, "halve", runner()
    model.usage = lambda true: {"prompt_tokens": 3072} if len(model.billed) == 1 else true
    scores = judge.scores(case(1, text="parcel7 " * 700))
    model.context = 4096
    scores += judge.scores(case(2, text="parcel7 " * 2000))
    assert [score.verdict for score in scores] == ["pass", "errored"]


@pytest.mark.parametrize(
    "count",
    [
        lambda true: 2048,
        lambda true: 90,
        lambda true: 4096 if 3000 < true < 6000 else true,
        lambda true: true // 2,
        lambda true: true // 3,
    ],
    ids=["constant", "without the cached", "round by chance", "a half", "a third"],
)
def test_an_odd_count_of_tokens_is_not_taken_for_a_cut(runner, model, count):
    model.usage = lambda true: {"prompt_tokens": count(true["prompt_tokens"])}
    scores = runner().scores(*(case(n, text="parcel7 " * 1300) for n in range(4)))
    assert [score.verdict for score in scores] == ["pass"] * 4
    assert len(model.billed) <= 4 + 3


def test_turns_are_handed_back_if_the_model_never_comes_up(runner):
    judge = runner(judge_url=f"http://127.0.0.1:{free_port()}/v1", run_timeout_seconds=10)
    judge.wait(job := judge.job(CASES), 5)
    assert "Cannot connect" in str(judge.until_failure(job))
    ending = judge.finish(job).ending
    assert (ending.judged, ending.rest) == ({}, "waiting")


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

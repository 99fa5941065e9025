"""Whatever Azure does, no trace is billed twice and the daily limit holds."""

import math
import random
from collections import Counter

import pytest

from otel_eval_forwarder.errors import StoreUnavailableError
from otel_eval_forwarder.ledger import batches
from otel_eval_forwarder.ledger.states import UNFINISHED
from tests.judging.forwarder import POLL, RECONCILE
from tests.support.commands import invoke
from tests.support.environment import free_port
from tests.support.replica import DAY, HOUR

UNCLEAR = [None, 200, 307, 408, 409, 500, 502, 503, 504]  # None drops the connection; 200 is not a run.


def assert_judged_once(sidecar, foundry, trace_ids):
    assert sorted(foundry.billed().elements()) == sorted(trace_ids)
    assert sidecar.states == {"scored": len(trace_ids)}


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("route", ["list_evals", "create_eval", "create_run", "get_run", "list_items"])
def test_retry_after_is_obeyed(sidecar, foundry, route):
    sent = sidecar.choose()
    foundry.inject(route, 429, retry_after=900)
    while route not in foundry.requests:
        sidecar.forward(POLL)
    asked = len(foundry.requests)
    sidecar.forward(899)
    assert len(foundry.requests) == asked
    sidecar.forward_for(2 * POLL)
    assert_judged_once(sidecar, foundry, sent)


@pytest.mark.parametrize("status", UNCLEAR)
def test_a_run_whose_reply_is_lost_is_found_by_its_batch_key(sidecar, foundry, status):
    sent = sidecar.choose()
    foundry.inject("create_run", status, applied=True)
    sidecar.forward()
    assert sidecar.states == {"submitting": 3}
    assert "The run may exist" in sidecar.notes
    sidecar.forward_for(2 * POLL)
    assert foundry.requests.count("create_run") == 1
    assert_judged_once(sidecar, foundry, sent)


def test_a_reply_that_times_out_is_not_a_reason_to_send_again(start, foundry):
    sidecar = start(foundry_timeout_seconds=0.3)
    sent = sidecar.choose()
    foundry.inject("create_run", 504, applied=True, delay=60)
    sidecar.forward_for(3 * RECONCILE, every=RECONCILE // 2)
    assert_judged_once(sidecar, foundry, sent)


def test_traces_are_held_until_a_late_listing_lacks_their_run(sidecar, foundry):
    sent = sidecar.choose()
    foundry.inject("create_run", 503)
    sidecar.forward()
    sidecar.forward(RECONCILE - 1)
    assert sidecar.states == {"submitting": 3}
    sidecar.forward_for(3 * POLL)
    assert_judged_once(sidecar, foundry, sent)
    assert sidecar.spent.traces == 3


def test_a_run_that_is_listed_late_is_waited_for(sidecar, foundry):
    sent = sidecar.choose()
    foundry.listing_delay = RECONCILE - 1
    foundry.inject("create_run", applied=True)
    sidecar.forward_for(2 * RECONCILE, every=100)
    assert_judged_once(sidecar, foundry, sent)


@pytest.mark.parametrize("status", [None, 200, 400, 403, 500])
def test_a_listing_that_fails_proves_nothing(sidecar, foundry, status):
    sent = sidecar.choose()
    foundry.inject("create_run", applied=True)
    foundry.inject("list_runs", status, times=math.inf)
    sidecar.forward_for(5 * HOUR, every=HOUR)
    assert sidecar.states == {"submitting": 3}
    foundry.faults.clear()
    sidecar.forward_for(2 * HOUR, every=HOUR)
    assert_judged_once(sidecar, foundry, sent)


def test_a_lost_run_is_found_on_a_later_page_and_half_a_listing_proves_nothing(sidecar, foundry):
    foundry.max_page_size, foundry.listing_delay = 2, HOUR / 2
    foundry.inject("create_run", applied=True)
    sent = sidecar.choose(1, agents="abcde")
    sidecar.forward_for(2 * POLL)
    pages = iter([False, False, True])  # A page too large, the first, and the second.
    foundry.inject("list_runs", 500, when=lambda _: next(pages))
    foundry.listing_delay = 0
    sidecar.forward(2 * RECONCILE)
    assert sidecar.states["submitting"] == 1
    sidecar.forward_for(2 * POLL)
    assert_judged_once(sidecar, foundry, sent)


def test_traces_whose_run_is_never_heard_of_expire_and_are_not_sent_again(sidecar, foundry):
    sidecar.choose()
    foundry.inject("create_run", applied=True)
    foundry.inject("list_runs", 500, times=math.inf)
    sidecar.forward_for(9 * DAY, every=DAY)
    assert sidecar.states == {"expired": 3}
    assert "never said what became of the run" in sidecar.notes
    assert len(foundry.runs) == 1


@pytest.mark.parametrize("moment", ["before the request", "before recording the run"])
def test_a_crash_around_the_request_costs_nothing(sidecar, foundry, moment):
    sent = sidecar.choose()
    target = (sidecar.judges.foundry, "create_run") if moment == "before the request" else (batches, "adopt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*target, raising(StoreUnavailableError()))
        with pytest.raises(StoreUnavailableError):
            sidecar.forward()
    sidecar.restart()
    sidecar.forward_for(2 * RECONCILE, every=100)
    assert_judged_once(sidecar, foundry, sent)


def test_an_expired_token_is_replaced(sidecar, foundry):
    sent = sidecar.choose()
    sidecar.forward()
    foundry.expire_tokens()
    sent += sidecar.choose()
    sidecar.forward_for(3 * POLL)
    assert foundry.requests.count("token") == 2
    assert_judged_once(sidecar, foundry, sent)


def test_without_a_token_nothing_is_marked_as_sent(sidecar, foundry):
    sent = sidecar.choose()
    foundry.inject("token", 400, times=math.inf)
    sidecar.forward()
    assert sidecar.states == {"waiting": 3}
    assert "az login" in sidecar.notes
    foundry.faults.clear()
    sidecar.forward_for(2 * POLL)
    assert_judged_once(sidecar, foundry, sent)


@pytest.mark.parametrize(("status", "fix"), [(401, "tenant"), (403, "Foundry User role")])
def test_a_refusal_names_its_fix_and_the_picks_wait_for_it(sidecar, foundry, caplog, status, fix):
    sent = sidecar.choose()
    foundry.inject("create_run", status, times=3)
    sidecar.forward_for(3 * POLL)
    assert sidecar.states == {"waiting": 3}
    assert fix in sidecar.notes
    assert fix in caplog.text
    sidecar.forward_for(2 * POLL)
    assert_judged_once(sidecar, foundry, sent)


def test_a_refused_connection_holds_nothing(start):
    sidecar = start(foundry_endpoint=f"http://127.0.0.1:{free_port()}/api/projects/away")
    sidecar.choose()
    sidecar.forward()
    assert (sidecar.states, sidecar.spent.traces) == ({"waiting": 3}, 0)
    assert "Cannot connect to Foundry" in sidecar.notes


def test_a_deleted_eval_is_created_again_and_its_open_run_is_not_repeated(sidecar, foundry):
    sent = sidecar.choose()
    sidecar.forward()
    foundry.delete_evals()
    sent += sidecar.choose(2)
    sidecar.forward_for(3 * POLL)
    assert sorted(foundry.billed().elements()) == sorted(sent)
    assert sidecar.states == {"failed": 3, "scored": 2}
    assert "deleted before its results were read" in sidecar.notes


def test_a_project_that_is_not_found_for_a_while_costs_no_score(sidecar, foundry):
    sidecar.choose()
    sidecar.forward()
    foundry.outage = 404
    sidecar.forward_for(40 * POLL)
    foundry.outage = None
    sidecar.forward_for(20 * POLL)
    assert sidecar.states == {"scored": 3}


def test_results_says_why_picks_are_stuck(sidecar, foundry, capfd):
    foundry.outage = 403
    sidecar.choose()
    sidecar.forward()
    assert "Foundry User" in invoke(capfd, "results").err


def test_only_a_turn_that_is_refused_alone_fails_and_its_words_stay_out_of_the_log(sidecar, foundry, caplog):
    sent = sidecar.choose(9)
    bad = sent.pop(4)
    holds_it = {"times": math.inf, "when": lambda run: bad in run["data_source"]["trace_ids"]}
    foundry.inject("create_run", 400, message="It quotes a prompt.", **holds_it)
    sidecar.forward_for(14 * POLL)
    assert (sidecar.states, sidecar.spent.traces) == ({"failed": 1, "scored": 8}, 8)
    assert sorted(foundry.billed().elements()) == sent
    assert "It quotes a prompt." in sidecar.notes
    assert "rejected" in caplog.text
    assert "It quotes a prompt." not in caplog.text


@pytest.mark.parametrize("bad_places", [[0], [8], [7, 8], [0, 3, 4]], ids=str)
def test_turns_that_are_always_refused_are_not_taken_for_a_failing_judge(sidecar, foundry, bad_places):
    sent = sidecar.choose(9)
    bad = {sent[place] for place in bad_places}
    foundry.run_seconds = 5 * POLL
    foundry.inject(
        "create_run", 400, times=math.inf, when=lambda run: bad & {*run["data_source"]["trace_ids"]}
    )
    sidecar.forward_for(2 * POLL, every=2)
    assert (sidecar.states, sidecar.fault) == ({"failed": len(bad), "submitted": 9 - len(bad)}, None)


@pytest.mark.parametrize("moment", ["request", "run"])
def test_a_run_from_before_the_judge_s_fault_puts_the_blame_on_no_turn(sidecar, foundry, moment):
    foundry.run_seconds = 3 * POLL
    sidecar.choose(2, agents=("early",))
    sidecar.choose(5, agents=("late",))

    def run_out_of_credit(_):
        foundry.on_run_created = lambda run: setattr(run, "created_at", run.created_at - 3 * POLL)
        if moment == "request":
            foundry.inject("create_run", 400, times=math.inf)
        else:
            foundry.run_error = "No credit."

    foundry.on_run_created = run_out_of_credit
    sidecar.forward_for(20 * POLL)
    assert (sidecar.states["scored"], sidecar.states["failed"]) == (2, 0)


@pytest.mark.parametrize("status", [403, 429, 500])
def test_a_batch_that_always_fails_blocks_no_other(sidecar, foundry, status):
    sidecar.choose(agents=("a", "b", "c"))
    foundry.inject("create_run", status, times=math.inf, when=lambda run: run["metadata"]["agent"] == "a")
    sidecar.forward_for(4 * POLL)
    assert {pick.agent for pick in sidecar.picks if pick.state == "scored"} == {"b", "c"}


def test_pauses_double_with_jitter_up_to_ten_polls(sidecar, foundry):
    sidecar.choose()
    foundry.inject("create_run", 429, times=math.inf)
    pauses = [0]
    for _ in range(13):
        sidecar.forward(pauses[-1] + 0.001)
        pauses.append(sidecar.picks[0].due_at - sidecar.time.now)
    ceilings = [min(2**n, 10 * POLL) for n in range(13)]
    assert all(most / 2 <= pause <= most for pause, most in zip(pauses[1:], ceilings, strict=True))
    assert len(set(pauses[-4:])) == 4
    assert foundry.requests.count("create_run") == 13


def test_an_outage_of_hours_loses_no_pick_and_no_score(sidecar, foundry):
    sent = sidecar.choose()
    sidecar.forward()
    foundry.outage = 503
    for _ in range(8):  # Longer than a run may take.
        sent += sidecar.choose()
        sidecar.forward()
    foundry.outage = None
    sidecar.forward_for(3 * RECONCILE, every=RECONCILE)
    assert_judged_once(sidecar, foundry, sent)


def test_the_limit_holds_after_an_outage_over_midnight(start, foundry):
    sidecar = start(daily_limit=20, window_seconds=6 * HOUR)
    foundry.outage = 503
    for _ in range(6):
        sidecar.choose(15)
        sidecar.forward()
    foundry.outage = None
    sidecar.forward_for(HOUR, every=RECONCILE)
    sidecar.choose(15)
    sidecar.forward()
    assert 15 <= foundry.billed().total() <= 20


def test_picks_too_old_for_the_lookback_expire_with_a_reason(start, foundry):
    sidecar = start(max_lookback_hours=6)
    foundry.outage = 403
    sidecar.choose()
    sidecar.forward_for(4 * HOUR, every=HOUR)
    fresh = sidecar.choose(2)
    foundry.outage = None
    sidecar.forward_for(2 * POLL)
    assert sidecar.states == {"expired": 3, "scored": 2}
    assert "MAX_LOOKBACK_HOURS=6" in sidecar.notes
    assert sorted(foundry.billed()) == fresh


def test_a_replica_that_steps_in_during_a_request_sends_nothing_again(start, foundry, database_url, tmp_path):
    first, second = (start(database_url=database_url, state_dir=tmp_path / name) for name in "ab")
    sent = first.choose(agents=("billing", "travel"))
    first.restart(daily_limit=6)
    foundry.on_run_created = lambda run: len(foundry.runs) == 1 and second.forward(POLL)
    first.forward_for(3 * POLL)
    assert_judged_once(first, foundry, sent)
    assert first.spent.traces == 6


def test_faults_and_restarts_at_random_break_no_promise(start, foundry, store_settings):
    rng, sidecar = random.Random(1), start(**store_settings, budget=5, baseline_share=0.4)
    for _ in range(6):
        foundry.missing.update(rng.sample(sidecar.choose(5, agents="abc"), 2))
    sidecar.restart(daily_limit=40)
    foundry.listing_delay, foundry.run_seconds = RECONCILE / 2, 100
    for _ in range(60):
        unclear = {"status": rng.choice(UNCLEAR), "applied": rng.random() < 0.6}
        foundry.inject(
            "create_run", **rng.choice([unclear, unclear, {"status": rng.choice([401, 403, 429])}])
        )
        foundry.inject(rng.choice(["list_runs", "get_run", "list_items"]), rng.choice([None, 429, 500]))
        for _, fault in foundry.faults[-2:]:
            fault.when = lambda _: rng.random() < 0.1
        if rng.random() < 0.1:
            sidecar.restart()
        sidecar.forward(rng.choice([10, 300, 3000]))
    foundry.faults.clear()
    sidecar.forward_for(4 * DAY, every=6 * HOUR)
    days = Counter(run.created_at // DAY for run in foundry.runs for _ in run.trace_ids)
    assert max(days.values()) == 40
    assert set(foundry.billed().values()) == {1}
    assert not sidecar.states.keys() & set(UNFINISHED)
    assert sidecar.states["scored"] == foundry.billed().total() == 78

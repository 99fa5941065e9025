"""The daily limits at the sender. A limit is lowered after the choice, so that pacing cannot help."""

from collections import Counter

from otel_eval_forwarder.demo.standins import TOKENS_PER_JUDGEMENT
from otel_eval_forwarder.ledger.spending import spend
from otel_eval_forwarder.selection.limits import today
from tests.judging.forwarder import POLL
from tests.support.replica import DAY, HOUR, MIDNIGHT


def sent(foundry, *keys):
    return Counter("/".join(run.metadata[key] for key in keys) for run in foundry.runs for _ in run.trace_ids)


def test_the_limit_holds_across_restarts_and_the_rest_goes_the_next_day(sidecar, foundry):
    sidecar.choose(12)
    for _ in range(2):
        sidecar.restart(daily_limit=5)
        sidecar.forward_for(3 * POLL)
    assert sidecar.states == {"scored": 5, "waiting": 7}
    assert "DAILY_LIMIT is reached" in sidecar.notes
    sidecar.time.now = MIDNIGHT + DAY - 1
    sidecar.forward()
    assert foundry.billed().total() == 5
    sidecar.forward_for(3 * POLL)
    assert foundry.billed().total() == 10


def test_a_clock_that_steps_back_over_midnight_does_not_renew_the_limit(sidecar, foundry):
    sidecar.choose(12)
    sidecar.restart(daily_limit=5)
    for day in (0, 1, 0, 1):
        sidecar.time.now = MIDNIGHT + day * DAY + 2 * HOUR
        sidecar.forward_for(2 * POLL)
    assert foundry.billed().total() == 10


def test_what_another_process_spends_in_the_middle_of_a_step_is_counted(start, foundry):
    sidecar = start(daily_limit=100)
    sidecar.choose(5, agents="abc")

    def backfill(_):
        with sidecar.ledger.write() as db:
            spend(db, sidecar.time.now, traces=93)

    foundry.on_run_created = backfill
    sidecar.forward()
    assert [len(run.trace_ids) for run in foundry.runs] == [5, 2]


def test_a_refused_run_is_refunded_and_one_that_may_exist_is_not(sidecar, foundry):
    sidecar.choose()
    foundry.inject("create_run", 429)
    foundry.inject("create_run", 500)
    sidecar.forward()
    assert sidecar.spent.traces == 0
    sidecar.forward(POLL)
    assert sidecar.spent.traces == 3


def test_in_an_outage_only_what_foundry_took_shows_as_sent(sidecar, foundry):
    def figures():
        with sidecar.ledger.read() as db:
            found = today(db, sidecar.settings, sidecar.time.now)
        return found.sent, found.unconfirmed

    sidecar.choose()
    sidecar.forward()
    foundry.outage = 503
    sidecar.choose(2)
    sidecar.forward_for(4 * POLL)
    assert figures() == (3, 2)
    foundry.outage = None
    sidecar.forward_for(HOUR, every=HOUR // 4)
    assert figures() == (5, 0)


def test_retries_count_against_the_limit(sidecar, foundry):
    foundry.missing.update(sidecar.choose())
    sidecar.restart(daily_limit=4)
    sidecar.forward_for(10 * POLL)
    assert [len(run.trace_ids) for run in foundry.runs] == [3, 1]


def test_the_token_limit_stops_new_runs_for_the_day(start, foundry):
    sidecar = start()
    sidecar.choose(5)
    sidecar.restart(daily_token_limit=3 * TOKENS_PER_JUDGEMENT)
    sidecar.forward_for(6 * POLL)
    assert sidecar.states == {"scored": 3, "waiting": 2}
    assert "DAILY_TOKEN_LIMIT is reached" in sidecar.notes
    sidecar.forward(DAY)
    sidecar.forward_for(3 * POLL)
    assert foundry.billed().total() == 5


def test_an_agent_with_a_backlog_does_not_starve_the_others(sidecar, foundry):
    for _ in range(3):
        sidecar.choose(20, agents=("loud",))
    sidecar.choose(2, agents=("quiet",))
    sidecar.choose(20, agents=("late",))
    sidecar.restart(daily_limit=12)
    sidecar.forward_for(2 * POLL)
    assert sent(foundry, "agent") == {"loud": 5, "late": 5, "quiet": 2}


def test_what_an_agent_has_had_today_counts_towards_its_share(sidecar, foundry):
    sidecar.choose(6, agents=("early",))
    sidecar.forward()
    sidecar.choose(10, agents=("early", "late"))
    sidecar.restart(daily_limit=14)
    sidecar.forward()
    assert sent(foundry, "agent") == {"early": 7, "late": 7}


def test_diverse_picks_are_cut_before_any_baseline(start, foundry):
    sidecar = start(budget=10, baseline_share=0.2)
    sidecar.choose(20, agents=("billing", "travel"))
    sidecar.restart(daily_limit=6)
    sidecar.forward()
    assert sent(foundry, "agent", "kind") == {
        "billing/baseline": 2,
        "travel/baseline": 2,
        "billing/diverse": 1,
        "travel/diverse": 1,
    }


def test_a_binding_limit_still_reaches_the_evening_and_an_agent_that_starts_then(start, foundry):
    sidecar = start(window_seconds=4 * HOUR, budget=20, daily_limit=40)
    for window in range(5):
        sidecar.choose(25, agents=("loud", "evening") if window == 4 else ("loud",))
        sidecar.forward()
    assert len(sent(foundry, "window")) == 5
    assert sent(foundry, "agent")["evening"] >= 2
    assert 36 <= foundry.billed().total() <= 40

"""Budgets and the daily limit, window by window."""

from collections import Counter

import pytest

from otel_eval_forwarder.results.explanation import explanation
from tests.support.replica import DAY, HOUR, MIDNIGHT, NEVER_CALLED
from tests.support.traffic import trace_id, traces


def picks_by_window(sidecar):
    counts = Counter()
    for selection in sidecar.selections:
        counts[(selection.window_start - MIDNIGHT) // HOUR] += selection.chosen
    return counts


def test_a_trace_belongs_to_the_window_in_which_it_settles(replica):
    sidecar = replica()
    sidecar.wait(HOUR - 5)
    sidecar.take(traces([1]))
    sidecar.close_window()
    assert picks_by_window(sidecar) == {1: 1}


def test_a_flush_spends_the_window_s_budget(replica):
    sidecar = replica(budget=10)
    for numbers, chosen in ((range(4), 4), (range(100, 150), 6), (range(200, 250), 0)):
        sidecar.take(traces(numbers))
        assert sidecar.chooser.flush().chosen == chosen
    sidecar.take(traces(range(300, 350)))
    sidecar.close_window()
    assert picks_by_window(sidecar) == {0: 10}


def test_each_agent_has_its_own_budget(replica):
    sidecar = replica(budget=4, agent_budgets="big=9,muted=0")
    for start, agent in enumerate(["big", "muted", "usual"]):
        sidecar.take(traces(range(100 * start, 100 * start + 30), agent))
    sidecar.close_window()
    assert Counter(pick.agent for pick in sidecar.picks) == {"big": 9, "usual": 4}


def test_a_window_that_ended_while_the_sidecar_was_down_is_still_chosen_from(replica, time):
    sidecar = replica(budget=5)
    sidecar.take(traces(range(30)))
    time.advance(5 * HOUR)
    sidecar.restart()
    sidecar.step()
    assert picks_by_window(sidecar) == {0: 5}


@pytest.mark.parametrize("steps", [[1, 0, 1, 2], [5, 0, 1, 5], [1, -3, 0, 1], [24 * 365, 0, 1, 2]])
@pytest.mark.parametrize("restarting", [False, True])
def test_a_stepping_clock_never_reopens_a_window(replica, time, steps, restarting):
    sidecar = replica(budget=5)
    for visit, hour in enumerate([0, *steps]):
        time.now = MIDNIGHT + hour * HOUR
        if restarting:
            sidecar.restart()
        sidecar.take(traces(range(100 * visit, 100 * visit + 20)))
    time.now = MIDNIGHT + 9 * HOUR
    sidecar.step()
    starts = [selection.window_start for selection in sidecar.selections]
    assert len(starts) == len(set(starts))
    assert set(picks_by_window(sidecar).values()) == {5}
    assert sum(selection.received for selection in sidecar.selections) == 100


def test_the_daily_limit_leaves_every_agent_a_baseline_until_midnight(replica):
    sidecar = replica(budget=10, daily_limit=160, window_seconds=2 * HOUR)
    for window in range(11):
        for place, agent in enumerate(["loud", "quiet"]):
            start = 1000 * window + 500 * place
            sidecar.send(traces(range(start, start + (60 if agent == "loud" else 10)), agent))
        sidecar.wait(10)
        sidecar.close_window()
    assert sidecar.time.now < MIDNIGHT + DAY
    assert len(sidecar.picks) == 160
    baselines = Counter(pick.selection_id for pick in sidecar.picks if pick.kind == "baseline")
    assert [baselines[selection.id] for selection in sidecar.selections] == [2] * 22


def test_a_daily_limit_of_0_chooses_nothing(replica):
    sidecar = replica(daily_limit=0)
    sidecar.take(traces(range(10)))
    sidecar.close_window()
    assert (sidecar.picks, sidecar.selections[0].limited) == ([], 10)


def test_a_dry_run_s_picks_leave_a_real_run_its_budget(replica, store_settings):
    given = store_settings | {"budget": 5, "merge_grace_seconds": 0, "settle_seconds": 0}
    for start, dry_run in enumerate([True, True, False, True, False]):
        with replica(**given, foundry_endpoint=NEVER_CALLED, dry_run=dry_run) as sidecar:
            sidecar.wait(60)
            sidecar.take(traces(range(100 * start, 100 * start + 20)))
            sidecar.chooser.flush()
            chosen = [selection.chosen for selection in sidecar.selections]
    assert chosen == [5, 0, 5, 0, 0]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"daily_limit": 0}, "daily_limit"), ({"budget": 0}, "no_budget"), ({"budget": 3}, "no_budget")],
)
def test_a_trace_that_had_no_chance_is_told_why(replica, settings, reason):
    sidecar = replica(**settings)
    for numbers in (range(3), [7]):
        sidecar.take(traces(numbers))
        sidecar.chooser.flush()
    with sidecar.ledger.read() as db:
        assert explanation(db, sidecar.settings, trace_id(7).hex())[0].reason == reason


def test_a_second_flush_does_not_buy_a_duplicate_of_the_first_s_pick(replica):
    sidecar = replica(baseline_share=0)
    for number, chosen in ((1, 1), (2, 0)):
        sidecar.take(traces([number], text="Where is my order?"))
        assert sidecar.chooser.flush().chosen == chosen


def test_a_budget_raised_at_a_restart_does_not_fill_the_baseline_with_rare_requests(replica):
    sidecar = replica(budget=10)
    rare = range(0, 2000, 20)
    sidecar.take(traces(rare) + traces([n for n in range(2000) if n not in rare], text="Where is my order?"))
    sidecar.settings = sidecar.settings.model_copy(update={"budget": 200})
    sidecar.restart()
    sidecar.close_window()
    baseline = {pick.trace_id for pick in sidecar.picks if pick.kind == "baseline"}
    assert len(baseline & {trace_id(number).hex() for number in rare}) < len(baseline) / 3

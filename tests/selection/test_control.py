"""The pause, the limit in money, and the figures that show them."""

import pytest

from otel_eval_forwarder.demo.standins import TOKENS_PER_JUDGEMENT
from otel_eval_forwarder.ledger import spending as pause
from otel_eval_forwarder.ledger.spending import spend
from otel_eval_forwarder.ledger.tables import batches
from otel_eval_forwarder.results import spending
from otel_eval_forwarder.results.scope import EVERYTHING
from tests.support.commands import invoke
from tests.support.replica import DAY

PRICES = {"input_price": 1e6 / TOKENS_PER_JUDGEMENT, "output_price": 1e6 / TOKENS_PER_JUDGEMENT}  # 1 a turn.


def test_a_pause_outlasts_a_restart_and_resume_sends_what_waited_within_the_limit(sidecar, foundry, capfd):
    sidecar.choose(3)
    assert "the judge is wrong" in invoke(capfd, "pause", "--reason", "the judge is wrong").out
    sidecar.choose(3)
    sidecar.restart(daily_limit=5)
    sidecar.forward_for(120)
    assert (foundry.runs, sidecar.states, sidecar.today.stopped_by) == ([], {"waiting": 6}, "pause")
    assert "the judge is wrong" in sidecar.notes
    assert invoke(capfd, "resume", "--json").rows[0]["waiting"] == 6
    sidecar.forward_for(120)
    assert foundry.billed().total() == 5


def test_resume_discards_only_what_a_pause_held(sidecar, foundry, capfd):
    sidecar.choose(3)
    assert "not paused" in invoke(capfd, "resume", "--discard").out
    invoke(capfd, "pause")
    assert invoke(capfd, "resume", "--discard", "--json").rows[0]["discarded"] == 3
    sidecar.forward_for(120)
    assert (foundry.runs, sidecar.states) == ([], {"expired": 3})


def test_a_pause_holds_for_every_replica(start, foundry, database_url, tmp_path):
    first, second = (start(database_url=database_url, state_dir=tmp_path / name) for name in "ab")
    first.choose(3)
    with second.ledger.write() as db:
        pause.pause(db, "", 0)
    first.forward_for(120)
    assert foundry.runs == []


def test_the_limit_in_money_counts_open_runs(start, foundry):
    sidecar = start(**PRICES)
    sidecar.choose(2)
    sidecar.forward_for(90)
    foundry.run_seconds = 600
    sidecar.choose(4, agents="abc")
    sidecar.restart(daily_cost_limit=7.5)
    sidecar.forward_for(120)
    assert 1 <= sidecar.today.open_cost == pytest.approx(foundry.billed().total() - 2, abs=0.01)
    sidecar.forward_for(3600, every=300)
    assert (foundry.billed().total(), sidecar.today.cost) == (7, pytest.approx(7))
    sidecar.forward(DAY)
    sidecar.forward_for(4200, every=300)
    assert foundry.billed().total() == 14


def test_what_foundry_did_not_answer_is_not_shown_as_sent(sidecar, foundry):
    sidecar.choose(3)
    foundry.inject("create_run", 500)
    sidecar.forward()
    assert (sidecar.today.sent, sidecar.today.unconfirmed, sidecar.today.left) == (0, 3, 997)


@pytest.mark.parametrize("how", [["--no-wait"], ["--timeout", "0"]], ids=lambda how: how[0])
def test_the_sidecar_books_the_tokens_of_a_run_that_evaluate_left(sidecar, foundry, capfd, monkeypatch, how):
    monkeypatch.setattr("otel_eval_forwarder.ledger.database.Ledger.now", lambda _: sidecar.time.now)
    foundry.run_seconds = 60
    invoke(capfd, "evaluate", "traces", "a" * 32, "--evaluators", "coherence", *how)
    sidecar.forward_for(180)
    assert (sidecar.today.manual, sidecar.today.sent, sidecar.today.tokens) == (1, 0, TOKENS_PER_JUDGEMENT)
    assert [batch.state for batch in sidecar.rows(batches)] == ["failed"]


def test_pacing_and_the_token_limit_show(start):
    sidecar = start(daily_limit=10)
    sidecar.choose(5)
    assert (sidecar.today.paced, sidecar.today.left, sidecar.today.stopped) == (True, 5, "")
    sidecar.forward_for(90)
    sidecar.restart(daily_token_limit=7 * TOKENS_PER_JUDGEMENT)
    assert (sidecar.today.left, sidecar.today.left_by) == (2, "token_limit")
    sidecar.restart(daily_token_limit=5 * TOKENS_PER_JUDGEMENT)
    assert (sidecar.today.left, sidecar.today.stopped_by) == (0, "token_limit")


def test_a_dry_run_hides_no_spending_and_its_picks_are_not_shown_as_bought(start, foundry):
    sidecar = start(**PRICES)
    foundry.verdicts.update(dict.fromkeys(sidecar.choose(4)[:2], False))
    sidecar.forward_for(90)
    sidecar.restart(dry_run=True)
    sidecar.choose(3)
    with sidecar.ledger.read() as db:
        (day,) = spending.days(db, sidecar.settings, sidecar.time.now, 1)
        (agent,) = spending.by_agent(db, sidecar.settings, EVERYTHING)
        evaluators = spending.by_evaluator(db, sidecar.settings, EVERYTHING)
    assert (day.traces, day.dry_run, day.tokens) == (4, 3, 4 * TOKENS_PER_JUDGEMENT)
    assert (agent.picks, agent.dry_run, agent.failures, agent.cost_per_failure) == (4, 3, 2, pytest.approx(2))
    assert sum(one.cost for one in evaluators) == pytest.approx(day.cost)


def test_the_month_continues_the_last_days(start, time):
    sidecar = start(input_price=2, output_price=10)
    with sidecar.ledger.write() as db:  # The test's day is 4 October.
        for days_ago in (1, 2):
            spend(db, time.now - days_ago * DAY, tokens=1_100_000, output_tokens=100_000)
        month = spending.month(db, sidecar.settings, time.now)
    assert (month.cost, month.projected_cost) == pytest.approx((6, 3 * 30))


def test_the_command_shows_costs_only_with_both_prices(sidecar, capfd, monkeypatch):
    assert "For costs, set" in invoke(capfd, "spending").out
    monkeypatch.setenv("EVAL_FORWARDER_INPUT_PRICE", "2.5")
    assert "OUTPUT_PRICE" in invoke(capfd, "spending").err
    monkeypatch.setenv("EVAL_FORWARDER_OUTPUT_PRICE", "10")
    assert "Cost: 0.00 USD" in invoke(capfd, "spending").out

"""A day ends near its limit in tokens or money, and never far past it, whatever the turns' sizes."""

import json

import pytest

from otel_eval_forwarder.demo import standins
from otel_eval_forwarder.ledger.spending import spend
from otel_eval_forwarder.results import spending
from tests.judging.forwarder import POLL
from tests.standins.model import MODEL, ModelStandIn
from tests.support.replica import DAY, HOUR
from tests.support.traffic import agent_span, export, sentence

PRICES = {"input_price": 10, "output_price": 40}


@pytest.fixture
def model():
    with ModelStandIn() as stand_in:
        yield stand_in


@pytest.fixture
def local(start, model):
    return start(judge="local", judge_url=model.url, judge_model=MODEL, **PRICES)


def settle(sidecar):
    """Forward until a limit has stopped the last picks."""
    for _ in range(200):
        sidecar.forward(POLL)
        if sidecar.states.keys() == {"scored", "waiting"} and "is reached" in sidecar.notes:
            return
    pytest.fail(f"No limit was reached: {sidecar.states}")


def input_billed(model):
    """As the stand-in counts, for the calls that hold a turn."""
    return sum(len(request.prompt) // 4 for request in model.billed)


@pytest.mark.parametrize("real_tokens", [300, 1000, 40_000])
@pytest.mark.parametrize("judge", ["traces", "inline"])
def test_foundry_is_held_to_the_token_limit_however_wrong_the_first_estimate(
    start, foundry, monkeypatch, judge, real_tokens
):
    monkeypatch.setattr(standins, "TOKENS_PER_JUDGEMENT", real_tokens)
    sidecar, limit = start(judge=judge, budget=40), 25 * real_tokens
    sidecar.choose(40, agents=("billing", "travel"))
    sidecar.restart(daily_token_limit=limit)
    settle(sidecar)
    assert 0.9 * limit <= real_tokens * foundry.billed().total() == sidecar.spent.tokens <= limit


def test_long_turns_after_short_ones_are_reserved_by_their_own_size(local, model):
    local.choose(5)
    local.forward_for(4 * POLL)
    long = " ".join(map(sentence, range(600)))
    local.take(export(agent_span(n, answer=f"{n} {long}", end=local.time.now) for n in range(100, 120)))
    local.close_window()
    local.restart(daily_cost_limit=1)
    settle(local)
    assert 0.85 <= input_billed(model) * PRICES["input_price"] / 1e6 <= local.today.cost <= 1


def test_calls_that_may_have_been_billed_count_against_the_limit(local, model):
    local.choose(25)
    local.restart(daily_cost_limit=0.25)
    for number in range(25):
        model.inject(504, applied=True, when=lambda body, n=number: n % 2 and sentence(n) in json.dumps(body))
    settle(local)
    billed = input_billed(model) * PRICES["input_price"] / 1e6
    assert local.today.unreported > 0
    assert 0.7 * local.today.cost <= billed <= local.today.cost <= 0.275


def test_a_spent_limit_is_named_and_later_picks_are_said_to_be_cut(start):
    sidecar = start(daily_cost_limit=1, **PRICES)
    with sidecar.ledger.write() as db:
        spend(db, sidecar.time.now, tokens=100_000)
    sidecar.take(export(agent_span(n, end=sidecar.time.now) for n in range(3)))
    flushed, today = sidecar.chooser.flush(), sidecar.today
    assert (flushed.chosen, flushed.limited, flushed.limited_by) == (0, 3, "EVAL_FORWARDER_DAILY_COST_LIMIT")
    assert (today.left, today.stopped_by) == (0, "cost_limit")
    assert "wait" not in today.stopped


def test_the_month_is_projected_within_the_limits(start, time):
    sidecar = start(daily_cost_limit=1, **PRICES)
    time.now += HOUR  # On 4 October, with the day's money spent in its first hour.
    with sidecar.ledger.write() as db:
        spend(db, time.now, traces=10, tokens=100_000)
        assert spending.month(db, sidecar.settings, time.now).projected_cost == pytest.approx(28)


def test_a_run_that_is_open_over_midnight_keeps_its_reservation(sidecar, foundry):
    foundry.run_seconds = 2 * HOUR
    sidecar.time.now += DAY - 1.5 * HOUR
    sidecar.choose()
    sidecar.forward()
    sidecar.forward(1.5 * HOUR)
    assert sidecar.today.reserved_tokens > 0
    sidecar.forward(HOUR)
    assert (sidecar.today.reserved_tokens, sidecar.today.tokens) == (0, 3 * standins.TOKENS_PER_JUDGEMENT)

"""Requested turns become picks at once, and leave the baseline's draw alone."""

from collections import Counter

from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.results.rates import rates
from otel_eval_forwarder.results.scope import EVERYTHING
from otel_eval_forwarder.results.spending import by_agent
from otel_eval_forwarder.selection.requests import Answer, Requests
from otel_eval_forwarder.turns.stored import read_stored
from otel_eval_forwarder.turns.summary import rules_from
from tests.support.traffic import trace_id, traces


def ask(sidecar, numbers):
    stored = [(trace_id(number), pack(traces([number], end=sidecar.time.now))) for number in numbers]
    turns = [(read_stored(id_, packed, rules_from(sidecar.settings)), packed) for id_, packed in stored]
    requests = Requests(
        sidecar.settings, sidecar.ledger, sidecar.metrics, replica="a", clock=lambda: sidecar.time.now
    )
    return Counter(requests.record(turns))


def test_a_request_goes_at_once_and_is_billed_once_within_its_own_budget(start, foundry):
    sidecar = start(request_budget=3)
    assert ask(sidecar, range(2)) == {Answer.REQUESTED: 2}
    assert ask(sidecar, range(5)) == {Answer.ALREADY_PICKED: 2, Answer.REQUESTED: 1, Answer.OVER_BUDGET: 2}
    sidecar.forward()
    assert foundry.billed() == {trace_id(number).hex(): 1 for number in range(3)}
    sidecar.close_window()
    assert ask(sidecar, range(5)) == {Answer.ALREADY_PICKED: 3, Answer.REQUESTED: 2}


def test_requests_get_half_of_a_window_s_part_of_the_daily_limit(start):
    assert ask(start(daily_limit=8), range(3)) == {Answer.REQUESTED: 2, Answer.DAILY_LIMIT: 1}


def test_a_rate_is_exact_though_some_of_its_turns_were_judged_on_request(start):
    sidecar = start(budget=25, baseline_share=0.04)
    sidecar.take(traces(range(12), end=sidecar.time.now))
    ask(sidecar, range(6))
    sidecar.close_window()
    sidecar.forward_for(90)
    with sidecar.ledger.read() as db:
        assert [(rate.exact, rate.n) for rate in rates(db)] == [(True, 12)]


def test_the_baseline_is_the_same_with_requests_and_none_is_bought_twice(start, foundry, tmp_path):
    drawn = []
    for name, wanted in (("without", ()), ("with", range(20))):
        sidecar = start(state_dir=tmp_path / name, budget=10, baseline_share=0.5)
        sidecar.take(traces(range(40), end=sidecar.time.now))
        ask(sidecar, wanted)
        sidecar.close_window()
        assert sum(selection.chosen for selection in sidecar.selections) == len(sidecar.picks)
        drawn.append({pick.turn_id for pick in sidecar.picks if pick.kind == "baseline"})
    assert drawn[0] == drawn[1]
    both = drawn[1] & {trace_id(number).hex() for number in range(20)}
    assert both
    sidecar.forward_for(90)
    assert Counter(foundry.billed().values()) == {1: 20 + 10 - len(both)}
    with sidecar.ledger.read() as db:
        assert by_agent(db, sidecar.settings, EVERYTHING)[0].picks == foundry.billed().total()

from collections import Counter

import pytest
from scipy.stats import binomtest

from otel_eval_forwarder.results.formatting import percent
from otel_eval_forwarder.results.rates import history, rates, reports, without_version
from otel_eval_forwarder.results.scope import EVERYTHING, Scope
from otel_eval_forwarder.results.weights import sampling_weights
from tests.results.history import HOUR, NOON, Chosen, add_round, label, many


def only_rate(ledger, scope=EVERYTHING):
    with ledger.read() as db:
        (rate,) = rates(db, scope)
    return rate


def test_one_window_gives_the_exact_binomial_interval(ledger):
    add_round(ledger, many(17, "pass") + many(3, "fail"), valid=1000)
    rate, exact = only_rate(ledger), binomtest(17, 20).proportion_ci()
    assert (rate.pass_rate, rate.low, rate.high) == pytest.approx((0.85, exact.low, exact.high))
    assert (rate.n, rate.effective_n, rate.coverage) == (20, 20, 1)


@pytest.mark.parametrize(("verdict", "ends"), [("pass", (0.025**0.2, 1)), ("fail", (0, 1 - 0.025**0.2))])
def test_a_unanimous_baseline_still_has_an_interval(ledger, verdict, ends):
    add_round(ledger, many(5, verdict), valid=777)
    rate = only_rate(ledger)
    assert (rate.low, rate.high) == pytest.approx(ends)
    assert rate.pass_rate in (0, 1)


def test_the_diverse_picks_stand_apart(ledger):
    add_round(ledger, many(5, "pass") + many(3, "fail", "diverse") + many(1, "pass", "diverse"))
    rate = only_rate(ledger)
    assert (rate.pass_rate, rate.high, rate.n, rate.mean_score) == (0.97, 0.97, 5, 5)  # 3 of 100 are known.
    assert (rate.diverse_pass_rate, rate.diverse_n, rate.diverse_mean_score) == (0.25, 4, 2.75)


def test_errored_picks_leave_their_weight_to_the_others_and_skipped_ones_take_it_along(ledger):
    add_round(ledger, [Chosen("pass"), *many(3, "errored"), Chosen(None)], valid=100)
    add_round(ledger, [Chosen("fail"), *many(3, "skipped")], valid=100, start=NOON)
    rate = only_rate(ledger)
    assert rate.pass_rate == pytest.approx(100 / 125)
    assert (rate.n, rate.skipped, rate.errored, rate.coverage) == (2, 3, 3, 1)


def test_each_flush_of_a_window_is_weighed_by_itself(ledger):
    add_round(ledger, many(4, "fail"), valid=10)
    add_round(ledger, many(1, "pass"), valid=90)
    assert only_rate(ledger).pass_rate == pytest.approx(0.9)


def test_coverage_leaves_out_windows_whose_baseline_says_nothing(ledger):
    silent = [[], many(2, "errored"), many(2, None), many(2, "pass", "diverse")]
    for hour, chosen in enumerate([many(2, "pass"), many(2, "skipped"), *silent]):
        add_round(ledger, chosen, start=NOON + hour * HOUR)
    assert only_rate(ledger).coverage == pytest.approx(2 / 6)


@pytest.mark.parametrize("chosen", [("skipped", "baseline"), ("errored", "baseline"), ("pass", "diverse")])
def test_no_baseline_verdict_gives_no_rate(ledger, chosen):
    add_round(ledger, many(2, *chosen))
    rate = only_rate(ledger)
    assert (rate.pass_rate, rate.low, rate.high, rate.n, rate.coverage) == (None, None, None, 0, 0)


def test_an_agent_that_crashes_does_not_look_perfect(ledger):
    unknowable = {"no_agent_span": 500, "filtered": 50, "no_content": 5}
    add_round(ledger, many(5, "pass"), valid=60, refused={"no_response": 30, "truncated": 10} | unknowable)
    rate = only_rate(ledger)
    assert (rate.pass_rate, rate.unanswered, rate.unanswered_share) == (1, 30, 0.3)


def test_a_rate_is_exact_when_every_turn_was_judged(ledger):
    for hour, (passed, failed) in enumerate([(3, 2), (4, 1)]):
        baseline = many(passed, "pass") + many(failed, "fail")
        diverse = many(20 - passed, "pass", "diverse") + many(5 - failed, "fail", "diverse")
        add_round(ledger, baseline + diverse, valid=25, start=NOON + hour * HOUR)
    rate = only_rate(ledger)
    assert (rate.pass_rate, rate.low, rate.high, rate.exact, rate.n) == (0.8, 0.8, 0.8, True, 50)
    add_round(ledger, many(5, None), valid=5, start=NOON + 2 * HOUR)
    rate = only_rate(ledger)
    assert (rate.pass_rate, rate.low, rate.high, rate.exact) == (0.8, 40 / 55, 45 / 55, False)


def test_the_interval_leaves_out_what_the_known_verdicts_rule_out(ledger):
    chosen = many(2, "pass") + many(3, "fail") + many(38, "pass", "diverse") + many(5, "fail", "diverse")
    add_round(ledger, chosen, valid=50)
    rate = only_rate(ledger)
    assert (rate.pass_rate, rate.low, rate.high, rate.exact) == (0.8, 0.8, 0.84, False)


def test_the_interval_allows_for_a_judge_that_errors_on_the_bad_answers(ledger):
    add_round(ledger, many(125, "pass") + many(75, "errored"), valid=4000)
    rate = only_rate(ledger)
    assert rate.low < 125 / 200 < rate.pass_rate == rate.high == 1


def test_turns_that_the_application_sampled_weigh_what_they_stand_for(ledger):
    add_round(ledger, many(10, "pass"), valid=10)
    busy = [label("", "", 10, weight=90, valid_weight=90)]
    add_round(ledger, many(10, "fail", weight=9), valid=10, start=NOON, labels=busy)
    rate = only_rate(ledger)
    assert (rate.pass_rate, rate.exact, rate.all_turns.stands_for) == (0.1, False, 100)


@pytest.mark.parametrize(("baseline", "valid"), [((3, 2), 900), ((5, 0), 900), ((0, 5), 30), ((3, 2), 15)])
def test_the_rate_can_be_rebuilt_from_the_picks_weights(ledger, baseline, valid):
    first = many(baseline[0], "pass") + many(baseline[1], "fail") + many(5, "pass", "diverse")
    first += many(5, "fail", "diverse")
    second = [*many(2, "pass"), Chosen("errored"), Chosen("skipped")]
    add_round(ledger, first, valid=valid)
    add_round(ledger, second, valid=8, start=NOON)
    rate, totals = only_rate(ledger), Counter()
    with ledger.read() as db:
        weights = sampling_weights(db, EVERYTHING)
    for one in first + second:
        totals[one.verdicts] += weights[one.trace_id][rate.criteria_id]
    assert totals["pass"] / (totals["pass"] + totals["fail"]) == pytest.approx(rate.pass_rate)


def test_failures_that_move_the_rate_give_no_weight_to_passes_that_were_sought_out(ledger):
    sought = many(5, "pass", "diverse")
    add_round(ledger, many(4, "pass") + many(10, "fail", "diverse") + sought, valid=100)
    with ledger.read() as db:
        weights = sampling_weights(db, EVERYTHING)
    assert only_rate(ledger).pass_rate == pytest.approx(0.9)
    assert not any(weight for one in sought for weight in weights[one.trace_id].values())


def test_the_share_that_passes_every_evaluator_and_its_change_in_a_week(ledger):
    def judged(first, second, count):
        return many(count, {"coherence": first, "tools": second})

    add_round(
        ledger,
        judged("pass", "skipped", 9) + judged("fail", "pass", 1),
        agent="shop:1",
        start=NOON - 200 * HOUR,
    )
    chosen = judged("pass", "pass", 6) + judged("fail", "pass", 2) + judged("pass", "fail", 2)
    add_round(ledger, chosen + judged("fail", "errored", 1), agent="shop:2")
    with ledger.read() as db:
        (total,) = reports(db, EVERYTHING, NOON, name_of=without_version)
    joint = total.all_evaluators
    assert (joint.pass_rate, joint.week_before, joint.this_week) == pytest.approx((0.75, 0.9, 0.6))
    assert joint.change_low < joint.change == pytest.approx(-0.3)
    assert (joint.evaluators, joint.n) == (["coherence", "tools"], 20)


def test_a_window_counts_if_any_of_it_is_in_the_range(ledger):
    for hour, verdict in enumerate(["fail", "pass", "fail"]):
        add_round(ledger, [Chosen(verdict)], start=NOON + hour * HOUR)
    assert only_rate(ledger, Scope(NOON + HOUR, NOON + 2 * HOUR)).n == 1
    assert only_rate(ledger, Scope(NOON + HOUR - 1, NOON + 2 * HOUR + 0.5)).n == 3


def test_history_keeps_quiet_periods_and_widens_them_for_a_month(ledger):
    add_round(ledger, [Chosen("pass")], start=NOON, refused={"no_response": 25})
    add_round(ledger, [Chosen("fail")], start=NOON + 2 * HOUR, valid=300)
    add_round(ledger, [Chosen("fail")], start=NOON + HOUR, agent="other")
    add_round(ledger, [], start=NOON + 30 * 24 * HOUR)
    with ledger.read() as db:
        hours = history(db, "shop", Scope(until=NOON + 5 * HOUR), HOUR)
        days = history(db, "shop", EVERYTHING, HOUR)
    assert [[rate.pass_rate for rate in period.rates] for period in hours] == [[1], [], [0]]
    assert [period.unanswered_share for period in hours] == [0.2, None, 0]
    assert len(days) == 31
    assert days[0].rates[0].pass_rate == 0.25


@pytest.mark.parametrize(
    ("share", "text"), [(1, "100%"), (0.9996, ">99.9%"), (0.8, "80.0%"), (0.0004, "<0.1%"), (0, "0%")]
)
def test_a_share_is_never_rounded_to_all_or_none(share, text):
    assert percent(share) == text

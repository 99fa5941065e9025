from functools import cache

import numpy as np
import pytest

from otel_eval_forwarder.records.v1.shortlist_pb2 import Tally
from otel_eval_forwarder.results.comparison import (
    FINDINGS_RISK,
    FISHER_LEVEL,
    RATES_RISK,
    fails_alone,
    fisher,
    worse_versions,
)
from otel_eval_forwarder.results.estimate import Observed, difference
from otel_eval_forwarder.results.findings import VersionVerdicts
from tests.results.history import HOUR, NOON, Chosen, add_round, label, many

sqlite_only = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)


def verdicts(passed, failed, **more):
    return [Chosen(verdict, **more) for verdict in ["pass"] * passed + ["fail"] * failed]


def test_a_lower_pass_rate_is_worse_and_sets_the_exit_status(ledger, command):
    add_round(ledger, verdicts(1, 9), agent="shop:9", start=NOON - 2 * HOUR)
    add_round(ledger, verdicts(58, 2), agent="shop:10")
    add_round(ledger, verdicts(20, 20), agent="shop:11", start=NOON)
    ran = command("compare", "shop", "--json")
    (row,) = ran.rows
    (rate,) = row["pass_rates"]
    assert (ran.status, row["old_version"], row["new_version"], row["conclusion"]) == (3, "10", "11", "worse")
    assert rate["low"] < rate["difference"] == pytest.approx(0.5 - 58 / 60)
    assert rate["difference"] < rate["high"] < 0
    assert command("compare", "shop").out.startswith(
        "shop is worse in version 11 than in version 10: its pass"
    )
    better = command("compare", "shop:10", "--json")
    assert (better.status, better.rows[0]["conclusion"]) == (0, "better")


def test_a_canary_that_was_rolled_back_is_no_longer_flagged_nor_the_next_one_s_yardstick(ledger, command):
    def flagged():
        assert command("compare", "shop").status == 3
        with ledger.read() as db:
            return worse_versions(db)

    add_round(ledger, verdicts(58, 2), agent="shop:1", start=NOON - 40 * HOUR)
    add_round(ledger, verdicts(20, 20), agent="shop:2", start=NOON - 39 * HOUR)
    assert flagged() == {"shop": "2"}
    add_round(ledger, agent="shop:1")
    assert flagged() == {}
    add_round(ledger, verdicts(20, 20), agent="shop:3", start=NOON)
    assert flagged() == {"shop": "3"}


@sqlite_only
def test_it_says_how_many_more_verdicts_it_needs_and_those_decide_it(ledger, command):
    add_round(ledger, verdicts(20, 0), agent="shop:1")
    add_round(ledger, verdicts(10, 0), agent="shop:2", start=NOON)
    (row,) = command("compare", "shop", "--json").rows
    assert row["conclusion"] == "undecided"
    assert f"about {row['more_verdicts']['2']} more baseline verdicts on version 2" in row["sentence"]
    assert (command("compare", "shop").status, command("compare", "shop", "--strict").status) == (0, 4)
    for version, more in row["more_verdicts"].items():
        add_round(
            ledger,
            many(more, "pass"),
            agent=f"shop:{version}",
            start=NOON + HOUR,
            valid=more * 5 * int(version),
        )
    assert command("compare", "shop", "--json").rows[0]["conclusion"] == "no_worse"


def test_service_versions_that_run_side_by_side_are_told_apart(ledger, command):
    def counted(**counts):
        return {
            "valid": sum(valid for valid, _ in counts.values()),
            "tallies": [Tally(outcome="no_response", traces=lost) for _, lost in counts.values() if lost],
            "labels": [label("version", version, valid, lost) for version, (valid, lost) in counts.items()],
        }

    add_round(ledger, verdicts(5, 0, version="b7"), **counted(b7=(500, 0)))
    chosen = verdicts(4, 0, version="b7") + verdicts(1, 0, version="a1")
    add_round(ledger, chosen, start=NOON, **counted(b7=(400, 0), a1=(70, 30)))
    (row,) = command("compare", "shop", "--json").rows
    assert (row["old_version"], row["new_version"], row["conclusion"]) == ("b7", "a1", "worse")
    assert (row["unanswered"]["old"], row["unanswered"]["new"]) == (0, 0.3)
    assert (row["pass_rates"][0]["old_n"], row["pass_rates"][0]["new_n"]) == (9, 1)
    assert [finding["version"] for finding in command("findings", "--json").rows] == ["a1"]


@sqlite_only
@pytest.mark.parametrize("answer", [None, "Sorry, that service is unavailable."])
def test_a_kind_of_request_that_only_the_new_version_fails_makes_it_worse(shop, command, answer):
    shop.windows(4, agent="shop:1")
    shop.windows(2, ["rates"], "shop:2", answer=answer)
    ran = command("compare", "shop", "--json")
    (row,) = ran.rows
    assert (ran.status, row["pass_rates"][0]["difference"], len(row["only_new"])) == (3, 0, 1)
    assert "8 of 8 requests of one kind" in row["sentence"]
    assert "exchange" in command("compare", "shop").out


@sqlite_only
def test_a_kind_that_both_fail_or_that_the_old_one_never_met_does_not(shop, command):
    shop.windows(2, ["rates"], "shop:1")
    for _ in range(3):
        new = [Chosen("fail", "diverse", text=f"refund voucher {w}", answer="voucher expired") for w in "abc"]
        shop.window(["rates"], "shop:2", extra=new)
    (row,) = command("compare", "shop", "--json").rows
    assert row["conclusion"] == "undecided"
    assert ["voucher" in finding["label"] for finding in row["only_new"]] == [True]
    assert "9 of 9 requests of one kind" in row["sentence"]
    assert "against 0 of 0 before, which is too few to tell" in row["sentence"]


@sqlite_only
def test_a_change_of_judge_is_not_taken_for_a_change_of_version(ledger, command):
    add_round(ledger, verdicts(50, 0, model="lenient"), agent="shop:1")
    add_round(ledger, verdicts(10, 40, model="strict"), agent="shop:2", start=NOON)
    (row,) = command("compare", "shop", "--json").rows
    assert (row["conclusion"], row["pass_rates"]) == ("undecided", [])


@sqlite_only
def test_what_cannot_be_compared_gets_a_message(ledger, command):
    assert command("compare", "shop").status == 1
    for agent in ("shop:1 [env=a]", "shop:1 [env=b]"):
        add_round(ledger, agent=agent)
    several, one = command("compare", "shop"), command("compare", "shop [env=a]")
    assert (several.status, one.status) == (2, 1)
    assert "'shop [env=b]'" in several.err
    assert "service.version" in one.err
    assert "Its versions: 1" in command("compare", "shop [env=a]", "--new", "2").err


@cache
def differs(old_passed, old_n, new_passed, new_n):
    low, high = difference(
        Observed(old_passed / old_n, old_n), Observed(new_passed / new_n, new_n), RATES_RISK
    )
    return low > 0 or high < 0


@pytest.mark.parametrize("rate", [0.5, 0.9, 0.99])
@pytest.mark.parametrize(("head_start", "old_each", "new_each"), [(0, 5, 5), (500, 0, 5), (100, 9, 1)])
def test_equal_versions_are_seldom_called_different_though_asked_after_every_window(
    rate, head_start, old_each, new_each
):
    rng, trials, windows = np.random.default_rng(0), 200, np.arange(1, 101)
    sizes = (head_start + old_each * windows).tolist(), (new_each * windows).tolist()
    alarms = 0
    for _ in range(trials):
        old = rng.binomial(head_start, rate) + rng.binomial(old_each, rate, len(windows)).cumsum()
        new = rng.binomial(new_each, rate, len(windows)).cumsum()
        alarms += any(map(differs, old.tolist(), sizes[0], new.tolist(), sizes[1]))
    print(f"{alarms} of {trials}")
    assert alarms / trials <= RATES_RISK


@cache
def only_new_fails(old_failed, old_n, new_failed, new_n):
    old, new = (
        VersionVerdicts("", n - failed, failed) for failed, n in ((old_failed, old_n), (new_failed, new_n))
    )
    return fails_alone(new, old) and fisher(old, new) <= FISHER_LEVEL


@pytest.mark.parametrize("failing", [0.5, 0.7, 0.9])
@pytest.mark.parametrize("old_n", [2, 5, 10, 20])
def test_a_kind_that_equal_versions_fail_is_seldom_held_against_the_new_one(failing, old_n):
    rng, trials, alarms = np.random.default_rng(0), 1000, 0
    for old in rng.binomial(old_n, failing, trials).tolist():
        new = rng.binomial(2, failing, 40).cumsum().tolist()
        alarms += any(only_new_fails(old, old_n, failed, 2 * w) for w, failed in enumerate(new, 1))
    print(f"{alarms} of {trials}")
    assert alarms / trials <= FINDINGS_RISK

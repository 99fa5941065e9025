import time

import pytest

from otel_eval_forwarder.demo.standins import JUDGE_MODEL
from otel_eval_forwarder.model.criteria import Criteria
from otel_eval_forwarder.records.v1.shortlist_pb2 import Tally
from otel_eval_forwarder.results.comparison import compare, standing, worse_versions
from otel_eval_forwarder.settings import PREFIX
from tests.results.history import HOUR, NOON, Chosen, add_round, add_scores, label, many
from tests.standins.foundry import FoundryStandIn
from tests.standins.model import MODEL, ModelStandIn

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
        "shop is worse in version 11 than in version 10: "
        "it passes coherence on 50.0% of turns, against 96.7%.\n"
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
    assert f"8 of 8 requests of the kind “{row['only_new'][0]['label']}”" in row["sentence"]
    assert "8 of 8 requests of one kind" in row["alert_text"]
    assert row["only_new"][0]["label"] not in row["alert_text"]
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
    assert "9 of 9 requests of the kind" in row["sentence"]
    assert "against 0 of 0, which is too few to tell" in row["sentence"]


def compared(ledger, name="shop", **options):
    with ledger.read() as db:
        return compare(db, name, **options)


def release(ledger, version, chosen, **options):
    start = NOON + HOUR * int(version)
    add_round(ledger, chosen, agent=f"shop:{version}", start=start, **{"valid": 5000} | options)


@sqlite_only
@pytest.mark.parametrize("change", [{"model": "strict"}, {"rubric_version": "b2"}, {"threshold": 5}])
def test_a_change_of_criteria_is_not_taken_for_a_change_of_version(shop, command, change):
    shop.windows(3, agent="shop:1")
    strict = [shop.turn(topic, "fail", criteria=change) for topic in ["rates", "parcels"] * 8]
    passing = [shop.turn(f"topic {n}", criteria=change) for n in range(17)]
    add_round(shop.ledger, strict + passing, agent="shop:2", start=shop.start, traffic=passing * 4 + strict)
    ran = command("compare", "shop", "--json")
    (row,) = ran.rows
    assert (ran.status, row["conclusion"], row["pass_rates"]) == (0, "undecided", [])
    assert row["only_new"] == []
    assert "baseline of version 1 was not judged by the current criteria of coherence" in row["sentence"]
    with shop.ledger.read() as db:
        assert worse_versions(db) == {}


@pytest.mark.parametrize(
    ("store_settings", "judge"), [("sqlite", "traces"), ("postgres", "local")], indirect=["store_settings"]
)
def test_it_offers_to_judge_the_old_baseline_again_and_then_decides(ledger, command, monkeypatch, judge):
    with ModelStandIn() as model, FoundryStandIn() as foundry:
        given = {"JUDGE": judge, "JUDGE_URL": model.url, "JUDGE_MODEL": MODEL, "EVALUATORS": "coherence"}
        given |= {"POLL_SECONDS": "0.05", "EVALUATOR_THRESHOLDS": "coherence=2"}
        environment = foundry.environment() | {"FOUNDRY_MODEL_NAME": JUDGE_MODEL}
        for name, value in (environment | {PREFIX + name: value for name, value in given.items()}).items():
            monkeypatch.setenv(name, value)
        now = {"judge": judge, "model": MODEL if judge == "local" else JUDGE_MODEL, "threshold": 4}
        old, start = many(12, "pass"), int(time.time()) - 2 * HOUR
        add_round(ledger, old + many(3, "pass", "diverse"), agent="shop:1", start=start)
        add_round(ledger, many(12, "fail", criteria=now), agent="shop:2", start=start + HOUR)
        offered = command("compare", "shop")
        assert (offered.status, "`--judge-again` would judge 12 stored baseline picks" in offered.out) == (
            0,
            True,
        )

        mismatched = command("compare", "shop", "--judge-again")
        assert (mismatched.status, "the sidecar's settings" in mismatched.err) == (2, True)
        monkeypatch.setenv(PREFIX + "EVALUATOR_THRESHOLDS", "coherence=4")
        for _ in range(2):
            (row,) = command("compare", "shop", "--judge-again", "--json").rows
            assert (row["conclusion"], row["pass_rates"][0]["old_n"], row["can_judge_again"]) == (
                "worse",
                12,
                0,
            )
            assert len(model.billed) + foundry.billed().total() == 12
    assert [row["n"] for row in command("results", "--agent", "shop:1", "--json").rows] == [12, 12]


@sqlite_only
def test_an_evaluator_that_was_reworded_or_added_is_not_dropped(ledger, command):
    def judged(version, tone, **criteria):
        release(ledger, version, chosen := many(180, "pass"))
        if tone:
            with ledger.write() as db:
                rubric = Criteria(evaluator="tone", judge="local", **criteria)
                add_scores(db, rubric, [(one.trace_id, tone, "") for one in chosen])

    judged("1", None)
    judged("2", "pass", rubric_version="a")
    judged("3", "fail", rubric_version="b")
    for new in ("2", "3"):
        ran = command("compare", "shop", "--strict", "--new", new)
        assert ran.status == 4
        assert "not judged by the current criteria of tone" in ran.out


@pytest.mark.parametrize(
    ("chosen", "options", "words"),
    [
        ({"errored": 150}, {}, "errored or refused on 150 of 400 picks of version 2 for coherence"),
        ({None: 150}, {}, "No verdict has come for 150 baseline picks of version 2"),
        ({}, {"refused": {"too_large": 1250}}, "20.0% of the turns of version 2, which were refused"),
        ({}, {"refused": {"no_content": 1250}}, "20.0% of the turns of version 2, which were refused"),
    ],
)
def test_turns_with_no_verdict_that_could_hide_a_drop_leave_it_undecided(ledger, chosen, options, words):
    release(ledger, "1", many(250, "pass"))
    lacking = [one for verdict, count in chosen.items() for one in many(count, verdict)]
    release(ledger, "2", many(250, "pass") + lacking, **options)
    found = compared(ledger)
    assert (found.conclusion, found.more_verdicts) == ("undecided", {})
    assert found.sentence.startswith("Too much is missing to tell whether shop is worse in version 2")
    assert words in found.sentence


@sqlite_only
def test_a_few_such_turns_are_named_and_decide_nothing(ledger):
    for version in "12":
        chosen = many(300, {"coherence": "pass", "tools": "skipped"}) + many(
            2, {"coherence": "errored", "tools": "skipped"}
        )
        release(ledger, version, chosen, refused={"no_response": 500, "too_large": 10})
    found = compared(ledger)
    assert (found.conclusion, len(found.missing)) == ("no_worse", 6)


@sqlite_only
def test_an_evaluator_that_no_longer_applies_is_not_passed_over(ledger):
    release(ledger, "1", many(150, {"coherence": "pass", "tools": "pass"}))
    release(ledger, "2", many(150, {"coherence": "pass", "tools": "skipped"}))
    found = compared(ledger)
    assert found.conclusion == "undecided"
    assert "No baseline pick of version 2 so far is one that tools applies to" in found.sentence


@sqlite_only
@pytest.mark.parametrize(
    ("errored", "refused", "conclusion"),
    [(60, {}, "undecided"), (0, {"no_response": 2000}, "undecided"), (0, {"no_content": 2000}, "worse")],
)
def test_a_fix_that_answers_what_the_old_version_lost_is_not_worse(ledger, errored, refused, conclusion):
    release(ledger, "1", many(140, "pass") + many(errored, "errored"), refused=refused)
    release(ledger, "2", verdicts(170, 30))
    assert compared(ledger).conclusion == conclusion


@sqlite_only
def test_a_time_when_the_judge_was_down_does_not_excuse_a_worse_version(ledger):
    release(ledger, "1", many(140, "pass"))
    release(ledger, "1", many(100, None, state="expired"))
    release(ledger, "2", verdicts(170, 30))
    assert compared(ledger).conclusion == "worse"


def test_it_compares_any_label_and_lists_the_figures_that_changed(ledger, command):
    def model(name, turns, seconds, tool_errors):
        sums = {"seconds": turns * seconds, "seconds_squared": turns * (seconds**2 + 1)}
        return label("model", name, turns, with_figures=turns, tool_errors=tool_errors, **sums)

    chosen = verdicts(83, 2, labels={"model": "big"}) + verdicts(5, 10, labels={"model": "small"})
    add_round(ledger, chosen, valid=2000, labels=[model("big", 1700, 4, 17), model("small", 300, 4.1, 60)])
    ran = command("compare", "shop", "--by", "model", "--json")
    (row,) = ran.rows
    assert (ran.status, row["label"], row["old_version"], row["new_version"]) == (3, "model", "big", "small")
    assert row["sentence"].startswith("shop is worse with model small than with model big: it passes")
    assert [(one["figure"], one["old"], one["new"]) for one in row["changed"]] == [
        ("tool_error_share", 0.01, 0.2)
    ]
    assert "Tool errors" in command("compare", "shop", "--by", "model").out
    assert command("compare", "shop", "--by", "model", "--new", "big").status == 0
    assert "Did you mean 'model'?" in command("compare", "shop", "--by", "modle").err


@sqlite_only
def test_a_service_version_can_be_named_like_an_agent_s_own(ledger, command):
    for hour, version in enumerate("123"):
        labels = [label("version", version, 100)]
        add_round(ledger, verdicts(5, 0, version=version), start=NOON + hour * HOUR, labels=labels)
    found = compared(ledger, "shop:2")
    assert (found.old_version, found.new_version) == ("1", "2")
    assert "ran before 1" in command("compare", "shop:1").err
    assert [row["labels"]["version"] for row in command("export", "--agent", "shop:2").rows] == ["2"] * 5


@sqlite_only
def test_a_version_asks_for_baseline_picks_only_while_they_can_decide_it(ledger):
    def wants_more():
        with ledger.read() as db:
            return standing(db, "shop", ["shop:1", "shop:2"])[1]

    release(ledger, "1", many(200, "pass"))
    assert not wants_more()
    release(ledger, "2", many(5, "pass"), valid=100)
    assert wants_more()
    release(ledger, "2", many(200, "pass"))
    assert not wants_more()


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

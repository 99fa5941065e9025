import time

import pytest

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.records.v1.shortlist_pb2 import Tally
from otel_eval_forwarder.results.funnel import progress
from otel_eval_forwarder.results.scope import EVERYTHING, parse_time
from tests.results.history import HOUR, NOON, REPORT, Chosen, add_round, label, many


def test_a_busy_window_counts_for_more_than_two_quiet_ones(ledger, command):
    for hour, (valid, verdict) in enumerate([(3200, "pass"), (400, "fail"), (400, "fail")]):
        chosen = many(20, verdict) + many(80, verdict, "diverse")
        add_round(ledger, chosen, valid=valid, start=NOON + hour * HOUR)
    (row,) = command("results", "--json").rows
    assert (row["agent"], row["evaluator"], row["n"], row["coverage"]) == ("shop", "coherence", 60, 1)
    assert row["pass_rate"] == pytest.approx(0.80)
    assert row["low"] < 0.80 < row["high"]
    assert row["effective_n"] == 30.3
    assert row["diverse_pass_rate"] == pytest.approx(1 / 3)
    assert "80.0%" in command("results").out


def test_json_has_one_row_for_each_agent_and_evaluator_with_its_own_failures(ledger, command):
    old, new = (Chosen({"coherence": "fail", "violence": "pass"}, reason=reason) for reason in ("Old", "New"))
    add_round(ledger, [old])
    add_round(ledger, [new], start=NOON)
    add_round(ledger, [Chosen("fail", reason="Other")], agent="bank")
    rows = command("results", "--json", "--failing", "1").rows
    assert [(row["agent"], row["evaluator"], [f["reason"] for f in row["failing"]]) for row in rows] == [
        ("bank", "coherence", ["Other"]),
        ("shop", "coherence", ["New"]),
        ("shop", "violence", []),
    ]
    assert rows[1]["failing"][0].items() >= {"trace_id": new.trace_id, "report_url": REPORT}.items()


def test_the_table_lists_failures_and_keeps_their_words_from_driving_the_terminal(ledger, command):
    failed = Chosen("fail", text="\x1b]0;title\x07[red]hi", reason="Wrong\x1b[2J\nanswer")
    add_round(ledger, [failed, Chosen("errored")], agent="[bold]\x1b[31mshop", refused={"no_response": 25})
    out = command("results").out
    for part in (failed.trace_id, REPORT, "[red]hi", "[bold]", "20.0% of turns unanswered", "1 errored"):
        assert part in out
    assert "\x1b" not in out


def test_it_takes_agents_and_a_range(ledger, command):
    this_hour = int(time.time()) // HOUR * HOUR
    add_round(ledger, [Chosen("pass")], agent="shop:1", start=NOON - 5 * 365 * 24 * HOUR)
    add_round(ledger, [Chosen("pass")], agent="shop:2", start=this_hour)
    add_round(ledger, [Chosen("pass")], agent="shopper", start=this_hour)

    def agents(*options):
        return [row["agent"] for row in command("results", "--json", *options).rows]

    assert agents("--agent", "shop") == ["shop:1", "shop:2"]
    assert agents("--agent", "shop:1", "--agent", "shopper") == ["shop:1", "shopper"]
    assert agents("--since", "2h") == ["shop:2", "shopper"]
    assert agents("--until", "2022-01-01") == ["shop:1"]
    wrong = command("results", "--agent", "shoper")
    assert wrong.status == 2
    assert "Did you mean 'shopper'?" in wrong.err
    assert "`results` lists the agents" in command("results", "--agent", "billing").err
    assert command("results", "--since", "1h", "--until", "2h").status == 2


def test_with_nothing_stored_it_says_where_it_looked(command):
    ran = command("results", "--json")
    assert (ran.status, ran.out) == (0, "")
    assert "EVAL_FORWARDER_STATE_DIR" in ran.err


def test_it_says_why_an_agent_has_no_scores(ledger, command):
    add_round(ledger, many(2, None), agent="dry", dry_run=True)
    add_round(ledger, agent="mute", valid=0, refused={"no_response": 9})
    add_round(ledger, many(2, None), agent="new")
    ran = command("results")
    dry, mute, new = ran.err.splitlines()
    assert (ran.status, ran.out) == (0, "")
    assert "dry run" in dry
    assert "100% of turns unanswered" in mute
    assert "2 picks still on the way" in new


def test_it_reads_while_a_writer_holds_the_ledger(ledger, command):
    add_round(ledger, [Chosen("pass")])
    with ledger.write():
        assert len(command("results", "--json").rows) == 1


@pytest.mark.parametrize(
    "text",
    [
        *("24h", " 1D ", "1440m", "1 day ago", "24 hours"),
        *(
            "2026-03-01T12:00",
            "2026-03-01 12:00:00 UTC",
            "2026-03-01t12:00:00.000z",
            "2026-03-01T13:00+01:00",
        ),
    ],
)
def test_times_are_read_as_people_type_them(text):
    assert parse_time(text, now=NOON + 24 * HOUR) == NOON


@pytest.mark.parametrize("text", ["24", "yesterday", "01/03/2026", "1 month", "-1h", "9" * 400 + "h"])
def test_an_unclear_time_is_refused_with_examples(text):
    with pytest.raises(UsageError, match="24h"):
        parse_time(text, now=NOON)


def test_judges_are_mixed_only_when_asked(ledger, command):
    add_round(ledger, [Chosen("pass", model="old"), Chosen("pass", model="old")])
    add_round(ledger, [Chosen("fail", model="new")], start=NOON)
    rows = command("results", "--json").rows
    assert [(row["model"], row["current"], row["pass_rate"]) for row in rows] == [
        ("new", True, 0),
        ("old", False, 1),
    ]
    assert "coherence (earlier): from 2026-03-01 12:10 UTC, judged by traces, old." in command("results").out
    (mixed,) = command("results", "--json", "--mix-judges").rows
    assert (mixed["model"], mixed["pass_rate"]) == (None, 0.5)


def test_details_has_the_other_picks_and_a_rubric_s_words(ledger, command):
    rubric = {"rubric_version": "ab12", "rubric": "Is it polite?"}
    add_round(ledger, [Chosen("pass", criteria=rubric), Chosen("fail", "diverse", criteria=rubric)])
    brief, details = command("results").out, command("results", "--details").out
    for words in ("not representative", "Is it polite?"):
        assert words in details
        assert words not in brief


def test_by_gives_each_value_s_rate_beside_what_is_known_of_all_its_turns(ledger, command):
    small = {"labels": {"model": "small"}}
    chosen = many(17, "pass", labels={"model": "big"}) + many(1, "pass", **small) + many(3, "fail", **small)
    labels = [
        label("model", "big", 800, with_figures=800, seconds=1600),
        label("model", "small", 150, 50, with_figures=200, seconds=100, cut_off=20),
    ]
    add_round(ledger, chosen, valid=1000, refused={"no_response": 50}, labels=labels)
    big, small, none = command("results", "--by", "Model", "--json").rows
    assert [
        (row["level"], row["label"], row["value"], row["pass_rate"], row["valid"])
        for row in (big, small, none)
    ] == [
        ("turn", "model", "big", 1, 800),
        ("turn", "model", "small", 0.25, 150),
        ("turn", "model", "", None, 50),
    ]
    assert (len(big["failing"]), len(small["failing"])) == (0, 3)
    expected = {"unanswered_share": 0.25, "cut_off_share": 0.1, "mean_seconds": 0.5, "mean_tokens": None}
    assert small["all_turns"].items() >= expected.items()
    assert "Cut off" in command("results", "--by", "model").out
    wrong = command("results", "--by", "customer.tier")
    assert (wrong.status, "LABEL_ATTRIBUTES" in wrong.err) == (2, True)


def test_by_needs_no_judge(ledger, command):
    add_round(ledger, labels=[label("model", "big", 100)], dry_run=True)
    (row,) = command("results", "--by", "model", "--json").rows
    assert (row["value"], row["evaluator"], row["all_turns"]["turns"]) == ("big", None, 100)


@pytest.mark.parametrize("in_key", [True, False])
def test_both_kinds_of_version_give_the_same_slices_and_total(ledger, command, in_key):
    for hour, (version, valid, verdict) in enumerate([("1", 300, "pass"), ("2", 100, "fail")]):
        where = {"agent": f"shop:{version}"} if in_key else {"labels": [label("version", version, valid)]}
        add_round(ledger, many(5, verdict, version=version), valid=valid, start=NOON + hour * HOUR, **where)

    def rows(*options):
        return [(r["agent"], r["value"], r["pass_rate"]) for r in command("results", "--json", *options).rows]

    assert rows("--by", "version") == [("shop", "1", 1), ("shop", "2", 0)]
    assert rows("--total") == [("shop", None, 0.75)]
    assert [rate for *_, rate in rows("--agent", "shop:2")] == [0]


def test_refused_turns_stand_beside_the_rate_and_a_pause_is_not_unanswered(ledger, command):
    paused = Tally(outcome="no_response", hint_code="paused", traces=30)
    add_round(ledger, [Chosen("pass")], valid=51, refused={"too_large": 49, "filtered": 9}, tallies=[paused])
    (row,) = command("results", "--json").rows
    assert (row["refused"], row["refused_share"], row["unanswered_share"]) == (49, 0.49, 0)
    assert "49 refused (49.0%)" in command("results").out


def test_a_failing_turn_is_listed_once_with_its_answer_and_can_be_searched_for(ledger, command):
    both = Chosen({"coherence": "fail", "tools": "fail"}, text="x " * 400 + "STRASSE", answer="No idea.")
    other = Chosen({"coherence": "fail", "tools": "pass"}, reason="It is 100% rude.")
    add_round(ledger, [both, other])

    def listed(*options):
        out = command("results", *options).out
        return [out.count(pick.trace_id) for pick in (both, other)]

    assert "Answer:  No idea." in command("results").out
    assert "(1 of 2 turns)" in command("results", "--failing", "1").out
    assert listed() == [1, 1]
    assert listed("--evaluator", "tools") == listed("--search", "idea straße") == [1, 0]
    assert listed("--search", "100%") == [0, 1]


def test_an_agent_whose_every_judgement_errored_says_why(ledger, command):
    add_round(ledger, [Chosen("errored", reason="The deployment was not found.") for _ in range(3)])
    assert "3 picks errored" in command("results").err
    assert "coherence: The deployment was not found." in command("results").err
    with ledger.read() as db:
        assert (progress(db, EVERYTHING)["shop"]["scored"], progress(db, EVERYTHING)["shop"]["errored"]) == (
            0,
            3,
        )

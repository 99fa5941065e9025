import pytest

from otel_eval_forwarder.ledger.tables import contents
from tests.results.history import Chosen, add_round, many, new_id

sqlite_only = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)


def test_overturning_failures_changes_the_lists_and_not_the_pass_rate(ledger, command):
    wrong, right, passed = Chosen("fail"), Chosen("fail"), Chosen("pass")
    add_round(ledger, [wrong, right, passed, *many(1, "pass")])
    assert "pass on review" in command("review", wrong.trace_id, "--verdict", "pass", "--note", "Fine.").out
    command("review", right.trace_id, "--verdict", "fail")
    command("review", passed.trace_id, "--verdict", "pass")
    (row,) = command("results", "--json").rows
    assert (row["pass_rate"], [f["trace_id"] for f in row["failing"]]) == (0.5, [right.trace_id])
    expected = {"reviewed": 3, "agreed": 2, "fails_overturned": 1, "fails_reviewed": 2, "passes_reviewed": 1}
    assert row["agreement"].items() >= expected.items()
    assert "66.7% of 3" in command("results").out
    assert [one["trace_id"] for one in command("export", "--verdict", "fail").rows] == [right.trace_id]
    (score,) = command("explain", wrong.trace_id, "--json").rows[0]["scores"]
    assert (score["verdict"], score["review"]["judge_verdict"], score["review"]["note"]) == (
        "pass",
        "fail",
        "Fine.",
    )


@sqlite_only
def test_the_right_answer_is_exported_and_outlasts_a_second_review(ledger, command):
    pick = Chosen("pass")
    add_round(ledger, [pick])
    command("review", pick.trace_id, "--verdict", "fail", "--answer", "On Monday.")
    command("review", pick.trace_id, "--verdict", "FAIL", "--note", "Checked twice.")
    (row,) = command("export", "--format", "agent").rows
    assert (row["ground_truth"], row["response_text"], row["scores"][0]["verdict"]) == (
        "On Monday.",
        pick.answer,
        "fail",
    )
    assert [m["content"] for m in command("export", "--format", "chat").rows[0]["messages"]] == [
        pick.text,
        "On Monday.",
    ]


@sqlite_only
def test_an_unnamed_evaluator_is_guessed_only_where_that_is_safe(ledger, command):
    mixed = Chosen({"coherence": "fail", "tools": "skipped", "violence": "pass"})
    sound = Chosen({"coherence": "pass", "violence": "pass"})
    add_round(ledger, [mixed, sound])

    def reviewed(pick, *options):
        (row,) = command("review", pick.trace_id, "--json", "--verdict", *options).rows
        return [score["evaluator"] for score in row["scores"] if "review" in score]

    assert reviewed(mixed, "fail") == ["coherence"]
    assert reviewed(mixed, "pass") == ["coherence", "violence"]
    unclear = command("review", sound.trace_id, "--verdict", "fail")
    assert (unclear.status, "coherence, violence" in unclear.err) == (2, True)
    assert reviewed(sound, "fail", "--evaluator", "builtin.coherence") == ["coherence"]


@sqlite_only
def test_a_trace_with_several_judged_turns_needs_the_span(ledger, command):
    first = Chosen("pass")
    later = Chosen("pass", later_turn_of=first.trace_id)
    add_round(ledger, [first, later])
    span_id = later.trace_id[16:]
    assert span_id in command("review", first.trace_id, "--verdict", "fail").err
    (row,) = command("review", first.trace_id, "--span-id", span_id, "--verdict", "fail", "--json").rows
    assert row["turn_id"] == later.trace_id
    turns = command("explain", first.trace_id, "--json").rows
    assert [(t["trace_id"], t["turn_id"], t["scores"][0]["verdict"]) for t in turns] == [
        (first.trace_id, first.trace_id, "pass"),
        (first.trace_id, later.trace_id, "fail"),
    ]


@sqlite_only
def test_what_cannot_be_reviewed_is_refused(ledger, command):
    pick = Chosen("pass")
    add_round(ledger, [pick])
    assert command("review", new_id(), "--verdict", "pass").status == 1
    assert command("review", pick.trace_id, "--verdict", "pass", "--evaluator", "fluency").status == 2
    assert "20,000" in command("review", pick.trace_id, "--verdict", "pass", "--note", "x" * 20_001).err
    with ledger.write() as db:
        db.execute(contents.delete())
    assert "purged" in command("review", pick.trace_id, "--verdict", "pass", "--note", "Hers.").err

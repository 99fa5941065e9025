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


@sqlite_only
@pytest.mark.parametrize(
    "text",
    [
        '```\n# Mine\n{{"id": "{a}", "verdict": "Fail.", "note": "Late, again"}}\n'
        '{{"id": "{b}", "verdict": "pass"}}\n{{"id": "{c}"}}\n```',
        'trace_id,verdict,note\n{a},fail,"Late, again"\n{b},pass,\n{c},,\n',
        "\ufeffMy reviews\r\n\r\nNotes;Trace ID;Verdict\r\n"
        "Late, again; {a} ;FAILED\r\n;;\r\n;{b};Pass\r\n;{c};\r\n",
        '{{"trace_id": "{a}", "verdict": "fail", "note": "Late, again"}}\n\n'
        '{{"turn_id": "{b}", "verdict": "pass", "note": null}}\n{{"trace_id": "{c}"}}',
        '[{{"trace_id": "{a}",\n"verdict": "fail", "note": "Late, again"}},'
        '{{"trace_id": "{b}", "verdict": "pass"}}, {{"trace_id": "{c}"}}]',
    ],
)
def test_a_file_s_verdicts_are_imported_and_listed(ledger, command, tmp_path, text):
    add_round(ledger, chosen := many(3, "pass"))
    a, b, c = (pick.trace_id for pick in chosen)
    (file := tmp_path / "reviews").write_bytes(text.format(a=a, b=b, c=c).encode())
    assert (
        command("review", "--file", file).out
        == "Imported 2 verdicts on 2 turns. Left out 1 row with no verdict.\n"
    )
    listed = command("review", "--list", "--agent", "shop", "--json")
    assert [
        (r["trace_id"], r["verdict"], r["judge_verdict"], r["note"], r["random"]) for r in listed.rows
    ] == [
        (a, "fail", "pass", "Late, again", False),
        (b, "pass", "pass", "", False),
    ]
    file.write_text(listed.out)
    assert command("review", "--file", file, "--json").rows[0]["turns"] == 2
    assert "Late, again" in command("review", "--list").out


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("{b},maybe", "Line 3: A verdict is `pass` or `fail`, not 'maybe'"),
        ("{a},pass", "Line 3: Line 2 gives that turn the opposite verdict"),
        ("1.2E+31,pass", "A spreadsheet has turned it into a number"),
        ("{unknown},pass", "Line 3: No score of trace"),
        ("{b},pass,Late, again", "line 3: it has more cells than the header"),
        ('{b},pass,"Late\n{b},pass', "unexpected end of data"),
    ],
)
def test_one_wrong_row_imports_nothing(ledger, command, tmp_path, row, words):
    add_round(ledger, chosen := many(2, "pass"))
    text = f"trace_id,verdict,note\n{{a}},fail\n{row}\n"
    (file := tmp_path / "reviews.csv").write_text(
        text.format(a=chosen[0].trace_id, b=chosen[1].trace_id, unknown=new_id())
    )
    refused = command("review", "--file", file)
    assert (refused.status, words in refused.err) == (2, True), refused.err
    assert command("review", "--list", "--json").rows == []


@sqlite_only
def test_the_three_ways_to_call_it_do_not_mix(command):
    for wrong in (
        (),
        (new_id(),),
        ("--list", "--verdict", "pass"),
        ("--since", "7d"),
        ("--file", "x", "--list"),
    ):
        assert "--file, or --list" in command("review", *wrong).err

from collections import Counter

import pytest

from otel_eval_forwarder.ledger.tables import contents
from tests.results.history import HOUR, NOON, Chosen, add_round, many


def test_rows_are_foundry_s_inputs_or_chat_messages(ledger, command):
    pick = Chosen("pass", text='注文は\n"どこ"?')
    add_round(ledger, [pick])
    (row,) = command("export", "--format", "evaluation").rows
    assert (row["query"], row["response"], row["tool_calls"]) == (pick.text, pick.answer, [])
    assert (row["trace_id"], row["agent"], row["scores"][0]["verdict"]) == (pick.trace_id, "shop", "pass")
    messages = [{"role": "user", "content": pick.text}, {"role": "assistant", "content": pick.answer}]
    assert command("export", "--format", "chat").rows == [{"messages": messages}]


def test_it_filters_by_verdict_agent_and_time(ledger, command):
    seconds = {"good": "pass", "no tools": "skipped", "bad": "fail", "unsure": "errored"}
    judged = [Chosen({"coherence": "pass", "tools": verdict}, text=text) for text, verdict in seconds.items()]
    add_round(ledger, judged, agent="shop:1")
    add_round(ledger, [Chosen(kind="diverse", text="dry")], agent="bank", start=NOON + HOUR, dry_run=True)

    def queries(*options):
        return [row["query_text"] for row in command("export", *options).rows]

    assert queries() == [*seconds, "dry"]
    assert queries("--verdict", "pass") == ["good", "no tools"]
    assert queries("--verdict", "FAIL") == ["bad"]
    assert queries("--verdict", "none") == ["unsure", "dry"]
    assert queries("--verdict", "pass", "--evaluator", "builtin.tools") == ["good"]
    assert queries("--evaluator", "tools") == queries("--agent", "shop") == [*seconds]
    assert queries("--until", "2026-03-01T13:00") == [*seconds]
    assert queries("--since", "2026-03-01T12:00") == queries("--chosen", "diverse") == ["dry"]
    wrong = command("export", "--evaluator", "tool")
    assert wrong.status == 2
    assert "coherence, tools" in wrong.err


def test_the_pass_rate_can_be_rebuilt_from_the_rows(ledger, command):
    both = {"coherence": "fail", "tools": "errored"}, {"coherence": "pass", "tools": "pass"}
    add_round(ledger, [*many(3, both[1]), *many(2, both[0]), *many(4, "fail", "diverse")], valid=1000)
    add_round(ledger, [*many(1, both[1]), *many(3, dict.fromkeys(both[0], "fail"))], valid=50, start=NOON)
    rows = command("export").rows
    rates = {
        row["evaluator"]: row["pass_rate"]
        for row in command("results", "--json", "--since", "2026-01-01").rows
    }
    for evaluator in ("coherence", "tools"):
        weights = Counter()
        for score in (score for row in rows for score in row["scores"] if score["evaluator"] == evaluator):
            weights[score["verdict"]] += score["weight"]
        assert weights["pass"] / (weights["pass"] + weights["fail"]) == pytest.approx(
            rates[evaluator], abs=1e-3
        )
    assert sum(row["weight"] for row in rows) == pytest.approx(1050)


def test_a_row_says_when_where_and_why(ledger, command):
    add_round(ledger, [Chosen("pass", text="Write to [EMAIL_4kqzmtab].")], agent="shop:2")
    (row,) = command("export").rows
    expected = {
        "time": "2026-03-01T11:59:59Z",
        "conversation_id": "conversation-1",
        "labels": {"version": "2"},
        "reason": "baseline",
        "masked": {"email": 1},
    }
    assert {key: row[key] for key in expected} == expected
    assert row["query"][-1]["role"] == "user"


def test_a_limit_takes_the_most_diverse_and_reviewed_takes_what_people_saw(ledger, command):
    others = ["Cancel my subscription today please", "Which plan includes roaming in Japan"]
    picks = [Chosen("pass", text=text) for text in [*(f"Where is my parcel {n}?" for n in range(9)), *others]]
    add_round(ledger, picks)
    texts = [row["query_text"] for row in command("export", "--limit", 3).rows]
    assert (len(texts), texts[1:]) == (3, others)
    command("review", picks[4].trace_id, "--evaluator", "coherence", "--verdict", "fail")
    assert [row["trace_id"] for row in command("export", "--reviewed").rows] == [picks[4].trace_id]


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
def test_it_says_what_it_left_out(ledger, command):
    assert "No stored pick" in command("export").err
    chosen = many(45, None)
    add_round(ledger, chosen)
    with ledger.write() as db:
        db.execute(contents.delete().where(contents.c.turn_id == chosen[0].trace_id))
    ran = command("export")
    assert [row["trace_id"] for row in ran.rows] == [pick.trace_id for pick in chosen[1:]]
    assert "Exported 44 turns. Left out 1" in ran.err

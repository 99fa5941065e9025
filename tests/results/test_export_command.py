import pytest

from otel_eval_forwarder.ledger.tables import contents
from tests.results.history import HOUR, NOON, Chosen, add_round, many


def test_rows_are_foundry_s_inputs_or_chat_messages(ledger, command):
    pick = Chosen("pass", text='注文は\n"どこ"?')
    add_round(ledger, [pick])
    (row,) = command("export").rows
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
        return [row["query"] for row in command("export", *options).rows]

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

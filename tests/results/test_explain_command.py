import uuid

import pytest
from sqlalchemy import select

from otel_eval_forwarder.ledger.tables import contents, evaluated, refusals
from otel_eval_forwarder.model.criteria import Criteria
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.results.explanation import explanation
from otel_eval_forwarder.sampling.reasons import Feature, Reason
from tests.results.history import REPORT, Chosen, add_round, new_id
from tests.support.traffic import agent_span, export, sentence, trace_id


def test_a_pick_has_its_reason_neighbour_state_and_scores(ledger, command):
    near = Chosen("pass", text="Where is my order?")
    decision = {"distance": 0.75, "nearest": bytes.fromhex(near.trace_id), "stands_for": 12}
    pick = Chosen("fail", "diverse", text="Refund\x1b[2J me", reason="No refund.", decision=decision)
    add_round(ledger, [near, pick])
    (row,) = command("explain", pick.trace_id, "--json").rows
    expected = {
        "agent": "shop",
        "window_start": "2026-03-01T11:00:00Z",
        "user_text": pick.text,
        "chosen": "diverse",
        "why": Reason.FARTHEST.text,
        "distance": 0.75,
        "nearest": near.trace_id,
        "nearest_user_text": near.text,
        "junk": False,
        "stands_for": 12,
        "state": "scored",
        "report_url": REPORT,
        "scores": [
            {"evaluator": "coherence", "verdict": "fail", "score": 2, "reason": "No refund."}
            | {"criteria_id": Criteria(evaluator="coherence", judge="traces").id}
        ],
    }
    assert {name: row[name] for name in expected} == expected
    assert "0.75" not in command("explain", pick.trace_id).out
    out = command("explain", pick.trace_id, "--details").out
    for part in (
        "Chosen as a diverse pick",
        near.trace_id,
        "0.75",
        "coherence: fail (2). No refund.",
        REPORT,
    ):
        assert part in out
    assert "\x1b" not in out


def test_a_candidate_that_lost_keeps_a_distance_of_zero(ledger, command):
    lost = Decision(turn_id=bytes.fromhex(new_id()), reason="junk", junk=True, distance=0)
    add_round(ledger, left=[lost])
    (row,) = command("explain", lost.turn_id.hex(), "--json").rows
    assert (row["chosen"], row["junk"], row["distance"], row["state"]) == (None, True, 0, None)
    assert command("explain", lost.turn_id.hex()).out.startswith(f"Not chosen. {Reason.JUNK.text}")


def test_a_pick_is_still_explained_when_its_content_is_gone(ledger, command):
    pick = Chosen(state="missing", note="Grant the Reader role.")
    add_round(ledger, [pick])
    with ledger.write() as db:
        db.execute(contents.delete())
    (row,) = command("explain", pick.trace_id, "--json").rows
    assert (row["user_text"], row["state"], row["note"]) == (None, "missing", "Grant the Reader role.")


def test_the_ledger_alone_knows_a_refusal_s_example_and_an_evaluated_trace(ledger, command):
    add_round(ledger, refused={"truncated": 4})
    judged = new_id()
    with ledger.write() as db:
        example = db.scalar(select(refusals.c.example))
        db.execute(evaluated.insert().values(turn_id=judged, at=0))
    assert "The fix for truncated." in command("explain", example).out
    assert command("explain", judged).out.startswith("Already judged")


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
def test_an_id_is_taken_as_people_paste_it(ledger, command):
    pick = Chosen()
    add_round(ledger, [pick])
    plain = pick.trace_id
    for pasted in (
        plain.upper(),
        f' "{plain}"\r\n',
        f"0x{plain}",
        f"{plain[:16]} {plain[16:]}",
        str(uuid.UUID(plain)),
        f"00-{plain}-{'1' * 16}-01",
    ):
        assert command("explain", pasted, "--json").rows[0]["trace_id"] == plain
    wrong, unknown = command("explain", plain[:16]), command("explain", new_id())
    assert (wrong.status, unknown.status) == (2, 1)
    assert "span ID" in wrong.err
    assert "30 days" in unknown.err


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
def test_another_user_s_request_is_shown_only_when_asked(ledger, command):
    near = Chosen(text="My IBAN is private")
    pick = Chosen(kind="diverse", decision={"nearest": bytes.fromhex(near.trace_id)})
    add_round(ledger, [near, pick])
    assert near.text not in command("explain", pick.trace_id).out
    assert near.text in command("explain", pick.trace_id, "--nearest-text").out


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
def test_a_suspect_and_a_request_say_why(ledger, command):
    cause, like = next(iter(Feature)), new_id()
    suspicion = {"score": 0.5, "causes": [cause], "like": bytes.fromhex(like)}
    suspect = Chosen(kind="diverse", decision={"reason": "suspect", "suspicion": suspicion})
    requested = Chosen(kind="diverse", decision={"reason": "requested"})
    add_round(ledger, [suspect, requested])
    out = command("explain", suspect.trace_id).out
    assert all(part in out for part in ("Chosen as a suspect", cause.text, like))
    assert "no part of the pass rate" in command("explain", requested.trace_id).out


def test_every_unchosen_turn_links_to_its_window_and_a_copy_to_its_pick(replica):
    one = replica(budget=2, baseline_share=0)
    one.take(export(agent_span(n, text=sentence(n % 2)) for n in range(6)))
    one.take(export([agent_span(6, answer="")]))
    one.close_window()
    with one.ledger.read() as db:
        found = [explanation(db, one.settings, trace_id(n).hex())[0] for n in range(7)]
    picked = {turn.user_text: turn.turn_id for turn in found if turn.chosen}
    assert all(turn.window_start for turn in found)
    copies = [(n, turn) for n, turn in enumerate(found[:6]) if not turn.chosen]
    assert [turn.nearest for _, turn in copies] == [picked[sentence(n % 2)] for n, _ in copies]
    assert len(copies) == 4

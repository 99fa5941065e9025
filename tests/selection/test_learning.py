"""Verdicts reach the sampler through the ledger."""

import random

import pytest

from otel_eval_forwarder.demo.standins import JUDGE_MODEL
from otel_eval_forwarder.ledger import learning, tables
from otel_eval_forwarder.ledger.reviews import record_review
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.ledger.tables import examples, reference_samples
from otel_eval_forwarder.records.v1.sampling_pb2 import Memory
from otel_eval_forwarder.selection import learning as selecting
from otel_eval_forwarder.selection.learning import Trainer, experience
from tests.results.history import add_score
from tests.sampling.texts import answered
from tests.standins.foundry import FoundryStandIn
from tests.support.replica import NEVER_CALLED
from tests.support.sidecar import Sidecar, rows, until
from tests.support.traffic import agent_span, export, trace_id

WRONG = "Upstream timeout, try later."


def traffic(numbers, broken, agent="support:1"):
    """Only its answer tells a broken turn from the others."""
    turns = answered(len(numbers), random.Random(numbers[0]))
    return export(
        agent_span(
            n,
            agent,
            f"{turn['user_text']} {n}",
            WRONG if n in broken else turn["answer"],
            {"user.id": f"user {n}"},
        )
        for n, turn in zip(numbers, turns, strict=True)
    )


def ids(numbers):
    return {trace_id(number).hex() for number in numbers}


def score(sidecar, evaluator, verdicts):
    with sidecar.ledger.write() as db:
        for number, verdict in verdicts.items():
            add_score(db, trace_id(number).hex(), evaluator, verdict)


def labels(sidecar):
    with sidecar.ledger.read() as db:
        return {one.turn.turn_id: one.failed for one in experience(db, "support:2").labelled}


@pytest.fixture
def sidecar(replica, store_settings, monkeypatch):
    """It has picked all of twenty turns, of which the first three are broken."""
    monkeypatch.setattr(selecting, "_REST", 0)
    made = replica(
        **store_settings, foundry_endpoint=NEVER_CALLED, foundry_model="judge", merge_grace_seconds=0
    )
    made.take(traffic(range(20), range(3)))
    made.close_window()
    return made


def test_errors_teach_nothing_and_a_review_overrides_the_judge(sidecar):
    score(sidecar, "a", {0: "fail", 1: "errored", 2: "fail", 3: "pass", 4: "fail"})
    score(sidecar, "b", {0: "pass", 1: "skipped", 2: "errored", 3: "pass"})
    with sidecar.ledger.write() as db:
        record_review(db, trace_id(4).hex(), {"a": Verdict.PASS}, None, None, 1)
    assert labels(sidecar) == {trace_id(0): 0.5, trace_id(2): 1, trace_id(3): 0, trace_id(4): 0}


def test_late_verdicts_guide_the_next_version_after_a_restart(sidecar):
    sidecar.close_window()
    score(sidecar, "a", {n: "fail" if n < 3 else "pass" for n in range(20)})
    sidecar.restart()
    sidecar.intake.use_models(Trainer(sidecar.settings, sidecar.ledger).models())
    broken = range(1096, 1100)
    sidecar.take(traffic(range(100, 1100), broken, "support:2"))
    sidecar.close_window()
    assert len(ids(broken) & {pick.turn_id for pick in sidecar.picks if pick.reason == "suspect"}) >= 2


def test_an_erased_users_turns_are_unlearned_everywhere(sidecar):
    score(sidecar, "a", {0: "fail", 5: "pass"})
    trainer = Trainer(sidecar.settings, sidecar.ledger)
    assert trainer.models()["support"].reads_words
    sidecar.purge("user", "user 0")
    with sidecar.ledger.read() as db:
        past = experience(db, "support:1")
    [remembered] = Memory.FromString(past.memory).selections
    assert (len(past.labelled), len(past.traffic), len(remembered.picks)) == (1, 19, 19)
    assert not trainer.models()["support"].reads_words


def test_what_is_kept_for_learning_is_bounded(sidecar, monkeypatch):
    monkeypatch.setattr(learning, "MOST_LABELLED", 30)
    monkeypatch.setattr(learning, "REFERENCE_TURNS", 45)
    for start in (100, 200):
        sidecar.take(traffic(range(start, start + 20), ()))
        sidecar.close_window()
    kept = {row.turn_id for row in sidecar.rows(examples)}
    assert len(kept) == 30
    assert kept > ids(range(200, 220))
    assert len(sidecar.rows(reference_samples)) == 2


def test_serve_follows_up_a_broken_topic(tmp_path):
    def parking(numbers):
        kinds = ["permit", "garage", "vehicle", "space", "visitor", "bay"]
        texts = (f"parking {kinds[n % 6]} or parking {kinds[n // 6 % 6]} for flat {n}" for n in numbers)
        return export(
            agent_span(n, "support:1", text, f"On {text}: see the parking rules.")
            for n, text in zip(numbers, texts, strict=True)
        )

    def usual(numbers):
        turns = answered(len(numbers), random.Random(0), ["rent", "heating", "keys", "noise", "leak"])
        return export(
            agent_span(n, "support:1", t["user_text"], t["answer"])
            for n, t in zip(numbers, turns, strict=True)
        )

    settings = {
        "judge": "inline",
        "foundry_model": JUDGE_MODEL,
        "evaluators": "coherence",
        "window_seconds": 2,
    }
    with FoundryStandIn() as foundry, Sidecar(tmp_path, foundry.environment(), **settings) as sidecar:
        foundry.flaw = lambda request, answer: "Wrong." if "parking" in request else ""
        sidecar.send(usual(range(18)) + parking(range(18, 20)))
        until(lambda: len(sidecar.rows(tables.scores)) >= 18)
        sidecar.send(usual(range(100, 400)) + parking(range(400, 410)))
        until(lambda: len(sidecar.rows(tables.picks)) >= 40)
        followed = ids(range(400, 410)) & {
            p.turn_id for p in sidecar.rows(tables.picks) if p.reason == "suspect"
        }
        assert len(followed) >= 4
        assert "worded like" in str(rows(sidecar.run("explain", followed.pop(), "--json")))

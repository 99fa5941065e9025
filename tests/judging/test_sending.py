import pytest

from otel_eval_forwarder.judging.foundry import definitions
from otel_eval_forwarder.ledger.tables import evaluated, jobs, picks
from otel_eval_forwarder.turns.summary import own_trace_id
from tests.judging.forwarder import POLL
from tests.support.replica import DAY, HOUR
from tests.support.traffic import ROOT


def test_each_kind_of_pick_gets_its_own_run_after_the_ingestion_delay(start, foundry):
    sidecar = start(budget=10, baseline_share=0.2, ingestion_delay_seconds=300)
    sidecar.choose(30)
    sidecar.forward()
    sidecar.forward(299)
    assert not foundry.runs
    sidecar.forward(1)
    runs = {run.metadata["kind"]: run for run in foundry.runs}
    assert {kind: len(run.trace_ids) for kind, run in runs.items()} == {"baseline": 2, "diverse": 8}
    for kind, run in runs.items():
        chosen = [pick for pick in sidecar.picks if pick.kind == kind]
        assert run.request == {
            "name": f"support {kind} 2024-10-04T00:00:00Z",
            "metadata": {
                "batch_key": chosen[0].batch_key,
                "agent": "support",
                "window": "2024-10-04T00:00:00Z",
                "kind": kind,
            },
            "data_source": {
                "type": "azure_ai_traces",
                "trace_ids": sorted(pick.trace_id for pick in chosen),
                "lookback_hours": 3,
            },
        }


def test_an_eval_is_reused_until_its_evaluators_change(sidecar, foundry):
    for evaluators in ("coherence,fluency", "fluency,coherence", "coherence", "coherence,fluency"):
        sidecar.restart(evaluators=evaluators)
        sidecar.choose(agents=("billing", "travel"))
        sidecar.forward()
    first, second = foundry.evals
    assert [run.eval_id for run in foundry.runs[::2]] == [first, first, second, first]


def test_an_agent_is_judged_by_its_own_list(start):
    sidecar = start(agent_evaluators="travel=fluency+violence")
    sidecar.choose(1, agents=("billing", "travel"))
    sidecar.forward_for(2 * POLL)
    agents = {pick.trace_id: pick.agent for pick in sidecar.picks}
    assert {(agents[trace_id], evaluator) for trace_id, evaluator in sidecar.verdicts} == {
        ("billing", "coherence"),
        ("travel", "fluency"),
        ("travel", "violence"),
    }


@pytest.mark.parametrize("setting", [{"dry_run": True}, {"daily_limit": 0}])
def test_picks_that_wait_are_not_sent_once_sending_is_turned_off(sidecar, foundry, setting):
    sidecar.choose()
    sidecar.restart(**setting)
    sidecar.forward_for(3 * POLL)
    assert foundry.requests == []


def test_a_round_too_large_for_one_run_is_split(sidecar, foundry, monkeypatch):
    monkeypatch.setattr(definitions, "MAX_IDS", 4)
    sent = sidecar.choose(10)
    sidecar.forward_for(3 * POLL)
    assert [len(run.trace_ids) for run in foundry.runs] == [4, 4, 2]
    assert sorted(foundry.billed().elements()) == sent


def test_a_trace_that_evaluate_has_judged_meanwhile_is_not_sent(sidecar, foundry):
    first, *rest = sidecar.choose()
    with sidecar.ledger.write() as db:
        db.execute(evaluated.insert().values(turn_id=first, at=0))
    sidecar.forward()
    assert sorted(foundry.billed()) == rest
    assert "`evaluate` has already" in sidecar.notes


def test_the_lookback_covers_a_pick_that_has_waited(sidecar, foundry):
    sidecar.choose()
    sidecar.forward()
    sidecar.choose()
    sidecar.forward(DAY + HOUR / 2)
    assert foundry.runs[-1].data_source["lookback_hours"] == 27


def test_a_turn_of_a_many_turn_trace_is_named_by_its_own_trace_id(sidecar, foundry):
    (turn_id,) = sidecar.choose(1)
    with sidecar.ledger.write() as db:
        db.execute(picks.update().values(many_turns=True))
        db.execute(jobs.update().values(state="delivered"))
    sidecar.forward_for(2 * POLL)
    assert foundry.runs[0].trace_ids == [own_trace_id(bytes.fromhex(turn_id), ROOT).hex()]
    assert sidecar.verdicts == {(turn_id, "coherence"): "pass"}


def test_picks_and_runs_dated_by_a_clock_far_ahead_are_recalled(sidecar, foundry):
    true_time = sidecar.time.now
    sidecar.time.now += 400 * DAY
    sidecar.choose()
    sidecar.forward()
    sidecar.choose()
    sidecar.time.now, foundry.runs[0].created_at = true_time, true_time
    sidecar.forward_for(3 * POLL)
    assert sidecar.states == {"scored": 6}


def test_a_sidecar_that_is_stopping_creates_no_run(sidecar, foundry):
    sidecar.choose(agents=("billing", "travel"))
    foundry.on_run_created = lambda run: sidecar.stopping.set()
    sidecar.forward()
    assert sidecar.states == {"submitted": 3, "waiting": 3}

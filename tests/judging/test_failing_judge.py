"""While a judge is at fault, picks wait, nothing unbilled is charged, and people are told."""

import math

import pytest

from otel_eval_forwarder.demo import standins
from otel_eval_forwarder.results.alerts import conditions
from tests.judging.forwarder import POLL
from tests.standins import foundry as stand_in
from tests.standins.model import MODEL, ModelStandIn
from tests.support.commands import invoke
from tests.support.environment import free_port
from tests.support.replica import HOUR
from tests.support.sidecar import Sidecar, fetch, until
from tests.support.traffic import traces


def alerts(sidecar):
    with sidecar.ledger.read() as db:
        return [alert for alert in conditions(db, sidecar.settings, sidecar.time.now) if alert.key == "judge"]


def reject_requests(foundry, patch):
    foundry.inject("create_run", 400, message="It quotes a prompt.", times=math.inf)


def fail_runs(foundry, patch):
    patch.setattr(foundry, "run_error", "It quotes a prompt.")


def error_unbilled(foundry, patch):
    patch.setattr(standins, "TOKENS_PER_JUDGEMENT", 0)
    patch.setattr(foundry, "_result", lambda criterion, _: stand_in._errored(criterion, "DeploymentNotFound"))


@pytest.mark.parametrize("judge", ["traces", "inline"])
@pytest.mark.parametrize("fault", [reject_requests, fail_runs, error_unbilled])
def test_picks_outlast_a_fault_that_can_be_mended(start, foundry, judge, fault):
    sidecar = start(judge=judge)
    sidecar.choose(9)
    with pytest.MonkeyPatch.context() as patch:
        fault(foundry, patch)
        sidecar.forward_for(10 * HOUR, every=HOUR)
        assert sidecar.spent.tokens == 0
        assert sidecar.spent.traces == sidecar.states["submitted"] <= 1
        (alert,) = alerts(sidecar)
        assert "quotes" not in alert.text + sidecar.fault.text
    foundry.faults.clear()
    sidecar.forward_for(HOUR, every=10 * POLL)
    assert (sidecar.states, sidecar.spent.traces, sidecar.fault) == ({"scored": 9}, 9, None)
    assert set(sidecar.verdicts.values()) == {"pass"}


def test_a_judge_that_bills_for_errors_is_reported_and_gets_one_turn_at_a_time(sidecar, foundry, capfd):
    foundry.passes = lambda item, evaluator: None
    sidecar.choose(5)
    sidecar.forward_for(2 * POLL)
    for command in ("results", "findings", "spending"):
        assert "scores all errored" in invoke(capfd, command).err.splitlines()[0]
    assert "scores all errored" in invoke(capfd, "check").out
    sidecar.choose(6)
    sidecar.forward_for(2 * POLL)
    assert [len(run.trace_ids) for run in foundry.runs] == [5, 1]
    foundry.passes = lambda item, evaluator: True
    sidecar.forward_for(6 * POLL)
    assert (list(sidecar.verdicts.values()).count("pass"), sidecar.fault) == (5, None)


@pytest.mark.parametrize(("status", "times"), [(503, 2), (429, 6)])
def test_a_hiccup_or_a_busy_judge_is_no_news(sidecar, foundry, status, times):
    sidecar.choose()
    foundry.inject("create_eval", status, times=times)
    for _ in range(8):
        sidecar.forward(POLL)
        assert sidecar.fault is None


def test_a_wrong_url_shows_on_every_page_and_counts_nothing_as_sent(tmp_path):
    wrong = {
        "judge_url": f"http://127.0.0.1:{free_port()}/v1",
        "judge_model": MODEL,
        "evaluators": "coherence",
    }
    with Sidecar(tmp_path, judge="local", **wrong) as sidecar:
        sidecar.send(traces(range(3)))
        sidecar.flush()
        until(lambda: sidecar.metric("judge_failing"))
        for page in ("", "findings", "budget"):
            assert b"JUDGE_URL" in fetch(f"http://{sidecar.admin}/{page}")[2].partition(b"<h1")[0]
        assert sidecar.metric("daily_spent_traces") == 0
    with (
        ModelStandIn() as model,
        Sidecar(tmp_path, judge="local", **wrong | {"judge_url": model.url}) as sidecar,
    ):
        until(lambda: sidecar.metric("picks", state="scored") == 3)
        assert sidecar.metric("judge_failing") == 0

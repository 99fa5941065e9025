"""Rubrics in a Foundry project, and evaluators that the project will not run."""

import json
import math

import pytest

from tests.judging.forwarder import POLL
from tests.support.replica import HOUR

TONE = json.dumps({"tone": {"response": "{{item.response}}"}})


@pytest.fixture
def rubrics(tmp_path):
    path = tmp_path / "rubrics.yaml"
    path.write_text("no_advice: The answer gives no investment advice.\n")
    return path


def judge_one(sidecar, agent="support"):
    """Its scores, by evaluator."""
    (sent,) = sidecar.choose(1, agents=(agent,))
    sidecar.forward_for(4 * POLL)
    return {score.evaluator: score for score in sidecar.scores if score.turn_id == sent}


def verdicts(scores):
    return {evaluator: score.verdict for evaluator, score in scores.items()}


def test_a_rubric_is_registered_once_for_each_version_whatever_judge_or_state_asks(
    start, foundry, rubrics, tmp_path
):
    sidecar = start(rubrics_file=rubrics)
    first = judge_one(sidecar)["no_advice"]
    sidecar.restart(judge="inline", state_dir=tmp_path / "another")
    assert judge_one(sidecar)["no_advice"].rubric_version == first.rubric_version
    rubrics.write_text("no_advice: The answer gives no advice at all.\n")
    sidecar.restart()
    second = judge_one(sidecar)["no_advice"]
    assert {name: len(versions) for name, versions in foundry.evaluators.items()} == {
        f"no_advice_{first.rubric_version}": 1,
        f"no_advice_{second.rubric_version}": 1,
    }


def test_a_score_has_the_version_that_its_run_began_with(start, foundry, rubrics):
    sidecar = start(rubrics_file=rubrics)
    sidecar.choose(1)
    sidecar.forward()
    rubrics.write_text("no_advice: Something else.\n")
    sidecar.restart(foundry_model="another")
    sidecar.forward(POLL)
    (score,) = (score for score in sidecar.scores if score.evaluator == "no_advice")
    assert ([f"no_advice_{score.rubric_version}"], score.model) == (
        list(foundry.evaluators),
        "stand-in-judge",
    )


@pytest.mark.parametrize("status", [400, 403, 404])
def test_a_rubric_that_cannot_be_registered_costs_the_others_nothing(start, foundry, rubrics, status):
    foundry.inject("create_evaluator", status, times=math.inf)
    assert verdicts(judge_one(start(rubrics_file=rubrics))) == {"coherence": "pass", "no_advice": "errored"}


def test_an_evaluator_that_is_not_found_costs_the_others_nothing(start, foundry):
    foundry.inject("create_eval", 404, times=math.inf, when=lambda body: "fluency" in json.dumps(body))
    scores = judge_one(start(evaluators="coherence,fluency"))
    assert verdicts(scores) == {"coherence": "pass", "fluency": "errored"}


def test_a_refused_evaluator_is_left_out_and_is_back_once_the_project_has_it(start, foundry, caplog):
    sidecar = start(evaluators="coherence,tone", custom_evaluators=TONE)
    scores = judge_one(sidecar)
    assert verdicts(scores) == {"coherence": "pass", "tone": "errored"}
    assert "No evaluator is called tone" in scores["tone"].reason
    assert "refuses the evaluator tone" in caplog.text
    foundry.evaluators["tone"] = [{"definition": {"type": "prompt"}}]
    sidecar.forward(HOUR)
    assert verdicts(judge_one(sidecar)) == {"coherence": "pass", "tone": "pass"}


@pytest.mark.parametrize("moment", ["request", "run"])
def test_an_evaluator_that_a_run_s_failure_names_is_left_out_of_the_next(start, foundry, moment):
    sidecar, message = start(evaluators="coherence,fluency"), "The evaluator 'builtin.fluency' is invalid."
    if moment == "request":
        foundry.inject("create_run", 400, message=message)
    else:
        foundry.run_error = message
        foundry.on_run_created = lambda _: setattr(foundry, "run_error", None)
    assert verdicts(judge_one(sidecar)) == {"coherence": "pass", "fluency": "errored"}
    assert foundry.billed().total() == 1


def test_if_every_evaluator_is_refused_nothing_is_billed(start, foundry):
    sidecar = start(evaluators="coherence,fluency", foundry_model="absent")
    assert (judge_one(sidecar), sidecar.states, foundry.runs) == ({}, {"waiting": 1}, [])


def test_a_region_without_safety_evaluators_is_named_as_the_cause(start, foundry, caplog):
    sidecar, foundry.has_safety = start(evaluators="coherence,violence"), False
    assert verdicts(judge_one(sidecar)) == {"coherence": "pass", "violence": "errored"}
    assert "region has no safety evaluators" in sidecar.notes
    assert "region has no safety evaluators" in caplog.text

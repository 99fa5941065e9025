"""Each judge is handed a conversation whole and once, under evaluators of its own."""

import json

import pytest

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.judges import check_settings
from otel_eval_forwarder.ledger.scores import unannounced
from otel_eval_forwarder.results import spending
from otel_eval_forwarder.results.events import _event
from otel_eval_forwarder.results.scope import EVERYTHING
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.conversations import subject_id
from tests.standins.model import ModelStandIn
from tests.support.chats import chat
from tests.support.replica import HOUR
from tests.support.traffic import export

RUBRICS = """
polite: The answer is polite.
no_repeats:
  criterion: The agent never asks for the same thing twice.
  level: conversation
"""


@pytest.fixture
def rubrics(tmp_path):
    (path := tmp_path / "rubrics.yaml").write_text(RUBRICS)
    return path


def judge_all(sidecar, names="ab"):
    sidecar.take(export(span for name in names for span in chat(name, at=sidecar.time.now)))
    sidecar.wait(HOUR)
    sidecar.forward_for(150)


def conversation_runs(foundry):
    return [run for run in foundry.runs if run.request.get("evaluation_level") == "conversation"]


@pytest.mark.parametrize("judge", ["inline", "traces"])
def test_foundry_gets_conversations_inline_in_an_eval_of_their_own(start, foundry, rubrics, judge):
    sidecar = start(judge=judge, conversation_budget=5, budget=2, rubrics_file=rubrics)
    foundry.verdicts[subject_id("a").hex()] = False
    judge_all(sidecar)
    sidecar.restart()
    sidecar.forward_for(60)
    (run,) = conversation_runs(foundry)
    rows = [one["item"] for one in run.request["data_source"]["source"]["content"]]
    assert [len(row["messages"]) for row in rows] == [12, 12]
    assert "parts" not in json.dumps(rows)
    assert [other.eval_id for other in foundry.runs].count(run.eval_id) == 1
    own = {key[1]: verdict for key, verdict in sidecar.verdicts.items() if key[0] == subject_id("a").hex()}
    assert own == dict.fromkeys(["coherence", "task_completion", "no_repeats"], "fail")
    assert {score.evaluator for score in sidecar.scores if score.turn_id not in json.dumps(rows)} == {
        "coherence",
        "polite",
    }
    levels = {
        name.rpartition("_")[0]: one.get("supported_evaluation_levels")
        for name, (one,) in foundry.evaluators.items()
    }
    assert levels == {"polite": None, "no_repeats": ["conversation"]}
    assert sidecar.spent.traces == 4


def test_the_local_judge_has_words_of_its_own_for_conversations(start, rubrics):
    with ModelStandIn() as model:
        local = {"judge": "local", "judge_url": model.url, "judge_model": "small"}
        sidecar = start(conversation_budget=5, budget=0, rubrics_file=rubrics, **local)
        judge_all(sidecar, "a")
        prompts = [request.prompt for request in model.requests if "<conversation>" in request.prompt]
    assert {name for _, name in sidecar.verdicts} == {"coherence", "task_completion", "no_repeats"}
    assert set(sidecar.verdicts.values()) <= {"pass", "fail"}
    assert len(prompts) == 3
    assert all(prompt.count(f"result a-{place}") == 1 for prompt in prompts for place in range(3))


def test_the_daily_limit_covers_both_levels(start):
    sidecar = start(judge="inline", conversation_budget=50, budget=50, daily_limit=10)
    judge_all(sidecar, [f"c{n}" for n in range(30)])
    assert 0 < sidecar.spent.traces <= 10


def test_a_conversation_goes_inline_however_old_its_spans_are(start):
    sidecar = start(judge="traces", conversation_budget=5, budget=0)
    sidecar.take(export(chat("a", at=sidecar.time.now - 1000 * HOUR)))
    sidecar.wait(HOUR)
    sidecar.forward_for(90)
    assert sidecar.states == {"scored": 1}


def test_a_conversation_waits_while_the_judge_is_down(start, foundry):
    sidecar = start(judge="traces", conversation_budget=5, budget=0)
    foundry.run_error = "The service is busy."
    judge_all(sidecar)
    foundry.run_error = None
    sidecar.forward_for(1800, every=300)
    assert sidecar.states == {"scored": 2}


def test_spending_and_events_tell_conversations_from_turns(start):
    sidecar = start(judge="inline", conversation_budget=5, budget=1)
    judge_all(sidecar, "a")
    with sidecar.ledger.read() as db:
        (spent,) = spending.by_agent(db, sidecar.settings, EVERYTHING)
        events = [_event(row) for row in unannounced(db, 10)]
    assert (spent.picks, spent.tokens) == (2, sidecar.spent.tokens)
    marked = [any(one.key == "eval_forwarder.level" for one in event.attributes) for event in events]
    assert sorted(zip(marked, (bool(event.trace_id) for event in events), strict=True)) == [
        (False, True),
        (True, False),
        (True, False),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"conversation_evaluators": "polite"}, "polite cannot judge a whole conversation"),
        ({"evaluators": "no_repeats"}, "no_repeats cannot judge one turn"),
        ({"conversation_evaluators": "output_quality", "judge": "local"}, "cannot run output_quality"),
    ],
)
def test_an_evaluator_of_the_wrong_level_is_refused_at_the_start(rubrics, settings, message):
    with pytest.raises(UsageError, match=message):
        check_settings(Settings(conversation_budget=1, rubrics_file=rubrics, **settings))

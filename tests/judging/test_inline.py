import pytest

from otel_eval_forwarder.judging.foundry import runs
from otel_eval_forwarder.ledger import tables
from tests.judging.forwarder import POLL
from tests.support.traffic import agent_span, export, sentence, trace_id
from tests.turns.builders import key_values


@pytest.fixture
def sidecar(start):
    return start(judge="inline", ingestion_delay_seconds=300)


def rows_of(run):
    return [row["item"] for row in run.data_source["source"]["content"]]


def test_a_pick_goes_at_once_as_a_row_and_each_evaluator_reads_the_form_that_it_takes(sidecar, foundry):
    sidecar.restart(evaluators="intent_resolution,tool_call_accuracy,fluency,violence")
    (sent,) = sidecar.choose(1)
    sidecar.forward()
    (row,) = rows_of(foundry.runs[0])
    assert (row["trace_id"], row["query_text"], row["response_text"]) == (sent, sentence(0), "Here is how.")
    assert [message["role"] for message in row["query"] + row["response"]] == ["user", "assistant"]
    sidecar.forward(POLL)
    assert {evaluator: verdict for (_, evaluator), verdict in sidecar.verdicts.items()} == {
        "intent_resolution": "pass",
        "tool_call_accuracy": "skipped",
        "fluency": "pass",
        "violence": "pass",
    }


def test_large_turns_are_split_over_requests_and_one_too_large_fails_alone(sidecar, foundry, monkeypatch):
    monkeypatch.setattr(runs, "REQUEST_BYTES", 10_000)
    monkeypatch.setattr(runs, "MAX_ROW_BYTES", 8_000)
    sizes = [1300, 1300, 1300, 3300]  # A row holds the answer three times.
    sidecar.take(
        export(agent_span(n, answer="x" * size, end=sidecar.time.now) for n, size in enumerate(sizes))
    )
    sidecar.close_window()
    sidecar.forward_for(3 * POLL)
    assert [len(rows_of(run)) for run in foundry.runs] == [2, 1]
    assert (sidecar.states, sidecar.spent.traces) == ({"scored": 3, "failed": 1}, 3)
    (failed,) = (pick for pick in sidecar.picks if pick.state == "failed")
    assert failed.trace_id == trace_id(3).hex()
    assert "2 MB" in failed.note


def test_a_turn_whose_content_is_gone_is_not_sent(sidecar, foundry):
    gone, *rest = sidecar.choose()
    with sidecar.ledger.write() as db:
        db.execute(tables.contents.delete().where(tables.contents.c.turn_id == gone))
    sidecar.forward_for(2 * POLL)
    assert sorted(foundry.billed()) == rest
    assert "content was removed" in sidecar.notes


@pytest.mark.parametrize("created", [True, False])
def test_an_unanswered_request_is_repeated_only_if_no_run_is_listed(sidecar, foundry, created):
    sent = sidecar.choose()
    foundry.inject("create_run", 502, applied=created)
    sidecar.forward_for(1000, every=200)
    sidecar.forward_for(2 * POLL)
    assert (sorted(foundry.billed().elements()), sidecar.states) == (sent, {"scored": 3})


def send_turns(sidecar, *passages):
    """One turn for each passage, which stands on its agent span but in no message. None is a turn without."""
    spans = [agent_span(n, end=sidecar.time.now) for n in range(len(passages))]
    for span, passage in zip(spans, passages, strict=True):
        span.attributes.extend(key_values({"gen_ai.retrieval.documents": passage and [{"content": passage}]}))
    sidecar.take(export(spans))
    sidecar.close_window()
    sidecar.forward_for(20 * POLL)
    return [
        {name: verdict for (turn, name), verdict in sidecar.verdicts.items() if turn == trace_id(n).hex()}
        for n in range(len(spans))
    ]


def test_groundedness_is_bought_only_for_the_turns_that_have_a_context(sidecar, foundry):
    sidecar.restart(evaluators="groundedness,relevance")
    verdicts = send_turns(sidecar, None, "We open at nine.", None, "We close at five.")
    assert [one["groundedness"] for one in verdicts] == ["skipped", "pass", "skipped", "pass"]
    assert {one["relevance"] for one in verdicts} == {"pass"}
    assert sorted(row["context"] for run in foundry.runs for row in rows_of(run)) == [
        "",
        "",
        "We close at five.",
        "We open at nine.",
    ]
    assert all(len({bool(row["context"]) for row in rows_of(run)}) == 1 for run in foundry.runs)
    assert (sidecar.states, sidecar.spent.traces) == ({"scored": 4}, 4)


@pytest.mark.parametrize(
    ("judge", "passage"), [("inline", None), ("traces", None), ("traces", "We open at nine.")]
)
def test_a_turn_that_no_evaluator_can_see_the_context_of_needs_no_run(sidecar, foundry, judge, passage):
    sidecar.restart(judge=judge, evaluators="groundedness")
    assert send_turns(sidecar, passage) == [{"groundedness": "skipped"}]
    assert (foundry.runs, sidecar.states, sidecar.spent.traces) == ([], {"scored": 1}, 0)


def test_a_trace_run_s_rubric_skips_a_turn_whose_passages_foundry_cannot_read(sidecar, foundry, tmp_path):
    (rubrics := tmp_path / "rubrics.yaml").write_text("faithful: The answer keeps to the passages.")
    sidecar.restart(judge="traces", evaluators="groundedness", rubrics_file=rubrics)
    assert send_turns(sidecar, "We open at nine.") == [{"groundedness": "skipped", "faithful": "skipped"}]
    assert foundry.runs == []

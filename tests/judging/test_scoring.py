import math

import pytest

from otel_eval_forwarder.demo.standins import TOKENS_PER_JUDGEMENT
from otel_eval_forwarder.ledger import tables
from tests.judging.forwarder import POLL, RECONCILE
from tests.standins.foundry import NO_TRACE_DATA
from tests.support.commands import invoke
from tests.support.replica import DAY, HOUR
from tests.support.traffic import trace_id, traces


def test_a_busy_window_counts_for_more_than_two_quiet_ones(start, foundry, capfd):
    sidecar = start(budget=100, baseline_share=0.2, ingestion_delay_seconds=300)
    foundry.verdicts = {trace_id(number).hex(): number < 3200 for number in range(4000)}
    for numbers in (range(3200), range(3200, 3600), range(3600, 4000)):
        sidecar.send(traces(numbers, end=sidecar.time.now))
        sidecar.wait(60)
        sidecar.close_window()
        sidecar.forward_for(600, every=200)
    (row,) = invoke(capfd, "results", "--json").rows
    assert (row["pass_rate"], row["n"], row["valid"], row["coverage"]) == (pytest.approx(0.8), 60, 4000, 1)
    assert row["low"] < 0.8 < row["high"]
    assert (row["diverse_pass_rate"], row["diverse_n"]) == (pytest.approx(1 / 3), 240)
    assert row["failing"][0]["report_url"].endswith(tuple(run.id for run in foundry.runs))


def test_a_run_is_polled_to_its_end_and_its_scores_and_tokens_are_stored(sidecar, foundry):
    passed, failed, errored = sidecar.choose()
    foundry.verdicts[failed], foundry.errored, foundry.run_seconds = False, {errored}, 100
    sidecar.forward_for(90, every=10)
    assert (sidecar.states, foundry.requests.count("get_run")) == ({"submitted": 3}, 2)
    sidecar.forward_for(5 * POLL)
    scores = {score.turn_id: score for score in sidecar.rows(tables.scores)}
    assert [(scores[id_].verdict, scores[id_].score) for id_ in (passed, failed, errored)] == [
        ("pass", 5),
        ("fail", 1),
        ("errored", None),
    ]
    assert "told to fail this" in scores[failed].reason
    (batch,) = sidecar.rows(tables.batches)
    assert batch.input_tokens + batch.output_tokens == sidecar.spent.tokens == 3 * TOKENS_PER_JUDGEMENT
    assert (len(foundry.runs), foundry.requests.count("get_run")) == (1, 3)


def test_a_skipped_judgement_is_stored_as_such_and_not_bought_again(sidecar, foundry):
    (sent,) = sidecar.choose(1)
    sidecar.forward()
    foundry.runs[0].items[0]["results"][0] |= {"status": "skipped", "passed": False, "label": None}
    sidecar.forward_for(5 * POLL)
    assert (sidecar.verdicts, len(foundry.runs)) == ({(sent, "coherence"): "skipped"}, 1)


@pytest.mark.parametrize(("largest_page", "requests"), [(100, 2), (20, 1 + 6)])
def test_every_page_of_items_is_read_whatever_size_foundry_allows(start, foundry, largest_page, requests):
    sidecar = start(budget=110)
    sidecar.choose(110)
    sidecar.forward()
    foundry.max_page_size = largest_page
    sidecar.forward(POLL)
    assert (len(sidecar.verdicts), foundry.requests.count("list_items")) == (110, requests)


def test_a_listing_cut_off_halfway_is_read_again_and_counts_its_tokens_once(sidecar, foundry):
    sidecar.choose(5)
    foundry.max_page_size, pages = 2, iter([False, True])
    foundry.inject("list_items", when=lambda _: next(pages))
    sidecar.forward_for(4 * POLL)
    assert (sidecar.states, len(foundry.runs)) == ({"scored": 5}, 1)
    assert sidecar.spent.tokens == 5 * TOKENS_PER_JUDGEMENT


def test_only_the_missing_traces_are_tried_again_and_only_twice(sidecar, foundry):
    found, late, lost = sidecar.choose()
    foundry.missing = {late, lost}
    sidecar.forward()
    foundry.missing = {lost}
    sidecar.forward_for(20 * POLL)
    assert [run.trace_ids for run in foundry.runs] == [[found, late, lost], [late, lost], [lost]]
    assert sidecar.states == {"scored": 2, "missing": 1}
    assert "OTEL_TRACES_SAMPLER=always_on" in sidecar.notes


@pytest.mark.parametrize(
    "error",
    [None, NO_TRACE_DATA, {"code": "E", "innererror": {"message": NO_TRACE_DATA}}],
    ids=["completed with no items", "a bare string", "nested"],
)
def test_a_run_that_finds_nothing_is_tried_again_after_the_ingestion_delay(start, foundry, error):
    sidecar = start(ingestion_delay_seconds=300)
    foundry.missing, foundry.no_data_error = set(sidecar.choose()), error
    sidecar.forward(300)
    sidecar.forward(POLL)
    foundry.missing = set()
    sidecar.forward(299)
    assert len(foundry.runs) == 1
    sidecar.forward_for(2 * POLL)
    assert sidecar.states == {"scored": 3}


def test_if_an_item_names_no_trace_no_trace_counts_as_missing(sidecar, foundry):
    sidecar.choose()
    sidecar.forward()
    del foundry.runs[0].items[0]["datasource_item"]["trace_id"]
    sidecar.forward_for(5 * POLL)
    assert (sidecar.states, len(foundry.runs)) == ({"scored": 2, "failed": 1}, 1)
    assert "may have been billed" in sidecar.notes


@pytest.mark.parametrize(
    ("lag", "counts", "state"), [(100, True, "scored"), (100, False, "scored"), (math.inf, False, "failed")]
)
def test_items_that_are_listed_late_or_never_are_not_bought_again(sidecar, foundry, lag, counts, state):
    sidecar.choose()
    foundry.items_delay, foundry.result_counts = lag, counts
    sidecar.forward_for(2 * RECONCILE, every=60)
    assert (sidecar.states, len(foundry.runs)) == ({state: 3}, 1)


def test_a_cancelled_run_is_not_repeated(sidecar, foundry):
    sidecar.choose()
    sidecar.forward()
    foundry.runs[0].cancel()
    sidecar.forward_for(5 * POLL)
    assert (sidecar.states, len(foundry.runs)) == ({"failed": 3}, 1)
    assert "cancelled" in sidecar.notes


def test_a_run_that_never_ends_expires_and_is_never_retried(sidecar, foundry, caplog):
    sidecar.choose()
    foundry.run_seconds = math.inf
    sidecar.forward()
    sidecar.forward(6 * HOUR - 1)
    assert sidecar.states == {"submitted": 3}
    sidecar.forward_for(2 * DAY, every=DAY // 2)
    assert (sidecar.states, len(foundry.runs)) == ({"expired": 3}, 1)
    for cause in ("lacks quota", "Reader", "can block others"):
        assert cause in sidecar.notes
        assert cause in caplog.text


@pytest.mark.parametrize(
    ("message", "fix"),
    [
        ("Something went wrong during data generation", "managed identity Reader"),
        ("AuthorizationFailed", "a grant takes up to 10 minutes"),
        ("The deployment has exceeded its quota", "lacks quota"),
        ("A failure that nobody has reported", "Its report says why"),
    ],
)
def test_a_failed_run_names_its_likely_cause_and_its_picks_wait(sidecar, foundry, caplog, message, fix):
    sidecar.choose()
    foundry.run_error = {"code": "Failed", "message": message}
    sidecar.forward_for(5 * POLL)
    assert fix in sidecar.notes
    assert fix in caplog.text
    assert message not in caplog.text
    foundry.run_error = None
    sidecar.forward_for(8 * POLL)
    assert (sidecar.states, sidecar.spent.traces, foundry.billed().total()) == ({"scored": 3}, 3, 3)


def test_a_judge_that_saw_no_content_points_to_the_missing_role(sidecar, foundry, caplog):
    sidecar.choose(1)
    sidecar.forward()
    error = {"message": "Transcript does not have any user message"}
    foundry.runs[0].items[0] |= {"results": [], "sample": {"error": error}}
    sidecar.forward(POLL)
    assert list(sidecar.verdicts.values()) == ["errored"]
    assert "Privileged Monitoring Data Reader" in sidecar.notes
    assert "Privileged Monitoring Data Reader" in caplog.text


def test_no_reason_is_stored_for_a_trace_purged_while_it_was_judged(sidecar):
    sidecar.choose(1)
    sidecar.forward()
    with sidecar.ledger.write() as db:
        db.execute(tables.contents.delete())
    sidecar.forward(POLL)
    assert [(score.verdict, score.reason) for score in sidecar.rows(tables.scores)] == [("pass", "")]

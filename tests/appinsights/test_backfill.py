import re
import time
from contextlib import closing

import pytest
from sqlalchemy import func, select

from otel_eval_forwarder.appinsights.history import HistoryReader
from otel_eval_forwarder.appinsights.queries import Logs, QueryError
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.spending import pause, spend
from otel_eval_forwarder.ledger.tables import evaluated, selections
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.settings import Settings, load_settings
from otel_eval_forwarder.turns.stored import read_stored
from otel_eval_forwarder.turns.summary import Rules
from otel_eval_forwarder.turns.trace import load
from tests.appinsights.spans import Credential, trace, trace_id
from tests.standins.foundry import FoundryStandIn
from tests.support.commands import invoke
from tests.support.environment import free_port
from tests.support.traffic import agent_span, request

TOPICS = "refund invoice password delivery warranty voucher address upgrade receipt battery language printer"
TEXTS = [f"Can you help me with my {topic} today?" for topic in TOPICS.split()]


def deliver_all(deliverer, exports):
    for export in exports:
        deliverer.deliver(export)


@pytest.fixture
def past(deliverer):
    """Twelve traces of `support`, and one of another agent."""
    others = [trace(99, agent="billing")]
    deliver_all(deliverer, [trace(n, text) for n, text in enumerate(TEXTS, 1)] + others)


@pytest.fixture
def history(azure):
    with closing(Logs(Settings(**azure), Credential())) as logs:
        yield HistoryReader(logs, time.time() - 3600, time.time())


@pytest.fixture
def foundry(insights, monkeypatch):
    with FoundryStandIn(telemetry=insights) as stand_in:
        quick = {"EVAL_FORWARDER_POLL_SECONDS": "0.05", "EVAL_FORWARDER_DELIVER": "chosen"}
        for name, value in (
            stand_in.environment() | insights.environment() | insights.query_environment() | quick
        ).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("otel_eval_forwarder.app.judging._STEP_SECONDS", 0.02)
        yield stand_in


@pytest.fixture
def stored():
    with closing(Ledger(load_settings())) as ledger:
        yield ledger


@pytest.fixture
def backfill(capfd):
    """Gives the chosen traces, and what the command said."""

    def run(*arguments, status=0):
        ran = invoke(capfd, "backfill", "--json", *arguments)
        assert ran.status == status, ran.err
        return {row["trace_id"] for row in ran.rows}, " ".join(ran.err.split())

    return run


def user_texts(past):
    assert all(len(load(key, unpack(packed)).spans) == 2 for key, packed in past.bundles.items())
    summaries = [read_stored(key, packed, Rules()) for key, packed in past.bundles.items()]
    assert {summary.outcome for summary in summaries} == {"eligible"}
    return sorted(summary.user_text for summary in summaries)


@pytest.mark.parametrize("table", ["AppGenAIContent", "genAIContent", None])
def test_content_is_read_wherever_it_lives(insights, past, history, table):
    insights.faults.content_table = table
    found = history.read(history.trace_ids("support", 100), lambda _: None)
    assert (user_texts(found), found.withheld) == (sorted(TEXTS), 0)


def test_a_row_limit_halves_the_query_and_no_trace_is_read_in_part(insights, deliverer, history):
    deliver_all(deliverer, [trace(n, text, age=250 * n) for n, text in enumerate(TEXTS, 1)])
    for _ in range(2):  # Three copies of one trace pass the limit alone.
        deliverer.deliver(trace(1, TEXTS[0]))
    insights.faults.max_rows = 5
    found = history.read(history.trace_ids("support", 100), lambda _: None)
    assert (user_texts(found), found.unreadable) == (sorted(TEXTS[1:]), 1)


def test_results_that_are_always_partial_end_in_an_error(insights, past, history):
    insights.faults.max_rows = 0
    with pytest.raises(QueryError, match="only part"):
        history.trace_ids("support", 100)


@pytest.mark.parametrize("agent", ['a" or true or "', "back\\slash\\", "two\nlines\t'", "旅程:1 // x; y"])
def test_an_agent_id_stays_text(past, deliverer, history, agent):
    deliverer.deliver(trace(50, extra={"gen_ai.agent.id": agent}))
    assert history.trace_ids(agent, 100) == [trace_id(50).hex()]


def test_it_judges_its_picks_once_and_delivers_nothing(insights, past, foundry, backfill):
    rows = len(insights.rows())
    first, said = backfill("support", "--max-traces", "5")
    assert (len(first), foundry.billed()) == (5, dict.fromkeys(first, 1))
    assert sorted(run.metadata["kind"] for run in foundry.runs) == ["baseline", "diverse"]
    assert "5 of 5 turn(s) were scored" in said
    second, said = backfill("support")
    assert foundry.billed() == {trace_id(n).hex(): 1 for n in range(1, 13)}
    assert (len(second), len(insights.rows())) == (7, rows)
    assert "Skipped 5" in said
    assert not backfill("support")[0]


def test_a_dry_run_stores_nothing_and_skips_what_evaluate_judged(past, foundry, stored, backfill):
    with stored.write() as db:
        db.execute(evaluated.insert().values(turn_id=trace_id(1).hex(), at=time.time()))
    chosen, _ = backfill("support", "--dry-run")
    assert chosen == {trace_id(n).hex() for n in range(2, 13)}
    with stored.read() as db:
        assert (db.scalar(select(func.count()).select_from(selections)), foundry.runs) == (0, [])


def test_a_pause_stops_it_but_not_its_dry_run(past, foundry, stored, backfill):
    with stored.write() as db:
        pause(db, "The bill", time.time())
    assert "The bill" in backfill("support", status=1)[1]
    assert (len(backfill("support", "--dry-run")[0]), foundry.runs) == (12, [])


def test_it_spends_nothing_from_a_database_that_lacks_the_old_ledger(foundry, stored, monkeypatch, backfill):
    monkeypatch.setenv("EVAL_FORWARDER_DATABASE_URL", f"postgresql://test@127.0.0.1:{free_port()}/new")
    assert "Start `serve` once" in backfill("support", status=1)[1]


def test_it_shares_the_daily_limit(past, foundry, stored, monkeypatch, backfill):
    monkeypatch.setenv("EVAL_FORWARDER_DAILY_LIMIT", "10")
    with stored.write() as db:
        spend(db, time.time(), traces=7)
    assert "room for 3 of 25" in backfill("support")[1]
    assert "limit is spent" in backfill("support", status=1)[1]
    assert foundry.billed().total() == 3


def test_the_total_covers_every_version_and_content_elsewhere_is_not_eligible(deliverer, foundry, backfill):
    versions = [trace(n, text, extra={"gen_ai.agent.version": str(n % 2)}) for n, text in enumerate(TEXTS, 1)]
    deliver_all(deliverer, [*versions, trace(50, "Something else entirely", on_child=True)])
    chosen, said = backfill("support", "--max-traces", "6", "--dry-run")
    assert sorted(int(one, 16) % 2 for one in chosen) == [0, 0, 0, 1, 1, 1]
    assert "1 content_elsewhere" in said


def test_a_read_limit_gives_a_sample_and_says_so(past, foundry, backfill):
    chosen, said = backfill("support", "--max-read", "4", "--dry-run")
    assert len(chosen) == 4
    assert "random sample" in said


def test_the_next_backfill_takes_up_what_could_not_be_sent(past, foundry, monkeypatch, backfill):
    foundry.outage = 403
    with monkeypatch.context() as patch:
        patch.setattr("otel_eval_forwarder.app.judging._LEAST_PATIENCE", 0)
        assert re.search(r"12 pick.* wait until", backfill("support", status=1)[1])
    foundry.outage = None
    assert not backfill("support", "--no-wait")[0]
    assert foundry.billed().total() == 12


def test_each_dead_end_names_its_cause(insights, past, foundry, monkeypatch, backfill):
    assert "no invoke_agent span of 'Support'" in backfill("Support", status=1)[1]
    assert "168 hours at most" in backfill("support", "--lookback-hours", "169", status=2)[1]
    assert "Name an agent" in backfill(status=2)[1]
    monkeypatch.setenv("AGENT_ID", "support")
    insights.faults.content_denied = True
    assert "Privileged Monitoring Data Reader" in backfill(status=1)[1]
    insights.faults.queries = [403]
    assert "Log Analytics Reader" in backfill(status=1)[1]
    monkeypatch.delenv("APPINSIGHTS_RESOURCE_ID")
    assert "APPINSIGHTS_RESOURCE_ID" in backfill(status=2)[1]
    assert not foundry.runs


def test_what_an_earlier_backfill_left_does_not_feed_the_pass_rate(past, foundry, backfill, capfd):
    figures = []
    for _ in range(2):
        assert len(backfill("support", "--max-traces=5")[0]) == 5
        row = invoke(capfd, "results", "--json").rows[0]
        figures.append((row["valid"], row["n"], row["diverse_n"]))
    assert figures == [(12, 1, 4), (12, 1, 9)]


def test_the_turns_of_a_session_are_refused_for_a_trace_run_and_picked_apart_for_another_judge(
    deliverer, foundry, monkeypatch, capfd
):
    turns = [
        agent_span(1, text=text, span_id=bytes([n] * 8), end=time.time() - 900 + 10 * n)
        for n, text in enumerate(TEXTS[:3], 1)
    ]
    deliverer.deliver(request(turns))
    refused = invoke(capfd, "backfill", "support", "--json")
    assert (refused.rows, foundry.runs) == ([], [])
    assert re.search(r"cannot judge 3 turn.*JUDGE=inline", " ".join(refused.err.split()))
    monkeypatch.setenv("EVAL_FORWARDER_JUDGE", "inline")
    assert len(invoke(capfd, "backfill", "support", "--json").rows) == 3
    assert list(foundry.billed().values()) == [1, 1, 1]
    assert not invoke(capfd, "backfill", "support", "--json").rows

import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from otel_eval_forwarder.admin import gauges
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.feedback import record_unmet
from otel_eval_forwarder.metrics import LEDGER_GAUGES, PREFIX
from otel_eval_forwarder.results.reviews import review
from otel_eval_forwarder.settings import Settings
from tests.admin.server import serving
from tests.results.history import HOUR, NOON, NOW, Chosen, add_round, label, many
from tests.support.environment import free_port


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(gauges, "_PATIENCE_SECONDS", 60)


def scrape(admin):
    """Each value, by its name and its labels in the order of their names."""
    return {
        (sample.name.removeprefix(PREFIX), *(v for _, v in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(admin.get("/metrics").text)
        for sample in family.samples
    }


def test_every_declared_gauge_is_read_from_the_ledger(ledger, serve):
    agent = 'a "shop"\\\n'
    chosen = [
        *many(3, "pass"),
        Chosen("fail", text="MARKER", reason="MARKER"),
        Chosen("fail", "diverse"),
        Chosen(),
    ]
    for one in chosen:
        one.labels = {"model": "big"}
    big = label("model", "big", 90, 10, with_figures=100, seconds=250, with_tokens=50, tokens=5000)
    add_round(ledger, chosen, agent=agent, valid=90, refused={"no_response": 10}, labels=[big])
    add_round(ledger, many(2, "pass"), agent=agent, start=NOON - 200 * HOUR)
    add_round(ledger, many(4, "fail"), agent=agent, start=NOON - 30 * HOUR)
    unsafe = Chosen({"violence": "fail"})
    add_round(ledger, [unsafe], agent="bank:2", start=NOON - 20 * HOUR, refused={"truncated": 25})
    with ledger.write() as db:
        review(db, unsafe.trace_id, "fail", now=NOW)
        rated = {"turn_id": unsafe.trace_id, "agent": "bank:2", "at": NOON, "labels": "[]"}
        db.execute(tables.feedback.insert().values(**rated, thumbs_down=True))
        db.execute(tables.label_counts.update().values(rated=1, thumbs_down=1))
        record_unmet(db, {b"t" * 16: ("bank:2", "over_budget")}, NOW)
    admin = serve(daily_limit=77, input_price=2, output_price=8, daily_cost_limit=5)
    found = scrape(admin)
    assert {key[0] for key in found} >= {gauge.name for gauge in LEDGER_GAUGES}
    rate = (agent, "coherence")
    expected = {
        ("ledger_up",): 1,
        ("picks", "scored"): 12,
        ("picks", "waiting"): 1,
        ("picks", "failed"): 0,
        ("outbox_oldest_seconds",): NOW - NOON,
        ("daily_limit_traces",): 77,
        ("daily_spent_traces",): 5,
        ("daily_spent_tokens",): 5000,
        ("pass_rate", *rate): 0.75,
        ("pass_rate_samples", *rate): 4,
        ("coverage", *rate): 1,
        ("all_pass_rate", agent): 0.75,
        ("sampled_share", agent): 1,
        ("label_pass_rate", *rate, "model", "big"): 0.75,
        ("label_share", agent, "model", "unanswered", "big"): 0.1,
        ("label_mean_tokens", agent, "model", "big"): 100,
        ("diverse_pass_rate", *rate): 0,
        ("mean_score", *rate, "baseline"): 4.25,
        ("unanswered_share", agent): 0.1,
        ("refused_share", "bank:2"): 0.2,
        ("safety_failures", "bank:2", "violence"): 1,
        ("judge_agreement", "violence"): 1,
        ("thumbs_down_share", agent): 0.01,
        ("feedback_agreement", "bank:2"): 1,
        ("unmet_requests", "bank:2", "over_budget"): 1,
        ("agent_info", "bank:2", "bank", "2"): 1,
        ("open_findings", "bank"): 0,
        ("daily_cost",): 0.01,
        ("spending_stopped", "pause"): 0,
    }
    assert {key: found[key] for key in expected} == expected
    assert found["pass_rate_low", *rate] < 0.75 < found["pass_rate_high", *rate]
    assert "MARKER" not in admin.get("/metrics").text


def test_only_the_busiest_agents_get_labels(ledger, serve):
    for valid in (10, 30, 20):
        add_round(ledger, [Chosen("pass")], agent=f"agent{valid}", valid=valid)
    found = scrape(serve(max_agents=2))
    assert {key[1] for key in found if key[0] in ("pass_rate", "unanswered_share")} == {"agent20", "agent30"}


def test_while_the_database_is_down_the_process_still_reports():
    settings = Settings(database_url=f"postgresql://user:MARKER@127.0.0.1:{free_port()}/ledger")
    with serving(settings, Ledger(settings)) as admin:
        admin.metrics.traces.labels("shop", "eligible").inc(3)
        found, page = scrape(admin), admin.get("/")
    assert (found["ledger_up",], found["traces_total", "shop", "eligible"]) == (0, 3)
    assert ("picks", "scored") not in found
    assert page.status == 503
    assert "DATABASE_URL" in page.text
    assert "MARKER" not in page.text


def test_a_stalled_database_holds_up_neither_scrapes_nor_probes(store_settings, ledger, monkeypatch):
    now, freed, read = [NOW], threading.Event(), ledger.read
    monkeypatch.setattr("otel_eval_forwarder.admin.worker._REUSE_FACTOR", 0)
    with serving(Settings(**store_settings), ledger, lambda: now[0]) as admin:
        assert scrape(admin)["ledger_up",] == 1
        monkeypatch.setattr(gauges, "_PATIENCE_SECONDS", 0.01)
        monkeypatch.setattr(ledger, "read", lambda: freed.wait() and read())
        try:
            admin.metrics.open_traces.set(7)
            found = scrape(admin)
            assert (found["ledger_up",], found["open_traces",]) == (1, 7)
            now[0] += 600
            assert scrape(admin)["ledger_up",] == 0
            assert admin.get("/healthz").status == 200
        finally:
            freed.set()

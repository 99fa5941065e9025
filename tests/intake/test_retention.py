import pytest

from otel_eval_forwarder.intake.view import find_decisions
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.picks import taken
from otel_eval_forwarder.ledger.retention import prune
from otel_eval_forwarder.ledger.states import JobState
from tests.support.replica import DAY
from tests.support.traffic import agent_span, export, trace_id, traces


def finish(sidecar):
    with sidecar.ledger.write() as db:
        db.execute(tables.jobs.update().values(state=JobState.SCORED))


def test_the_store_stays_level_over_two_months(replica, time):
    sidecar = replica(window_seconds=DAY, retention_days=14, budget=10)
    sizes = []
    for day in range(60):
        sidecar.take(export(agent_span(100 * day + n, f"agent{day // 3}") for n in range(100)))
        sidecar.close_window()
        finish(sidecar)
        sidecar.intake.tidy(sidecar.time.now)
        prune(sidecar.ledger, sidecar.settings, time.now)
        sidecar.ledger.scrub()
        sizes.append(sum(path.stat().st_size for path in sidecar.settings.state_dir.iterdir()))
    assert sizes[59] < 1.05 * sizes[29]
    assert len(sidecar.picks) == 15 * 10


@pytest.mark.parametrize(
    ("cap", "table"), [("max_decisions", tables.decisions), ("max_content_bytes", tables.contents)]
)
def test_a_cap_takes_the_oldest_and_leaves_the_picks(replica, time, store_settings, cap, table):
    sidecar = replica(
        **store_settings,
        **{cap: {"max_decisions": 10, "max_content_bytes": 5_000}[cap]},
        merge_grace_seconds=0,
    )
    for window in range(4):
        sidecar.take(traces(range(10 * window, 10 * window + 10)))
        sidecar.close_window()
    finish(sidecar)
    prune(sidecar.ledger, sidecar.settings, time.now)
    kept = {row.turn_id for row in sidecar.rows(table)}
    assert len(sidecar.picks) == 40
    assert {pick.trace_id for pick in sidecar.picks if pick.chosen_at == time.now} <= kept
    assert len(kept) < 20


def test_a_judged_trace_that_is_resent_after_retention_is_not_picked_again(replica, time):
    sidecar = replica(retention_days=1)
    sidecar.take(traces([1]))
    sidecar.close_window()
    finish(sidecar)
    sidecar.wait(3 * DAY)
    sidecar.intake.tidy(sidecar.time.now)
    prune(sidecar.ledger, sidecar.settings, time.now)
    sidecar.take(traces([1]))
    sidecar.close_window()
    assert (sidecar.counted.total(), sidecar.picks) == (2, [])


def test_a_judged_trace_is_remembered_for_as_long_as_a_backfill_can_look_back(replica, time):
    sidecar = replica(retention_days=1, max_lookback_hours=90 * 24)
    sidecar.take(traces([1]))
    sidecar.close_window()
    finish(sidecar)
    remembered = []
    for days in (2, 87, 10):
        time.advance(days * DAY)
        prune(sidecar.ledger, sidecar.settings, time.now)
        with sidecar.ledger.read() as db:
            remembered.append(bool(taken(db, [trace_id(1)], dry_run=False)))
    assert remembered == [True, True, False]


def test_a_crashed_turn_keeps_its_spans_for_a_day(replica):
    sidecar, kept = replica(), []
    sidecar.take(traces([1], answer=""))
    for seconds in (DAY - 1, 1):
        sidecar.wait(seconds)
        kept += [bool(one.content) for one in find_decisions(sidecar.settings.state_dir, trace_id(1))]
    assert kept == [True, False]

"""Replicas in this process, on a real PostgreSQL."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import text

from otel_eval_forwarder.erasure.targets import PurgeTarget
from otel_eval_forwarder.errors import StoreUnavailableError
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.lease import LEASE_SECONDS
from otel_eval_forwarder.results.explanation import explanation
from otel_eval_forwarder.selection import merge
from otel_eval_forwarder.selection.learning import select as choose
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.stored import read_stored
from tests.support.postgres import new_database, postgres_server
from tests.support.replica import HOUR, MIDNIGHT
from tests.support.traffic import trace_id, traces

GRACE = 30


def wait(replicas, seconds):
    replicas[0].time.advance(seconds)
    for one in replicas:
        one.step()


def take(replicas, *exports):
    for one, export in zip(replicas, exports, strict=True):
        one.send(export)
    wait(replicas, 10)


def close_window(replicas):
    wait(replicas, HOUR - replicas[0].time.now % HOUR)
    wait(replicas, GRACE)


def summary(replica):
    return [((r.window_start - MIDNIGHT) // HOUR, r.valid, r.chosen) for r in replica.selections]


def test_the_baseline_is_the_one_that_a_single_process_would_draw(fleet, replica):
    replicas, alone = fleet(3, budget=50), replica(budget=50)
    parts = [range(1500), range(1500, 1600), range(1600, 1603)]
    alone.send(traces(range(1603)))
    take(replicas, *map(traces, parts))
    alone.step()
    close_window([*replicas, alone])
    drawn = [{pick.trace_id for pick in one.picks if pick.kind == "baseline"} for one in (replicas[0], alone)]
    assert drawn[0] == drawn[1]
    assert summary(replicas[0]) == summary(alone) == [(0, 1603, 50)]


def test_a_trace_that_two_replicas_saw_is_picked_once(fleet):
    replicas = fleet(2)
    take(replicas, traces(range(5)), traces(range(3, 8)))
    close_window(replicas)
    take(replicas, traces([7]), traces([0]))
    close_window(replicas)
    assert sorted(pick.trace_id for pick in replicas[0].picks) == sorted(trace_id(n).hex() for n in range(8))


def test_what_a_stalled_replica_publishes_late_joins_the_next_window(fleet):
    prompt, stalled = replicas = fleet(2, budget=10)
    take(replicas, traces(range(20)), traces(range(100, 130)))
    close_window([prompt])
    assert summary(prompt) == [(0, 20, 10)]
    wait(replicas, 600)
    wait(replicas, 600)
    assert summary(prompt) == [(0, 20, 10)]
    close_window(replicas)
    assert summary(stalled) == [(0, 20, 10), (1, 30, 10)]


def test_another_replica_takes_over_from_a_dead_forwarder(fleet):
    first, second = replicas = fleet(2, budget=10)
    take(replicas, traces(range(20)), traces(range(100, 120)))
    wait(replicas, HOUR - 10)
    assert (first.chooser.lease.held, second.chooser.lease.held) == (True, False)
    wait([second], max(GRACE, LEASE_SECONDS))
    assert summary(second) == [(0, 40, 10)]


def test_replicas_that_all_believe_they_forward_do_not_overspend(fleet, time):
    replicas = fleet(4, budget=10, daily_limit=1000)
    take(replicas, *(traces(range(100 * n, 100 * n + 30)) for n in range(4)))
    wait(replicas, HOUR - 10)
    time.advance(GRACE)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda one: one.chooser._merger.step(), replicas))
    assert summary(replicas[0]) == [(0, 120, 10)]


def test_a_purge_while_the_choice_is_being_made_is_heeded(fleet, monkeypatch):
    first, second = replicas = fleet(2, budget=10)
    take(replicas, traces(range(3)), traces([3]))

    def slowly(*arguments, **keywords):
        second.chooser.purge(PurgeTarget("trace", trace_id(0).hex()))
        return choose(*arguments, **keywords)

    monkeypatch.setattr(merge, "select", slowly)
    close_window(replicas)
    assert summary(first) == [(0, 4, 3)]


def test_picks_that_are_slow_to_read_do_not_stall_the_merge_s_transaction(fleet, monkeypatch):
    replicas = fleet(1)
    take(replicas, traces([1]))

    def slowly(*arguments):
        with replicas[0].ledger.read() as db:
            assert db.scalar(text("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'")) == 0
        return read_stored(*arguments)

    monkeypatch.setattr(merge, "read_stored", slowly)
    close_window(replicas)
    assert summary(replicas[0]) == [(0, 1, 1)]


def test_the_daily_limit_and_the_memory_of_picks_are_shared(fleet):
    replicas = fleet(2, budget=10, daily_limit=24, baseline_share=0)
    take(replicas, traces([1], text="Where is my order?"), traces(range(10, 19), "other"))
    close_window(replicas)
    take(replicas, traces(range(20, 50), "other"), traces([2], text="Where is my order?"))
    close_window(replicas)
    assert Counter(pick.agent for pick in replicas[0].picks) in ({"support": 2, "other": n} for n in (10, 11))
    with replicas[0].ledger.read() as db:
        found, _ = explanation(db, replicas[0].settings, trace_id(2).hex())
    assert (found.reason, found.nearest) == ("repeat_fill", trace_id(1).hex())


def test_what_is_published_does_not_grow_with_traffic(fleet):
    replicas = fleet(2)
    take(replicas, traces(range(400)), traces(range(1000, 5000)))
    wait(replicas, HOUR - 10)
    quiet, busy = sorted(replicas[0].rows(tables.shortlists), key=lambda row: row.valid)
    assert busy.candidates <= quiet.candidates + 5 <= 90
    assert len(busy.record) < 1.2 * len(quiet.record)


def test_replicas_keep_receiving_while_postgresql_is_down_and_catch_up(fleet, time):
    with postgres_server() as server:
        replicas = fleet(2, budget=10, database_url=new_database(server))
        wait(replicas, 0)
        server.stop()
        for window in range(2):
            for place, one in enumerate(replicas):
                one.restart()
                one.send(traces(range(start := 1000 * window + 100 * place, start + 20)))
                time.advance(10)
                one.settle()
            time.advance(HOUR)
            for one in replicas:
                with pytest.raises(StoreUnavailableError, match="DATABASE_URL"):
                    one.step()
        server.start()
        wait(replicas, 0)
        wait(replicas, GRACE)
        assert sorted(summary(replicas[0])) == [(0, 40, 10), (1, 40, 10)]


def test_replicas_that_start_together_make_one_schema(database_url):
    def start(_):
        with closing(Ledger(Settings(database_url=database_url))) as ledger, ledger.read() as db:
            return db.execute(tables.schema_version.select()).all()

    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(start, range(12))) == [[(tables.VERSION,)]] * 12

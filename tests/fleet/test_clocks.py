"""A wrong clock neither deletes history nor buys another day."""

import sys
import time

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.clocks import RetentionClock
from otel_eval_forwarder.model.windows import Clock
from otel_eval_forwarder.settings import Settings
from tests.support.replica import DAY, HOUR
from tests.support.sidecar import Sidecar, fetch, until
from tests.support.traffic import traces

# `serve` on a machine whose clock is 40 days ahead. It prunes at once, and says when it has.
AHEAD = """
import time
real = time.time
time.time = lambda: real() + 40 * 86_400
from otel_eval_forwarder.app import background
from otel_eval_forwarder.cli import main
prune = background.prune
background._CHORE_SECONDS, background.prune = 0.1, lambda *given: prune(*given) or print("Pruned", flush=True)
main()
"""
SERVE_AHEAD = sys.executable, "-c", AHEAD, "serve"


def pick(sidecar, numbers):
    sidecar.send(traces(numbers))
    sidecar.settled(len(numbers))
    sidecar.flush()


def test_a_replica_whose_clock_is_ahead_goes_by_the_database_and_is_not_ready(tmp_path, database_url):
    settings = {"database_url": database_url, "daily_limit": 4, "merge_grace_seconds": 0}
    with Sidecar(tmp_path / "right", **settings) as right:
        pick(right, range(10))
        picked = {one.turn_id for one in until(lambda: right.rows(tables.picks))}
        right.stop()
    with Sidecar(tmp_path / "ahead", command=SERVE_AHEAD, **settings) as ahead:
        pick(ahead, range(10, 20))
        until(lambda: "Pruned" in ahead.log and len(ahead.rows(tables.selections)) == 2)
        status, _, reason = fetch(f"http://{ahead.admin}/readyz")
        assert (status, b"40 days ahead of the database's" in reason) == (503, True)
        assert "40 days ahead of the database's" in ahead.log
        picks = ahead.rows(tables.picks)
        assert picked <= {one.turn_id for one in picks}
        assert len(picks) <= 4
        assert max(one.chosen_at for one in picks) <= time.time()


def test_a_lone_sidecar_that_restarts_with_its_clock_ahead_keeps_its_history(tmp_path):
    with Sidecar(tmp_path) as right:
        pick(right, range(10))
    with Sidecar(tmp_path, command=SERVE_AHEAD) as ahead:
        until(lambda: "Pruned" in ahead.log and "jumped 40 days ahead" in ahead.log)
        assert len(ahead.rows(tables.picks)) == len(ahead.rows(tables.contents)) == 10


def test_a_jump_is_believed_once_it_has_held_for_a_day_of_running(tmp_path, time):
    def started():
        return RetentionClock(Settings(state_dir=tmp_path), Clock(lambda: time.now, lambda: time.elapsed))

    def lag_after(seconds):
        time.advance(seconds)
        clock.step()
        return time.now - clock.now()

    clock = started()
    time.now += 2 * DAY  # As a weekend's stop.
    assert lag_after(0) == 0
    time.now += 40 * DAY
    assert lag_after(23 * HOUR) == 40 * DAY
    time.now -= 40 * DAY  # It is corrected.
    assert lag_after(2 * HOUR) == 0
    time.now += 40 * DAY
    assert lag_after(23 * HOUR) == 40 * DAY
    clock = started()
    assert [lag_after(0), lag_after(HOUR)] == [40 * DAY, 0]

import signal
import sys
import threading

import pytest

from otel_eval_forwarder.ledger import tables
from tests.standins.appinsights import AppInsightsStandIn
from tests.standins.foundry import FoundryStandIn
from tests.support.environment import free_port
from tests.support.sidecar import COMMAND, Sidecar, until
from tests.support.traffic import agent_span, child_span, export, trace_id, traces, web_span


def serve_with_sighup(action):
    """The command for `serve`, whatever the suite itself does with SIGHUP. `nohup` ignores it."""
    script = f"import os, signal, sys; signal.signal(signal.SIGHUP, signal.{action}); "
    return [sys.executable, "-c", script + "os.execv(sys.argv[1], sys.argv[1:])", *COMMAND, "serve"]


def test_sigterm_ends_in_time_while_foundry_hangs_and_loses_nothing(tmp_path, long):
    created, released = threading.Event(), threading.Event()
    patience = {"foundry_timeout_seconds": 600 if long else 2}
    with FoundryStandIn() as foundry:
        foundry.on_run_created = lambda _: (created.set(), released.wait())
        with Sidecar(tmp_path, foundry.environment(), budget=5, reconcile_seconds=1, **patience) as sidecar:
            sidecar.send(traces(range(20)))
            sidecar.flush()
            sidecar.send(traces(range(20, 40), "pooled") + export([child_span(40)]))
            assert created.wait(60)
            assert sidecar.stop() == 0
        released.set()
        with Sidecar(tmp_path, foundry.environment(), budget=5, reconcile_seconds=1) as sidecar:
            sidecar.send(traces([40], "pooled"))
            sidecar.flush()
            until(lambda: all(pick.state == "scored" for pick in sidecar.rows(tables.jobs)))
        assert sum(selection.valid for selection in sidecar.rows(tables.selections)) == 41
        assert list(foundry.billed().values()) == [1] * 10


def test_a_stop_delivers_what_has_not_settled_and_says_what_it_leaves(tmp_path, long):
    with AppInsightsStandIn() as insights:
        command = serve_with_sighup("SIG_DFL")
        with Sidecar(tmp_path, insights.environment(), command, deliver="all", settle_seconds=600) as sidecar:
            sidecar.send(export([*map(web_span, range(20)), agent_span(20), child_span(21)]))
            sidecar.process.send_signal(signal.SIGHUP)
            assert sidecar.process.wait(30) == 0
        rows = insights.rows()
    assert sorted(row.trace_id for row in rows) == sorted(trace_id(number).hex() for number in range(22))
    assert "Stopping, on SIGHUP." in sidecar.log
    assert "1 open trace(s), 1 valid turn(s) of the open window" in sidecar.log


def test_a_replica_that_cannot_hand_over_exits_with_1(tmp_path, long):
    pytest.importorskip("psycopg")
    with Sidecar(tmp_path, database_url=f"postgresql://nobody@127.0.0.1:{free_port()}/away") as sidecar:
        sidecar.send(traces(range(5)))
        assert sidecar.stop() == 1
    assert "1 unpublished shortlist(s)" in sidecar.log
    assert "works again" not in sidecar.log

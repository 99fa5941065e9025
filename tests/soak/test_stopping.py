import threading

from otel_eval_forwarder.demo.standin.foundry import FoundryStandIn
from otel_eval_forwarder.ledger import tables
from tests.support.sidecar import Sidecar, until
from tests.support.traffic import child_span, export, traces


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
            until(lambda: all(pick.state == "scored" for pick in sidecar.rows(tables.picks)))
        assert sum(selection.valid for selection in sidecar.rows(tables.selections)) == 41
        assert list(foundry.billed().values()) == [1] * 10

"""The disk is full in that the process may not write past a small size of file."""

import grpc
import psutil
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from otel_eval_forwarder.ledger import tables
from tests.receiver.clients import call
from tests.support.sidecar import Sidecar, fetch, until
from tests.support.traffic import traces


def test_a_full_disk_gives_retryable_refusals_and_recovers_by_itself(tmp_path, long):
    with Sidecar(tmp_path, window_seconds=2, settle_seconds=1, budget=5) as sidecar:
        process, probe = psutil.Process(sidecar.process.pid), f"http://{sidecar.admin}"
        sidecar.send(traces(range(100)))
        process.rlimit(psutil.RLIMIT_FSIZE, (16_384, psutil.RLIM_INFINITY))

        status, headers, _ = sidecar.post(traces(range(100, 200)))
        assert (status, headers["Retry-After"]) == (503, "1")
        with pytest.raises(grpc.RpcError) as raised:
            call(sidecar.grpc, traces(range(100, 200)))
        assert raised.value.code() == grpc.StatusCode.UNAVAILABLE
        details = Status.FromString(dict(raised.value.trailing_metadata())["grpc-status-details-bin"]).details
        assert details[0].Is(RetryInfo.DESCRIPTOR)
        until(lambda: sidecar.metric("errors_total", step="settle") > (15 if long else 2))
        assert (fetch(f"{probe}/healthz")[0], fetch(f"{probe}/readyz")[0]) == (200, 503)

        process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
        until(lambda: fetch(f"{probe}/readyz")[0] == 200)
        sidecar.send(traces(range(50, 200)))
        until(lambda: sum(selection.received for selection in sidecar.rows(tables.selections)) >= 200)
        assert (
            sidecar.metric("traces_total") == sum(r.received for r in sidecar.rows(tables.selections)) == 200
        )
        assert "Traceback" not in sidecar.log

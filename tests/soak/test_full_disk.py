"""A disk that fails writes, and one that is really full."""

import random
import shutil
import subprocess
from pathlib import Path

import grpc
import psutil
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from otel_eval_forwarder.ledger import tables
from tests.receiver.clients import call
from tests.support.sidecar import COMMAND, Sidecar, fetch, until
from tests.support.traffic import agent_span, export, traces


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


@pytest.fixture
def on_small_disk(tmp_path, long):
    """A sidecar with 48 MiB for its state, mounted where only it can see, and the way there."""
    (state := tmp_path / "state").mkdir()
    mounting = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=48m tmpfs "$0" && exec "$@"',
        str(state),
    ]
    if not shutil.which("unshare") or subprocess.run([*mounting, "true"], capture_output=True).returncode:
        pytest.skip("This user cannot mount a tmpfs")
    with Sidecar(tmp_path, command=[*mounting, *COMMAND, "serve"], budget=10) as sidecar:
        yield sidecar, Path(f"/proc/{sidecar.process.pid}/root{state}")


def incompressible(number):
    made = agent_span(number)
    made.attributes.add(key="upload").value.bytes_value = random.Random(number).randbytes(2**18)
    return made


def test_a_pool_leaves_its_disk_the_room_for_a_choice(on_small_disk):
    sidecar, disk = on_small_disk
    for start in range(0, 320, 8):  # 80 MiB of turns, each of which the pool would want.
        sidecar.send(export(map(incompressible, range(start, start + 8))))
    assert sidecar.flush().items() >= {"valid": 320, "chosen": 10}.items()
    assert shutil.disk_usage(disk).free > 24 * 2**20
    assert "ERROR" not in sidecar.log


def test_on_a_disk_that_others_filled_the_probes_are_true_and_nothing_is_lost(on_small_disk):
    sidecar, disk = on_small_disk
    sidecar.send(traces(range(20)))
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(48 * 2**20))
    status, _, reason = fetch(f"http://{sidecar.admin}/readyz")
    assert (status, sidecar.post(traces([20]))[0], b"full" in reason) == (503, 503, True)
    (disk / "filler").unlink()
    until(lambda: fetch(f"http://{sidecar.admin}/readyz")[0] == 200)
    assert sidecar.flush()["valid"] == 20

"""What stops the start says why, in one message."""

import socket
import sqlite3
import stat
from contextlib import closing

import pytest

from tests.support.sidecar import Sidecar
from tests.support.traffic import traces


def refusal(sidecar, status=1):
    result = sidecar.run("serve")
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    assert result.stderr.count("Error:") == 1
    return result.stderr


@pytest.fixture(scope="module")
def used_state(tmp_path_factory):
    with Sidecar(tmp_path_factory.mktemp("used")) as sidecar:
        sidecar.send(traces(range(300)))
        sidecar.flush()
        assert sidecar.stop() == 0
    return {path.name: path.read_bytes() for path in sidecar.state.glob("*.db")}


@pytest.fixture
def stopped(tmp_path, used_state):
    sidecar = Sidecar(tmp_path)
    sidecar.state.mkdir()
    for name, content in used_state.items():
        (sidecar.state / name).write_bytes(content)
    return sidecar


@pytest.mark.parametrize("port", ["grpc", "http", "admin"])
def test_a_busy_port(tmp_path, port):
    sidecar = Sidecar(tmp_path)
    with socket.create_server(("127.0.0.1", int(getattr(sidecar, port).split(":")[1]))):
        message = refusal(sidecar)
    assert "already in use" in message
    assert f"EVAL_FORWARDER_{port.upper()}_ADDRESS" in message


def test_a_wrong_setting(tmp_path):
    assert "EVAL_FORWARDER_BUDGET='lots'" in refusal(Sidecar(tmp_path, budget="lots"), 2)


def test_a_missing_credential(tmp_path):
    project = {"FOUNDRY_PROJECT_ENDPOINT": "http://127.0.0.1:9/api/projects/p", "FOUNDRY_MODEL_NAME": "judge"}
    assert "az login" in refusal(Sidecar(tmp_path, project))


def test_a_state_directory_that_is_a_file(tmp_path):
    (tmp_path / "state").touch()
    assert "EVAL_FORWARDER_STATE_DIR" in refusal(Sidecar(tmp_path))


def test_a_second_process_is_refused_and_the_state_is_private(tmp_path):
    with Sidecar(tmp_path) as first:
        assert "Another sidecar" in refusal(Sidecar(tmp_path))
        first.send(traces([1]))
        first.settled(1)
        assert not any(stat.S_IMODE(p.stat().st_mode) & 0o077 for p in [first.state, *first.state.iterdir()])


@pytest.mark.parametrize("name", ["intake.db", "ledger.db"])
@pytest.mark.parametrize("start", [0, 8192])
def test_a_damaged_database_is_left_untouched(stopped, name, start):
    path = stopped.state / name
    content = path.read_bytes()
    path.write_bytes(damaged := content[:start] + b"\x55" * 20_000 + content[start + 20_000 :])
    assert f"{path} is damaged" in refusal(stopped)
    assert path.read_bytes() == damaged


@pytest.mark.parametrize(
    ("name", "change"),
    [("intake.db", "PRAGMA user_version = 99"), ("ledger.db", "UPDATE schema_version SET version = 99")],
)
def test_a_newer_database_is_left_untouched(stopped, name, change):
    path = stopped.state / name
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(change)
    before = path.read_bytes()
    assert "format 99" in refusal(stopped)
    assert path.read_bytes() == before

"""Every test runs with a clean environment in which nothing can call home."""

import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.settings.environment import KNOWN
from tests.support.environment import OFFLINE
from tests.support.postgres import new_database, postgres_server
from tests.support.released import unpack_release
from tests.support.replica import Replica, Time

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="Run the long versions of the tests in tests/soak.")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name in KNOWN or name.startswith(("AZURE_", "OTEL_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("EVAL_FORWARDER_STATE_DIR", str(tmp_path / "state"))


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return unpack_release(1, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def release_2(tmp_path_factory):
    return unpack_release(2, tmp_path_factory.mktemp("release"))


@pytest.fixture
def database_url(postgres):
    return new_database(postgres)


@pytest.fixture(params=["sqlite", "postgres"])
def store_settings(request, tmp_path):
    """The settings that name an empty ledger, once for each kind of database."""
    url = request.getfixturevalue("database_url") if request.param == "postgres" else None
    return {"state_dir": tmp_path / "state", "database_url": url}


@pytest.fixture
def ledger(store_settings):
    opened = Ledger(Settings(**store_settings))
    yield opened
    opened.close()


@pytest.fixture
def time():
    return Time()


@pytest.fixture
def replica(time, tmp_path):
    """Makes replicas on the test's clock. Keywords are settings."""
    with ExitStack() as stack:
        yield lambda **given: stack.enter_context(Replica(time, **{"state_dir": tmp_path / "state"} | given))

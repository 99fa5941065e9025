from functools import partial

import pytest

from tests.standins.appinsights import AppInsightsStandIn
from tests.standins.foundry import FoundryStandIn
from tests.support.commands import invoke


@pytest.fixture
def command(capfd):
    return partial(invoke, capfd)


@pytest.fixture
def setenv(monkeypatch):
    """Takes variables, and as keywords settings without their prefix."""

    def set_all(variables=(), **settings):
        prefixed = {f"EVAL_FORWARDER_{name.upper()}": value for name, value in settings.items()}
        for name, value in (dict(variables) | prefixed).items():
            monkeypatch.setenv(name, str(value))

    return set_all


@pytest.fixture
def insights(setenv):
    with AppInsightsStandIn() as stand_in:
        setenv(stand_in.environment() | stand_in.query_environment())
        yield stand_in


@pytest.fixture
def foundry(request, setenv):
    """It scores only what `insights` has received, if the test asks for that too."""
    telemetry = request.getfixturevalue("insights") if "insights" in request.fixturenames else None
    with FoundryStandIn(telemetry) as stand_in:
        setenv(stand_in.environment(), poll_seconds=0.001, ingestion_delay_seconds=0)
        yield stand_in

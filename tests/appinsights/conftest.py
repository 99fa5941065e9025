from contextlib import closing

import pytest

from otel_eval_forwarder.appinsights.ingestion import Deliverer
from otel_eval_forwarder.settings import Settings
from tests.standins.appinsights import AppInsightsStandIn


@pytest.fixture
def insights():
    with AppInsightsStandIn() as stand_in:
        yield stand_in


@pytest.fixture
def azure(insights):
    """The settings that point at the stand-in."""
    return {
        "appinsights_connection_string": insights.connection_string,
        "appinsights_resource_id": insights.resource_id,
        "logs_endpoint": insights.url,
    }


@pytest.fixture
def deliverer(azure):
    with closing(Deliverer(Settings(**azure), None)) as opened:
        yield opened

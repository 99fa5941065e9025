from functools import partial

import pytest

from tests.results.shop import Shop
from tests.support.commands import invoke


@pytest.fixture
def command(store_settings, monkeypatch, capfd):
    """Runs the command line on the test's ledger."""
    monkeypatch.setenv("EVAL_FORWARDER_DATABASE_URL", store_settings["database_url"] or "")
    return partial(invoke, capfd)


@pytest.fixture
def shop(ledger):
    return Shop(ledger)

from contextlib import ExitStack

import pytest

from otel_eval_forwarder.settings import Settings
from tests.admin.server import serving


@pytest.fixture
def serve(store_settings, ledger):
    """Starts the admin port on the test's ledger. Nothing here calls the Foundry endpoint."""
    with ExitStack() as stack:

        def start(**settings):
            given = store_settings | {"foundry_endpoint": "http://127.0.0.1:1/api/projects/p"} | settings
            return stack.enter_context(serving(Settings(**given), ledger))

        yield start

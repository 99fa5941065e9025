import pytest

from tests.receiver.clients import LIMIT
from tests.support.sidecar import Sidecar


@pytest.fixture(scope="session")
def sidecar(tmp_path_factory):
    """Shared, so each test sends trace numbers and an agent of its own."""
    with Sidecar(tmp_path_factory.mktemp("receiver"), max_request_bytes=LIMIT) as running:
        yield running
        assert "Traceback" not in running.log

from contextlib import ExitStack

import pytest

from tests.support.replica import Replica, Time


@pytest.fixture
def time():
    return Time()


@pytest.fixture
def replica(time, tmp_path):
    """Makes replicas on the test's clock. Keywords are settings."""
    with ExitStack() as stack:
        yield lambda **given: stack.enter_context(Replica(time, **{"state_dir": tmp_path / "state"} | given))

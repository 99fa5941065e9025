import sys

import pytest


@pytest.fixture
def long(request):
    """Whether this is `make soak`."""
    if sys.platform != "linux":
        pytest.skip("These read /proc and set another process's limits, which needs Linux")
    return request.config.getoption("--soak")

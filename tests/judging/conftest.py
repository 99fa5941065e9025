from contextlib import ExitStack

import pytest

from otel_eval_forwarder.demo.standins import JUDGE_MODEL
from tests.judging.forwarder import Forwarder
from tests.standins.foundry import FoundryStandIn


@pytest.fixture
def foundry(time, monkeypatch):
    with FoundryStandIn(clock=lambda: time.now) as stand_in:
        for name, value in stand_in.environment().items():
            monkeypatch.setenv(name, value)
        yield stand_in


@pytest.fixture
def start(time, foundry, tmp_path):
    """Unless told, every pick is a baseline pick, so that an agent's window makes one run."""
    defaults = {
        "state_dir": tmp_path / "state",
        "foundry_endpoint": foundry.endpoint,
        "foundry_model": JUDGE_MODEL,
        "evaluators": "coherence",
        "baseline_share": 1,
        "ingestion_delay_seconds": 0,
        "merge_grace_seconds": 0,
    }
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Forwarder(time, **defaults | settings))


@pytest.fixture
def sidecar(start):
    return start()

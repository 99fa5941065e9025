from contextlib import ExitStack, closing

import pytest

from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.judging.local.judge import LocalJudge
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.settings import Settings
from tests.local.jobs import Runner
from tests.standins.model import MODEL, ModelStandIn


@pytest.fixture
def model():
    with ModelStandIn() as stand_in:
        yield stand_in


@pytest.fixture
def settings_with(model, tmp_path):
    defaults = {
        "judge": "local",
        "judge_url": model.url,
        "judge_model": MODEL,
        "evaluators": "coherence",
        "state_dir": tmp_path / "state",
    }
    return lambda **given: Settings(**defaults | given)


@pytest.fixture
def runner(settings_with, time):
    """Makes a local judge on the test's clock. Keywords are settings."""
    with ExitStack() as stack:

        def make(**given):
            settings = settings_with(**given)
            ledger = stack.enter_context(closing(Ledger(settings)))
            return Runner(
                stack.enter_context(closing(LocalJudge(Judges(settings, ledger, lambda: time.now)))),
                ledger,
                time,
            )

        yield make

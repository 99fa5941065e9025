import json
import logging
import sys
from dataclasses import dataclass

import pytest

from otel_eval_forwarder import cli


@dataclass(frozen=True)
class Ran:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def command(store_settings, monkeypatch, capfd):
    """Runs the command line on the test's ledger."""
    monkeypatch.setenv("EVAL_FORWARDER_DATABASE_URL", store_settings["database_url"] or "")

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["otel-eval-forwarder", *arguments])
            patch.setattr(logging.getLogger(), "handlers", [])
            with pytest.raises(SystemExit) as ended:
                cli.main()
        return Ran(ended.value.code, *capfd.readouterr())

    return run

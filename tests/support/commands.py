"""Runs a command in this process, which spares starting Python."""

import json
import logging
import sys
from dataclasses import dataclass

import pytest

from otel_eval_forwarder.cli import main


@dataclass(frozen=True)
class Ran:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


def invoke(capfd, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["otel-eval-forwarder", *map(str, arguments)])
        patch.setattr(logging.getLogger(), "handlers", [])
        with pytest.raises(SystemExit) as ended:
            main()
    return Ran(ended.value.code, *capfd.readouterr())

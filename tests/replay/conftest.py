import json
import shlex
import sys

import pytest

from tests.standins.model import ModelStandIn
from tests.support.commands import invoke


@pytest.fixture
def model(monkeypatch, tmp_path):
    """A judge with one rubric, which fails an answer that says BAD."""
    (tmp_path / "rubrics.yaml").write_text("helpful: The answer is helpful.")
    with ModelStandIn() as stand_in:
        stand_in.passes = lambda prompt: "BAD" not in prompt
        own = {"RUBRICS_FILE": tmp_path / "rubrics.yaml", "EVALUATORS": "helpful", "POLL_SECONDS": 0.05}
        for name, value in (
            stand_in.environment() | {f"EVAL_FORWARDER_{k}": v for k, v in own.items()}
        ).items():
            monkeypatch.setenv(name, str(value))
        yield stand_in


@pytest.fixture
def replay(model, capfd, tmp_path):
    """Takes rows, and the Python source of a candidate that has the `case` that it was given."""

    def run(rows, *options, candidate=None):
        (tmp_path / "cases.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        if candidate:
            source = f"import json, sys; case = json.load(sys.stdin); text = case['query_text']\n{candidate}"
            options += ("--command", shlex.join([sys.executable, "-S", "-c", source]))
        return invoke(capfd, "replay", tmp_path / "cases.jsonl", *options)

    return run

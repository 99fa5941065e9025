"""State that the release of format 1 wrote opens whole."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from time import time as unix_time

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.states import JobState
from otel_eval_forwarder.settings import Settings
from tests.standins.foundry import FaultyRun
from tests.support.released import released_python
from tests.support.sidecar import Sidecar, until
from tests.support.traffic import agent_span, export, traces

SETTINGS = {
    "evaluators": "coherence",
    "baseline_share": 1,
    "ingestion_delay_seconds": 0,
    "merge_grace_seconds": 0,
}
KILLED = """
import json, os, sys
from otel_eval_forwarder.kill_points import observers
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.settings import Settings
observers.append(lambda name: os.kill(os.getpid(), 9))
Ledger(Settings(**json.loads(sys.argv[1])), holds_state=True).prepare()
"""


def test_a_pick_in_every_state_survives_a_killed_migration_and_none_is_billed_again(
    release, store_settings, start, foundry, time
):
    given = json.dumps(store_settings | SETTINGS, default=str)
    python, env = released_python(release)
    script = Path(__file__).with_name("write_format_1.py")
    old = json.loads(subprocess.check_output([*python, script, given], env=os.environ | env))
    assert set(old["picks"].values()) == set(JobState)
    assert subprocess.run([sys.executable, "-c", KILLED, given], check=False).returncode == -signal.SIGKILL

    time.now = old["now"]
    foundry.evals.update(old["evals"])
    foundry.runs.extend(FaultyRun(**run) for run in old["runs"])
    sidecar = start(**store_settings)
    with sidecar.ledger.read() as db:
        assert (
            compare_metadata(MigrationContext.configure(db, opts={"compare_type": False}), tables.metadata)
            == []
        )
    old["rows"]["selections"] = old["rows"].pop("rounds")
    assert {name: len(sidecar.rows(tables.metadata.tables[name])) for name in old["rows"]} == old["rows"]
    assert {pick.turn_id: pick.state for pick in sidecar.picks} == old["picks"]
    assert {(pick.trace_id == pick.turn_id, pick.reason) for pick in sidecar.picks} == {(True, "baseline")}
    assert [selection.dry_run for selection in sidecar.selections][:2] == [True, False]
    assert sidecar.spent.traces == old["spent"]

    sidecar.send(export([agent_span(2001, "open", end=time.now)]))
    sidecar.send(traces(range(1, 4), end=time.now))  # Resent.
    sidecar.wait(10)
    sidecar.close_window()
    sidecar.forward_for(120)
    scored = Counter(pick.agent for pick in sidecar.picks if pick.state == "scored")
    assert scored == {"support": 5, "submitted": 2, "created": 2, "never created": 2, "pooled": 3, "open": 2}
    assert set(foundry.billed().values()) == {1}


def test_during_an_upgrade_old_replicas_publish_and_only_new_ones_choose(
    release_2, replica, database_url, tmp_path, time
):
    python, env = released_python(release_2)
    shared = {"database_url": database_url, "budget": 10, "merge_grace_seconds": 0, "window_seconds": 86_400}
    with Sidecar(tmp_path / "old", env, [*python, "-m", "otel_eval_forwarder", "serve"], **shared) as old:
        old.send(traces(range(4)))
        old.flush()
        until(lambda: old.metric("picks", state="dry_run") == 4)
        with (
            closing(Ledger(Settings(database_url=database_url))) as of_a_command,
            pytest.raises(ForwarderError, match="in use by an older"),
        ):
            of_a_command.prepare()

        time.now = unix_time()
        new = replica(**shared)
        new.take(traces(range(100, 120)))
        old.send(traces(range(4, 24)))
        old.settled(24)
        old.stop()
    new.close_window()
    assert [(selection.valid, selection.chosen) for selection in new.selections] == [(4, 4), (40, 6)]
    assert (
        "format 3"
        in subprocess.run(
            [*old.command], env=os.environ | old.env, capture_output=True, text=True, check=False
        ).stderr
    )

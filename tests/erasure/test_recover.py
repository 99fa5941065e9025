"""The manual's way to restore a backup buys nothing twice and undoes no purge."""

import json
import shutil

import pytest

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.states import UNFINISHED
from tests.support.commands import invoke
from tests.support.replica import NEVER_CALLED, Replica
from tests.support.traffic import trace_id, traces


@pytest.fixture
def started(time, tmp_path):
    return lambda: Replica(time, state_dir=tmp_path / "state", foundry_endpoint=NEVER_CALLED)


@pytest.fixture
def restored(started, tmp_path, capfd):
    """Ada's and Bob's turns were scored, and others waiting, pooled and open. Later, Ada was purged."""
    with started() as sidecar:
        for number, user in enumerate(("ada", "bob")):
            sidecar.take(traces([number], attributes={"user.id": user}))
        sidecar.close_window()
        with sidecar.ledger.write() as db:
            db.execute(tables.jobs.update().values(state="scored"))
        sidecar.take(traces([2]))
        sidecar.close_window()
        sidecar.take(traces([3]))
        sidecar.send(traces([4]))
    shutil.copytree(tmp_path / "state", tmp_path / "backup")
    (tmp_path / "receipts").write_text(invoke(capfd, "purge", "--user", "ada", "--json").out, "utf-8-sig")
    shutil.rmtree(tmp_path / "state")
    shutil.copytree(tmp_path / "backup", tmp_path / "state")


@pytest.mark.usefixtures("restored")
@pytest.mark.parametrize(("has_receipts", "kept"), [(True, {1, 2}), (False, set())])
def test_nothing_of_the_backup_is_sent_and_the_purge_holds(started, tmp_path, capfd, has_receipts, kept):
    how = ("--receipts", str(tmp_path / "receipts")) if has_receipts else ("--erase-content",)
    done = json.loads(invoke(capfd, "recover", *how, "--json").out)
    assert done == {"dropped_picks": 1, "repeated_purges": has_receipts, "erased": 3 - len(kept)}
    with started() as sidecar:
        sidecar.close_window()
        assert len(sidecar.picks) == 3
        assert [job for job in sidecar.rows(tables.jobs) if job.state in UNFINISHED] == []
        assert {row.turn_id for row in sidecar.rows(tables.contents)} == {trace_id(n).hex() for n in kept}
        assert "ada" not in {pick.user_id for pick in sidecar.picks}
        assert sidecar.rows(tables.pauses)


@pytest.mark.usefixtures("restored")
def test_it_changes_nothing_unless_it_knows_what_was_purged(tmp_path, capfd):
    (tmp_path / "receipts").write_text("Erased the content of 1 trace.")
    for how in ((), ("--receipts", str(tmp_path / "receipts")), ("--receipts", str(tmp_path / "lost"))):
        assert "--erase-content" in invoke(capfd, "recover", *how).err
    assert (tmp_path / "state" / "intake.db").exists()

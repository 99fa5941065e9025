"""A state directory and its ledger stay together."""

import shutil

import pytest

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.ledger import tables
from tests.support.postgres import new_database


def test_a_move_to_postgresql_keeps_results_and_the_day_s_spending(start, foundry, database_url, tmp_path):
    sidecar = start(daily_limit=1000)
    sidecar.choose(5)
    sidecar.forward_for(60)
    sidecar.choose(4)
    sidecar.__exit__()
    file = sidecar.settings.state_dir / "ledger.db"
    shutil.copy(file, tmp_path / "copy")
    for _ in range(2):  # The second time as after a crash that left the file.
        sidecar.restart(database_url=database_url, daily_limit=7)
        sidecar.forward_for(60)
        assert not file.exists()
        assert (sidecar.states, sidecar.spent.traces) == ({"scored": 7, "waiting": 2}, 7)
        shutil.copy(tmp_path / "copy", file)
    assert len(sidecar.rows(tables.scores)) == foundry.billed().total() == 7


@pytest.mark.parametrize("id_kept", [True, False])
@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"")])
def test_a_lost_ledger_beside_its_intake_is_refused(sidecar, harm, id_kept):
    sidecar.choose()
    sidecar.__exit__()
    harm(sidecar.settings.state_dir / "ledger.db")
    if not id_kept:  # As in a directory of format 1.
        (sidecar.settings.state_dir / "ledger.id").unlink()
    for _ in range(2):
        with pytest.raises(ForwarderError, match="would be spent again"):
            sidecar.restart()


@pytest.mark.parametrize("other", ["sqlite", "postgres"])
def test_a_replica_refuses_a_ledger_that_is_not_its_own(start, postgres, database_url, other):
    sidecar = start(database_url=database_url)
    sidecar.choose()
    with pytest.raises(ForwarderError, match="would be spent again"):  # noqa: PT012 (PostgreSQL is reached late)
        sidecar.restart(database_url=new_database(postgres) if other == "postgres" else None)
        sidecar.step()

import pytest

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.selection.purging import Subject
from tests.support.commands import invoke
from tests.support.sidecar import Sidecar, rows
from tests.support.traffic import child_span, export, trace_id, traces

SECRET = "QZXJ7WVK9PYM"
SUBJECTS = {"trace": trace_id(1).hex(), "conversation": "c-1", "agent": "private"}


def private():
    return traces([1], "private", text=SECRET, attributes={"gen_ai.conversation.id": "c-1"})


def on_disk(state):
    return any(SECRET.encode() in path.read_bytes() for path in state.iterdir())


@pytest.mark.parametrize("kind", SUBJECTS)
@pytest.mark.parametrize("stage", ["open", "pooled", "picked"])
def test_no_copy_stays_on_disk_and_the_rest_is_untouched(replica, kind, stage):
    sidecar = replica(deliver="off" if stage == "picked" else "all")
    sidecar.send(private() + traces([2]))
    if stage != "open":
        sidecar.wait(10)
    if stage == "picked":
        sidecar.close_window()
    assert on_disk(sidecar.settings.state_dir)
    assert sidecar.chooser.purge(Subject(kind, SUBJECTS[kind])) == 1
    assert not on_disk(sidecar.settings.state_dir)

    sidecar.take(private())
    sidecar.close_window()
    sidecar.chooser.hand_over(lambda: False)
    sidecar.step()
    assert sidecar.counted.total() == 2
    assert [row.turn_id for row in sidecar.rows(tables.contents)] == [trace_id(2).hex()]
    assert not on_disk(sidecar.settings.state_dir)


def test_a_trace_whose_agent_span_is_still_to_come(replica):
    sidecar = replica()
    sidecar.send(export([child_span(1, attributes={"gen_ai.conversation.id": "c-1", "prompt": SECRET})]))
    assert sidecar.chooser.purge(Subject("conversation", "c-1")) == 1
    assert not on_disk(sidecar.settings.state_dir)


def test_a_refusal_that_quotes_the_trace_goes_too(replica):
    sidecar = replica()
    sidecar.take(private() + traces([2], "private"))
    sidecar.close_window()
    with sidecar.ledger.write() as db:
        for table in (tables.picks, tables.batches):
            db.execute(table.update().values(state="failed", note=f"Foundry said: {SECRET}"))
    sidecar.chooser.purge(Subject("conversation", "c-1"))
    assert not on_disk(sidecar.settings.state_dir)


def test_a_fleet_s_published_candidate_is_not_picked_once_purged(replica, database_url):
    sidecar = replica(database_url=database_url)
    sidecar.take(private() + traces([2]))
    sidecar.close_window()
    assert sidecar.chooser.purge(Subject("agent", "private")) == 1
    sidecar.wait(30)
    assert [pick.agent for pick in sidecar.picks] == ["support"]


def test_the_command_works_whether_or_not_the_sidecar_runs(tmp_path, capfd):
    with Sidecar(tmp_path) as sidecar:
        sidecar.send(private() + traces([2]))
        sidecar.flush()
        assert rows(sidecar.run("purge", "--conversation", "c-1", "--json")) == [{"erased": 1}]
        assert not on_disk(sidecar.state)
    assert invoke(capfd, "purge", "--trace", trace_id(2).hex().upper(), "--json").rows == [{"erased": 1}]
    assert invoke(capfd, "purge").status == 2

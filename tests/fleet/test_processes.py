"""Real replicas, a real PostgreSQL and the stand-in."""

import shutil
from collections import Counter
from contextlib import ExitStack

import pytest

from otel_eval_forwarder.ledger import tables
from tests.standins.foundry import FoundryStandIn
from tests.support.sidecar import Sidecar, rows, until
from tests.support.traffic import trace_id, traces

OWNERS = {trace_id(number).hex(): number // 500 for number in range(1500)}


@pytest.fixture
def foundry():
    with FoundryStandIn() as stand_in:
        yield stand_in


@pytest.fixture
def replicas(tmp_path, database_url, foundry):
    settings = {"database_url": database_url, "budget": 30, "merge_grace_seconds": 4, "reconcile_seconds": 1}
    three = [Sidecar(tmp_path / str(n), foundry.environment(), **settings) for n in range(3)]
    with ExitStack() as stack:
        for one in three:
            stack.callback(one.launch().kill)
        for place, one in enumerate(three):
            one.ready().send(traces(range(500 * place, 500 * place + 500)))
        yield three


def check(survivor, foundry):
    until(lambda: sum(pick.state == "scored" for pick in survivor.rows(tables.jobs)) >= 30)
    billed = foundry.billed()
    assert list(billed.values()) == [1] * 30
    assert Counter(OWNERS[one] for one in billed).keys() == {0, 1, 2}
    assert [selection.valid for selection in survivor.rows(tables.selections)] == [1500]
    assert "Traceback" not in survivor.log


def test_one_budget_also_when_a_replica_is_killed_and_restarted(replicas, foundry):
    replicas[1].kill()
    replicas[1].start()
    until(lambda: not any(one.metric("open_traces") for one in replicas))
    replicas[0].flush()
    check(replicas[0], foundry)
    elsewhere = next(one for one in foundry.billed() if OWNERS[one] == 2)
    assert rows(replicas[0].run("explain", elsewhere, "--json"))[0]["state"] == "scored"


def test_one_budget_when_all_are_stopped_and_replaced_with_empty_disks(replicas, foundry):
    for one in replicas:
        assert one.stop() == 0
        shutil.rmtree(one.state)
    assert not foundry.runs
    for one in replicas:
        one.launch()
    for one in replicas:
        one.ready()
    replicas[0].flush()
    check(replicas[0], foundry)


def test_no_second_bill_when_the_forwarder_dies_with_a_run_unrecorded(replicas, foundry):
    def kill_the_forwarder(_):
        foundry.on_run_created = lambda _: None
        next(one for one in replicas if "chose" in one.log).kill()

    foundry.on_run_created = kill_the_forwarder
    until(lambda: not any(one.metric("open_traces") for one in replicas))
    replicas[0].flush()
    until(lambda: any(one.process.poll() for one in replicas))
    check(next(one for one in replicas if not one.process.poll()), foundry)

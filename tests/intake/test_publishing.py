"""From a replica's pools to the ledger."""

import random
import tracemalloc

from tests.support.replica import HOUR, NEVER_CALLED
from tests.support.traffic import agent_span, child_span, export, trace_id, traces


def deliver_queue(sidecar):
    with sidecar.local.changing() as intake:
        intake.undelivered.delete([one.row for one in intake.undelivered.oldest(100, 2**20)])


def test_a_late_span_in_the_queue_does_not_have_its_trace_delivered_again(replica, time):
    sidecar = replica(deliver="all", foundry_endpoint=NEVER_CALLED)
    sidecar.take(traces([1]))
    deliver_queue(sidecar)
    time.advance(HOUR)
    sidecar.settle()
    sidecar.send(export([child_span(1)]))
    sidecar.step()
    assert [pick.state for pick in sidecar.picks] == ["delivered"]
    with sidecar.local.changing() as intake:
        assert [one.trace_id for one in intake.undelivered.oldest(100, 2**20)] == [trace_id(1)]


def test_a_pool_of_large_traces_is_never_in_memory_as_a_whole(replica, time):
    sidecar, each = replica(budget=1), 2**19
    for number in range(80):
        large = agent_span(number)
        large.attributes.add(key="upload").value.bytes_value = random.Random(number).randbytes(each)
        sidecar.send(export([large]))
    sidecar.wait(10)
    assert sidecar.local.size > 80 * each
    tracemalloc.start()
    try:
        sidecar.close_window()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(sidecar.picks) == 1
    assert peak < 40 * each

"""From a replica's pools to the ledger."""

import random
import tracemalloc

from tests.support.traffic import agent_span, export


def test_a_pool_of_large_traces_is_never_in_memory_as_a_whole(replica, time):
    sidecar, each = replica(budget=1), 2**19
    for number in range(80):
        large = agent_span(number)
        large.attributes.add(key="upload").value.bytes_value = random.Random(number).randbytes(each)
        sidecar.send(export([large]))
    sidecar.wait(10)
    assert sidecar.intake.size > 80 * each
    tracemalloc.start()
    try:
        sidecar.close_window()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(sidecar.picks) == 1
    assert peak < 40 * each

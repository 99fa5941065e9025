"""Run by the release that wrote format 1: leaves a state directory with something at every stage."""

import sys

from otel_eval_forwarder.sidecar.closing import end_round_early

from tests.support.replica import Replica, Time
from tests.support.traffic import child_span, export, span, traces

state = sys.argv[1]
with Replica(Time(), state_dir=state, budget=100, deliver="all") as sidecar:
    sidecar.take(traces([0]))
    with sidecar.local.changing() as intake:
        intake.undelivered.delete([one.row for one in intake.undelivered.oldest(10, 2**20)])
    sidecar.take(traces([1, 2]))
    end_round_early(sidecar.local, flushed=False)  # Not published, since two wait to be delivered.
with Replica(Time(), state_dir=state, budget=100) as sidecar:
    sidecar.send(traces(range(10, 15)) + traces([15], answer=""))
    sidecar.time.advance(10)
    sidecar.settle()
    sidecar.send(traces(range(20, 25)))
    plain = span(31, "GET /")
    del plain.attributes[:]
    sidecar.send(export([child_span(30), plain]))
    assert sidecar.local.parcels.holding

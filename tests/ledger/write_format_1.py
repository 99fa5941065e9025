"""Run by the release of format 1: leaves a pick in every state, and prints what Foundry then holds."""

import json
import os
import sys
from dataclasses import asdict

from otel_eval_forwarder.outbox.batches import move
from otel_eval_forwarder.standin.foundry import FoundryStandIn
from otel_eval_forwarder.standin.foundry_project import JUDGE_MODEL
from otel_eval_forwarder.store import tables
from tests.outbox.forwarder import Forwarder

from tests.support.replica import Time
from tests.support.traffic import agent_span, child_span, export, traces

time = Time()
with FoundryStandIn(clock=lambda: time.now) as foundry:
    os.environ.update(foundry.environment())
    judged = {"foundry_endpoint": foundry.endpoint, "judge_model": JUDGE_MODEL, "missing_retries": 0}
    sidecar = Forwarder(time, **json.loads(sys.argv[1]), **judged, dry_run=True)
    sidecar.choose(1)
    sidecar.restart(dry_run=False, run_timeout_seconds=100)

    sidecar.send(export([agent_span(900, answer="", end=time.now)]))
    foundry.missing.add(sidecar.choose(3)[0])
    sidecar.forward_for(90)

    sidecar.choose(1)
    foundry.inject("create_run", 400)
    sidecar.forward()

    foundry.run_seconds = 10**6
    sidecar.choose(1)
    sidecar.forward_for(180)

    sidecar.choose(2, agents=("submitted", "created", "never created"))
    sidecar.arrivals.step()
    unclear = {pick.agent: pick.round_id for pick in sidecar.picks}
    sidecar.dispatcher.step([unclear["submitted"]])
    for agent in ("created", "never created"):
        sidecar.restart()
        foundry.inject("create_run", 500, applied=agent == "created")
        sidecar.dispatcher.step([unclear[agent]])

    sidecar.choose(1)
    sidecar.arrivals.step()
    with_copy = sidecar.choose(2)[0]
    with sidecar.ledger.write() as db:
        move(db, tables.picks.c.trace_id == with_copy, tables.PickState.DELIVERED, "", time.now)

    sidecar.take(traces(range(1000, 1003), "pooled", end=time.now))
    sidecar.send(traces([2000], "open", end=time.now))
    sidecar.send(export([child_span(2001, end=time.now)]))

    state = {
        "now": time.now,
        "evals": foundry.evals,
        "runs": [asdict(run) for run in foundry.runs],
        "picks": {pick.trace_id: pick.state for pick in sidecar.picks},
        "spent": sidecar.spent.traces,
        "rows": {name: len(sidecar.rows(table)) for name, table in tables.metadata.tables.items()},
    }
    print(json.dumps(state))
    sidecar.__exit__()

"""Promises 1 to 3, under `kill -9`."""

import http.client
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from otel_eval_forwarder.demo.standin.foundry import FoundryStandIn
from otel_eval_forwarder.ledger import tables
from tests.receiver.clients import over_grpc
from tests.support.sidecar import COMMAND, Sidecar, until
from tests.support.traffic import agent_span, child_span, export

BUDGET, BATCH = 5, 20
DYING = [sys.executable, str(Path(__file__).with_name("dying.py"))]
PLACES = [
    "stored, not acknowledged",
    "settling",
    "closing a window",
    "offered, not yet deleted",
    "published, not yet deleted",
    "choosing",
]
MOMENTS = [*PLACES, "run created, not recorded", "at random"]


def over_http(sidecar, body):
    try:
        status = sidecar.post(body)[0]
    except (OSError, http.client.HTTPException):
        return False
    assert status in (200, 503)
    return status == 200


def exporter(sidecar, transport, agent, first, done):
    """Half the traces come in two exports, and some acknowledged ones are resent. Returns how many."""
    rng = random.Random(agent)
    start = first
    while not done.is_set():
        numbers = range(start, start := start + BATCH)
        bodies = [export(map(child_span, numbers)), export(agent_span(n, agent) for n in numbers)]
        bodies = rng.choice([bodies, [b"".join(bodies)]])
        for body in bodies + rng.sample(bodies, rng.choice([0, 0, 1])):
            until(lambda body=body: transport(sidecar, body))
        time.sleep(0.05)
    return start - first


def crash(sidecar, foundry, moment, rng):
    if moment in PLACES:
        sidecar.command = [*DYING, moment, str(rng.randint(1, 3))]
    elif moment != "at random":
        foundry.on_run_created = lambda _: sidecar.process.kill()
    sidecar.launch()
    if moment == "at random":
        if rng.random() < 0.85:  # Otherwise it may still be starting.
            sidecar.ready()
        time.sleep(rng.uniform(0, 2.5))
        sidecar.process.kill()
    assert sidecar.process.wait(60) == -signal.SIGKILL, sidecar.log
    sidecar.command, foundry.on_run_created = [*COMMAND, "serve"], lambda _: None


def test_no_trace_is_lost_counted_twice_or_billed_twice(tmp_path, long):
    rng, done = random.Random(0), threading.Event()
    moments = MOMENTS + (MOMENTS * 13 + ["at random"] * 102) * long
    rng.shuffle(moments)
    settings = {"window_seconds": 2, "budget": BUDGET, "daily_limit": 10**6, "reconcile_seconds": 1}
    with FoundryStandIn() as foundry, ThreadPoolExecutor() as clients:
        sidecar = Sidecar(tmp_path, foundry.environment(), **settings)
        sending = {
            "billing": clients.submit(exporter, sidecar, over_http, "billing", 0, done),
            "travel": clients.submit(exporter, sidecar, over_grpc, "travel", 10**9, done),
        }
        try:
            for moment in moments:
                crash(sidecar, foundry, moment, rng)
            sidecar.start()
            done.set()
            sent = {agent: client.result() for agent, client in sending.items()}
            until(lambda: not sidecar.metric("open_traces"))
            sidecar.flush()
            until(lambda: all(pick.state == "scored" for pick in sidecar.rows(tables.picks)))
        finally:
            done.set()
            sidecar.kill()

    valid, received = Counter(), 0
    for selection in sidecar.rows(tables.selections):
        valid[selection.agent] += selection.valid
        received += selection.received
    assert (valid, received) == (sent, valid.total())
    assert foundry.billed() == {pick.trace_id: 1 for pick in sidecar.rows(tables.picks)}
    windows = Counter((r.metadata["agent"], r.metadata["window"]) for r in foundry.runs for _ in r.trace_ids)
    assert max(windows.values()) == BUDGET
    assert sum(day.traces for day in sidecar.rows(tables.spending)) == windows.total()
    assert "Traceback" not in sidecar.log
    print(f"\n{len(moments)} kills: {received} traces counted once, {windows.total()} billed once")

"""Promises 1 to 3, under `kill -9`: for each judge, from released state, with new settings at each start."""

import http.client
import json
import random
import re
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.settings import PREFIX
from tests.receiver.clients import over_grpc
from tests.standins.appinsights import AppInsightsStandIn
from tests.standins.foundry import FoundryStandIn
from tests.standins.model import ModelStandIn
from tests.support.released import released_python
from tests.support.sidecar import COMMAND, Sidecar, until
from tests.support.traffic import agent_span, child_span, export, sentence, trace_id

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
MOMENTS = [*PLACES, "judged, not recorded", "at random"]
MIGRATIONS = ["migrating the ledger", "migrating intake.db"]
JUDGES = ["traces", "inline", "local"]
CHANGES = {
    "BUDGET": [3, BUDGET],
    "WINDOW_SECONDS": [2, 4],
    "BASELINE_SHARE": [0.2, 0.6],
    "SUSPECT_SHARE": [0, 0.4],
    "SEED": [0, 1],
}


class Judges:
    """The stand-ins that the three judges call."""

    def __init__(self, stack):
        self.insights, self.model = (
            stack.enter_context(AppInsightsStandIn()),
            stack.enter_context(ModelStandIn()),
        )
        self.foundry = stack.enter_context(FoundryStandIn(self.insights))

    def environment(self):
        return self.foundry.environment() | self.insights.environment() | self.model.environment()

    def on_judged(self, act):
        self.foundry.on_run_created = self.model.on_request = lambda _: act()

    def billed(self):
        """How many runs or calls held each turn's request."""
        bills = [json.dumps([item["datasource_item"] for item in run.items]) for run in self.foundry.runs]
        bills += [request.prompt for request in self.model.billed]
        return Counter(mark for bill in bills for mark in set(re.findall(r"#\d+#", bill)))


def turn(number, agent, **options):
    return agent_span(number, agent, f"{sentence(number)} #{number}#", **options)


def session(numbers, agent):
    """Turns on one trace ID."""
    spans = [
        turn(n, agent, span_id=(n + 1).to_bytes(8), end=time.time() + 2 * (n - numbers[-1])) for n in numbers
    ]
    for span in spans:
        span.trace_id = trace_id(numbers[0])
    return spans


def over_http(sidecar, body):
    try:
        status = sidecar.post(body)[0]
    except (OSError, http.client.HTTPException):
        return False
    assert status in (200, 503)
    return status == 200


def exporter(sidecar, transport, agent, first, done):
    """Traces come whole, in two exports or as sessions, and some are resent. Returns the turns sent."""
    rng = random.Random(agent)
    start = first
    while not done.is_set():
        numbers = range(start, start := start + BATCH)
        bodies = [export(map(child_span, numbers)), export(turn(n, agent) for n in numbers)]
        turns = session(numbers, agent)
        bodies = rng.choice([bodies, [b"".join(bodies)], [export(turns[:3]), export(turns[3:])]])
        for body in bodies + rng.sample(bodies, rng.choice([0, 0, 1])):
            until(lambda body=body: transport(sidecar, body))
        time.sleep(0.05)
    return start - first


def crash(sidecar, judges, moment, rng):
    sidecar.env |= {PREFIX + name: str(rng.choice(values)) for name, values in CHANGES.items()}
    if moment in PLACES + MIGRATIONS:
        sidecar.command = [*DYING, moment, str(rng.randint(1, 3) if moment in PLACES else 1)]
    elif moment != "at random":
        judges.on_judged(lambda: sidecar.process.kill())
    sidecar.launch()
    if moment == "at random":
        if rng.random() < 0.85:  # Otherwise it may still be starting.
            sidecar.ready()
        time.sleep(rng.uniform(0, 2.5))
        sidecar.process.kill()
    assert sidecar.process.wait(90) == -signal.SIGKILL, sidecar.log
    sidecar.command = [*COMMAND, "serve"]
    judges.on_judged(lambda: None)


def leave_released_state(release, folder):
    """Returns how many turns it acknowledged, which are open or pooled when it dies."""
    python, env = released_python(release)
    with Sidecar(folder, env, [*python, "-m", "otel_eval_forwarder", "serve"], window_seconds=86_400) as old:
        old.send(export(turn(n, "released") for n in range(2 * 10**9, 2 * 10**9 + BATCH)))
        old.settled(BATCH)
        old.send(export(turn(n, "released") for n in range(3 * 10**9, 3 * 10**9 + BATCH)))
    return 2 * BATCH


@pytest.mark.parametrize("judge", JUDGES)
def test_no_turn_is_lost_counted_twice_or_billed_twice(judge, tmp_path, long, request):
    rng, done, sent = random.Random(judge), threading.Event(), {}
    # The short version shares the moments out among the judges.
    moments = MOMENTS * 4 + ["at random"] * 33 if long else [*PLACES[JUDGES.index(judge) :: 3], MOMENTS[-2]]
    rng.shuffle(moments)
    if long or judge == "inline":
        sent["released"] = leave_released_state(request.getfixturevalue("release"), tmp_path)
        moments = MIGRATIONS + moments
    settings = {"daily_limit": 10**6, "reconcile_seconds": 1, "evaluators": "coherence", "judge": judge}
    with ExitStack() as stack, ThreadPoolExecutor() as clients:
        judges = Judges(stack)
        sidecar = Sidecar(
            tmp_path, judges.environment(), deliver="chosen" if judge == "traces" else "off", **settings
        )
        sending = {
            "billing": clients.submit(exporter, sidecar, over_http, "billing", 0, done),
            "travel": clients.submit(exporter, sidecar, over_grpc, "travel", 10**9, done),
        }
        try:
            for moment in moments:
                crash(sidecar, judges, moment, rng)
            sidecar.start()
            done.set()
            sent |= {agent: client.result() for agent, client in sending.items()}
            until(lambda: not sidecar.metric("open_traces"))
            sidecar.flush()
            until(lambda: all(pick.state == "scored" for pick in sidecar.rows(tables.jobs)), 120)
        finally:
            done.set()
            sidecar.kill()

    valid, received, windows = Counter(), 0, Counter()
    for selection in sidecar.rows(tables.selections):
        valid[selection.agent] += selection.valid
        received += selection.received
        windows[selection.agent, selection.window_start, selection.window_end] += selection.chosen
    assert (valid, received) == (sent, valid.total())
    assert 3 <= max(windows.values()) <= BUDGET
    picks, billed = sidecar.rows(tables.picks), judges.billed()
    assert len(picks) == windows.total() == sum(day.traces for day in sidecar.rows(tables.spending))
    assert set(billed.values()) == {1}
    # A model call that a kill cut off may or may not have been billed, so it is not made again.
    lost = sum(score.verdict == "errored" for score in sidecar.rows(tables.scores))
    assert len(picks) - lost * (judge == "local") <= len(billed) <= len(picks)
    assert "Traceback" not in sidecar.log
    shared = sum(pick.many_turns for pick in picks)
    print(
        f"\n{judge}, {len(moments)} kills: {received} turns counted once, {len(billed)} billed once, "
        f"{shared} of sessions, {lost} scores lost"
    )

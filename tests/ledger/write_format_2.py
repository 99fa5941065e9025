"""Run by the release of format 2: leaves scores of three judges, a review, a finding and unfinished picks.

It prints what Foundry then holds, and what the release's own commands say of that state.
"""

import io
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from time import time as unix_time

from otel_eval_forwarder.cli import app
from otel_eval_forwarder.demo.standin.foundry import FoundryStandIn
from otel_eval_forwarder.demo.standin.foundry_project import JUDGE_MODEL
from otel_eval_forwarder.demo.standin.model import MODEL, ModelStandIn
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.results.assessment import assess
from tests.judging.forwarder import Forwarder
from tests.support.replica import DAY, HOUR, Time
from tests.support.traffic import WORDS, agent_span, export, request, trace_id


def command(*words):
    with redirect_stdout(io.TextIOWrapper(out := io.BytesIO())) as text:
        app(list(words), standalone_mode=False)
        text.flush()
    return [json.loads(line) for line in out.getvalue().splitlines()]


def window(numbers, version):
    """Every fourth request is about gift cards, and fails."""
    spans = []
    for number in numbers:
        broken = number % 4 == 0
        text = f"My gift card code was declined, {WORDS[number]}" if broken else None
        spans.append(agent_span(number, "shop", text, end=time.now))
        foundry.verdicts[trace_id(number).hex()] = not broken
    spans.append(agent_span(numbers[0] + 10_000, "shop", answer="", end=time.now))
    made = request(spans)
    made.resource_spans[0].resource.attributes.add(key="service.version").value.string_value = version
    sidecar.take(made.SerializeToString())
    sidecar.close_window()
    sidecar.forward_for(120)


given = json.loads(sys.argv[1])
os.environ.update({f"EVAL_FORWARDER_{name.upper()}": str(value) for name, value in given.items() if value})
time = Time(unix_time() // DAY * DAY - DAY + HOUR)
with FoundryStandIn(clock=lambda: time.now) as foundry, ModelStandIn() as model:
    os.environ.update(foundry.environment())
    judges = {"foundry_model": JUDGE_MODEL, "judge_url": model.url, "judge_model": MODEL}
    sidecar = Forwarder(time, **given, **judges, foundry_endpoint=foundry.endpoint)
    window(range(100, 124), "1")
    window(range(124, 148), "2")
    for judge in ("inline", "local"):
        sidecar.restart(judge=judge)
        sidecar.choose(2, agents=(judge,))
        sidecar.forward_for(120)
    sidecar.restart(judge="traces")
    overturned = ["--evaluator", "polite", "--verdict", "fail", "--note", "Rude.", "--answer", "Hello."]
    command("review", trace_id(101).hex(), *overturned, "--json")
    assess(sidecar.ledger, time.now)

    sidecar.choose(2, agents=("submitted", "created", "never created"))
    sidecar.arrivals.step()
    selection = {pick.agent: pick.selection_id for pick in sidecar.picks}
    foundry.run_seconds = 60
    sidecar.dispatcher.step([selection["submitted"]])
    for agent in ("created", "never created"):
        sidecar.restart()
        foundry.inject("create_run", 500, applied=agent == "created")
        sidecar.dispatcher.step([selection[agent]])
    sidecar.choose(2, agents=("chosen",))
    sidecar.take(export(agent_span(number, "pooled", end=time.now) for number in range(1000, 1003)))
    sidecar.send(export([agent_span(2000, "open", end=time.now)]))

    state = {
        "now": time.now,
        "evals": foundry.evals,
        "runs": [asdict(run) for run in foundry.runs],
        "rows": {name: len(sidecar.rows(table)) for name, table in tables.metadata.tables.items()},
        "results": command("results", "--json", "--since", "3d"),
        "findings": command("findings", "--json"),
        "export": command("export", "--format", "agent", "--since", "3d"),
    }
    print(json.dumps(state))
    sidecar.__exit__()

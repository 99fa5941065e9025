"""Promise 7: a marker in every prompt, on good paths and bad, reaches no log line, error or metric."""

import json

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.states import UNFINISHED
from tests.receiver.clients import otlp_json
from tests.standins.appinsights import AppInsightsStandIn
from tests.standins.foundry import FoundryStandIn
from tests.support.sidecar import Sidecar, until
from tests.support.traffic import agent_span, export, messages, sentence

MARKER = "xyzzy-plugh"
BROKEN = [
    messages("user", MARKER)[:-5],
    MARKER,
    json.dumps({MARKER: 1}),
    json.dumps([{"role": MARKER, "parts": MARKER}]),
    json.dumps([{"role": "assistant", "parts": [{"type": "tool_call", "name": None, "arguments": MARKER}]}]),
    messages("user", MARKER * 30_000),
]


def test_prompts_and_secrets_reach_no_log_error_or_metric(tmp_path):
    good = [agent_span(n, text=f"{MARKER} {sentence(n)}", answer=MARKER) for n in range(8)]
    bad = [
        agent_span(100 + n, text=MARKER, attributes={f"gen_ai.{side}.messages": value})
        for n, (side, value) in enumerate((side, value) for side in ("input", "output") for value in BROKEN)
    ]
    mistyped = otlp_json([agent_span(200)])
    mistyped["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["endTimeUnixNano"] = MARKER
    settings = {"deliver": "chosen", "log_level": "debug", "results_headers": f"key={MARKER}"}
    with AppInsightsStandIn() as insights, FoundryStandIn(insights) as foundry:
        foundry.inject("create_run", 500)
        insights.faults.item = lambda row: (400, str(row)) if good[0].trace_id.hex() in str(row) else None
        environment = foundry.environment() | insights.environment()
        with Sidecar(tmp_path, environment, reconcile_seconds=0, **settings) as sidecar:
            bodies = [json.dumps(mistyped), json.dumps({"resourceSpans": MARKER}), f'{{"a": {MARKER}']
            replies = [sidecar.post(body.encode(), Content_Type="application/json")[2] for body in bodies]
            replies += [sidecar.post(MARKER.encode())[2], sidecar.send(export(good + bad))]
            sidecar.flush()
            until(lambda: not any(pick.state in UNFINISHED for pick in sidecar.rows(tables.jobs)))
            assert {pick.state for pick in sidecar.rows(tables.jobs)} == {"scored", "failed"}
            notes = [job.note_detail for job in sidecar.rows(tables.jobs)]
            hints = [refusal.hint_detail for refusal in sidecar.rows(tables.refusals)]
            said = f"{replies} {notes} {hints} {sidecar.metrics()} {[run.request for run in foundry.runs]}"
            assert MARKER in sidecar.run("export").stdout
            sidecar.stop()
    assert MARKER not in said + sidecar.log

"""Has one test turn really judged."""

import json
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.appinsights.queries import Logs
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.arrival import NEVER_INGESTED
from otel_eval_forwarder.judging.foundry import definitions
from otel_eval_forwarder.judging.foundry.client import Foundry
from otel_eval_forwarder.judging.foundry.one_off import OneOff
from otel_eval_forwarder.judging.judge import Case
from otel_eval_forwarder.judging.now import judge_now
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import Judgement
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.selection.budget import refuse_if_paused
from otel_eval_forwarder.settings import Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.judging.foundry.credential import Credential

AGENT = "otel-eval-forwarder-check"
_RUN_SECONDS = 900  # One trace takes minutes at most. A run that lacks a role can hang for ever.
_QUERY_SECONDS = 10


def prove_directly(settings: Settings, tell: Callable[[str], None]) -> str:
    """For a judge that is handed the turn."""
    trace_id, now = secrets.token_hex(16), time.time()
    packed = pack(_test_trace(trace_id, now).SerializeToString())
    tell("Waiting for the test turn's scores.")
    with judge_now(settings, tell) as judging:
        judged = judging.judge({AGENT: [Case(trace_id, trace_id, trace_id, now, lambda: packed)]})
    return _verdict(judged)


def prove_trace_run(
    settings: Settings,
    ledger: Ledger,
    foundry: Foundry,
    credential: "Credential",
    tell: Callable[[str], None],
) -> str:
    """Foundry reads Application Insights as the project's own identity, so nothing else shows its roles."""
    from otel_eval_forwarder.appinsights.ingestion import Deliverer  # It loads Azure Monitor's libraries.

    with ledger.read() as db:
        refuse_if_paused(db)
    trace_id, began = secrets.token_hex(16), time.time()
    with closing(Deliverer(settings, credential)) as deliverer:
        deliverer.deliver(_test_trace(trace_id, began))
    if settings.appinsights_resource_id:
        tell(f"Delivered test trace {trace_id}. Waiting until it can be queried.")
        with closing(Logs(settings, credential, patient=True)) as logs:
            _await_arrival(settings, logs, trace_id, began)
    else:
        tell(
            f"Delivered test trace {trace_id}. Waiting {settings.ingestion_delay_seconds:g} s for ingestion."
        )
        time.sleep(settings.ingestion_delay_seconds)
    age = time.time() - began
    source = definitions.traces(settings, [trace_id], definitions.lookback_hours(age), age)
    one_off = OneOff(settings, ledger, foundry, source, tell)
    run = one_off.create(AGENT)
    tell(f"Created run {run.id}. Waiting for its scores.")
    result = one_off.wait(run, min(_RUN_SECONDS, settings.run_timeout_seconds))
    return _verdict(result.judged, *result.advice, result.run.report_url)


def _await_arrival(settings: Settings, logs: Logs, trace_id: str, began: float) -> None:
    deadline = time.monotonic() + settings.confirm_timeout_seconds
    while not logs.arrived([trace_id], began - definitions.HOUR_SECONDS).found:
        if time.monotonic() >= deadline:
            raise ForwarderError(f"Test trace {trace_id}: {NEVER_INGESTED}")
        time.sleep(min(_QUERY_SECONDS, settings.poll_seconds))


def _verdict(judged: Mapping[str, Sequence[Judgement]], *remarks: str) -> str:
    """Whether the answer passes does not matter, only that it was judged."""
    judgements = [judgement for some in judged.values() for judgement in some]
    errors = [
        f"{each.evaluator} gave no verdict: {each.reason}" for each in judgements if each.verdict == "errored"
    ]
    scored = [each.evaluator for each in judgements if each.verdict in ("pass", "fail")]
    if scored and not errors:
        return " ".join([f"The test turn was scored by {', '.join(scored)}.", *remarks]).rstrip()
    raise ForwarderError(" ".join([*(errors or ["The test turn got no score."]), *remarks]).rstrip())


def _test_trace(trace_id: str, now: float) -> ExportTraceServiceRequest:
    """A turn with a tool call, so that every evaluator has something to judge."""
    call = {"type": "tool_call", "id": "call_1", "name": "add", "arguments": {"a": 19, "b": 23}}
    numbers = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}}
    content = {
        "gen_ai.input.messages": [{"role": "user", "parts": [{"type": "text", "content": "Add 19 and 23."}]}],
        "gen_ai.output.messages": [
            {"role": "assistant", "parts": [call]},
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": "call_1", "response": "42"}]},
            {
                "role": "assistant",
                "parts": [{"type": "text", "content": "The sum is 42."}],
                "finish_reason": "stop",
            },
        ],
        "gen_ai.tool.definitions": [
            {"type": "function", "name": "add", "description": "Adds two numbers.", "parameters": numbers}
        ],
    }
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": AGENT,
        "gen_ai.agent.id": AGENT,
    }
    export = ExportTraceServiceRequest()
    group = export.resource_spans.add()
    group.resource.attributes.add(key="service.name", value=AnyValue(string_value=AGENT))
    span = group.scope_spans.add().spans.add(
        trace_id=bytes.fromhex(trace_id),
        span_id=secrets.token_bytes(8),
        name=f"invoke_agent {AGENT}",
        kind=Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=int((now - 1) * 1e9),
        end_time_unix_nano=int(now * 1e9),
    )
    for key, value in (attributes | {key: json.dumps(value) for key, value in content.items()}).items():
        span.attributes.add(key=key, value=AnyValue(string_value=value))
    return export

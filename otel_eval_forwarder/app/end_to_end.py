"""Has one test turn really judged."""

import json
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.app.judging import open_command
from otel_eval_forwarder.appinsights.queries import Logs
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.command import Command
from otel_eval_forwarder.judging.foundry import definitions
from otel_eval_forwarder.judging.judge import Subject
from otel_eval_forwarder.ledger.judgements import Judgement
from otel_eval_forwarder.ledger.judges import Stage, record_success
from otel_eval_forwarder.ledger.states import Note, NoteCode
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.selection.limits import refuse_if_paused
from otel_eval_forwarder.settings import Settings

AGENT = "otel-eval-forwarder-check"
_RUN_SECONDS = 900  # One trace takes minutes at most. A run that lacks a role can hang for ever.
_QUERY_SECONDS = 10


def prove(settings: Settings, tell: Callable[[str], None]) -> str:
    trace_id, began = secrets.token_hex(16), time.time()
    test_trace = _test_trace(trace_id, began)
    packed = pack(test_trace.SerializeToString())
    subject = Subject(trace_id, AGENT, lambda: packed, trace_id, delivered_id=trace_id, started_at=began)
    limits = {"missing_retries": 0, "run_timeout_seconds": min(_RUN_SECONDS, settings.run_timeout_seconds)}
    said: list[str] = []
    with open_command(settings.model_copy(update=limits), said.append, has_trace_ids=True) as command:
        if settings.judge_kind.reads_insights:
            _deliver(command, test_trace, subject, tell)
        tell("Waiting for the test turn's scores.")
        scored = command.judge([subject])
        if command.failure:
            raise command.failure
        proof = _verdict([judgement for _, judgement in scored.get(trace_id, ())], *said)
        with command.ledger.write() as db:
            record_success(db, settings.judge, *Stage)
    return proof


def _deliver(
    command: Command, test_trace: ExportTraceServiceRequest, subject: Subject, tell: Callable[[str], None]
) -> None:
    """Foundry reads Application Insights as the project's own identity, so nothing else shows its roles."""
    from otel_eval_forwarder.appinsights.ingestion import Deliverer  # It loads Azure Monitor's libraries.

    settings, credential = command.judges.settings, command.judges.credential
    with command.ledger.read() as db:
        refuse_if_paused(db)
    with closing(Deliverer(settings, credential)) as deliverer:
        deliverer.deliver(test_trace)
    if settings.appinsights_resource_id:
        tell(f"Delivered test trace {subject.id}. Waiting until it can be queried.")
        with closing(Logs(settings, credential, patient=True)) as logs:
            _await_arrival(settings, logs, subject.id, subject.started_at)
    else:
        tell(f"Delivered test trace {subject.id}. Ingestion gets {settings.ingestion_delay_seconds:g} s.")
        time.sleep(settings.ingestion_delay_seconds)


def _await_arrival(settings: Settings, logs: Logs, trace_id: str, began: float) -> None:
    deadline = time.monotonic() + settings.confirm_timeout_seconds
    while not logs.arrived([trace_id], began - definitions.HOUR_SECONDS).found:
        if time.monotonic() >= deadline:
            raise ForwarderError(f"Test trace {trace_id}: {Note(NoteCode.NEVER_INGESTED).text}")
        time.sleep(min(_QUERY_SECONDS, settings.poll_seconds))


def _verdict(judgements: Sequence[Judgement], *remarks: str) -> str:
    """Whether the answer passes does not matter, only that it was judged."""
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

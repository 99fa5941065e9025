"""The copy of a trace that is delivered: its turn, written where Foundry reads it."""

from contextlib import suppress
from dataclasses import replace

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans
from opentelemetry.proto.trace.v1.trace_pb2 import Span as OtlpSpan

from otel_eval_forwarder.traces import writing
from otel_eval_forwarder.traces.agents import AGENT_ID, stable_id
from otel_eval_forwarder.traces.context import full_turn
from otel_eval_forwarder.traces.dialects.conventions import DEFINITIONS, INPUT, OUTPUT
from otel_eval_forwarder.traces.outcomes import Outcome
from otel_eval_forwarder.traces.summary import Rules
from otel_eval_forwarder.traces.trace import Trace, load
from otel_eval_forwarder.traces.validation import read
from otel_eval_forwarder.traces.values import UnreadableError, parsed, text_of

REPAIRED = "eval_forwarder.repaired"
"""The names of the attributes that were written, with commas between them."""
ORIGINAL_ID = "eval_forwarder.original_agent_id"


def judged_copy(turn_id: bytes, bundle: bytes, rules: Rules) -> ExportTraceServiceRequest:
    return repaired(load(turn_id, bundle), rules)


def repaired(trace: Trace, rules: Rules) -> ExportTraceServiceRequest:
    """Every span once. Only a valid trace is changed, and only on its earliest agent span."""
    changes = _changes(trace, rules)
    export = ExportTraceServiceRequest()
    resources: dict[tuple[bytes, bytes], ResourceSpans] = {}
    scopes: dict[tuple[bytes, ...], ScopeSpans] = {}
    for span in trace.spans.values():
        resource = span.group.resource, span.group.schema_url
        scope = (*resource, span.scope.scope, span.scope.schema_url)
        with suppress(DecodeError):  # The receiver lets no such bytes in.
            copy = OtlpSpan.FromString(span.item)
            if resource not in resources:
                resources[resource] = export.resource_spans.add(schema_url=_url(span.group.schema_url))
                resources[resource].resource.ParseFromString(span.group.resource)
            if scope not in scopes:
                scopes[scope] = resources[resource].scope_spans.add(schema_url=_url(span.scope.schema_url))
                scopes[scope].scope.ParseFromString(span.scope.scope)
            if changes and span is trace.agents[0]:
                _write(copy, changes)
            scopes[scope].spans.add().CopyFrom(copy)
    return export


def _changes(trace: Trace, rules: Rules) -> dict[str, str]:
    if read(trace, replace(rules, delivering=True)).outcome is not Outcome.ELIGIBLE:
        return {}
    turn, agent = full_turn(trace), trace.agents[0]
    assert turn is not None  # A valid trace has one.
    wanted = {INPUT: writing.input_messages(turn), OUTPUT: writing.output_messages(turn)}
    if turn.definitions:
        wanted[DEFINITIONS] = writing.tool_definitions(turn)
    changes = {
        key: text
        for key, text in wanted.items()
        if key not in agent.attributes or not _says_the_same(agent.attributes[key].text, text)
    }
    original_id = text_of(agent.attributes, AGENT_ID)
    if (agent_id := stable_id(agent)) != original_id:
        changes[AGENT_ID] = agent_id
    if changes:
        changes[REPAIRED] = ",".join(changes)
    if AGENT_ID in changes and original_id:
        changes[ORIGINAL_ID] = original_id
    return changes


def _says_the_same(sent: str, wanted: str) -> bool:
    try:
        return bool(parsed(sent) == parsed(wanted))
    except (UnreadableError, RecursionError):
        return False


def _write(span: OtlpSpan, changes: dict[str, str]) -> None:
    for index in reversed(range(len(span.attributes))):
        if span.attributes[index].key in changes:
            del span.attributes[index]
    span.attributes.extend(KeyValue(key=k, value=AnyValue(string_value=v)) for k, v in changes.items())


def _url(raw: bytes) -> str:
    return raw.decode(errors="replace")

"""The copy of a turn that is delivered for a trace run.

It has one `invoke_agent` span, which holds the whole turn, since Foundry judges each such span apart.
Application Insights protects only the conventions' content attributes, so no other keeps a prompt.

A run that names a trace with many turns would judge it whole. So a chosen turn of such a trace goes under a
trace ID of its own, derived from the original and linked to it. The first turn does too, once a second has
been delivered. Only a turn that is ingested between a run's creation and its start can still be judged along.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from google.protobuf.message import DecodeError
from msgspec.structs import replace as replace_fields
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans
from opentelemetry.proto.trace.v1.trace_pb2 import Span as OtlpSpan
from xxhash import xxh3_64_digest

from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.turns.agents import display_name, naming_span, stable_id
from otel_eval_forwarder.turns.dialects import Span, is_content
from otel_eval_forwarder.turns.dialects.conventions import (
    AGENT,
    AGENT_ID,
    AGENT_NAME,
    CONVERSATION_ID,
    DEFINITIONS,
    INPUT,
    INVOKE_AGENT,
    OPERATION,
    OUTPUT,
    WORKFLOW,
)
from otel_eval_forwarder.turns.evidence import full_turn
from otel_eval_forwarder.turns.extraction import TurnSpans, extract_turn
from otel_eval_forwarder.turns.grounding import not_in, states_facts
from otel_eval_forwarder.turns.judged import judgeable, listed_passages, notice, shortened
from otel_eval_forwarder.turns.messages import (
    BACKGROUND_END,
    BACKGROUND_START,
    Message,
    Text,
    ToolCall,
    ToolResult,
    Turn,
)
from otel_eval_forwarder.turns.reader import summarize
from otel_eval_forwarder.turns.stored import reopen, written_messages
from otel_eval_forwarder.turns.summary import Rules, Summary, own_trace_id
from otel_eval_forwarder.turns.trace import Trace, is_served
from otel_eval_forwarder.turns.values import UnreadableError, as_text, parsed

LEFT_OUT = "eval_forwarder.left_out"
"""What the judged copy lacks of the turn, in words."""

_EARLIER = "The conversation before the user's present message:"
_INSTRUCTIONS = "The agent's instructions:"
_CHEAP_INSTRUCTIONS = 1000  # Characters. Longer ones are repeated only where groundedness needs them.


def content_attributes(turn: Turn, rules: Rules) -> dict[str, str]:
    """Foundry takes every assistant message of the input for the answer, and several evaluators drop system
    messages. So history and passages are written into a user message before the request."""
    repeats = states_facts(turn.instructions) and (
        rules.groundedness or len(turn.instructions) <= _CHEAP_INSTRUCTIONS
    )
    passages = (
        [f"{_INSTRUCTIONS}\n{turn.instructions}", *not_in(turn.instructions, turn.passages)]
        if repeats
        else turn.passages
    )
    turn, left_out = shortened(judgeable(replace_fields(turn, passages=tuple(passages))), rules.max_content)
    request = Message.of("user", [part for part in turn.request.parts if type(part) is Text])
    history = "\n".join([_EARLIER, *_lines(turn.history)]) if turn.history else ""
    system = "\n\n".join(filter(None, [turn.instructions, notice(left_out)]))
    opening = [Message.of("system", [Text(system)])] if system else []
    if background := list(filter(None, [history, listed_passages(turn.passages)])):
        opening.append(
            Message.of("user", [Text("\n\n".join([BACKGROUND_START, *background, BACKGROUND_END]))])
        )
    written = {
        INPUT: written_messages([*opening, request]),
        OUTPUT: written_messages(turn.response),
        DEFINITIONS: as_text(turn.definitions) if turn.definitions else "",
        LEFT_OUT: "; ".join(left_out),
    }
    return {key: text for key, text in written.items() if text}


def _lines(history: Iterable[Message]) -> Iterator[str]:
    for message in history:
        for part in message.parts:
            match part:
                case Text(content):
                    yield f"[{message.role}] {content.strip()}"
                case ToolCall(_, name, arguments):
                    yield f"[tool call] {name}({as_text(arguments)})"
                case ToolResult(_, response):
                    yield f"[tool result] {as_text(response)}"


REPAIRED = "eval_forwarder.repaired"
"""The names of the attributes that were written, with commas between them."""
ORIGINAL_ID = "eval_forwarder.original_agent_id"
ORIGINAL_TRACE_ID = "eval_forwarder.original_trace_id"
INNER_AGENT = "agent_step"
"""The operation of the turn's other agent spans."""

_Copies = dict[bytes, tuple[Span, OtlpSpan]]
"""The copies by span ID, each with the original whose resource and scope it has."""


def judged_copy(turn_id: bytes, bundle: bytes, rules: Rules) -> ExportTraceServiceRequest:
    """A repaired turn. A turn of a many-turn trace gets a trace of its own, without its ancestors."""
    stored = reopen(turn_id, bundle, model_calls=rules.model_calls_as_turns)
    trace, copies = stored.trace, _copies(stored.trace)
    for turn_spans in stored.turns[:1]:
        summary = _repair(copies, trace, turn_spans, trace.spans.values(), rules)
        if stored.many_turns:
            for ancestor in trace.ancestors(turn_spans.tops[0]):
                copies.pop(ancestor.id, None)
            _move(copies, summary)
    return _export(copies)


def delivered_copy(trace_id: bytes, bundle: bytes, rules: Rules) -> ExportTraceServiceRequest:
    """Every span once, under its own IDs, with each valid turn repaired where it stands."""
    stored = reopen(trace_id, bundle, model_calls=rules.model_calls_as_turns)
    trace, copies = stored.trace, _copies(stored.trace)
    is_alone = len(stored.turns) == 1 and not stored.many_turns
    for turn_spans in stored.turns:
        _repair(
            copies,
            trace,
            turn_spans,
            trace.spans.values() if is_alone else trace.below(turn_spans.tops),
            rules,
        )
    return _export(copies)


def _copies(trace: Trace) -> _Copies:
    copies = {}
    for span in trace.spans.values():
        with suppress(DecodeError):  # The receiver lets no such bytes in.
            copies[span.id] = span, _without_prompts(span)
    return copies


def _without_prompts(original: Span) -> OtlpSpan:
    span = OtlpSpan.FromString(original.item)
    for index in reversed(range(len(span.events))):
        if is_content(span.events[index].name, original):
            del span.events[index]
    for attributes in (span.attributes, *(event.attributes for event in span.events)):
        for index in reversed(range(len(attributes))):
            if is_content(attributes[index].key, original):
                del attributes[index]
    return span


def _repair(
    copies: _Copies, trace: Trace, turn_spans: TurnSpans, spans: Collection[Span], rules: Rules
) -> Summary:
    """Leaves one `invoke_agent` span among these, if the turn is valid."""
    found = extract_turn(trace, turn_spans)
    summary = summarize(
        trace, turn_spans, found, spans, replace(rules, delivering=True), first=True, many=False
    )
    if summary.outcome is not Outcome.ELIGIBLE or not (turn := full_turn(trace, turn_spans)):
        return summary
    named, standing = naming_span(trace, turn_spans, found.work), trace.spans[summary.agent_span_id]
    wanted = content_attributes(turn, rules) | {
        AGENT_ID: stable_id(named),
        OPERATION: INVOKE_AGENT,
        AGENT_NAME: display_name(named),
    }
    if summary.conversation_id and not standing.text(CONVERSATION_ID):
        wanted[CONVERSATION_ID] = summary.conversation_id
    # A server's span is stored among the requests, where Foundry is not known to look.
    serves = standing.invokes_agent or (standing.kind in (AGENT, WORKFLOW) and not is_served(standing))
    for span, copy in (copies[span.id] for span in spans if span.id in copies):
        if span is standing and serves:
            _mend(copy, {key: text for key, text in wanted.items() if not _says(span, key, text)}, span)
        elif span.invokes_agent:
            _mend(copy, {OPERATION: INNER_AGENT}, span)
    if not serves:
        added = _agent_span(standing, turn_spans, summary, wanted)
        copies[added.span_id] = standing, added
    return summary


def _agent_span(
    standing: Span, turn_spans: TurnSpans, summary: Summary, attributes: dict[str, str]
) -> OtlpSpan:
    span = OtlpSpan(
        trace_id=summary.trace_id,
        span_id=xxh3_64_digest(standing.id),
        parent_span_id=standing.id,
        name=f"{INVOKE_AGENT} {attributes[AGENT_NAME]}",
        kind=OtlpSpan.SPAN_KIND_INTERNAL,
        start_time_unix_nano=turn_spans.agents[0].view.start,
        end_time_unix_nano=max(agent.view.end for agent in turn_spans.agents),
    )
    _mend(span, attributes, standing)
    return span


def _says(span: Span, key: str, wanted: str) -> bool:
    """Whether an attribute has this value already. The exporter would write a structured one as a repr."""
    sent = span.attributes[key].text if key in span.attributes else ""
    try:
        return sent == wanted or bool(parsed(sent) == parsed(wanted))
    except (UnreadableError, RecursionError):
        return False


def _mend(copy: OtlpSpan, changes: dict[str, str], original: Span) -> None:
    if changes:
        _write(copy, changes | {REPAIRED: ",".join(changes)})
    if AGENT_ID in changes and original.agent_id():
        _write(copy, {ORIGINAL_ID: original.agent_id()})


def _write(span: OtlpSpan, values: dict[str, str]) -> None:
    for index in reversed(range(len(span.attributes))):
        if span.attributes[index].key in values:
            del span.attributes[index]
    span.attributes.extend(KeyValue(key=k, value=AnyValue(string_value=v)) for k, v in values.items())


def _move(copies: _Copies, summary: Summary) -> None:
    """Gives a turn its own trace. Its outermost spans become roots, linked to where they stood."""
    for span, copy in copies.values():
        copy.trace_id = own_trace_id(summary.trace_id, summary.agent_span_id)
        is_root = copy.parent_span_id not in copies
        if is_root:
            copy.parent_span_id = b""
        if is_root or span.id == summary.agent_span_id:
            copy.links.add(trace_id=summary.trace_id, span_id=span.id)
            _write(copy, {ORIGINAL_TRACE_ID: summary.trace_id.hex()})


def _export(copies: _Copies) -> ExportTraceServiceRequest:
    export = ExportTraceServiceRequest()
    resources: dict[tuple[bytes, bytes], ResourceSpans] = {}
    scopes: dict[tuple[bytes, ...], ScopeSpans] = {}
    for span, copy in copies.values():
        resource = span.group.resource, span.group.schema_url
        scope = (*resource, span.scope.scope, span.scope.schema_url)
        with suppress(DecodeError):
            if resource not in resources:
                resources[resource] = export.resource_spans.add(schema_url=_url(span.group.schema_url))
                resources[resource].resource.ParseFromString(span.group.resource)
            if scope not in scopes:
                scopes[scope] = resources[resource].scope_spans.add(schema_url=_url(span.scope.schema_url))
                scopes[scope].scope.ParseFromString(span.scope.scope)
            scopes[scope].spans.add().CopyFrom(copy)
    return export


def _url(raw: bytes) -> str:
    return raw.decode(errors="replace")

"""A short cut for the usual trace: whole, valid, and with one agent span that follows the conventions.

It gives exactly what `validation.read` would, in a third of the time, or gives up. It never refuses a
trace, so every rule about what is wrong lives in the general reader alone.
"""

from functools import lru_cache

import msgspec
from google.protobuf.message import DecodeError

from otel_eval_forwarder.records.v1.span_view_pb2 import FlatBundle, FlatSpan, StatusView, ValueView
from otel_eval_forwarder.traces.agents import (
    AGENT_ID,
    AGENT_VERSION,
    declared_name,
    excludes,
    excluding_list,
    label,
)
from otel_eval_forwarder.traces.conversation import GENERATED_END
from otel_eval_forwarder.traces.dialects import google_adk
from otel_eval_forwarder.traces.dialects.conventions import DEFINITIONS, INPUT, OUTPUT
from otel_eval_forwarder.traces.outcomes import Outcome
from otel_eval_forwarder.traces.steps import RECORDED, may_hold_calls
from otel_eval_forwarder.traces.summary import MOST_TOOLS, Rules, Summary
from otel_eval_forwarder.traces.trace import (
    AGENT,
    AGENT_NAME,
    CONVERSATION_ID,
    ERROR_TYPE,
    MODEL_CALLS,
    OPERATION,
    TOOL,
    TOOL_NAME,
    TOOL_STATUS,
)
from otel_eval_forwarder.traces.usual_messages import (
    UnusualError,
    call_names,
    decode_json,
    decode_messages,
    history_text,
    plain_text,
    tool_label,
)
from otel_eval_forwarder.traces.values import SURELY_SMALL

_ELIGIBLE = Outcome.ELIGIBLE
_LEVELS = 4
_STRING_TAG = 0x0A
_OPERATIONS = {name: ValueView(text=name).SerializeToString() for name in (AGENT, TOOL, *MODEL_CALLS)}
_AGENT, _TOOL = _OPERATIONS[AGENT], _OPERATIONS[TOOL]
_MODEL_CALLS = frozenset(_OPERATIONS[name] for name in MODEL_CALLS)
_SUCCESS = None, ValueView(text="success").SerializeToString()
_FINE = frozenset(StatusView(code=code).SerializeToString() for code in (0, 1))  # Unset, and OK.


def applies(flat: FlatBundle, rules: Rules) -> bool:
    """Whether its spans can be read without their resources."""
    if rules.exclude_attributes and excludes([one.attributes for one in flat.group.resources], rules):
        return False
    return not (rules.key_attributes or flat.overflowed)


def read_usual(trace_id: bytes, bundle: bytes, rules: Rules) -> Summary | None:
    if len(bundle) > SURELY_SMALL:
        return None
    try:
        flat = FlatBundle.FromString(bundle)
    except DecodeError:
        return None
    return read_spans(trace_id, flat.group.scope.spans[:], rules) if applies(flat, rules) else None


def read_spans(trace_id: bytes, spans: list[FlatSpan], rules: Rules) -> Summary | None:
    """The spans must be `SURELY_SMALL` together."""
    try:
        return _read(trace_id, spans, rules)
    except (UnusualError, DecodeError, msgspec.MsgspecError, UnicodeError, RecursionError):
        return None


def _read(trace_id: bytes, spans: list[FlatSpan], rules: Rules) -> Summary:
    agent, models, tools = _sort(spans)
    if rules.exclude_attributes and _has_excluded_attribute(spans, rules):
        raise UnusualError
    attributes = agent.attributes
    value = attributes.get
    key = _key(
        value(AGENT_NAME), value(AGENT_ID), value(AGENT_VERSION), rules.allow_agents, rules.deny_agents
    )
    given, said = value(INPUT, b""), value(OUTPUT, b"")
    inputs, outputs = decode_messages(_string(given)), decode_messages(_string(said))
    if not (key and inputs and outputs) or agent.status not in _FINE or ERROR_TYPE in attributes:
        raise UnusualError
    if DEFINITIONS in attributes:
        decode_json(_string(attributes[DEFINITIONS]))
    user_text = plain_text(inputs.pop(), "user")
    answer = plain_text(outputs[-1], "assistant")
    if user_text.endswith(GENERATED_END):
        raise UnusualError
    calls = call_names(outputs, said, inputs) if len(outputs) > 1 else ()
    conversation_id = value(CONVERSATION_ID)
    return Summary(
        turn_id=trace_id,
        trace_id=trace_id,
        agent=key,
        outcome=_ELIGIBLE,
        user_text=user_text.replace("\0", "\ufffd"),
        earlier_text=history_text(inputs, given) if inputs else "",
        answer=answer[:4000].replace("\0", "\ufffd"),
        tools=calls or _tools_run(models, tools, said),
        steps=len(models) + len(tools) or len(calls) + sum([m.role == "assistant" for m in outputs]),
        started_at=agent.start / 1e9,
        ended_at=agent.end / 1e9,
        conversation_id=label(_string(conversation_id).decode()) if conversation_id else "",
        agent_span_id=agent.span_id,
    )


def _sort(spans: list[FlatSpan]) -> tuple[FlatSpan, list[bytes], list[FlatSpan]]:
    """The agent span, whose ancestry must reach a root. Below it: each model call's outputs, and
    the tool spans, none of which may have failed."""
    agent, models, tools, parents, owners = None, [], [], {}, set()
    for span in spans:
        attributes = span.attributes
        parents[span.span_id] = parent = span.parent_span_id
        operation = attributes.get(OPERATION)
        if operation in _MODEL_CALLS:
            models.append(attributes.get(OUTPUT, b""))
            owners.add(parent)
        elif operation == _AGENT and agent is None:
            agent = span
        elif operation == _TOOL:
            if (
                span.status not in _FINE
                or ERROR_TYPE in attributes
                or attributes.get(TOOL_STATUS) not in _SUCCESS
            ):
                raise UnusualError
            tools.append(span)
            owners.add(parent)
        elif google_adk.REQUEST in attributes or (operation and _is_operation(operation)):
            raise UnusualError
    if agent is None or len(parents) != len(spans) or b"" in parents:
        raise UnusualError
    owners.discard(own := agent.span_id)
    if owners or parents[own]:
        _check_tree(own, owners, parents, tools)
    return agent, models, tools


def _check_tree(agent: bytes, below: set[bytes], parents: dict[bytes, bytes], tools: list[FlatSpan]) -> None:
    """These spans must be a few levels below the agent and not inside a tool, and the agent below a root."""
    barred = {b"", *(tool.span_id for tool in tools)}
    for _ in range(_LEVELS):
        if not barred.isdisjoint(below):
            break
        below = {parents.get(span, b"") for span in below} - {agent}
    above = agent
    while above in parents:
        above = parents.pop(above)
    if below or above:
        raise UnusualError


def _has_excluded_attribute(spans: list[FlatSpan], rules: Rules) -> bool:
    found = [
        {key: ValueView.FromString(value)}
        for span in spans
        for key, _ in rules.exclude_attributes
        if (value := span.attributes.get(key)) is not None
    ]
    return bool(found) and excludes(found, rules)


def _is_operation(value: bytes) -> bool:
    return ValueView.FromString(value).text in _OPERATIONS


def _string(value: bytes) -> bytes:
    """The UTF-8 of a string under 16 KiB: it follows a tag and a length, which has seven bits to a byte."""
    size = len(value)
    if size > 1 and value[0] == _STRING_TAG:
        if value[1] == size - 2 < 0x80:
            return value[2:]
        if size > 0x82 and value[1] >= 0x80 > value[2] and value[1] - 0x80 + (value[2] << 7) == size - 3:
            return value[3:]
    raise UnusualError


@lru_cache(maxsize=256)
def _key(
    name: bytes | None,
    id_: bytes | None,
    version: bytes | None,
    allow: tuple[str, ...],
    deny: tuple[str, ...],
) -> str:
    """Empty if the span does not give it, or the agent is excluded."""
    values = {AGENT_NAME: name, AGENT_ID: id_, AGENT_VERSION: version}
    key = label(declared_name({name: ValueView.FromString(value) for name, value in values.items() if value}))
    return "" if excluding_list(key, allow, deny) else key


def _tools_run(models: list[bytes], tools: list[FlatSpan], answer: bytes) -> tuple[str, ...]:
    """Where no message holds a call, the tool spans give the names."""
    for said in models:
        if said != answer and (not (text := _string(said).decode()) or may_hold_calls(text)):
            raise UnusualError
    if not tools:
        return ()
    if len(tools) > 1:
        recorded = any(key in span.attributes for span in tools for key in RECORDED)
        if recorded or len({span.start for span in tools}) < len(tools):
            raise UnusualError
        tools.sort(key=lambda span: span.start)
    return tuple([_tool_name(span.attributes.get(TOOL_NAME, b"")) for span in tools[:MOST_TOOLS]])


@lru_cache(maxsize=256)
def _tool_name(value: bytes) -> str:
    return tool_label(_string(value).decode())

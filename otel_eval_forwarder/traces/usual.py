"""A short cut for the usual trace: whole, valid, and with one agent span that follows the conventions.

It gives exactly what `validation.read` would, in a quarter of the time, or gives up. It never refuses a
trace, so every rule about what is wrong lives in the general reader alone.
"""

from typing import Any

import msgspec
from google.protobuf.message import DecodeError

from otel_eval_forwarder.records.v1.span_view_pb2 import FlatBundle, SpanView
from otel_eval_forwarder.traces.agents import declared_name, excluding_list, label
from otel_eval_forwarder.traces.conversation import GENERATED_END
from otel_eval_forwarder.traces.dialects import google_adk, openai_reprs
from otel_eval_forwarder.traces.dialects.conventions import DEFINITIONS, INPUT, OUTPUT
from otel_eval_forwarder.traces.outcomes import Outcome
from otel_eval_forwarder.traces.reading import EARLIER_MESSAGES, MOST_TOOLS, Reading, Rules, earlier_text
from otel_eval_forwarder.traces.steps import RECORDED, may_hold_calls
from otel_eval_forwarder.traces.trace import AGENT, MODEL_CALLS, OPERATION, TOOL, has_failed, tool_failed
from otel_eval_forwarder.traces.values import MAX_DEPTH, SURELY_SMALL, is_placeholder, text_of


class _UnusualError(Exception):
    pass


class _Text(msgspec.Struct, tag="text", gc=False):
    content: str


class _Call(msgspec.Struct, tag="tool_call", forbid_unknown_fields=True, gc=False):
    name: str
    id: str | None = None
    arguments: dict[str, Any] | str | None = None


class _Result(msgspec.Struct, tag="tool_call_response", forbid_unknown_fields=True, gc=False):
    id: str | None = None
    response: Any = None


class _Message(msgspec.Struct, gc=False):
    role: str
    parts: list[_Text | _Call | _Result]


_messages = msgspec.json.Decoder(list[_Message]).decode
_json = msgspec.json.Decoder().decode
_SPEAKERS = frozenset({"user", "assistant"})


def applies(rules: Rules) -> bool:
    """These rules need the resource as well as the spans."""
    return not (rules.key_attributes or rules.exclude_attributes)


def read_usual(trace_id: bytes, bundle: bytes, rules: Rules) -> Reading | None:
    if len(bundle) > SURELY_SMALL or not applies(rules):
        return None
    try:
        flat = FlatBundle.FromString(bundle)
    except DecodeError:
        return None
    return None if flat.logs or flat.overflowed else read_spans(trace_id, flat.group.scope.spans[:], rules)


def read_spans(trace_id: bytes, spans: list[SpanView], rules: Rules) -> Reading | None:
    """The spans must be `SURELY_SMALL` together. Looking an attribute up may add it to them."""
    try:
        return _read(trace_id, spans, rules)
    except (_UnusualError, msgspec.MsgspecError, RecursionError):
        return None


def _read(trace_id: bytes, spans: list[SpanView], rules: Rules) -> Reading:
    agent, models, tools = _sort(spans)
    attributes = agent.attributes
    key = label(declared_name(attributes))
    if not key or excluding_list(key, rules.allow_agents, rules.deny_agents):
        raise _UnusualError
    given, said = attributes[INPUT].text, attributes[OUTPUT].text
    inputs, outputs = _messages(given), _messages(said)
    if not (inputs and outputs) or (DEFINITIONS in attributes and not _json(attributes[DEFINITIONS].text)):
        raise _UnusualError
    user_text = _text(inputs.pop(), "user")
    _text(outputs[-1], "assistant")
    if user_text.endswith(GENERATED_END) or has_failed(agent, attributes):
        raise _UnusualError
    calls = _calls(outputs, said, inputs) if len(outputs) > 1 else ()
    steps = len(models) + len(tools) or len(calls) + sum([m.role == "assistant" for m in outputs])
    conversation_id = text_of(attributes, "gen_ai.conversation.id")
    return Reading(
        trace_id=trace_id,
        agent=key,
        outcome=Outcome.ELIGIBLE,
        user_text=user_text.replace("\0", "\ufffd"),
        earlier_text=_history(inputs, given) if inputs else "",
        tools=calls or _tools_run(models, tools),
        tool_error=any(map(tool_failed, tools)),
        steps=steps,
        started_at=agent.start / 1e9,
        ended_at=agent.end / 1e9,
        conversation_id=conversation_id and label(conversation_id),
        agent_span_id=agent.span_id,
    )


def _sort(spans: list[SpanView]) -> tuple[SpanView, list[SpanView], list[SpanView]]:
    """The agent span, whose ancestry must reach a root, and the model calls and tools right below it."""
    agents, models, tools, parents, owners = [], [], [], {}, set()
    for span in spans:
        attributes = span.attributes
        parents[span.span_id] = parent = span.parent_span_id
        operation = attributes[OPERATION].text
        if operation in MODEL_CALLS:
            models.append(span)
            owners.add(parent)
        elif operation == AGENT:
            agents.append(span)
        elif operation == TOOL:
            tools.append(span)
            owners.add(parent)
        elif google_adk.REQUEST in attributes:
            raise _UnusualError
    if len(agents) != 1 or len(parents) != len(spans) or b"" in parents:
        raise _UnusualError
    above = agents[0].span_id
    owners.discard(above)
    while above in parents:
        above = parents.pop(above)
    if owners or above:
        raise _UnusualError
    return agents[0], models, tools


def _text(message: _Message, role: str) -> str:
    """Of a message that is one plain text."""
    parts = message.parts
    if message.role != role or len(parts) != 1 or type(part := parts[0]) is not _Text:
        raise _UnusualError
    text = part.content.strip()
    if not text or is_placeholder(text) or text.startswith(openai_reprs.OPENINGS):
        raise _UnusualError
    return text


def _history(messages: list[_Message], written: str) -> str:
    if len(messages) == 1 and messages[0].role == "system":
        _text(messages[0], "system")
        return ""
    _check_depth(written)
    texts = [_aside(message) for message in messages]
    return earlier_text([text for text in texts[-EARLIER_MESSAGES:] if text])


def _aside(message: _Message) -> str:
    """What a message beside the request and the reply says to the other side, if anything."""
    kinds = set(map(type, message.parts))
    if kinds == {_Result} or (kinds == {_Call} and message.role == "assistant"):
        return ""
    if message.role in _SPEAKERS:
        return _text(message, message.role)
    _text(message, "system")
    return ""


def _calls(outputs: list[_Message], written: str, history: list[_Message]) -> tuple[str, ...]:
    """The outputs must open with a call that is no echo of the history."""
    _check_depth(written)
    if not outputs[0].parts or type(first := outputs[0].parts[0]) is not _Call:
        raise _UnusualError
    if any(type(p) is _Call and (p.id or "") == (first.id or "") for m in history for p in m.parts):
        raise _UnusualError
    names = []
    for message in outputs:
        _aside(message)
        for part in message.parts:
            if type(part) is _Call:
                if type(part.arguments) is str:
                    _json(part.arguments)
                names.append(_name(part.name))
    return tuple(names[:MOST_TOOLS])


def _tools_run(models: list[SpanView], tools: list[SpanView]) -> tuple[str, ...]:
    """Where no message holds a call, the tool spans give the names."""
    for span in models:
        said = span.attributes[OUTPUT].text
        if not said or may_hold_calls(said):
            raise _UnusualError
    if len(tools) > 1:
        if any(key in span.attributes for span in tools for key in RECORDED):
            raise _UnusualError
        tools.sort(key=lambda span: (span.start, span.end, span.span_id))
    return tuple([_name(span.attributes["gen_ai.tool.name"].text) for span in tools[:MOST_TOOLS]])


def _name(name: str) -> str:
    name = name.strip()
    if not name or name == google_adk.MERGED_TOOLS:
        raise _UnusualError
    return label(name)


def _check_depth(written: str) -> None:
    if written.count("{") + written.count("[") >= MAX_DEPTH:
        raise _UnusualError

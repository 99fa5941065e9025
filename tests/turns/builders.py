"""Small traces, written in OTLP's own types."""

import json
from dataclasses import dataclass

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue, KeyValueList
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.repair import judged_copy
from otel_eval_forwarder.turns.stored import reopen
from otel_eval_forwarder.turns.summary import Rules

TRACE_ID = bytes(range(1, 17))
INPUT, OUTPUT, DEFINITIONS = "gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.tool.definitions"
FAILED = Status(code=Status.STATUS_CODE_ERROR)


@dataclass(frozen=True)
class Structured:
    """A value to send as nested AnyValues, and not as a JSON string."""

    value: object


def any_value(value):
    match value:
        case None:
            return AnyValue()
        case bool():
            return AnyValue(bool_value=value)
        case int():
            return AnyValue(int_value=value)
        case float():
            return AnyValue(double_value=value)
        case str():
            return AnyValue(string_value=value)
        case bytes():
            return AnyValue(bytes_value=value)
        case list():
            return AnyValue(array_value=ArrayValue(values=map(any_value, value)))
    fields = [KeyValue(key=key, value=any_value(inner)) for key, inner in value.items()]
    return AnyValue(kvlist_value=KeyValueList(values=fields))


def key_values(attributes):
    def sent(value):
        if isinstance(value, Structured):
            return value.value
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value

    return [KeyValue(key=k, value=any_value(sent(v))) for k, v in attributes.items() if v is not None]


def text(role, content):
    return {"role": role, "parts": [{"type": "text", "content": content}]}


def call(name="lookup", arguments=None, call_id="c1"):
    part = {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments or {"order": 7}}
    return {"role": "assistant", "parts": [part]}


def result(response="shipped", call_id="c1", role="tool"):
    return {"role": role, "parts": [{"type": "tool_call_response", "id": call_id, "response": response}]}


QUESTION, ANSWER = "Where is my order?", "It has shipped."
ASKED, ANSWERED = [text("user", QUESTION)], [text("assistant", ANSWER)]


def span_id(number):
    return number.to_bytes(8) if number else b""


def span(number, operation=None, attributes=None, *, parent=0, time=None, events=(), **fields):
    start, end = time or (number, number + 1)
    return Span(
        trace_id=TRACE_ID,
        span_id=span_id(number),
        parent_span_id=span_id(parent),
        start_time_unix_nano=start * 10**9,
        end_time_unix_nano=end * 10**9,
        attributes=key_values({"gen_ai.operation.name": operation} | (attributes or {})),
        events=[Span.Event(name=name, attributes=key_values(values)) for name, values in events],
        **fields,
    )


def agent(inputs=ASKED, outputs=ANSWERED, attributes=None, *, number=1, name="support", **fields):
    content = {"gen_ai.agent.name": name, INPUT: inputs, OUTPUT: outputs}
    return span(number, "invoke_agent", content | (attributes or {}), **fields)


def chat(number, inputs=None, outputs=None, attributes=None, *, parent=1, **fields):
    content = {INPUT: inputs, OUTPUT: outputs}
    return span(number, "chat", content | (attributes or {}), parent=parent, **fields)


def tool(number, name="lookup", arguments=None, response=None, call_id=None, *, parent=1, **fields):
    values = {"name": name, "call.id": call_id, "call.arguments": arguments, "call.result": response}
    return span(
        number, "execute_tool", {f"gen_ai.tool.{k}": v for k, v in values.items()}, parent=parent, **fields
    )


def log(number, name, body=None, attributes=None, time=1):
    return LogRecord(
        trace_id=TRACE_ID,
        span_id=span_id(number),
        event_name=name,
        time_unix_nano=time,
        body=any_value(body),
        attributes=key_values(attributes or {}),
    )


def bundle(*items, resource=None):
    packed = Resource(attributes=key_values({"service.name": "shop"} | (resource or {}))).SerializeToString()
    whole = Bundle()
    for groups, kind in ((whole.spans, Span), (whole.logs, LogRecord)):
        if found := [item.SerializeToString() for item in items if isinstance(item, kind)]:
            groups.add(resource=packed).scopes.add(items=found)
    return whole.SerializeToString()


def turns(*items, resource=None, **rules):
    return read_turns(TRACE_ID, bundle(*items, resource=resource), Rules(**rules))


def summary(*items, resource=None, **rules):
    (only,) = turns(*items, resource=resource, **rules)
    return only.summary


def turn_of(*items):
    return reopen(TRACE_ID, bundle(*items), model_calls=True).turn()


def copy_of(*items, **rules):
    return judged_copy(TRACE_ID, bundle(*items), Rules(**rules))


def spans_of(export):
    return [s for group in export.resource_spans for scope in group.scope_spans for s in scope.spans]


def judged_span(export):
    """The one span that Foundry reads."""
    operation = KeyValue(key="gen_ai.operation.name", value=any_value("invoke_agent"))
    (found,) = [s for s in spans_of(export) if operation in s.attributes]
    return found


def attributes_of(export, wanted_id):
    (found,) = [s for s in spans_of(export) if s.span_id == wanted_id]
    assert len({a.key for a in found.attributes}) == len(found.attributes)
    return {a.key: a.value.string_value for a in found.attributes}


def parts_of(written, kind):
    return [part for message in json.loads(written) for part in message["parts"] if part["type"] == kind]

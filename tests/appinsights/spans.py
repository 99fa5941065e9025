"""Small traces for these tests, and a credential that asks no one."""

import json
import time

from azure.core.credentials import AccessToken
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue, KeyValueList
from opentelemetry.proto.trace.v1.trace_pb2 import Span

INPUT, OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
AGENT_SPAN, CHAT_SPAN = b"\xaa" * 8, b"\xcc" * 8


class Credential:
    def __init__(self):
        self.scopes = []

    def get_token(self, *scopes, **_):
        self.scopes += scopes
        return AccessToken("token", int(time.time()) + 3600)


def any_value(value):
    if isinstance(value, list):
        return AnyValue(array_value=ArrayValue(values=map(any_value, value)))
    if isinstance(value, dict):
        return AnyValue(kvlist_value=KeyValueList(values=attributes(value)))
    kinds = {str: "string", bool: "bool", int: "int", float: "double", bytes: "bytes"}
    return AnyValue(**{f"{kinds[type(value)]}_value": value})


def attributes(values):
    return [KeyValue(key=key, value=any_value(value)) for key, value in values.items()]


def messages(role, text):
    return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])


def trace_id(number):
    return number.to_bytes(16)


def trace(number, text="Where is my order?", *, agent="support", on_child=False, age=600, extra=None):
    """An agent span and its chat span. `on_child` leaves the messages where Foundry does not read."""
    start = int((time.time() - age) * 1e9)
    content = {INPUT: messages("user", text), OUTPUT: messages("assistant", "It ships today.")}
    named = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent}
    shared = {
        "trace_id": trace_id(number),
        "start_time_unix_nano": start,
        "end_time_unix_nano": start + 2 * 10**9,
    }
    export = ExportTraceServiceRequest()
    group = export.resource_spans.add()
    group.resource.attributes.extend(
        attributes({"service.name": "shop", "deployment.environment.name": "prod"})
    )
    own = named | ({} if on_child else content) | (extra or {})
    child = {"gen_ai.operation.name": "chat"} | content
    group.scope_spans.add(
        spans=[
            Span(span_id=AGENT_SPAN, name="invoke_agent", attributes=attributes(own), **shared),
            Span(
                span_id=CHAT_SPAN,
                parent_span_id=AGENT_SPAN,
                name="chat",
                attributes=attributes(child),
                **shared,
            ),
        ]
    )
    return export


def spans_of(export):
    return export.resource_spans[0].scope_spans[0].spans

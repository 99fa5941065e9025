"""Speaks OTLP without an SDK, so that requests can be wrong."""

import base64
import itertools
import json

import grpc
from google.protobuf import json_format

from otel_eval_forwarder.otlp.signals import Signal
from tests.support.sidecar import until
from tests.support.traffic import agent_span, export, request

LIMIT = 2**20
_NUMBERS = itertools.count()


def fresh(**options):
    """A valid span whose agent no other test uses, and that agent."""
    number = next(_NUMBERS)
    return agent_span(number, f"agent{number}", **options), f"agent{number}"


def counted(sidecar, agent, outcome="eligible"):
    until(lambda: sidecar.metric("traces_total", agent=agent))
    return sidecar.metric("traces_total", agent=agent, outcome=outcome)


def otlp_json(spans, spell=bytes.hex):
    document = json_format.MessageToDict(request(spans), use_integers_for_enums=True)
    for span in document["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        for name in span.keys() & {"traceId", "spanId", "parentSpanId"}:
            span[name] = spell(base64.b64decode(span[name]))
    return document


def post_json(sidecar, document, path="/v1/traces", content_type="application/json"):
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    status, headers, reply = sidecar.post(body, path, Content_Type=content_type)
    assert headers["Content-Type"] == "application/json"
    return status, json.loads(reply)


def call(address, body, signal=Signal.TRACES, credentials=None, **options):
    opened = grpc.secure_channel(address, credentials) if credentials else grpc.insecure_channel(address)
    with opened as channel:
        return channel.unary_unary(f"/{signal.grpc_service}/Export")(body, timeout=60, **options)


def export_of_size(size):
    span, _ = fresh()
    padding = span.attributes.add(key="padding").value
    padding.string_value = "x" * size
    padding.string_value = "x" * (2 * size - len(export([span])))
    while len(body := export([span])) < size:
        padding.string_value += "x"
    assert len(body) == size
    return body


def over_grpc(sidecar, body):
    """Whether it was accepted. A refusal must be one that exporters retry."""
    try:
        return call(sidecar.grpc, body) == b""
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.UNAVAILABLE  # noqa: PT017 (success is allowed too)
        return False

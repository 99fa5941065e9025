"""Agent traces for tests, as OTLP."""

import json
import random
import time

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

_SYLLABLES = [c + v for c in "bdfgklmnprstvz" for v in "aeiou"]
WORDS = ["".join(random.Random(n).choices(_SYLLABLES, k=3)) for n in range(400)]
ROOT = bytes([1] * 8)


def trace_id(number):
    return random.Random(f"trace {number}").randbytes(16)


def sentence(number):
    return " ".join(random.Random(number).sample(WORDS, 8))


def messages(role, text):
    return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])


def span(number, name="chat model", *, span_id=ROOT, parent=b"", end=None, attributes=()):
    end = time.time() if end is None else end
    made = Span(
        trace_id=trace_id(number),
        span_id=span_id,
        parent_span_id=parent,
        name=name,
        start_time_unix_nano=int((end - 1) * 1e9),
        end_time_unix_nano=int(end * 1e9),
    )
    for key, value in {"gen_ai.operation.name": name.split()[0], **dict(attributes)}.items():
        made.attributes.add(key=key).value.string_value = value
    return made


def agent_attributes(agent, text, answer="Here is how."):
    return {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": agent,
        "gen_ai.input.messages": messages("user", text),
        "gen_ai.output.messages": messages("assistant", answer) if answer else "[]",
    }


def agent_span(number, agent="support", text=None, answer="Here is how.", attributes=(), **options):
    content = agent_attributes(agent, sentence(number) if text is None else text, answer)
    return span(number, f"invoke_agent {agent}", attributes=content | dict(attributes), **options)


def child_span(number, index=2, **options):
    return span(number, span_id=index.to_bytes(8), parent=ROOT, **options)


def web_span(number, path="/cart", **options):
    made = span(number, f"GET {path}", **options)
    del made.attributes[:]
    made.attributes.add(key="url.path").value.string_value = path
    return made


def request(spans):
    export = ExportTraceServiceRequest()
    resource = export.resource_spans.add()
    resource.resource.attributes.add(key="service.name").value.string_value = "shop"
    resource.scope_spans.add().spans.extend(spans)
    return export


def export(spans):
    return request(spans).SerializeToString()


def traces(numbers, agent="support", **options):
    """One export with a whole, valid trace for each number."""
    return export(agent_span(number, agent, **options) for number in numbers)

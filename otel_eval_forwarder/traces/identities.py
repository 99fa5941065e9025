"""Every user and conversation that a bundle names. A turn's summary has only one of each."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span as SentSpan

from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.traces.dialects import may_matter
from otel_eval_forwarder.traces.dialects.span import Span
from otel_eval_forwarder.traces.trace import load


def users_in(trace_id: bytes, bundle: bytes) -> set[str]:
    own = (name for span in _read(trace_id, bundle) for name in (span.user(), *map(span.text, span.USERS)))
    return {*own, *_values(bundle, Span.USERS)} - {""}


def conversations_in(trace_id: bytes, bundle: bytes) -> set[str]:
    spans = _read(trace_id, bundle)
    own = (name for span in spans for name in (span.session(), *map(span.text, span.SESSIONS)))
    return {*own, *_values(bundle, Span.SESSIONS)} - {""}


def _read(trace_id: bytes, bundle: bytes) -> list[Span]:
    return list(load(trace_id, bundle).spans.values()) if may_matter(bundle) else []


def _values(bundle: bytes, keys: tuple[str, ...]) -> Iterator[str]:
    """On any span, log record or resource, whether or not it is an agent's."""
    if not any(key.encode() in bundle for key in keys):
        return
    groups = Bundle.FromString(bundle)
    for kind, some in ((SentSpan, groups.spans), (LogRecord, groups.logs)):
        for group in some:
            items = [kind.FromString(item) for scope in group.scopes for item in scope.items]
            for attribute in (one for item in (_resource(group.resource), *items) for one in item.attributes):
                if attribute.key in keys:
                    value = attribute.value
                    yield str(value.int_value) if value.HasField("int_value") else value.string_value.strip()


def _resource(data: bytes) -> Resource:
    try:
        return Resource.FromString(data)
    except DecodeError:  # The relay queues exports as they were sent.
        return Resource()

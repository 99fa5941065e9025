"""Holds each trace to its limits in spans and bytes."""

from collections.abc import Iterable
from itertools import islice

from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.otlp.bundles import Fragment, Rejections
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.settings import PREFIX, Settings

AGENT_MARK = b"invoke_agent"

# Of a trace past its limits, only enough is kept to say whose it was.
_SPARE_ITEMS = 64
_AGENT_SPANS = 8
_ATTRIBUTES = 128
_ATTRIBUTE_BYTES = 512


def within_limits(
    fragment: Fragment, items: int, size: int, settings: Settings, rejections: Rejections
) -> Fragment | None:
    """What to keep of a fragment, for a trace that already has this many items and bytes."""
    too_many = items + fragment.items > settings.max_trace_spans
    if not too_many and size + len(fragment.bundle) <= settings.max_trace_bytes:
        return fragment
    name, limit = ("SPANS", settings.max_trace_spans) if too_many else ("BYTES", settings.max_trace_bytes)
    rejections.add(f"A trace is past {PREFIX}MAX_TRACE_{name} ({limit:d}).", fragment.items)
    if items >= settings.max_trace_spans + _SPARE_ITEMS or size >= 2 * settings.max_trace_bytes:
        return None
    return _outline(fragment)


def _outline(fragment: Fragment) -> Fragment:
    """The last agent spans, which are the outermost, without their content."""
    found = (
        (group, item)
        for group in reversed(Bundle.FromString(fragment.bundle).spans)
        for scope in reversed(group.scopes)
        for item in reversed(scope.items)
        if AGENT_MARK in item
    )
    outline = Bundle(overflowed=True)
    for group, item in islice(found, _AGENT_SPANS):
        span = Span.FromString(item)
        bare = Span(
            trace_id=span.trace_id,
            span_id=span.span_id,
            parent_span_id=span.parent_span_id[:8],
            flags=span.flags,
            name=span.name[:_ATTRIBUTE_BYTES],
            start_time_unix_nano=span.start_time_unix_nano,
            end_time_unix_nano=span.end_time_unix_nano,
            attributes=_short(span.attributes),
        )
        resource = Resource(attributes=_short(Resource.FromString(group.resource).attributes))
        outline.spans.add(resource=resource.SerializeToString()).scopes.add(items=[bare.SerializeToString()])
    return Fragment(fragment.trace_id, outline.SerializeToString(), max(1, len(outline.spans)))


def _short(attributes: Iterable[KeyValue]) -> list[KeyValue]:
    return [one for one in islice(attributes, _ATTRIBUTES) if one.ByteSize() <= _ATTRIBUTE_BYTES]

"""Holds each trace to its limits in spans and bytes, and keeps of a larger one what a judge needs most."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

import msgspec
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.otlp.bundles import Fragment, Rejections, digest, join, pack
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.turns.dialects import read_span
from otel_eval_forwarder.turns.dialects.conventions import AGENT, WORKFLOW

_BARE_SPANS = 8  # Enough to say whose trace it was.
_ATTRIBUTES = 128
_ATTRIBUTE_BYTES = 512
_MEDIA_CHARACTERS = 65_536
_MEDIA = re.compile(rf"(?<![\w+/\\])[A-Za-z0-9+/]{{{_MEDIA_CHARACTERS},}}={{0,2}}")  # Base64.


def within_limits(
    fragment: Fragment, items: int, size: int, settings: Settings, rejections: Rejections
) -> Fragment | None:
    """What to keep of a fragment, for a trace that already has this many items and bytes."""
    too_many, room = items + fragment.items > settings.max_trace_spans, settings.max_trace_bytes - size
    if not too_many and len(fragment.bundle) <= room:
        return fragment
    bundle = _without_media(fragment.bundle)
    if not too_many and bundle.ByteSize() <= room:
        return Fragment(fragment.trace_id, bundle.SerializeToString(), fragment.keys)
    name, limit = ("SPANS", settings.max_trace_spans) if too_many else ("BYTES", settings.max_trace_bytes)
    rejections.add(f"A trace is past {PREFIX}MAX_TRACE_{name} ({limit:d}).", fragment.items)
    # For its agent spans alone, a trace has as much room again.
    spans, room = 2 * settings.max_trace_spans - items, room + settings.max_trace_bytes
    if spans <= 0 or room <= 0:
        return None
    return Fragment.of(fragment.trace_id, _agent_spans(bundle, spans, room).SerializeToString())


def _without_media(content: bytes) -> Bundle:
    bundle = Bundle.FromString(content)
    for scope in (scope for group in bundle.spans for scope in group.scopes):
        for place, item in enumerate(scope.items):
            if len(item) > _MEDIA_CHARACTERS:
                span = Span.FromString(item)
                for value in (one.value for one in span.attributes if one.value.HasField("string_value")):
                    value.string_value = _MEDIA.sub("", value.string_value)
                scope.items[place] = span.SerializeToString()
    return bundle


def _agent_spans(bundle: Bundle, most: int, room: int) -> Bundle:
    """The last agent spans, which are the outermost. A span that does not fit loses its content."""
    found = (
        (group, scope, item)
        for group in reversed(bundle.spans)
        for scope in reversed(group.scopes)
        for item in reversed(scope.items)
        if read_span(item, group, scope).kind in (AGENT, WORKFLOW)
    )
    outline, bare = Bundle(overflowed=True), 0
    for group, scope, item in islice(found, most):
        resource = Resource(
            attributes=_short(Resource.FromString(group.resource).attributes)
        ).SerializeToString()
        room -= len(resource) + len(scope.scope) + len(item)
        if room > 0:
            outline.spans.add(resource=resource).scopes.add(scope=scope.scope, items=[item])
        elif (bare := bare + 1) <= _BARE_SPANS:
            outline.spans.add(resource=resource).scopes.add(items=[_bare(item)])
    return outline


def _bare(item: bytes) -> bytes:
    span = Span.FromString(item)
    return Span(
        trace_id=span.trace_id,
        span_id=span.span_id,
        parent_span_id=span.parent_span_id[:8],
        flags=span.flags,
        name=span.name[:_ATTRIBUTE_BYTES],
        start_time_unix_nano=span.start_time_unix_nano,
        end_time_unix_nano=span.end_time_unix_nano,
        attributes=_short(span.attributes),
    ).SerializeToString()


def _short(attributes: Iterable[KeyValue]) -> list[KeyValue]:
    return [one for one in islice(attributes, _ATTRIBUTES) if one.ByteSize() <= _ATTRIBUTE_BYTES]


class _Gathered(msgspec.Struct, gc=False):
    packed: dict[int, bytes] = {}
    items: int = 0
    size: int = 0


class Collection:
    """Gathers fragments into whole traces in memory, under the limits that `serve` applies."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._traces: defaultdict[bytes, _Gathered] = defaultdict(_Gathered)

    def add(self, fragments: Iterable[Fragment], rejections: Rejections) -> None:
        for fragment in fragments:
            trace, key = self._traces[fragment.trace_id], digest(fragment.bundle)
            if key in trace.packed:
                continue
            if kept := within_limits(fragment, trace.items, trace.size, self._settings, rejections):
                trace.packed[key] = pack(kept.bundle)
                trace.items += kept.items
                trace.size += len(kept.bundle)

    def bundles(self) -> dict[bytes, bytes]:
        """Each trace's packed bundle, by its ID."""
        return {trace_id: join(list(trace.packed.values())) for trace_id, trace in self._traces.items()}

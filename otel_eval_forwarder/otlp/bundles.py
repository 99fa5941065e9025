"""Splits an export into one bundle for each trace. A bad span never costs its neighbours."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import compress

import msgspec
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle, ResourceGroup, ScopeGroup, SpanIds

MAX_ITEMS = 500_000  # The Collector's batches hold 8,192, and an SDK's 512.
_SMALL_EXPORT = 8 * 2**20  # One that may be parsed whole, which takes several times its size.
_MAX_REPEATED_BYTES = 128 * 2**20  # Each trace gets its own copy of the resource and the scope.
_REUSED_BYTES = 2**20  # Reusing a message is quick, but it never frees what it once held.
_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)
_UNDECODABLE = "is not valid protobuf, has text that is not UTF-8, or nests over 100 messages deep"

_Scope = tuple[ResourceGroup, ScopeGroup]
_Items = Iterator[tuple[bytes, bytes]]
"""Trace IDs with their items."""


class UndecodableError(ForwarderError):
    """The request as a whole is not OTLP."""


class TooLargeError(ForwarderError):
    """The request as a whole is past a limit."""


class _BadItemError(Exception):
    pass


class Fragment(msgspec.Struct, frozen=True, gc=False):
    """What one export holds of one trace."""

    trace_id: bytes
    bundle: bytes
    items: int


@dataclass
class Rejections:
    """The items of one request that were refused, and the first cause."""

    count: int = 0
    cause: str = ""

    def add(self, cause: str, count: int = 1) -> None:
        self.count += count
        self.cause = self.cause or cause


def split(signal: Signal, export: bytes, rejections: Rejections) -> list[Fragment]:
    """Of logs, only gen_ai records that belong to a trace are kept. Of metrics, nothing."""
    try:
        scopes = _scopes(export)
    except DecodeError:
        raise UndecodableError(f"The body is not an OTLP protobuf export of {signal}.") from None
    if signal is Signal.METRICS:
        return []
    if sum(max(1, len(scope.items)) for _, scope in scopes) > MAX_ITEMS:
        raise TooLargeError(f"An export may hold {MAX_ITEMS:,} spans or log records.")
    trace_of, field = (_span_trace, "spans") if signal is Signal.TRACES else (_log_trace, "logs")
    return _bundle(field, ((scope, _good_items(*scope, trace_of, rejections)) for scope in scopes))


def sound_spans(export: bytes) -> tuple[list[bytes], list[int]] | None:
    """Each span's trace ID, and its size with its resource and scope.

    None unless the export is small and `split` would refuse nothing of it. Checking all spans at once is
    several times quicker than checking each.
    """
    if len(export) > _SMALL_EXPORT:
        return None
    try:
        ExportTraceServiceRequest.FromString(export)
        scopes, columns = _scopes(export), SpanIds.FromString(export).group.scope.spans
    except DecodeError:
        return None
    trace_ids, span_ids = columns.trace_ids[:], columns.span_ids[:]
    sizes: list[int] = []
    for group, scope in scopes:
        sizes += map(_overhead(group, scope).__add__, map(len, scope.items[:]))
    sound = (
        len(trace_ids) == len(span_ids) == len(sizes)
        and len(scopes) + len(sizes) <= MAX_ITEMS
        and (set(map(len, trace_ids)), set(map(len, span_ids))) == ({16}, {8})
        and _NO_TRACE not in trace_ids
        and _NO_SPAN not in span_ids
        and sum(_overhead(*scope) * len(scope[1].items) for scope in scopes) <= _MAX_REPEATED_BYTES
    )
    return (trace_ids, sizes) if sound else None


def extract(export: bytes, wanted: Collection[bytes]) -> list[Fragment]:
    """What `split` would give for these traces. The export must be one of `sound_spans`."""
    if not wanted:
        return []
    trace_ids = SpanIds.FromString(export).group.scope.spans.trace_ids[:]
    found, start = [], 0
    for group, scope in _scopes(export):
        items = scope.items
        owners = trace_ids[start : (start := start + len(items))]
        places = compress(range(len(owners)), map(wanted.__contains__, owners))
        found.append(((group, scope), iter([(owners[place], items[place]) for place in places])))
    return _bundle("spans", iter(found))


def _scopes(export: bytes) -> list[_Scope]:
    return [(group, scope) for group in Bundle.FromString(export).spans for scope in group.scopes]


def _overhead(group: ResourceGroup, scope: ScopeGroup) -> int:
    return len(group.resource) + len(group.schema_url) + len(scope.scope) + len(scope.schema_url)


def _bundle(field: str, scopes: Iterator[tuple[_Scope, _Items]]) -> list[Fragment]:
    parts: defaultdict[bytes, list[bytes]] = defaultdict(list)
    counts: defaultdict[bytes, int] = defaultdict(int)
    bytes_left = _MAX_REPEATED_BYTES
    for (group, scope), owned in scopes:
        by_trace: defaultdict[bytes, list[bytes]] = defaultdict(list)
        for trace_id, item in owned:
            by_trace[trace_id].append(item)
        if not by_trace:
            continue
        if (bytes_left := bytes_left - _overhead(group, scope) * len(by_trace)) < 0:
            raise TooLargeError("This export's resource is too large to store with each trace.")
        used = _REUSED_BYTES
        for trace_id in list(by_trace):
            if used >= _REUSED_BYTES:
                bundle, used = Bundle(), 0
                target = getattr(bundle, field).add(resource=group.resource, schema_url=group.schema_url)
                slots = target.scopes.add(scope=scope.scope, schema_url=scope.schema_url).items
            slots[:] = items = by_trace.pop(trace_id)
            parts[trace_id].append(part := bundle.SerializeToString())
            counts[trace_id] += len(items)
            used += len(part)
    return [Fragment(trace_id, b"".join(parts.pop(trace_id)), count) for trace_id, count in counts.items()]


def _good_items(
    group: ResourceGroup, scope: ScopeGroup, trace_of: Callable[[bytes], bytes], rejections: Rejections
) -> _Items:
    try:
        Resource.FromString(group.resource)
        InstrumentationScope.FromString(scope.scope)
    except DecodeError:
        rejections.add(f"A resource or scope {_UNDECODABLE}.", len(scope.items))
        return
    for item in scope.items:
        try:
            if trace_id := trace_of(item):
                yield trace_id, item
        except DecodeError:
            rejections.add(f"A span or log record {_UNDECODABLE}.")
        except _BadItemError as error:
            rejections.add(str(error))


def _span_trace(item: bytes) -> bytes:
    span = Span.FromString(item)
    trace_id, span_id = span.trace_id, span.span_id
    if len(trace_id) != 16 or trace_id == _NO_TRACE:
        hint = " It looks like a hex ID that was decoded as base64." if len(trace_id) == 24 else ""
        raise _BadItemError(f"A trace ID must be 16 bytes and not all zero.{hint}")
    if len(span_id) != 8 or span_id == _NO_SPAN:
        raise _BadItemError("A span ID must be 8 bytes and not all zero.")
    return trace_id


def _log_trace(item: bytes) -> bytes:
    if b"gen_ai." not in item:
        return b""
    trace_id = LogRecord.FromString(item).trace_id
    return trace_id if len(trace_id) == 16 and trace_id != _NO_TRACE else b""

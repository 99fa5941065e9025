"""Splits an export into one bundle for each trace. A bad span never costs its neighbours."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle, ResourceGroup, ScopeGroup

MAX_ITEMS = 500_000  # The Collector's batches hold 8,192, and an SDK's 512.
_MAX_REPEATED_BYTES = 128 * 2**20  # Each trace gets its own copy of the resource and the scope.
_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)
_UNDECODABLE = "is not valid protobuf, has text that is not UTF-8, or nests over 100 messages deep"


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
        groups = Bundle.FromString(export).spans
    except DecodeError:
        raise UndecodableError(f"The body is not an OTLP protobuf export of {signal}.") from None
    if signal is Signal.METRICS:
        return []
    trace_of, field = (_span_trace, "spans") if signal is Signal.TRACES else (_log_trace, "logs")
    parts: defaultdict[bytes, list[bytes]] = defaultdict(list)
    counts: defaultdict[bytes, int] = defaultdict(int)
    items_left, bytes_left = MAX_ITEMS, 2 * len(export) + _MAX_REPEATED_BYTES
    for group in groups:
        for scope in group.scopes:
            if (items_left := items_left - max(1, len(scope.items))) < 0:
                raise TooLargeError(f"An export may hold {MAX_ITEMS:,} spans or log records.")
            bundle = Bundle()
            target = getattr(bundle, field).add(resource=group.resource, schema_url=group.schema_url)
            slots = target.scopes.add(scope=scope.scope, schema_url=scope.schema_url).items
            for trace_id, items in _by_trace(group, scope, trace_of, rejections):
                slots[:] = items
                part = bundle.SerializeToString()
                if (bytes_left := bytes_left - len(part)) < 0:
                    raise TooLargeError("This export's resource is too large to store with each trace.")
                parts[trace_id].append(part)
                counts[trace_id] += len(items)
    return [Fragment(trace_id, b"".join(parts.pop(trace_id)), count) for trace_id, count in counts.items()]


def _by_trace(
    group: ResourceGroup, scope: ScopeGroup, trace_of: Callable[[bytes], bytes], rejections: Rejections
) -> Iterator[tuple[bytes, list[bytes]]]:
    try:
        Resource.FromString(group.resource)
        InstrumentationScope.FromString(scope.scope)
    except DecodeError:
        rejections.add(f"A resource or scope {_UNDECODABLE}.", len(scope.items))
        return
    items: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for item in scope.items:
        try:
            items[trace_of(item)].append(item)
        except DecodeError:
            rejections.add(f"A span or log record {_UNDECODABLE}.")
        except _BadItemError as error:
            rejections.add(str(error))
    items.pop(b"", None)
    yield from items.items()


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

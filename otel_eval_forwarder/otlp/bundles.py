"""Splits an export into one bundle for each trace. A bad span never costs its neighbours."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle, ResourceGroup, ScopeGroup

_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)
_UNDECODABLE = "is not valid protobuf, has text that is not UTF-8, or nests over 100 messages deep"


class UndecodableError(ForwarderError):
    """The request as a whole is not OTLP."""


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


@dataclass
class _Gathered:
    bundle: Bundle = field(default_factory=Bundle)
    items: int = 0


def split(signal: Signal, export: bytes, rejections: Rejections) -> list[Fragment]:
    """Of logs, only gen_ai records that belong to a trace are kept. Of metrics, nothing."""
    try:
        groups = Bundle.FromString(export).spans
    except DecodeError:
        raise UndecodableError(f"The body is not an OTLP protobuf export of {signal}.") from None
    if signal is Signal.METRICS:
        return []
    is_traces = signal is Signal.TRACES
    traces: defaultdict[bytes, _Gathered] = defaultdict(_Gathered)
    for group in groups:
        resource, schema_url = group.resource, group.schema_url
        for scope in group.scopes:
            for trace_id, items in _by_trace(
                group, scope, _span_trace if is_traces else _log_trace, rejections
            ):
                trace = traces[trace_id]
                trace.items += len(items)
                target = trace.bundle.spans if is_traces else trace.bundle.logs
                target.add(resource=resource, schema_url=schema_url).scopes.add(
                    scope=scope.scope, schema_url=scope.schema_url, items=items
                )
    return [Fragment(trace_id, t.bundle.SerializeToString(), t.items) for trace_id, t in traces.items()]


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

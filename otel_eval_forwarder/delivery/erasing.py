"""Finds the traces in a relayed export of spans or logs, and rewrites it without some of them."""

from collections.abc import Collection, Iterable

from google.protobuf.message import DecodeError
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle


def traces_in(signal: Signal, export: bytes) -> Iterable[tuple[bytes, bytes]]:
    """Trace IDs, each with a bundle of its items in one scope."""
    for group in Bundle.FromString(export).spans:
        for scope in group.scopes:
            by_trace: dict[bytes, list[bytes]] = {}
            for item in scope.items:
                by_trace.setdefault(_trace_id(signal, item), []).append(item)
            by_trace.pop(b"", None)
            for trace_id, items in by_trace.items():
                bundle = Bundle()
                groups = bundle.spans if signal is Signal.TRACES else bundle.logs
                groups.add(resource=group.resource).scopes.add(scope=scope.scope, items=items)
                yield trace_id, bundle.SerializeToString()


def without(signal: Signal, export: bytes, trace_ids: Collection[bytes]) -> bytes:
    """An export that has none of them is returned as it is. Emptied scopes and resources go too."""
    request, changed = Bundle.FromString(export), False
    for group in list(request.spans):
        for scope in list(group.scopes):
            kept = [item for item in scope.items if _trace_id(signal, item) not in trace_ids]
            changed |= len(kept) < len(scope.items)
            scope.items[:] = kept
            if not kept:
                group.scopes.remove(scope)
        if not group.scopes:
            request.spans.remove(group)
    return request.SerializeToString() if changed else export


def _trace_id(signal: Signal, item: bytes) -> bytes:
    try:
        return (
            Span.FromString(item).trace_id if signal is Signal.TRACES else LogRecord.FromString(item).trace_id
        )
    except DecodeError:
        return b""

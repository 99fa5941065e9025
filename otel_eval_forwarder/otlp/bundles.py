"""Takes exports apart, and puts bundles together. A bad span never costs its neighbours."""

import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import not_

import msgspec
import xxhash
import zstandard
from google.protobuf.internal.containers import RepeatedScalarFieldContainer
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from xxhash import xxh3_64_digest

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle, ResourceGroup, SpanIds


class _Codecs(threading.local):
    """A codec serves one thread, and costs more to make than a trace costs to pack."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=-1)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def pack(bundle: bytes) -> bytes:
    return _codecs.compressor.compress(bundle)


def unpack(packed: bytes) -> bytes:
    return _codecs.decompressor.decompress(packed)


def unpacked_size(packed: bytes) -> int:
    return zstandard.frame_content_size(packed)


def join(parts: list[bytes]) -> bytes:
    """Merge packed bundles into one."""
    return parts[0] if len(parts) == 1 else pack(b"".join(map(unpack, parts)))


def digest(bundle: bytes) -> int:
    """Tells a resent fragment from a new one. It fits SQLite's signed integers."""
    return xxhash.xxh3_64_intdigest(bundle) >> 1


MAX_ITEMS = 100_000  # The Collector's batches hold 8,192, and an SDK's 512.
KEY_BYTES = 8
_SMALL_EXPORT = 2 * 2**20  # An export up to this size is parsed whole, which takes several times its size.
_MAX_REPEATED_BYTES = 32 * 2**20  # Each trace gets its own copy of the resource and the scope.
_MAX_SCOPE_BYTES = 2**14  # A scope is a library's name and version, and the reader caches what it says.
_REUSED_BYTES = 2**20  # Reusing a message is quick, but it never frees what it once held.
_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)
_UNDECODABLE = "is not valid protobuf, has text that is not UTF-8, or nests over 100 messages deep"


class UndecodableError(ForwarderError):
    """The request as a whole is not OTLP."""


class TooLargeError(ForwarderError):
    """The request as a whole is past a limit."""


class _BadItemError(Exception):
    pass


class Fragment(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """What one export holds of one trace. `intake.db` stores these fields, in this order."""

    trace_id: bytes
    bundle: bytes
    keys: bytes
    """The keys of its spans and log records, joined."""
    overflowed: bool = False

    @classmethod
    def of(cls, trace_id: bytes, bundle: bytes) -> "Fragment":
        keys = b"".join(key for batch in batches_in(bundle) for key in batch.keys)
        return cls(trace_id, bundle, keys, Bundle.FromString(bundle).overflowed)

    @property
    def items(self) -> int:
        return len(self.keys) // KEY_BYTES


@dataclass
class Rejections:
    """The items of one request that were refused, and the first cause."""

    count: int = 0
    cause: str = ""

    def add(self, cause: str, count: int = 1) -> None:
        self.count += count
        self.cause = self.cause or cause


class Origin(msgspec.Struct, frozen=True, gc=False):
    """The resource and scope that items were sent under."""

    is_log: bool
    resource: bytes
    resource_schema: bytes
    scope: bytes
    scope_schema: bytes

    @property
    def size(self) -> int:
        return len(self.resource) + len(self.resource_schema) + len(self.scope) + len(self.scope_schema)


class SpanBatch(msgspec.Struct, frozen=True, gc=False):
    """The spans or log records of one origin, undecoded, in columns of equal length."""

    origin: Origin
    trace_ids: list[bytes]
    keys: list[bytes]
    """What tells a resent item from a new one: a span's ID, or a log record's digest."""
    items: list[bytes]

    def where(self, flags: Iterable[object]) -> "SpanBatch":
        kept = list(flags)
        return SpanBatch(
            self.origin, *(list(compress(c, kept)) for c in (self.trace_ids, self.keys, self.items))
        )


MESSAGES_KEY = b"\n\x08messages\x12"
"""The key `messages` as it is encoded. AWS's distro moves a span's content under it, in a log record."""


def _is_gen_ai(record: bytes) -> bool:
    return b"gen_ai." in record or MESSAGES_KEY in record


def decode(
    signal: Signal, export: bytes, rejections: Rejections, keeps_log: Callable[[bytes], bool] = _is_gen_ai
) -> list[SpanBatch]:
    """Return the valid spans, or the log records that have a trace and pass `keeps_log`."""
    try:
        groups = Bundle.FromString(export).spans
    except DecodeError:
        raise UndecodableError(f"The body is not an OTLP protobuf export of {signal}.") from None
    if signal is Signal.METRICS:
        return []
    if len(groups) > MAX_ITEMS or sum(max(1, len(s.items)) for g in groups for s in g.scopes) > MAX_ITEMS:
        raise TooLargeError(f"An export may hold {MAX_ITEMS:,} spans or log records. Send smaller batches.")
    scopes = _scopes(groups, is_log=signal is Signal.LOGS)
    del groups  # They hold a copy of the whole export.
    if any(len(origin.scope) > _MAX_SCOPE_BYTES for origin, _ in scopes):
        raise TooLargeError(f"An instrumentation scope may take {_MAX_SCOPE_BYTES:,} bytes.")
    if signal is Signal.LOGS:
        batches = [
            _decode_each(origin, list(filter(keeps_log, items)), rejections) for origin, items in scopes
        ]
    else:
        valid = _parses_whole(export) and _decode_together(export, scopes)
        batches = valid or [_decode_each(*scope, rejections) for scope in scopes]
    if sum(batch.origin.size * len(set(batch.trace_ids)) for batch in batches) > _MAX_REPEATED_BYTES:
        raise TooLargeError("This export's resource is too large to store with each trace.")
    return [batch for batch in batches if batch.items]


def split(signal: Signal, export: bytes, rejections: Rejections) -> list[Fragment]:
    return fragments(decode(signal, export, rejections))


def batches_in(bundle: bytes) -> list[SpanBatch]:
    """Take apart a bundle whose items have already passed `decode`."""
    groups = Bundle.FromString(bundle)
    spans, logs = _scopes(groups.spans, is_log=False), _scopes(groups.logs, is_log=True)
    valid = _decode_together(bundle, spans) or []
    return valid + [_decode_each(*scope, Rejections()) for scope in (logs if valid else spans + logs)]


def partition(
    batches: Iterable[SpanBatch], trace_ids: Container[bytes]
) -> tuple[list[SpanBatch], list[SpanBatch]]:
    """Divide the items into those of the given traces, and the rest."""
    theirs, others = [], []
    for batch in batches:
        flags = list(map(trace_ids.__contains__, batch.trace_ids))
        if any(flags):
            theirs.append(batch.where(flags))
        if not all(flags):
            others.append(batch.where(map(not_, flags)))
    return theirs, others


def encode(batches: Iterable[SpanBatch]) -> bytes:
    """Put the batches together as one bundle."""
    bundle = Bundle()
    for batch in batches:
        _add_scope(bundle, batch.origin).extend(batch.items)
    return bundle.SerializeToString()


def without(batches: Iterable[SpanBatch], keys: Mapping[bytes, Container[bytes]]) -> list[SpanBatch]:
    """Leave out the items with the given keys. `keys` maps a trace ID to its keys."""
    kept = (
        batch.where(key not in keys.get(t, ()) for t, key in zip(batch.trace_ids, batch.keys, strict=True))
        for batch in batches
    )
    return [batch for batch in kept if batch.items]


def fragments(batches: Iterable[SpanBatch]) -> list[Fragment]:
    """Regroup the batches into one fragment for each trace."""
    parts: defaultdict[bytes, list[bytes]] = defaultdict(list)
    keys: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for batch in batches:
        by_trace: defaultdict[bytes, list[bytes]] = defaultdict(list)
        for trace_id, key, item in zip(batch.trace_ids, batch.keys, batch.items, strict=True):
            by_trace[trace_id].append(item)
            keys[trace_id].append(key)
        used = _REUSED_BYTES
        for trace_id, items in by_trace.items():
            if used >= _REUSED_BYTES:
                bundle, used = Bundle(), 0
                slots = _add_scope(bundle, batch.origin)
            slots[:] = items
            parts[trace_id].append(part := bundle.SerializeToString())
            used += len(part)
    return [
        Fragment(trace_id, b"".join(parts.pop(trace_id)), b"".join(some)) for trace_id, some in keys.items()
    ]


def utf8_of(value: AnyValue) -> bytes:
    """A value's text, undecoded. As a `str`, one emoji would make a long text take four times the memory.

    Its unknown fields must have been discarded.
    """
    if not value.HasField("string_value"):
        return b""
    field, start = value.SerializeToString(), 1  # After the tag come the length, as a varint, and the text.
    while field[start] & 0x80:
        start += 1
    return field[start + 1 :]


def set_utf8(value: AnyValue, text: bytes) -> None:
    setattr(value, "string_value", text)  # noqa: B010 (protobuf takes UTF-8, though its types say otherwise)


def keys_in(joined: bytes) -> Iterator[bytes]:
    return (joined[at : at + KEY_BYTES] for at in range(0, len(joined), KEY_BYTES))


def _add_scope(bundle: Bundle, origin: Origin) -> "RepeatedScalarFieldContainer[bytes]":
    groups = bundle.logs if origin.is_log else bundle.spans
    group = groups.add(resource=origin.resource, schema_url=origin.resource_schema)
    return group.scopes.add(scope=origin.scope, schema_url=origin.scope_schema).items


def _scopes(groups: Sequence[ResourceGroup], *, is_log: bool) -> list[tuple[Origin, list[bytes]]]:
    # Slices, because iterating over a repeated field is several times slower.
    return [
        (Origin(is_log, resource, group.schema_url, scope.scope, scope.schema_url), scope.items[:])
        for group in groups[:]
        for resource in [group.resource]
        for scope in group.scopes[:]
    ]


def _parses_whole(export: bytes) -> bool:
    try:
        return len(export) <= _SMALL_EXPORT and ExportTraceServiceRequest.FromString(export) is not None
    except DecodeError:
        return False


def _decode_together(export: bytes, scopes: list[tuple[Origin, list[bytes]]]) -> list[SpanBatch] | None:
    """Reads all IDs in one call to protobuf's C code. None if a span lacks a valid one."""
    columns = SpanIds.FromString(export).group.scope.spans
    trace_ids, span_ids = columns.trace_ids[:], columns.span_ids[:]
    valid = (
        len(trace_ids) == len(span_ids) == sum(len(items) for _, items in scopes)
        and (set(map(len, trace_ids)), set(map(len, span_ids))) == ({16}, {8})
        and _NO_TRACE not in trace_ids
        and _NO_SPAN not in span_ids
    )
    if not valid:
        return None
    batches, end = [], 0
    for origin, items in scopes:
        start, end = end, end + len(items)
        batches.append(SpanBatch(origin, trace_ids[start:end], span_ids[start:end], items))
    return batches


def _decode_each(origin: Origin, items: list[bytes], rejections: Rejections) -> SpanBatch:
    batch = SpanBatch(origin, [], [], [])
    try:
        Resource.FromString(origin.resource)
        InstrumentationScope.FromString(origin.scope)
    except DecodeError:
        rejections.add(f"A resource or scope {_UNDECODABLE}.", len(items))
        return batch
    for item in items:
        try:
            trace_id, key = _log_ids(item) if origin.is_log else _span_ids(item)
        except DecodeError:
            rejections.add(f"A span or log record {_UNDECODABLE}.")
        except _BadItemError as error:
            rejections.add(str(error))
        else:
            if trace_id:
                batch.trace_ids.append(trace_id)
                batch.keys.append(key)
                batch.items.append(item)
    return batch


def _span_ids(item: bytes) -> tuple[bytes, bytes]:
    span = Span.FromString(item)
    trace_id, span_id = span.trace_id, span.span_id
    if len(trace_id) != 16 or trace_id == _NO_TRACE:
        hint = " It looks like a hex ID that was decoded as base64." if len(trace_id) == 24 else ""
        raise _BadItemError(f"A trace ID must be 16 bytes and not all zero.{hint}")
    if len(span_id) != 8 or span_id == _NO_SPAN:
        raise _BadItemError("A span ID must be 8 bytes and not all zero.")
    return trace_id, span_id


def _log_ids(item: bytes) -> tuple[bytes, bytes]:
    trace_id = LogRecord.FromString(item).trace_id
    return trace_id if len(trace_id) == 16 and trace_id != _NO_TRACE else b"", xxh3_64_digest(item)

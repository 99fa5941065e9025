"""Binary exports. Nothing but their items says which signal they hold."""

from collections import defaultdict

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from otel_eval_forwarder.files.spans import Export
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle, ResourceGroup

_FIXED64 = 1
_SPAN_TIMES = (7, 8)


def read_binary(data: bytes) -> list[Export] | None:
    """None unless it is binary OTLP. Exports that were joined may be of several signals."""
    if not data.startswith(b"\n"):  # The tag of an export's first field.
        return None
    try:
        groups = Bundle.FromString(data).spans
    except DecodeError:
        return None
    by_signal: defaultdict[Signal, list[ResourceGroup]] = defaultdict(list)
    for group in groups:
        by_signal[_signal_of(group)].append(group)
    if len(by_signal) == 1:
        return [(signal, data) for signal in by_signal]
    return [(signal, Bundle(spans=some).SerializeToString()) for signal, some in by_signal.items()]


def _signal_of(group: ResourceGroup) -> Signal:
    """A span starts with two IDs and has two times. A metric starts with a name, and a log record doesn't."""
    for item in (item for scope in group.scopes for item in scope.items):
        try:
            found = UnknownFieldSet(Empty.FromString(item))
        except DecodeError:
            continue
        fields = {found[n].field_number: found[n] for n in range(len(found))}
        sizes = [
            len(fields[n].data) if n in fields and isinstance(fields[n].data, bytes) else 0 for n in (1, 2)
        ]
        if sizes == [16, 8] and not _is_text(fields[1].data):
            return Signal.TRACES
        if any(n in fields and fields[n].wire_type == _FIXED64 for n in _SPAN_TIMES):
            return Signal.TRACES
        if fields:
            return Signal.METRICS if sizes[0] else Signal.LOGS
    return Signal.TRACES


def _is_text(value: bytes) -> bool:
    return value.isascii() and value.decode().isprintable()

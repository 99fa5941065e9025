"""Every user and conversation that a bundle names. A turn's summary has only one of each."""

import re
from collections.abc import Iterable, Iterator

from google.protobuf.message import DecodeError
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span as SentSpan

from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.traces.dialects import DIALECTS, may_matter
from otel_eval_forwarder.traces.dialects.span import Span
from otel_eval_forwarder.traces.trace import load


def _keys(general: str, names: Iterable[str]) -> re.Pattern[bytes]:
    """Every dialect's, since an application may set one library's attribute on another's span."""
    return re.compile(f"(?:{'|'.join([general, *map(re.escape, set(names))])})".encode())


_USER = _keys(r"[uU]ser[._]?[iI][dD]", (name for one in DIALECTS for name in one.USERS))
_SESSION = _keys(  # `thread.id` is the operating system's.
    r"(?:(?:session|conversation)[._]?|thread_?)[iI][dD]", (name for one in DIALECTS for name in one.SESSIONS)
)


def users_in(trace_id: bytes, bundle: bytes) -> set[str]:
    return {*(span.user() for span in _read(trace_id, bundle)), *_values(bundle, _USER)} - {""}


def conversations_in(trace_id: bytes, bundle: bytes) -> set[str]:
    return {*(span.session() for span in _read(trace_id, bundle)), *_values(bundle, _SESSION)} - {""}


def _read(trace_id: bytes, bundle: bytes) -> list[Span]:
    return list(load(trace_id, bundle).spans.values()) if may_matter(bundle) else []


def _values(bundle: bytes, key: re.Pattern[bytes]) -> Iterator[str]:
    """Of the attributes whose names end so, on any span, event, log record or resource."""
    if not key.search(bundle):
        return
    groups = Bundle.FromString(bundle)
    for kind, some in ((SentSpan, groups.spans), (LogRecord, groups.logs)):
        for group in some:
            items = [kind.FromString(item) for scope in group.scopes for item in scope.items]
            events = (event for item in items for event in getattr(item, "events", ()))
            for holder in (_resource(group.resource), *items, *events):
                for one in holder.attributes:
                    if any(match.end() == len(match.string) for match in key.finditer(one.key.encode())):
                        is_number = one.value.HasField("int_value")
                        yield (
                            str(one.value.int_value)
                            if is_number
                            else one.value.string_value.strip().strip('"')
                        )


def _resource(data: bytes) -> Resource:
    try:
        return Resource.FromString(data)
    except DecodeError:  # The relay queues exports as they were sent.
        return Resource()

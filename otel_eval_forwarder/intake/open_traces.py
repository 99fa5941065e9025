"""The spans of traces that may be an agent's, and when to read each.

An export's fragments are stored in one row. When the first of its traces is taken out, what is left goes into
one row for each trace. So most spans are written once, and the rows never hold a span that has settled.

A trace that timed out unfinished is *dormant*: it has been counted, but its spans stay in case more come.
Dormant traces have bounds of their own, past which the oldest go.

Each trace is held to its limits in spans and bytes. Of a larger one, what a judge needs most is kept.
"""

import heapq
import re
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import islice

import msgspec
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.otlp.bundles import (
    KEY_BYTES,
    Fragment,
    Rejections,
    batches_in,
    digest,
    fragments,
    join,
    keys_in,
    pack,
    unpack,
    without,
)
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


class TraceCollector:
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


# A trace that never goes quiet is read as it is after this many timeouts: an hour, by default.
LONGEST_LIFE = 12


class OpenTrace(msgspec.Struct, gc=False):
    trace_id: bytes
    first_seen: float
    last_seen: float
    read_at: float
    rows: list[int] = []
    keys: bytes = b""
    """The keys of its stored spans and log records, joined."""
    size: int = 0
    overflowed: bool = False
    has_history: bool = False
    """Whether any of its turns may have been decided."""
    changed: bool = True
    due_at: float | None = None


class Schedule:
    """Says when to read each open trace.

    A trace is read once it has been quiet for the settle time, and its finished turns settle. The rest waits
    for more spans, and is read as it is once the trace has been quiet for the timeout. The timeout counts
    from the last span, because the agent span of a long turn comes after all its children.
    """

    def __init__(self, settle_seconds: float, timeout_seconds: float) -> None:
        self._settle = settle_seconds
        self._timeout = max(timeout_seconds, settle_seconds)
        self.traces: dict[bytes, OpenTrace] = {}
        # Entries whose time is not their trace's `due_at` are stale, and are skipped.
        self._queue: list[tuple[float, bytes]] = []

    def touch(self, trace: OpenTrace, now: float, *, urgent: bool = False) -> None:
        """Note that spans of the trace have arrived."""
        self.traces[trace.trace_id] = trace
        trace.last_seen, trace.changed = now, True
        if urgent:
            trace.read_at = now - self._timeout
        self._plan(trace)

    def keep_waiting(self, trace: OpenTrace, now: float) -> None:
        trace.read_at, trace.changed = now, False
        self._plan(trace)

    def take_due(self, now: float, most: int, most_bytes: int) -> list[OpenTrace]:
        """The caller must remove each from `traces`, or have it `keep_waiting`."""
        due: list[OpenTrace] = []
        queue = self._queue
        while queue and queue[0][0] <= now and len(due) < most and most_bytes > 0:
            time, trace_id = heapq.heappop(queue)
            trace = self.traces.get(trace_id)
            if trace is None or trace.due_at != time:
                continue
            trace.due_at = None
            if self._next_reading(trace) > now:
                self._plan(trace)
            else:
                due.append(trace)
                most_bytes -= trace.size
        return due

    def lag(self, now: float) -> float:
        """How long the first reading has been due; negative if none is. Safe to call from any thread."""
        return max((now - time for time, _ in self._queue[:1]), default=-1.0)

    def deadline(self, trace: OpenTrace) -> float:
        return min(trace.last_seen + self._timeout, trace.first_seen + LONGEST_LIFE * self._timeout)

    def _next_reading(self, trace: OpenTrace) -> float:
        if trace.changed:
            return min(trace.last_seen + self._settle, trace.read_at + self._timeout)
        return self.deadline(trace)

    def _plan(self, trace: OpenTrace) -> None:
        time = self._next_reading(trace)
        if trace.due_at is None or time < trace.due_at:
            trace.due_at = time
            heapq.heappush(self._queue, (time, trace.trace_id))


_LEAST_DORMANT_SECONDS = 3_600
_DORMANT_SHARE = 4  # Dormant traces get a quarter as much room as open ones, on top of theirs.

_decode = msgspec.msgpack.Decoder(list[Fragment]).decode


def packed_row(some: Sequence[Fragment]) -> bytes:
    return pack(msgspec.msgpack.encode(some))


class OpenTraces:
    def __init__(self, file: IntakeFile, settings: Settings, now: float) -> None:
        self._file, self._settings = file, settings
        self.schedule = Schedule(settings.settle_seconds, settings.trace_timeout_seconds)
        self.waiting = self.schedule.traces
        self.dormant: OrderedDict[bytes, tuple[int, float]] = OrderedDict()
        """Each dormant trace's row, and the Unix time at which it became dormant. Oldest first."""
        self.size = self.dormant_size = 0
        """The stored bytes of the waiting traces, and of the dormant ones."""
        for row, trace_id, since, content in file.run("SELECT * FROM spans ORDER BY id"):
            if since is None:
                self.size += len(content)
                self._register(row, _decode(unpack(content)), now)
            else:
                self.dormant_size += len(content)
                self.dormant[trace_id] = row, since
        for trace in self.waiting.values():
            trace.has_history = True

    def __contains__(self, trace_id: object) -> bool:
        return trace_id in self.waiting or trace_id in self.dormant

    def among(self, trace_ids: set[bytes]) -> set[bytes]:
        return (self.waiting.keys() & trace_ids) | (self.dormant.keys() & trace_ids)

    def add(self, arrived: Iterable[Fragment], rejections: Rejections, now: float) -> None:
        """Leaves out what was resent, and what is past a trace's limits."""
        if kept := [one for fragment in arrived if (one := self._to_keep(fragment, rejections, now))]:
            self._register(self._insert(kept), kept, now)

    def is_crowded(self, trace: OpenTrace) -> bool:
        """Whether the trace is over halfway to a limit."""
        items, settings = len(trace.keys) // KEY_BYTES, self._settings
        return 2 * items > settings.max_trace_spans or 2 * trace.size > settings.max_trace_bytes

    def take_out(self, traces: Collection[OpenTrace]) -> dict[bytes, bytes]:
        """Remove the traces' bundles from the disk. The caller must `put_back` or `close` each trace."""
        parts: dict[bytes, list[bytes]] = {trace.trace_id: [] for trace in traces}
        for row in sorted({row for trace in traces for row in trace.rows}):
            self.size -= len(content := self._delete(row))
            for fragment in _decode(unpack(content)):
                if fragment.trace_id in parts:
                    parts[fragment.trace_id].append(fragment.bundle)
                else:
                    rows = self.waiting[fragment.trace_id].rows
                    rows[rows.index(row)] = self._insert([fragment])
        return {trace_id: b"".join(some) for trace_id, some in parts.items()}

    def put_back(self, trace: OpenTrace, bundle: bytes, now: float) -> None:
        rest = Fragment.of(trace.trace_id, bundle)
        trace.rows, trace.keys, trace.size = [self._insert([rest])], rest.keys, len(bundle)
        trace.overflowed = rest.overflowed
        self.schedule.keep_waiting(trace, now)

    def close(self, trace: OpenTrace, rest: bytes, time: float) -> None:
        """Stop waiting for the trace. If `rest` has spans that stay, the trace becomes dormant."""
        del self.waiting[trace.trace_id]
        if rest:
            self.dormant_size += len(content := packed_row([Fragment.of(trace.trace_id, rest)]))
            row = self._file.insert("INSERT INTO spans VALUES (NULL, ?, ?, ?)", trace.trace_id, time, content)
            self.dormant[trace.trace_id] = row, time

    def wake(self, trace_id: bytes, now: float) -> OpenTrace:
        stored = _decode(unpack(self._take_dormant(trace_id)))
        self._register(self._insert(stored), stored, now)
        self.waiting[trace_id].has_history = True
        return self.waiting[trace_id]

    def rows(self) -> list[int]:
        return [row for (row,) in self._file.run("SELECT id FROM spans")]

    def fragments_in(self, row: int) -> list[Fragment]:
        content = self._file.one("SELECT content FROM spans WHERE id = ?", row)
        return _decode(unpack(content)) if content else []

    def expire(self, time: float, room: int) -> list[bytes]:
        """Drop the dormant traces that are too old or too many, and return their IDs."""
        settings, expired = self._settings, []
        longest = max(_LEAST_DORMANT_SECONDS, LONGEST_LIFE * settings.trace_timeout_seconds)
        most_bytes = min(settings.max_intake_bytes, room + self.dormant_size) // _DORMANT_SHARE
        while self.dormant:
            trace_id, (_, since) = next(iter(self.dormant.items()))
            fits = len(self.dormant) <= settings.max_open_traces / _DORMANT_SHARE
            if fits and self.dormant_size <= most_bytes and abs(time - since) < longest:
                break
            self._take_dormant(trace_id)
            expired.append(trace_id)
        return expired

    def _to_keep(self, fragment: Fragment, rejections: Rejections, now: float) -> Fragment | None:
        trace_id = fragment.trace_id
        trace = self.wake(trace_id, now) if trace_id in self.dormant else self.waiting.get(trace_id)
        if trace is None:
            return within_limits(fragment, 0, 0, self._settings, rejections)
        if fragment.keys[:KEY_BYTES] in trace.keys:
            if not (new := without(batches_in(fragment.bundle), {trace_id: set(keys_in(trace.keys))})):
                return None
            (fragment,) = fragments(new)
        kept = within_limits(fragment, len(trace.keys) // KEY_BYTES, trace.size, self._settings, rejections)
        return kept if kept and (kept.keys or not trace.overflowed) else None

    def _register(self, row: int, stored: Iterable[Fragment], now: float) -> None:
        for fragment in stored:
            trace = self.waiting.get(fragment.trace_id) or OpenTrace(fragment.trace_id, now, now, now)
            was_crowded = trace.rows and self.is_crowded(trace)
            trace.rows.append(row)
            trace.keys += fragment.keys
            trace.size += len(fragment.bundle)
            trace.overflowed |= fragment.overflowed
            # A long job's earlier turns must make room before the trace reaches its limits.
            self.schedule.touch(trace, now, urgent=not was_crowded and self.is_crowded(trace))

    def _insert(self, some: Sequence[Fragment]) -> int:
        self.size += len(content := packed_row(some))
        return self._file.insert("INSERT INTO spans (content) VALUES (?)", content)

    def _delete(self, row: int) -> bytes:
        content: bytes = self._file.one("SELECT content FROM spans WHERE id = ?", row)
        self._file.run("DELETE FROM spans WHERE id = ?", row)
        return content

    def _take_dormant(self, trace_id: bytes) -> bytes:
        content = self._delete(self.dormant.pop(trace_id)[0])
        self.dormant_size -= len(content)
        return content

"""The spans of traces that may be an agent's, and when to read each.

An export's fragments are stored in one row. When the first of its traces is taken out, what is left goes into
one row for each trace. So most spans are written once, and the rows never hold a span that has settled.

A trace that timed out unfinished is *dormant*: it has been counted, but its spans stay in case more come.
Dormant traces have bounds of their own, past which the oldest go.
"""

import heapq
from collections import OrderedDict
from collections.abc import Collection, Iterable, Sequence

import msgspec

from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.limits import Load, within_limits
from otel_eval_forwarder.otlp.bundles import (
    KEY_BYTES,
    Fragment,
    Rejections,
    batches_in,
    fragments,
    keys_in,
    pack,
    unpack,
    without,
)
from otel_eval_forwarder.settings import Settings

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
    load: Load = Load()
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
                most_bytes -= trace.load.size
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
        self.items = 0
        """The spans and log records of the waiting traces."""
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
        return not trace.load.fits(self._settings, 1 / 2)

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
        self.items += rest.items - trace.load.items
        trace.rows, trace.keys, trace.load = [self._insert([rest])], rest.keys, Load().plus(rest)
        trace.overflowed = rest.overflowed
        self.schedule.keep_waiting(trace, now)

    def close(self, trace: OpenTrace, rest: bytes, time: float) -> None:
        """Stop waiting for the trace. If `rest` has spans that stay, the trace becomes dormant."""
        self.items -= self.waiting.pop(trace.trace_id).load.items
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
            return within_limits(fragment, Load(), self._settings, rejections)
        if fragment.keys[:KEY_BYTES] in trace.keys:
            if not (new := without(batches_in(fragment.bundle), {trace_id: set(keys_in(trace.keys))})):
                return None
            (fragment,) = fragments(new)
        kept = within_limits(fragment, trace.load, self._settings, rejections)
        return kept if kept and (kept.keys or not trace.overflowed) else None

    def _register(self, row: int, stored: Iterable[Fragment], now: float) -> None:
        for fragment in stored:
            trace = self.waiting.get(fragment.trace_id) or OpenTrace(fragment.trace_id, now, now, now)
            was_crowded = trace.rows and self.is_crowded(trace)
            trace.rows.append(row)
            trace.keys += fragment.keys
            trace.load = trace.load.plus(fragment)
            self.items += fragment.items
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

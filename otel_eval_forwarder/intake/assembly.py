"""Keeps track of open traces, whose spans are on disk, and says when to look at each.

A trace is looked at once it has been quiet for the settle time. If it is whole, it settles.
Otherwise it waits for more spans, and settles as it is once it has been quiet for the timeout. The
timeout counts from the last span because the agent span of a long run comes after all its children.
"""

import heapq
from collections.abc import Iterable

import msgspec

# A trace that never goes quiet settles after this many timeouts: an hour, by default.
LONGEST_LIFE = 12


class Stored(msgspec.Struct, frozen=True, gc=False):
    """A fragment on disk."""

    row: int
    trace_id: bytes
    items: int
    size: int
    packed_size: int
    digest: int
    may_have_agent: bool


class OpenTrace(msgspec.Struct, gc=False):
    trace_id: bytes
    first_seen: float
    last_seen: float
    looked_at: float
    rows: dict[int, int] = {}
    """Each fragment's row, by its digest."""
    items: int = 0
    size: int = 0
    packed_size: int = 0
    may_have_agent: bool = False
    changed: bool = True
    scheduled: float | None = None


class Assembler:
    def __init__(self, settle_seconds: float, timeout_seconds: float) -> None:
        self._settle = settle_seconds
        self._timeout = max(timeout_seconds, settle_seconds)
        self.traces: dict[bytes, OpenTrace] = {}
        self.packed_size = 0
        # Entries whose time is not their trace's `scheduled` are stale, and are skipped.
        self._queue: list[tuple[float, bytes]] = []

    def add(self, fragments: Iterable[Stored], now: float) -> None:
        for fragment in fragments:
            trace = self.traces.get(fragment.trace_id)
            if trace is None:
                trace = self.traces[fragment.trace_id] = OpenTrace(fragment.trace_id, now, now, now)
            trace.rows[fragment.digest] = fragment.row
            trace.items += fragment.items
            trace.size += fragment.size
            trace.packed_size += fragment.packed_size
            trace.may_have_agent |= fragment.may_have_agent
            trace.last_seen, trace.changed = now, True
            self.packed_size += fragment.packed_size
            self._schedule(trace)

    def take_due(self, now: float, most: int, most_bytes: int) -> list[OpenTrace]:
        """The caller must `close` or `keep_waiting` each of them."""
        due: list[OpenTrace] = []
        while self.has_due(now) and len(due) < most and most_bytes > 0:
            time, trace_id = heapq.heappop(self._queue)
            trace = self.traces.get(trace_id)
            if trace is None or trace.scheduled != time:
                continue
            trace.scheduled = None
            if self._next_look(trace) > now:
                self._schedule(trace)
            else:
                due.append(trace)
                most_bytes -= trace.size
        return due

    def has_due(self, now: float) -> bool:
        return bool(self._queue) and self._queue[0][0] <= now

    def timed_out(self, trace: OpenTrace, now: float) -> bool:
        return now >= self._deadline(trace)

    def keep_waiting(self, trace: OpenTrace, now: float) -> None:
        trace.looked_at, trace.changed = now, False
        self._schedule(trace)

    def close(self, trace: OpenTrace) -> None:
        del self.traces[trace.trace_id]
        self.packed_size -= trace.packed_size

    def lag(self, now: float) -> float:
        """How far behind the settling is. Safe to call from any thread."""
        return max((now - time for time, _ in self._queue[:1] if time < now), default=0.0)

    def _deadline(self, trace: OpenTrace) -> float:
        return min(trace.last_seen + self._timeout, trace.first_seen + LONGEST_LIFE * self._timeout)

    def _next_look(self, trace: OpenTrace) -> float:
        if trace.changed:
            return min(trace.last_seen + self._settle, trace.looked_at + self._timeout)
        return self._deadline(trace)

    def _schedule(self, trace: OpenTrace) -> None:
        time = self._next_look(trace)
        if trace.scheduled is None or time < trace.scheduled:
            trace.scheduled = time
            heapq.heappush(self._queue, (time, trace.trace_id))

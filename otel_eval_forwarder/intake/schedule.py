"""Says when to look at each open trace.

A trace is looked at once it has been quiet for the settle time, and its finished turns settle. The rest
waits for more spans, and is read as it is once the trace has been quiet for the timeout. The timeout
counts from the last span, because the agent span of a long run comes after all its children.
"""

import heapq

import msgspec

# A trace that never goes quiet is read as it is after this many timeouts: an hour, by default.
LONGEST_LIFE = 12


class OpenTrace(msgspec.Struct, gc=False):
    trace_id: bytes
    first_seen: float
    last_seen: float
    looked_at: float
    rows: list[int] = []
    keys: bytes = b""
    """Those of its stored spans and log records, joined."""
    size: int = 0
    overflowed: bool = False
    has_history: bool = False
    """Whether any of its turns may have been decided."""
    changed: bool = True
    look_at: float | None = None


class Schedule:
    def __init__(self, settle_seconds: float, timeout_seconds: float) -> None:
        self._settle = settle_seconds
        self._timeout = max(timeout_seconds, settle_seconds)
        self.traces: dict[bytes, OpenTrace] = {}
        # Entries whose time is not their trace's `look_at` are stale, and are skipped.
        self._queue: list[tuple[float, bytes]] = []

    def touch(self, trace: OpenTrace, now: float, *, urgent: bool = False) -> None:
        """Spans have arrived."""
        self.traces[trace.trace_id] = trace
        trace.last_seen, trace.changed = now, True
        if urgent:
            trace.looked_at = now - self._timeout
        self._plan(trace)

    def keep_waiting(self, trace: OpenTrace, now: float) -> None:
        trace.looked_at, trace.changed = now, False
        self._plan(trace)

    def take_due(self, now: float, most: int, most_bytes: int) -> list[OpenTrace]:
        """The caller must remove each from `traces`, or have it `keep_waiting`."""
        due: list[OpenTrace] = []
        queue = self._queue
        while queue and queue[0][0] <= now and len(due) < most and most_bytes > 0:
            time, trace_id = heapq.heappop(queue)
            trace = self.traces.get(trace_id)
            if trace is None or trace.look_at != time:
                continue
            trace.look_at = None
            if self._next_look(trace) > now:
                self._plan(trace)
            else:
                due.append(trace)
                most_bytes -= trace.size
        return due

    def lag(self, now: float) -> float:
        """How long the first look has been due; negative if none is. Safe to call from any thread."""
        return max((now - time for time, _ in self._queue[:1]), default=-1.0)

    def deadline(self, trace: OpenTrace) -> float:
        return min(trace.last_seen + self._timeout, trace.first_seen + LONGEST_LIFE * self._timeout)

    def _next_look(self, trace: OpenTrace) -> float:
        if trace.changed:
            return min(trace.last_seen + self._settle, trace.looked_at + self._timeout)
        return self.deadline(trace)

    def _plan(self, trace: OpenTrace) -> None:
        time = self._next_look(trace)
        if trace.look_at is None or time < trace.look_at:
            trace.look_at = time
            heapq.heappush(self._queue, (time, trace.trace_id))

"""The spans of traces that may be an agent's, until their turns have settled for good.

An export's spans are stored in one row. When the first of its traces is taken out, what is left goes into
one row for each trace. So most spans are written once, and the rows never hold a span that has settled.

A trace that timed out unfinished is *dormant*: it has been counted, but its spans stay in case more come.
Dormant traces have bounds of their own, past which the oldest go.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.limits import within_limits
from otel_eval_forwarder.intake.schedule import LONGEST_LIFE, OpenTrace, Schedule
from otel_eval_forwarder.otlp.bundles import (
    KEY_BYTES,
    Fragment,
    Rejections,
    SpanBatch,
    batches_in,
    encode,
    fragments,
    keys_in,
    partition,
)
from otel_eval_forwarder.otlp.packing import pack, unpack
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.settings import Settings

_OVERFLOWED = Bundle(overflowed=True).SerializeToString()
_ITEM_FRAME, _ORIGIN_FRAME = 5, 30  # The most that protobuf's tags and lengths add.
_LEAST_DORMANT_SECONDS = 3_600
_DORMANT_SHARE = 4  # Dormant traces get a quarter as much room as open ones, on top of theirs.


class OpenTraces:
    def __init__(self, file: IntakeFile, settings: Settings, now: float) -> None:
        self._file, self._settings = file, settings
        self.schedule = Schedule(settings.settle_seconds, settings.trace_timeout_seconds)
        self.waiting = self.schedule.traces
        self.dormant: dict[bytes, tuple[int, float]] = {}
        """Each one's row, and the Unix time since which it has been dormant. Oldest first."""
        self.size = self.dormant_size = 0
        """The stored bytes of the waiting traces, and of the dormant ones."""
        query = "SELECT id, trace_id, dormant_since, content FROM spans ORDER BY id"
        for row, trace_id, since, content in file.run(query):
            if since is None:
                self.size += len(content)
                self._register(row, trace_id, unpack(content), now)
            else:
                self.dormant_size += len(content)
                self.dormant[trace_id] = row, since
        for trace in self.waiting.values():
            trace.has_history = True

    def __contains__(self, trace_id: object) -> bool:
        return trace_id in self.waiting or trace_id in self.dormant

    def among(self, trace_ids: set[bytes]) -> set[bytes]:
        return (self.waiting.keys() & trace_ids) | (self.dormant.keys() & trace_ids)

    def add(self, batches: Sequence[SpanBatch], rejections: Rejections, now: float) -> None:
        """Leaves out what was resent, and what is past a trace's limits."""
        shares = _shares(batches)
        for trace_id in self.dormant.keys() & shares.keys():
            self.wake(trace_id, now)
        if resent := self._resent(shares):
            batches = without(batches, resent)
            shares = _shares(batches)
        excessive = {trace_id for trace_id, share in shares.items() if self._is_excessive(trace_id, *share)}
        if excessive:
            past_limits, batches = partition(batches, excessive)
            for fragment in fragments(past_limits):
                self._add_within_limits(fragment, rejections, now)
        if len(excessive) < len(shares):
            row = self._insert(None, encode(batches))
            for trace_id, (keys, size) in shares.items():
                if trace_id not in excessive:
                    self._grow(trace_id, row, keys, size, now)

    def is_crowded(self, trace: OpenTrace) -> bool:
        """Whether it is over halfway to a limit."""
        return not self._fits(2 * len(trace.keys), 2 * trace.size)

    def take_out(self, traces: Collection[OpenTrace]) -> dict[bytes, bytes]:
        """Each one's bundle. The caller must `put_back` or `close` each of them."""
        wanted = {trace.trace_id: _OVERFLOWED * trace.overflowed for trace in traces}
        found: list[SpanBatch] = []
        for row in sorted({row for trace in traces for row in trace.rows}):
            content = self._delete(row)
            self.size -= len(content)
            theirs, others = partition(batches_in(unpack(content)), wanted)
            found += theirs
            for fragment in fragments(others):
                rows = self.waiting[fragment.trace_id].rows
                rows[rows.index(row)] = self._insert(fragment.trace_id, fragment.bundle)
        for fragment in fragments(found):
            wanted[fragment.trace_id] += fragment.bundle
        return wanted

    def put_back(self, trace: OpenTrace, bundle: bytes, now: float) -> None:
        trace.rows, trace.size = [self._insert(trace.trace_id, bundle)], len(bundle)
        trace.keys, trace.overflowed = keys_of(bundle), Bundle.FromString(bundle).overflowed
        self.schedule.keep_waiting(trace, now)

    def close(self, trace: OpenTrace, rest: bytes, time: float) -> None:
        """With a bundle of spans that stay, it becomes dormant."""
        del self.waiting[trace.trace_id]
        if rest:
            self.dormant_size += len(content := pack(rest))
            row = self._file.insert("INSERT INTO spans VALUES (NULL, ?, ?, ?)", trace.trace_id, time, content)
            self.dormant[trace.trace_id] = row, time

    def rows(self) -> list[int]:
        return [row for (row,) in self._file.run("SELECT id FROM spans")]

    def fragments_in(self, row: int) -> list[Fragment]:
        content = self._file.one("SELECT content FROM spans WHERE id = ?", row)
        return fragments(batches_in(unpack(content))) if content else []

    def wake(self, trace_id: bytes, now: float) -> None:
        bundle = unpack(self._take_dormant(trace_id))
        self._register(self._insert(trace_id, bundle), trace_id, bundle, now)
        self.waiting[trace_id].has_history = True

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

    def _resent(self, shares: dict[bytes, tuple[bytes, int]]) -> dict[bytes, set[bytes]]:
        """The stored keys of each trace whose first new item is among them."""
        return {
            trace_id: set(keys_in(trace.keys))
            for trace_id, (keys, _) in shares.items()
            if (trace := self.waiting.get(trace_id)) and keys[:KEY_BYTES] in trace.keys
        }

    def _is_excessive(self, trace_id: bytes, keys: bytes, size: int) -> bool:
        if trace := self.waiting.get(trace_id):
            return not self._fits(len(trace.keys) + len(keys), trace.size + size)
        return not self._fits(len(keys), size)

    def _fits(self, key_bytes: int, size: int) -> bool:
        settings = self._settings
        return key_bytes <= KEY_BYTES * settings.max_trace_spans and size <= settings.max_trace_bytes

    def _add_within_limits(self, fragment: Fragment, rejections: Rejections, now: float) -> None:
        trace = self.waiting.get(fragment.trace_id)
        items, size = (len(trace.keys) // KEY_BYTES, trace.size) if trace else (0, 0)
        kept = within_limits(fragment, items, size, self._settings, rejections)
        if kept and (kept.items or not (trace and trace.overflowed)):
            self._register(self._insert(kept.trace_id, kept.bundle), kept.trace_id, kept.bundle, now)

    def _register(self, row: int, trace_id: bytes | None, bundle: bytes, now: float) -> None:
        if trace_id:
            trace = self._grow(trace_id, row, keys_of(bundle), len(bundle), now)
            trace.overflowed |= Bundle.FromString(bundle).overflowed
        else:
            for one, share in _shares(batches_in(bundle)).items():
                self._grow(one, row, *share, now)

    def _grow(self, trace_id: bytes, row: int, keys: bytes, size: int, now: float) -> OpenTrace:
        trace = self.waiting.get(trace_id) or OpenTrace(trace_id, now, now, now)
        trace.rows.append(row)
        trace.keys += keys
        trace.size += size
        # A long job's earlier turns must make room before the trace reaches its limits.
        urgent = self.is_crowded(trace) and self._fits(
            2 * (len(trace.keys) - len(keys)), 2 * (trace.size - size)
        )
        self.schedule.touch(trace, now, urgent=urgent)
        return trace

    def _insert(self, trace_id: bytes | None, bundle: bytes) -> int:
        self.size += len(content := pack(bundle))
        return self._file.insert("INSERT INTO spans VALUES (NULL, ?, NULL, ?)", trace_id, content)

    def _delete(self, row: int) -> bytes:
        content: bytes = self._file.one("SELECT content FROM spans WHERE id = ?", row)
        self._file.run("DELETE FROM spans WHERE id = ?", row)
        return content

    def _take_dormant(self, trace_id: bytes) -> bytes:
        content = self._delete(self.dormant.pop(trace_id)[0])
        self.dormant_size -= len(content)
        return content


def keys_of(bundle: bytes) -> bytes:
    return b"".join(key for batch in batches_in(bundle) for key in batch.keys)


def without(batches: Iterable[SpanBatch], keys: dict[bytes, set[bytes]]) -> list[SpanBatch]:
    """All but the items with these keys, which are given by trace."""
    kept = (
        batch.where(key not in keys.get(t, ()) for t, key in zip(batch.trace_ids, batch.keys, strict=True))
        for batch in batches
    )
    return [batch for batch in kept if batch.items]


def _shares(batches: Iterable[SpanBatch]) -> dict[bytes, tuple[bytes, int]]:
    """By trace: its keys, joined, and at least the size of its bundle."""
    keys: defaultdict[bytes, list[bytes]] = defaultdict(list)
    sizes: defaultdict[bytes, int] = defaultdict(int)
    for batch in batches:
        for trace_id, key, item in zip(batch.trace_ids, batch.keys, batch.items, strict=True):
            keys[trace_id].append(key)
            sizes[trace_id] += len(item)
        overhead = batch.origin.size + _ORIGIN_FRAME
        for trace_id in set(batch.trace_ids):
            sizes[trace_id] += overhead
    return {t: (b"".join(some), sizes[t] + _ITEM_FRAME * len(some)) for t, some in keys.items()}

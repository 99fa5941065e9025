"""What waits on disk to be sent on: exports for the relay, and traces for Application Insights."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from otel_eval_forwarder.delivery import erasing
from otel_eval_forwarder.delivery.file import QueueFile
from otel_eval_forwarder.delivery.memory import Receipts, SentSpans
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.bundles import pack, unpack
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.rate_limited_log import RateLimitedLog
from otel_eval_forwarder.settings import PREFIX, Settings

log = logging.getLogger(__name__)

APPINSIGHTS = "appinsights"
"""A destination. Each of the relay's signals is another."""

_ROW_BYTES = 64  # What SQLite adds to a row, so that tiny ones are bounded too.
_OLDEST_RELAYED = "id = (SELECT min(id) FROM exports WHERE key = x'')"


@dataclass(frozen=True)
class Item:
    packed: bytes
    """An export for the relay, or a bundle for Application Insights."""
    key: bytes = b""
    """The trace ID under which it is delivered."""
    trace_id: bytes = b""
    turn_id: bytes = b""
    """Set for a pick."""

    @property
    def size(self) -> int:
        return len(self.packed) + _ROW_BYTES


@dataclass(frozen=True, eq=False)
class Queued:
    id: int
    packed: bytes
    key: bytes
    turn_id: bytes
    in_doubt: bool
    """Whether it was in a request that may have been stored, though no reply said so."""


class Queue:
    """Thread-safe. A change is on disk when its call returns, or it raises `StoreUnavailableError`."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._log = RateLimitedLog(log, time.monotonic)
        self._file = QueueFile(settings.state_dir)
        self.sent_spans, self.receipts = SentSpans(self._file), Receipts(self._file)
        self._count()
        metrics.relay_queue_bytes.set_function(self._relay_bytes)
        metrics.deliver_queue_bytes.set_function(lambda: self._bytes[APPINSIGHTS])

    def relay(self, signal: Signal, export: bytes) -> None:
        """Takes binary OTLP. In a full queue, the oldest exports make room."""
        if not export:
            return
        item, limit = Item(pack(export)), self._settings.relay_queue_bytes
        dropped: list[str] = [signal]
        if item.size <= limit:
            with self._file.transaction(self._count):
                dropped = []
                while self._relay_bytes() + item.size > limit:
                    dropped += self._delete(_OLDEST_RELAYED)
                self._insert(signal, [item])
        for lost in dropped:
            self._metrics.relayed.labels(lost, "dropped").inc()
            self._warn_full("relay's", "RELAY")

    def deliver(
        self, traces: Iterable[tuple[bytes, bytes]], *, spare: bool = False, bounded: bool = True
    ) -> None:
        """Takes trace IDs with packed bundles, and drops those that do not fit.

        Putting a span again is harmless, since each is sent once. Spans that are no agent's get only
        `spare` room: the first half of the queue.
        """
        limit = self._settings.deliver_queue_bytes / (2 if spare else 1)
        with self._file.transaction(self._count):
            for trace_id, packed in traces:
                item = Item(packed, trace_id, trace_id)
                if bounded and self._bytes[APPINSIGHTS] + item.size > limit:
                    self._metrics.deliveries.labels("dropped").inc()
                    self._warn_full("delivery", "DELIVER")
                else:
                    self._insert(APPINSIGHTS, [item])

    def deliver_picks(self, picks: Iterable[Item]) -> None:
        """Picks always get in: the daily limit bounds them."""
        with self._file.transaction(self._count):
            self._insert(APPINSIGHTS, picks)

    def queued(self, keys: Sequence[bytes]) -> dict[bytes, str]:
        """Those that wait, each with the cause of its last failure."""
        return dict(
            self._file.among("SELECT key, max(note) FROM exports WHERE key IN ({}) GROUP BY key", keys)
        )

    def delivered(self, keys: Sequence[bytes]) -> set[bytes]:
        """The traces of which this replica has delivered all that it was given, and that was one turn."""
        unfit = self.queued(keys).keys() | self.sent_spans.with_many_agents(keys)
        return {key for key, failure in self.receipts.of(keys).items() if not failure and key not in unfit}

    def due(self, destination: str, now: float, most: int, room: int) -> list[Queued]:
        """The next rows, up to `room` packed bytes but at least one. Those that were postponed come last."""
        query = """SELECT id, packed, key, turn_id, in_doubt FROM exports
            WHERE destination = ? AND due_at <= ? ORDER BY due_at, id LIMIT ?"""
        found: list[Queued] = []
        with self._file.transaction() as db, closing(db.execute(query, (destination, now, most))) as rows:
            for row in rows:
                if (room := room - len(row[1])) < 0 and found:
                    break
                found.append(Queued(*row))
        return found

    def postpone(self, rows: Iterable[Queued], until: float, note: str, *, in_doubt: bool) -> None:
        change = "UPDATE exports SET due_at = ?, note = ?, in_doubt = ? WHERE id = ?"
        with self._file.transaction() as db:
            db.executemany(change, [(until, note, in_doubt, row.id) for row in rows])

    def remove(self, rows: Iterable[Queued]) -> None:
        with self._file.transaction(self._count):
            for row in rows:
                self._delete("id = ?", row.id)

    def expire(self, before: float) -> None:
        """Drop what was queued before then, also for a destination that is no longer set."""
        with self._file.transaction(self._count):
            dropped = self._delete("queued_at < ?", before)
        for destination in dropped:
            if destination == APPINSIGHTS:
                self._metrics.deliveries.labels("dropped").inc()
            else:
                self._metrics.relayed.labels(destination, "dropped").inc()
        if dropped:
            log.warning("Dropped %d queued item(s) older than content is kept.", len(dropped))
        self._file.release_space()

    def erase(self, covered: Callable[[bytes, bytes], bool]) -> set[bytes]:
        """Erase each trace of which any part is `covered(trace_id, bundle)`. Returns their IDs."""
        erased = {
            trace_id
            for _, destination, own, content in self._contents()
            for trace_id, bundle in (
                [(own, content)] if own else erasing.traces_in(Signal(destination), content)
            )
            if covered(trace_id, bundle)
        }
        for row, destination, own, content in self._contents() if erased else ():
            if own:
                rest = b"" if own in erased else content
            else:
                rest = erasing.without(Signal(destination), content, erased)
            if rest != content:
                self._rewrite(row, rest)
        self._file.release_space()
        return erased

    def close(self) -> None:
        self._file.close()

    def _contents(self) -> Iterator[tuple[int, str, bytes, bytes]]:
        """One at a time, so that others can use the queue meanwhile."""
        for (row,) in self._file.read("SELECT id FROM exports WHERE destination != ?", Signal.METRICS):
            query = "SELECT destination, trace_id, packed FROM exports WHERE id = ?"
            for destination, trace_id, packed in self._file.read(query, row):
                yield row, destination, trace_id, unpack(packed)

    def _rewrite(self, row: int, content: bytes) -> None:
        item = Item(pack(content))
        with self._file.transaction(self._count) as db:
            if not content:
                self._delete("id = ?", row)
                return
            db.execute("UPDATE exports SET packed = ?, size = ? WHERE id = ?", (item.packed, item.size, row))
            self._count()

    def _insert(self, destination: str, items: Iterable[Item]) -> None:
        insert = """INSERT INTO exports (destination, queued_at, size, key, trace_id, turn_id, packed)
            VALUES (?, ?, ?, ?, ?, ?, ?)"""
        for one in items:
            values = destination, time.time(), one.size, one.key, one.trace_id, one.turn_id, one.packed
            self._file.db.execute(insert, values)
            self.waiting[destination] += 1
            self._bytes[destination] += one.size

    def _delete(self, condition: str, *values: object) -> list[str]:
        """Returns each row's destination."""
        db, where = self._file.db, f"FROM exports WHERE {condition}"
        rows = db.execute(f"SELECT destination, size {where}", values).fetchall()
        db.execute(f"DELETE {where}", values)
        for destination, size in rows:
            self.waiting[destination] -= 1
            self._bytes[destination] -= size
        return [destination for destination, _ in rows]

    def _count(self) -> None:
        totals = self._file.read("SELECT destination, count(*), sum(size) FROM exports GROUP BY destination")
        self.waiting: Counter[str] = Counter({destination: rows for destination, rows, _ in totals})
        self._bytes: Counter[str] = Counter({destination: size for destination, _, size in totals})

    def _relay_bytes(self) -> int:
        return sum(self._bytes[signal] for signal in Signal)

    def _warn_full(self, which: str, stem: str) -> None:
        fix = f"Mend its destination, or raise {PREFIX}{stem}_QUEUE_BYTES."
        self._log.warn(stem, f"The {which} queue is full, so data is dropped. {fix}")

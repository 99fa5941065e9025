"""What waits on disk to be sent on: relayed exports, score events and traces for Application Insights."""

import logging
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder import state
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.bundles import pack, unpack
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.rate_limited_log import RateLimitedLog
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.redaction import NO_REDACTION, Redaction
from otel_eval_forwarder.settings import PREFIX, Settings

FILE_NAME = "relay.db"
_FORMATS = (
    """
    CREATE TABLE exports (
        id INTEGER PRIMARY KEY AUTOINCREMENT,  -- Never reused: one may be dropped while it is being sent.
        signal TEXT NOT NULL,
        size INTEGER NOT NULL,
        packed BLOB NOT NULL
    );
    CREATE INDEX exports_by_signal ON exports (signal, id, size)
    """,
    # Columns are added in place, so that a full queue needs no room for a copy of itself.
    """
    ALTER TABLE exports RENAME COLUMN signal TO destination;
    ALTER TABLE exports ADD key BLOB NOT NULL DEFAULT x'';
    ALTER TABLE exports ADD trace_id BLOB NOT NULL DEFAULT x'';
    ALTER TABLE exports ADD turn_id BLOB NOT NULL DEFAULT x'';
    ALTER TABLE exports ADD queued_at REAL;
    ALTER TABLE exports ADD due_at REAL NOT NULL DEFAULT 0;
    ALTER TABLE exports ADD note TEXT NOT NULL DEFAULT '';
    ALTER TABLE exports ADD in_doubt INTEGER NOT NULL DEFAULT 0;
    UPDATE exports SET queued_at = strftime('%s');
    DROP INDEX exports_by_signal;
    CREATE INDEX exports_in_order ON exports (destination, due_at, id, size);
    CREATE INDEX exports_by_key ON exports (key);
    CREATE INDEX exports_by_age ON exports (queued_at);
    CREATE TABLE sent_spans (id INTEGER PRIMARY KEY, digest INTEGER NOT NULL UNIQUE, agent_of BLOB);
    CREATE INDEX agent_spans ON sent_spans (agent_of) WHERE agent_of IS NOT NULL;
    CREATE TABLE receipts (id INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, failure TEXT NOT NULL)
    """,
)


class QueueFile:
    def __init__(self, state_dir: Path) -> None:
        self._path = state.private_file(state_dir, FILE_NAME)
        self.db = state.open_sqlite(self._path, _FORMATS)
        self._lock = threading.RLock()

    @contextmanager
    def transaction(self, rolled_back: Callable[[], None] = lambda: None) -> Iterator[sqlite3.Connection]:
        with self._locked():
            try:
                with self.db:
                    yield self.db
            except BaseException:
                rolled_back()
                raise

    def read(self, query: str, *values: object) -> list[Any]:
        with self._locked():
            return self.db.execute(query, values).fetchall()

    def among(self, query: str, values: Sequence[object]) -> list[Any]:
        """Run a query whose `IN ({})` stands for the values."""
        slices = state.chunks(values)
        return [row for some in slices for row in self.read(query.format(",".join("?" * len(some))), *some)]

    def release_space(self) -> None:
        with self._locked():
            state.release_space(self.db)

    def close(self) -> None:
        with self._lock:
            self.db.close()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise state.failure(self._path, error) from None


_REMEMBERED = 1_000_000  # Sent spans, and receipts: about 100 MB together.


class SentSpans:
    """The newest spans that this replica sent to Application Insights, which keeps every copy it gets."""

    def __init__(self, file: QueueFile) -> None:
        self._file = file

    def among(self, digests: Sequence[int]) -> set[int]:
        return {
            row[0] for row in self._file.among("SELECT digest FROM sent_spans WHERE digest IN ({})", digests)
        }

    def with_many_agents(self, keys: Sequence[bytes]) -> set[bytes]:
        """The traces with several agent spans sent. A run that names such a trace judges all its turns."""
        query = "SELECT agent_of FROM sent_spans WHERE agent_of IN ({}) GROUP BY 1 HAVING count(*) > 1"
        return {row[0] for row in self._file.among(query, keys)}

    def add(self, digests: Iterable[int], agents: Mapping[int, bytes]) -> None:
        """`agents` has the trace ID of each agent span, by its digest."""
        with self._file.transaction() as db:
            rows = ((digest, agents.get(digest)) for digest in digests)
            db.executemany("INSERT OR IGNORE INTO sent_spans VALUES (NULL, ?, ?)", rows)
            db.execute(
                "DELETE FROM sent_spans WHERE id <= (SELECT max(id) FROM sent_spans) - ?", (_REMEMBERED,)
            )


class Receipts:
    """How each agent trace's delivery ended: the cause of its rejection, or an empty text."""

    def __init__(self, file: QueueFile) -> None:
        self._file = file

    def of(self, keys: Sequence[bytes]) -> dict[bytes, str]:
        return dict(self._file.among("SELECT key, failure FROM receipts WHERE key IN ({})", keys))

    def add(self, failures: Mapping[bytes, str]) -> None:
        with self._file.transaction() as db:
            db.executemany("INSERT OR REPLACE INTO receipts VALUES (NULL, ?, ?)", failures.items())
            db.execute("DELETE FROM receipts WHERE id <= (SELECT max(id) FROM receipts) - ?", (_REMEMBERED,))


log = logging.getLogger(__name__)

APPINSIGHTS = "appinsights"
SCORES = "scores"
"""These two are destinations in the queue, as is each of the relay's signals."""

_ROW_BYTES = 64  # What SQLite adds to a row, so that tiny ones are bounded too.
_OLDEST_RELAYED = f"id = (SELECT min(id) FROM exports WHERE key = x'' AND destination != '{SCORES}')"


@dataclass(frozen=True)
class Item:
    packed: bytes
    """An OTLP export, or a bundle for Application Insights."""
    key: bytes = b""
    """The trace ID under which it is delivered."""
    trace_id: bytes = b""
    turn_id: bytes = b""
    """Empty unless the item is a pick."""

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

    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        redaction: Redaction = NO_REDACTION,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._settings, self._metrics, self._redaction, self._clock = settings, metrics, redaction, clock
        self._log = RateLimitedLog(log, time.monotonic)
        self._file = QueueFile(settings.state_dir)
        self.sent_spans, self.receipts = SentSpans(self._file), Receipts(self._file)
        self._rewriting = threading.Lock()
        """Keeps a split from moving content out of an erasure's sight."""
        self._count()
        metrics.relay_queue_bytes.set_function(self._relay_bytes)
        metrics.deliver_queue_bytes.set_function(lambda: self._bytes[APPINSIGHTS])

    def relay(self, signal: Signal, export: bytes) -> None:
        """Queue a binary OTLP export. In a full queue, the oldest exports make room."""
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

    def announce(self, export: bytes) -> None:
        """Queue an export of score events. The caller bounds them, since the rest can wait in the ledger."""
        with self._file.transaction(self._count):
            self._insert(SCORES, [Item(pack(export))])

    def deliver(
        self, traces: Iterable[tuple[bytes, bytes]], *, spare: bool = False, bounded: bool = True
    ) -> None:
        """Queue packed bundles under their trace IDs, and drop those that do not fit.

        Queuing a span again is harmless, since each is sent once. Spans outside any agent get only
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
        """The keys that still wait, each with the cause of its last failure."""
        return dict(
            self._file.among("SELECT key, max(note) FROM exports WHERE key IN ({}) GROUP BY key", keys)
        )

    def delivered(self, keys: Sequence[bytes]) -> set[bytes]:
        """The one-turn traces that this replica has delivered whole."""
        unfit = self.queued(keys).keys() | self.sent_spans.with_many_agents(keys)
        return {key for key, failure in self.receipts.of(keys).items() if not failure and key not in unfit}

    def due(self, destination: str, now: float, most: int, room: int) -> list[Queued]:
        """The next rows, up to `room` packed bytes but at least one. Postponed rows come last.

        They are masked again, since they may have been queued under other settings.
        """
        query = """SELECT id, packed, key, turn_id, in_doubt FROM exports
            WHERE destination = ? AND due_at <= ? ORDER BY due_at, id LIMIT ?"""
        found: list[Queued] = []
        with self._file.transaction() as db, closing(db.execute(query, (destination, now, most))) as rows:
            for row in rows:
                if (room := room - len(row[1])) < 0 and found:
                    break
                found.append(Queued(*row))
        signal = {APPINSIGHTS: Signal.TRACES, SCORES: Signal.LOGS}.get(destination) or Signal(destination)
        return [replace(row, packed=self._redaction.stored(row.packed, signal)) for row in found]

    def postpone(self, rows: Iterable[Queued], until: float, note: str, *, in_doubt: bool) -> None:
        change = "UPDATE exports SET due_at = ?, note = ?, in_doubt = ? WHERE id = ?"
        with self._file.transaction() as db:
            db.executemany(change, [(until, note, in_doubt, row.id) for row in rows])

    def split(self, row: Queued) -> bool:
        """Replace an export by its two halves, first in line. Returns False if it has only one item."""
        with self._rewriting, self._file.transaction(self._count) as db:
            query = "SELECT destination, queued_at, due_at, packed FROM exports WHERE id = ?"
            for destination, queued_at, due_at, packed in db.execute(query, (row.id,)).fetchall():
                if not (halves := _halves(unpack(packed))):
                    return False
                self._delete("id = ?", row.id)
                self._insert(destination, [Item(pack(half)) for half in halves], queued_at, due_at - 1)
        return True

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
        with self._rewriting:
            erased = {
                trace_id
                for _, destination, own_id, content in self._contents()
                for trace_id, bundle in ([(own_id, content)] if own_id else _traces_in(destination, content))
                if covered(trace_id, bundle)
            }
            for row, destination, own_id, content in self._contents() if erased else ():
                if own_id:
                    rest = b"" if own_id in erased else content
                else:
                    rest = _without(destination, content, erased)
                if rest != content:
                    self._rewrite(row, rest)
        self._file.release_space()
        return erased

    def close(self) -> None:
        self._file.close()

    def _contents(self) -> Iterator[tuple[int, str, bytes, bytes]]:
        """Read the rows one at a time, so that other threads can use the queue meanwhile."""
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

    def _insert(
        self, destination: str, items: Iterable[Item], queued_at: float | None = None, due_at: float = 0
    ) -> None:
        insert = """INSERT INTO exports (destination, queued_at, due_at, size, key, trace_id, turn_id, packed)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?)"""
        place = destination, queued_at or self._clock(), due_at
        for one in items:
            self._file.db.execute(insert, (*place, one.size, one.key, one.trace_id, one.turn_id, one.packed))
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


def signal_of(destination: str) -> Signal:
    """The signal of an OTLP destination's exports."""
    return Signal.LOGS if destination == SCORES else Signal(destination)


def _traces_in(destination: str, export: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each trace ID in an export of spans or logs, with a bundle of its items in one scope."""
    for group in Bundle.FromString(export).spans:
        for scope in group.scopes:
            by_trace: dict[bytes, list[bytes]] = {}
            for item in scope.items:
                by_trace.setdefault(_trace_id(destination, item), []).append(item)
            by_trace.pop(b"", None)
            for trace_id, items in by_trace.items():
                bundle = Bundle()
                groups = bundle.spans if destination == Signal.TRACES else bundle.logs
                groups.add(resource=group.resource).scopes.add(scope=scope.scope, items=items)
                yield trace_id, bundle.SerializeToString()


def _trace_id(destination: str, item: bytes) -> bytes:
    try:
        return (Span if destination == Signal.TRACES else LogRecord).FromString(item).trace_id
    except DecodeError:
        return b""


def _without(destination: str, export: bytes, trace_ids: Collection[bytes]) -> bytes:
    return _filtered(export, lambda _, item: _trace_id(destination, item) not in trace_ids)


def _halves(export: bytes) -> list[bytes]:
    """Two exports with half of the spans, log records or metrics each. Empty if there is only one."""
    half = sum(len(scope.items) for group in Bundle.FromString(export).spans for scope in group.scopes) // 2
    if not half:
        return []
    return [_filtered(export, lambda place, _: place < half), _filtered(export, lambda at, _: at >= half)]


def _filtered(export: bytes, keep: Callable[[int, bytes], bool]) -> bytes:
    """The export with the items that `keep(place, item)` accepts, and byte for byte if that is all."""
    request, changed, places = Bundle.FromString(export), False, count()
    for group in request.spans:
        for scope in group.scopes:
            kept = [item for item in scope.items if keep(next(places), item)]
            changed |= len(kept) < len(scope.items)
            scope.items[:] = kept
        for place in reversed(range(len(group.scopes))):
            if not group.scopes[place].items:
                del group.scopes[place]
    for place in reversed(range(len(request.spans))):
        if not request.spans[place].scopes:
            del request.spans[place]
    return request.SerializeToString() if changed else export

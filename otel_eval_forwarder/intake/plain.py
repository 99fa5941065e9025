"""Plain traces: those with no span of an agent, a model or a tool, such as a web server's.

They are most of a real stream, so they are never read one by one, and their room is their own. An export's
plain spans wait in one row for the trace timeout, since an agent's spans may yet join them. Then they
are counted, and only their IDs stay, many to a row.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from otel_eval_forwarder.intake.feedback import FeedbackReader, Matcher
from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.tallies import Disposition
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.otlp.bundles import (
    Fragment,
    SpanBatch,
    batches_in,
    encode,
    fragments,
    pack,
    partition,
    unpack,
)
from otel_eval_forwarder.settings import Settings

# Past any of these bounds, the oldest waiting traces are counted early.
_WAITING_TRACES, _WAITING_ROWS, _WAITING_BYTES = 100_000, 20_000, 64 * 2**20
_ROWS_OF_A_TRACE = 16
_RECOGNISED = 100_000  # Counted traces whose IDs are in memory, at about 100 bytes each.
_ID_BYTES = 16


class PlainGroup(NamedTuple):
    """Traces that share an outcome and a service."""

    example: bytes
    """The bundle of one span of the first trace."""
    trace_ids: list[bytes]


class PlainTraces:
    def __init__(self, file: IntakeFile, settings: Settings) -> None:
        self._file, self._settings = file, settings
        self._excluded = Matcher(settings.exclude_attributes)
        self._rows: deque[tuple[int, float]] = deque()
        self._size = 0
        self.waiting: dict[bytes, tuple[int, ...]] = {}
        """The rows that hold each waiting trace's spans."""
        self._feedback: dict[bytes, None] = {}
        """The latest traces that carry users' feedback. They are no service's traffic, so are not counted."""
        reader = FeedbackReader(settings.always_judge)
        for row, at, content in file.run("SELECT * FROM plain_spans ORDER BY id"):
            self._register(row, at, len(content), batches := batches_in(unpack(content)))
            self.leave_uncounted(reader.traces_in(batches))
        # Each counted trace's row, in two generations.
        self._counted: dict[bytes, int] = {}
        self._counted_before: dict[bytes, int] = {}
        recent = "SELECT id, trace_ids FROM plain_traces WHERE id > (SELECT max(id) FROM plain_traces) - ?"
        for row, ids in file.run(recent, _RECOGNISED):
            self._remember(row, [ids[at : at + _ID_BYTES] for at in range(0, len(ids), _ID_BYTES)])

    def add(self, batches: Sequence[SpanBatch], now: float) -> None:
        content = pack(encode(batches))
        row = self._file.insert("INSERT INTO plain_spans VALUES (NULL, ?, ?)", now, content)
        self._register(row, now, len(content), batches)

    def leave_uncounted(self, trace_ids: Iterable[bytes]) -> None:
        self._feedback |= dict.fromkeys(trace_ids)
        if len(self._feedback) > _RECOGNISED:
            self._feedback = dict.fromkeys(list(self._feedback)[_RECOGNISED // 2 :])

    def spans_of(self, trace_ids: set[bytes]) -> list[SpanBatch]:
        """Copies of the waiting spans of traces that have turned out to be more than plain.

        They are held to the size of one export.
        """
        rows = {row for trace_id in self.waiting.keys() & trace_ids for row in self.waiting[trace_id]}
        found, room = list[SpanBatch](), int(self._settings.max_request_bytes)
        for row in sorted(rows):
            content = self._file.one("SELECT content FROM plain_spans WHERE id = ?", row)
            theirs = partition(batches_in(unpack(content)), trace_ids)[0]
            if (size := sum(len(item) for batch in theirs for item in batch.items)) <= room:
                found += theirs
                room -= size
        return found

    def fragments(self) -> Iterator[Fragment]:
        for (content,) in self._file.run("SELECT content FROM plain_spans"):
            yield from fragments(batches_in(unpack(content)))

    def is_due(self, now: float, room: int) -> bool:
        """Whether the oldest row must go."""
        return bool(self._rows) and (
            abs(now - self._rows[0][1]) >= self._settings.trace_timeout_seconds
            or len(self.waiting) > _WAITING_TRACES
            or len(self._rows) > _WAITING_ROWS
            or self._size > min(_WAITING_BYTES, (room + self._size) // 8)
        )

    def __bool__(self) -> bool:
        return bool(self._rows)

    def take_oldest(self) -> tuple[list[SpanBatch], set[bytes]]:
        """Deletes a row. Returns its spans, and those of its traces that have not been counted."""
        row, _ = self._rows.popleft()
        content = self._file.one("SELECT content FROM plain_spans WHERE id = ?", row)
        self._file.run("DELETE FROM plain_spans WHERE id = ?", row)
        self._size -= len(content)
        batches, waiting = batches_in(unpack(content)), self.waiting
        trace_ids = _trace_ids(batches)
        for trace_id in trace_ids:
            if waiting[trace_id][-1] == row:
                del waiting[trace_id]
        for known in (self._counted, self._counted_before, self._feedback):
            trace_ids -= known.keys() & trace_ids
        return batches, trace_ids

    def group(self, batches: Iterable[SpanBatch], trace_ids: Collection[bytes]) -> list[PlainGroup]:
        """Sort the traces into groups, the excluded ones first."""
        theirs, _ = partition(batches, trace_ids)
        left, groups = set(trace_ids), defaultdict[tuple[bool, bytes], list[SpanBatch]](list)
        for batch in theirs:
            groups[True, batch.origin.resource].append(self._excluded.matches(batch))
            groups[False, batch.origin.resource].append(batch)
        found = []
        for _, some in sorted(groups.items(), key=lambda pair: not pair[0][0]):
            if members := _trace_ids(some) & left:
                left -= members
                first = next(batch for batch in some if batch.items)
                found.append(PlainGroup(encode([first.where([True])]), list(members)))
        return found

    def record(self, disposition: int, trace_ids: Sequence[bytes], now: float) -> None:
        row = (self._file.one("SELECT max(id) FROM plain_traces") or 0) + len(trace_ids)
        values = row, disposition, int(now), b"".join(trace_ids)
        self._file.run("INSERT INTO plain_traces VALUES (?, ?, ?, ?)", *values)
        self._remember(row, trace_ids)

    def counted_as(self, trace_ids: set[bytes]) -> list[tuple[Disposition, int]]:
        """How and when these traces were counted as plain, if they were."""
        query = """SELECT agent, outcome, hint_code, hint_detail, at FROM plain_traces t
                   JOIN dispositions p ON disposition = p.id WHERE t.id = ?"""
        rows = [known[t] for known in (self._counted, self._counted_before) for t in known.keys() & trace_ids]
        return [
            (Disposition(agent, Outcome(outcome), "", code, detail), at)
            for row in rows
            for agent, outcome, code, detail, at in self._file.run(query, row)
        ]

    def forget(self, before: float) -> None:
        """Keep at most MAX_DECISIONS plain traces' IDs, and none that is too old."""
        first_kept = "SELECT id FROM plain_traces WHERE at >= ? ORDER BY id LIMIT 1"
        last = self._file.one("SELECT max(id) FROM plain_traces") or 0
        bound = max(self._file.one(first_kept, before) or last + 1, last - self._settings.max_decisions + 1)
        self._file.run("DELETE FROM plain_traces WHERE id < ?", bound)

    def _register(self, row: int, at: float, size: int, batches: Iterable[SpanBatch]) -> None:
        self._rows.append((row, at))
        self._size += size
        trace_ids = _trace_ids(batches)
        earlier = {
            t: (*self.waiting[t][1 - _ROWS_OF_A_TRACE :], row) for t in self.waiting.keys() & trace_ids
        }
        self.waiting.update(dict.fromkeys(trace_ids, (row,)) | earlier)

    def _remember(self, row: int, trace_ids: Iterable[bytes]) -> None:
        if len(self._counted) >= _RECOGNISED:
            self._counted, self._counted_before = {}, self._counted
        self._counted.update(dict.fromkeys(trace_ids, row))


def _trace_ids(batches: Iterable[SpanBatch]) -> set[bytes]:
    return set[bytes]().union(*(batch.trace_ids for batch in batches))

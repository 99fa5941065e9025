"""Requests to judge a turn, and the turns that are held for them."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.intake.decisions import History, SettledTurn
from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.open_traces import OpenTraces
from otel_eval_forwarder.intake.pools import Owner
from otel_eval_forwarder.model.outcomes import VALID
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.otlp.bundles import KEY_BYTES, SpanBatch, keys_in, pack, unpack
from otel_eval_forwarder.records.v1.span_view_pb2 import LogView
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.dialects import may_matter

_UNREQUESTED = "crashed = 0 AND trace_id NOT IN (SELECT trace_id FROM requests)"


class HeldTurns:
    """Valid turns, for HOLD_SECONDS, and for as long as a request for their trace is pending.

    Also crashed turns for a day, so that their pages can show the request and the error.
    """

    def __init__(self, file: IntakeFile, settings: Settings) -> None:
        self._file, self._settings = file, settings
        self.size = file.content_bytes("held")

    def add(self, turns: Iterable[tuple[Owner, bytes]], now: float, *, crashed: bool = False) -> None:
        """Takes each turn with its bundle."""
        if rows := [(*owner, now, crashed, pack(bundle)) for owner, bundle in turns]:
            self.delete([row[0] for row in rows])
            self._file.run_each("INSERT INTO held VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
            self.size += sum(len(row[-1]) for row in rows)

    def content(self, turn_id: bytes) -> bytes | None:
        content: bytes | None = self._file.one("SELECT content FROM held WHERE turn_id = ?", turn_id)
        return content

    def turns(self) -> Iterator[tuple[Owner, bytes]]:
        query = "SELECT turn_id, trace_id, agent, conversation_id, user_id, content FROM held"
        return ((Owner(*owner), unpack(content)) for *owner, content in self._file.run(query))

    def delete(self, turn_ids: list[bytes]) -> None:
        self.size -= self._file.delete("held", "turn_id", turn_ids)

    def expire(self, now: float, room: int) -> None:
        """Past the bound in bytes the oldest go early: crashed ones first, and requested ones last."""
        most_bytes = min(self._settings.max_hold_bytes, (room + self.size) // 4)
        days = min(1, self._settings.content_days)
        lives = {"crashed = 1": days * DAY_SECONDS, _UNREQUESTED: self._settings.hold_seconds, "1": math.inf}
        for among, seconds in lives.items():
            expired, size = [], self.size
            query = f"SELECT turn_id, at, length(content) FROM held WHERE {among} ORDER BY id"
            for turn_id, at, length in self._file.run(query) if size else ():
                if size <= most_bytes and abs(now - at) < seconds:
                    break
                expired.append(turn_id)
                size -= length
            self.delete(expired)


ALL_TURNS = b""
_LINKS = 8


class TurnRequest(NamedTuple):
    trace_id: bytes
    span_ids: bytes
    """`ALL_TURNS`, or joined IDs that mean the turn with one of these spans, or else the latest turn."""


class RequestedTurn(NamedTuple):
    turn: SettledTurn
    content: bytes | None
    """The turn's packed bundle, if that is still here."""


def requests_in(matches: SpanBatch) -> Iterator[TurnRequest]:
    """A matching item asks for the turn that it belongs to. A span of no turn may link to one instead."""
    for trace_id, item in zip(matches.trace_ids, matches.items, strict=True):
        if matches.origin.is_log:
            yield TurnRequest(trace_id, _key(LogView.FromString(item).span_id))
            continue
        span = Span.FromString(item)
        yield TurnRequest(trace_id, span.span_id + _key(span.parent_span_id))
        for link in span.links[:_LINKS] if not may_matter(item) else ():
            yield TurnRequest(link.trace_id[:16], _key(link.span_id))


class PendingRequests:
    """The requests that the ledger does not have yet."""

    def __init__(self, file: IntakeFile, settings: Settings) -> None:
        self._file, self._settings = file, settings
        self.traces = {trace_id for (trace_id,) in file.run("SELECT trace_id FROM requests")}
        self.changed = set(self.traces)
        """The traces whose requests may have become answerable."""

    def add(self, requests: Iterable[TurnRequest], now: float) -> int:
        """Returns how many were dropped, because too many wait."""
        dropped = 0
        for request in requests:
            if request.trace_id in self.traces or len(self.traces) < self._settings.max_open_traces:
                self._file.run("REPLACE INTO requests VALUES (?, ?, ?)", *request, now)
                self.traces.add(request.trace_id)
                self.changed.add(request.trace_id)
            else:
                dropped += 1
        return dropped

    def answerable(
        self, history: History, still_open: OpenTraces
    ) -> Iterator[tuple[TurnRequest, list[SettledTurn]]]:
        """Each of a trace's requests that can be answered now, with its turns."""
        trace_id = history.turns[0].trace_id
        owners = {span_id: turn for turn in history.turns for span_id in keys_in(turn.span_ids)}
        for (span_ids,) in self._file.run("SELECT span_ids FROM requests WHERE trace_id = ?", trace_id):
            turns = [owners[span_id] for span_id in keys_in(span_ids) if span_id in owners][:1]
            if not turns and trace_id not in still_open.waiting:
                turns = history.turns if span_ids == ALL_TURNS else history.turns[-1:]
            if turns and not (trace_id in still_open and any(map(_may_be_corrected, turns))):
                yield TurnRequest(trace_id, span_ids), turns

    def finish(self, requests: Iterable[TurnRequest]) -> None:
        for request in requests:
            self._file.run("DELETE FROM requests WHERE (trace_id, span_ids) = (?, ?)", *request)
            if not self._file.one("SELECT 1 FROM requests WHERE trace_id = ?", request.trace_id):
                self.traces.discard(request.trace_id)

    def expire(self, now: float, still_open: OpenTraces) -> int:
        """Drop the requests whose trace has not come within the timeout. Returns how many."""
        query = "SELECT trace_id, span_ids FROM requests WHERE abs(? - at) > ?"
        old = map(TurnRequest._make, self._file.run(query, now, self._settings.trace_timeout_seconds))
        expired = [one for one in old if one.trace_id not in still_open and one.trace_id not in self.changed]
        self.finish(expired)
        return len(expired)


def _may_be_corrected(turn: SettledTurn) -> bool:
    return turn.disposition.outcome not in VALID and bool(turn.provisional_digest or not turn.agent_span_id)


def _key(span_id: bytes) -> bytes:
    return span_id if len(span_id) == KEY_BYTES else bytes(KEY_BYTES)

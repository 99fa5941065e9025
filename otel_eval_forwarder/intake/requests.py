"""Requests to judge a turn, until the ledger has them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_eval_forwarder.intake.decisions import History, SettledTurn
from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.open_traces import OpenTraces
from otel_eval_forwarder.model.outcomes import VALID
from otel_eval_forwarder.otlp.bundles import KEY_BYTES, SpanBatch, keys_in
from otel_eval_forwarder.records.v1.span_view_pb2 import LogView
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.dialects import may_matter

ALL_TURNS = b""
_LINKS = 8


class TurnRequest(NamedTuple):
    trace_id: bytes
    span_ids: bytes
    """Joined. It means the turn that has one of them, or else the trace's latest. Or `ALL_TURNS`."""


class RequestedTurn(NamedTuple):
    turn: SettledTurn
    content: bytes | None
    """Its packed bundle, if that is still here."""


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
    def __init__(self, file: IntakeFile, settings: Settings) -> None:
        self._file, self._settings = file, settings
        self.traces = {trace_id for (trace_id,) in file.run("SELECT trace_id FROM requests")}
        self.changed = set(self.traces)
        """The traces whose requests are worth another look."""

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

    def meant(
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
        """Drop those whose trace has not come within the timeout. Returns how many."""
        query = "SELECT trace_id, span_ids FROM requests WHERE abs(? - at) > ?"
        old = map(TurnRequest._make, self._file.run(query, now, self._settings.trace_timeout_seconds))
        expired = [one for one in old if one.trace_id not in still_open and one.trace_id not in self.changed]
        self.finish(expired)
        return len(expired)


def _may_be_corrected(turn: SettledTurn) -> bool:
    return turn.disposition.outcome not in VALID and bool(turn.reading or not turn.agent_span_id)


def _key(span_id: bytes) -> bytes:
    return span_id if len(span_id) == KEY_BYTES else bytes(KEY_BYTES)

"""Requests to judge a turn, and the turns that are held for them."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from otel_eval_forwarder.intake.decisions import History, SettledTurn
from otel_eval_forwarder.intake.feedback import TurnRequest
from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.open_traces import OpenTraces
from otel_eval_forwarder.intake.pools import Owner
from otel_eval_forwarder.model.outcomes import VALID
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.otlp.bundles import keys_in, pack, unpack
from otel_eval_forwarder.settings import Settings

_REQUEST = ", ".join(TurnRequest._fields)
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


class RequestedTurn(NamedTuple):
    turn: SettledTurn
    content: bytes | None
    """The turn's packed bundle, if that is still here."""


class PendingRequests:
    """The requests and the feedback that the ledger does not have yet."""

    def __init__(self, file: IntakeFile, settings: Settings) -> None:
        self._file, self._settings = file, settings
        self.traces = {trace_id for (trace_id,) in file.run("SELECT trace_id FROM requests")}
        self.changed = set(self.traces)
        """The traces whose requests may have become answerable."""
        self.overdue: list[TurnRequest] = []
        """Thumbs-down whose turn never came. They stay until they are finished."""

    def add(self, requests: Iterable[TurnRequest], now: float) -> int:
        """Returns how many were dropped, because too many wait."""
        dropped = 0
        for request in requests:
            if request.trace_id in self.traces or len(self.traces) < self._settings.max_open_traces:
                self._file.run(
                    f"REPLACE INTO requests ({_REQUEST}, at) VALUES (?, ?, ?, ?, ?, ?)", *request, now
                )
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
        for request in self._where("trace_id = ?", trace_id):
            span_ids = request.span_ids
            turns = [owners[span_id] for span_id in keys_in(span_ids) if span_id in owners][:1]
            if not turns and trace_id not in still_open.waiting:
                turns = history.turns if span_ids == ALL_TURNS else history.turns[-1:]
            if turns and not (trace_id in still_open and any(map(_may_be_corrected, turns))):
                yield request, turns

    def finish(self, requests: Iterable[TurnRequest]) -> None:
        for request in requests:
            self._file.run(f"DELETE FROM requests WHERE ({_REQUEST}) IS (?, ?, ?, ?, ?)", *request)
            if not self._file.one("SELECT 1 FROM requests WHERE trace_id = ?", request.trace_id):
                self.traces.discard(request.trace_id)

    def expire(self, now: float, still_open: OpenTraces) -> int:
        """Give up the requests whose trace has not come within the timeout. Returns how many went untold."""
        old = self._where("abs(? - at) > ?", now, self._settings.trace_timeout_seconds)
        expired = [one for one in old if one.trace_id not in still_open and one.trace_id not in self.changed]
        self.overdue = [one for one in expired if one.judge and one.expected]
        self.finish(set(expired) - set(self.overdue))
        return sum(one.judge and one.thumbs_down is None for one in expired)

    def _where(self, condition: str, *values: object) -> list[TurnRequest]:
        query = f"SELECT {_REQUEST} FROM requests WHERE {condition} ORDER BY rowid"
        return [TurnRequest._make(row) for row in self._file.run(query, *values)]


def _may_be_corrected(turn: SettledTurn) -> bool:
    return turn.disposition.outcome not in VALID and bool(turn.provisional_digest or not turn.agent_span_id)

"""The spans of settled turns that are kept for a while, whether or not they are candidates."""

import math
from collections.abc import Iterable, Iterator

from otel_eval_forwarder.intake.candidates import Owner
from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.windows import DAY_SECONDS
from otel_eval_forwarder.otlp.bundles import pack, unpack
from otel_eval_forwarder.settings import Settings

_UNREQUESTED = "crashed = 0 AND trace_id NOT IN (SELECT trace_id FROM requests)"


class HeldTurns:
    """Valid turns, for HOLD_SECONDS, and for as long as a request for their trace is pending.

    Also crashed turns for a day, so that their pages can show the request and the error.
    """

    def __init__(self, file: IntakeFile, settings: Settings) -> None:
        self._file, self._settings = file, settings
        self.size = file.content_bytes("held")

    def add(self, turns: Iterable[tuple[Owner, bytes]], now: float, *, crashed: bool = False) -> None:
        """Takes each with its bundle."""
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

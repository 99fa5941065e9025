"""One line for each settled turn. It explains the turn, and shows a resent or late span for what it is."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec

from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.pools import Disposition
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.otlp.bundles import keys_in

_REMEMBERED_TURNS = 5_000  # Of one trace. All are read whenever more of it arrives.
_LINE_BYTES = 256  # A line with more span IDs than this counts as several, against MAX_DECISIONS.
_JOINED = "FROM decisions d JOIN dispositions p ON disposition = p.id"
_SELECT = f"""SELECT turn_id, coalesce(later_turn_of, turn_id), agent_span_id, span_ids, dropped, parent_id,
    reading, at, version, agent, outcome, reason, hint {_JOINED}"""


class SettledTurn(msgspec.Struct, gc=False):
    turn_id: bytes
    trace_id: bytes
    agent_span_id: bytes | None
    """Empty for a trace without a turn. None if it is from format 1, which kept no span IDs."""
    span_ids: bytes
    """Those of its agent spans and all below them, joined."""
    dropped: bytes
    """The keys of the trace's items that were deleted along with this decision, joined."""
    parent_id: bytes
    """That of the nearest span above it that had not arrived."""
    reading: int
    """While its spans are kept to be read again: a digest of how they were read. Otherwise 0."""
    at: int = 0
    version: str = ""
    disposition: Disposition = Disposition("", Outcome.ELIGIBLE, "", "")


class History:
    """What has been decided about one trace."""

    def __init__(self, turns: list[SettledTurn]) -> None:
        self.turns = turns
        """The one that goes by the trace's ID comes first."""

    @cached_property
    def gone(self) -> set[bytes]:
        """The keys of the items that have settled for good."""
        return {key for turn in self.turns for key in keys_in(turn.dropped)}

    @property
    def first(self) -> bytes:
        """As `read_turns` takes it."""
        turn = self.turns[0]
        if turn.agent_span_id is None:
            return b"" if turn.disposition.outcome is Outcome.NO_AGENT_SPAN else b"?"
        return turn.agent_span_id


class Decisions:
    def __init__(self, file: IntakeFile) -> None:
        self._file = file

    def among(self, trace_ids: Iterable[bytes]) -> set[bytes]:
        """Those that have a decision."""
        return {
            t for (t,) in self._file.among("SELECT turn_id FROM decisions WHERE turn_id IN ({})", trace_ids)
        }

    def histories(self, trace_ids: Iterable[bytes]) -> dict[bytes, History]:
        later = f"{_SELECT} WHERE later_turn_of = ? ORDER BY d.id DESC LIMIT {_REMEMBERED_TURNS}"
        return {
            row[0]: History([*map(_settled, [row, *reversed(self._file.run(later, row[0]).fetchall())])])
            for row in self._file.among(f"{_SELECT} WHERE turn_id IN ({{}})", trace_ids)
        }

    def add(self, turns: Iterable[SettledTurn], originals: Mapping[bytes, bytes]) -> None:
        """`originals` has the turn that each duplicate repeats."""
        place, rows = self._file.one("SELECT max(id) FROM decisions") or 0, []
        numbers: dict[tuple[Disposition, str], int] = {}
        for t in turns:
            key = t.disposition, t.version
            number = numbers.get(key) or numbers.setdefault(key, self.number(*key))
            place += 1 + (len(t.span_ids) + len(t.dropped)) // _LINE_BYTES
            ids = t.turn_id, t.trace_id, t.agent_span_id or b"", t.span_ids, t.dropped, t.parent_id
            rows.append(
                (place, number, t.at, t.reading, *map(bytearray, (*ids, originals.get(t.turn_id, b""))))
            )
        # `sqlite3` binds bytearrays several times faster than bytes or None.
        values = "?1, ?5, ?2, ?3, nullif(?6, ?5), ?7, ?8, ?9, ?10, ?4, nullif(?11, x'')"
        self._file.run_each(f"REPLACE INTO decisions VALUES ({values})", rows)

    def renew(self, turn: SettledTurn) -> None:
        """Only what is known of its spans has changed."""
        change = (
            "UPDATE decisions SET span_ids = ?, dropped = ?, parent_id = ?, reading = ? WHERE turn_id = ?"
        )
        self._file.run(change, turn.span_ids, turn.dropped, turn.parent_id, turn.reading, turn.turn_id)

    def place_of(self, turn_id: bytes) -> tuple[bytes, bytes]:
        """A later turn's trace and agent span. Any other ID is taken for a trace's, and has no span."""
        query = (
            "SELECT later_turn_of, agent_span_id FROM decisions WHERE turn_id = ? AND later_turn_of NOT NULL"
        )
        return self._file.run(query, turn_id).fetchone() or (turn_id, b"")

    def delete(self, turn_ids: Iterable[bytes]) -> None:
        self._file.among("DELETE FROM decisions WHERE turn_id IN ({})", turn_ids)

    def make_final(self, trace_ids: Sequence[bytes]) -> None:
        """Their spans are no longer kept."""
        change = "UPDATE decisions SET reading = 0, dropped = span_ids WHERE reading"
        for column in ("turn_id", "later_turn_of"):
            self._file.among(f"{change} AND {column} IN ({{}})", trace_ids)

    def traces_with(self, reason: str) -> set[bytes]:
        query = """SELECT coalesce(later_turn_of, turn_id) FROM decisions
            WHERE disposition IN (SELECT id FROM dispositions WHERE reason = ?)"""
        return {trace_id for (trace_id,) in self._file.run(query, reason)}

    def set_reason(self, turn_ids: Iterable[bytes], reason: str) -> None:
        query = f"SELECT d.id, agent, outcome, hint, version {_JOINED} WHERE turn_id IN ({{}})"
        rows = self._file.among(query, turn_ids)
        numbers = {
            (agent, outcome, hint, version): self.number(Disposition(agent, outcome, reason, hint), version)
            for agent, outcome, hint, version in {row[1:] for row in rows}
        }
        changes = [(numbers[row[1:]], row[0]) for row in rows]
        self._file.run_each("UPDATE decisions SET disposition = ? WHERE id = ?", changes)

    def forget(self, before: float, keep: int, most: int) -> int:
        """Delete up to `most` of the oldest, if they are too old or too many. A candidate's stays."""
        statement = """
            DELETE FROM decisions WHERE id IN (
                SELECT id FROM decisions WHERE turn_id NOT IN (SELECT turn_id FROM candidates)
                ORDER BY id LIMIT ?
            ) AND (at < ? OR id <= (SELECT max(id) FROM decisions) - ?)"""
        return self._file.run(statement, most, before, keep).rowcount

    def forget_unused_dispositions(self) -> None:
        used = "SELECT disposition FROM decisions UNION SELECT disposition FROM plain_traces"
        self._file.run(f"DELETE FROM dispositions WHERE id NOT IN ({used})")

    def number(self, disposition: Disposition, version: str) -> int:
        """Its row, which many decisions share."""
        values = disposition.agent, disposition.outcome, disposition.reason, disposition.hint, version
        self._file.run("INSERT OR IGNORE INTO dispositions VALUES (NULL, ?, ?, ?, ?, ?)", *values)
        query = "SELECT id FROM dispositions WHERE (agent, outcome, reason, hint, version) = (?, ?, ?, ?, ?)"
        return int(self._file.one(query, *values))


def _settled(row: Any) -> SettledTurn:
    *own, agent, outcome, reason, hint = row
    turn = SettledTurn(*own)
    turn.disposition = Disposition(agent, Outcome(outcome), reason, hint)
    return turn

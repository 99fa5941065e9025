"""One decision for each settled turn. It explains the turn, and tells resent and late spans from new ones."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import msgspec

from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.tallies import Disposition, Measures, by_label, figures_of, has_labels
from otel_eval_forwarder.model.labels import Figures, Label, Labels
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.otlp.bundles import keys_in

UNKNOWN_SPAN = b"?"
"""Stands for the agent span of a turn that is known to exist, where its span's ID is not known."""

_REMEMBERED_TURNS = 5_000  # All of a trace's remembered turns are read whenever more of it arrives.
_DECISION_BYTES = 256  # A decision with more bytes of span IDs counts as several against MAX_DECISIONS.
_DISPOSITION = "agent, outcome, reason, hint_code, hint_detail, labels"
_JOINED = "FROM decisions d JOIN dispositions p ON disposition = p.id"
_SELECT = f"""SELECT turn_id, coalesce(later_turn_of, turn_id), agent_span_id, span_ids, dropped, parent_id,
    provisional_digest, at, measures, {_DISPOSITION} {_JOINED}"""
_ADD = """REPLACE INTO decisions (id, turn_id, later_turn_of, disposition, at, agent_span_id, span_ids,
    dropped, parent_id, provisional_digest, original, measures) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"""


class SettledTurn(msgspec.Struct, gc=False):
    turn_id: bytes
    trace_id: bytes
    agent_span_id: bytes
    """Empty for a trace without a turn."""
    span_ids: bytes
    """The IDs of its agent spans and all below them, joined."""
    dropped: bytes = b""
    """The keys of the trace's items that were deleted along with this decision, joined."""
    parent_id: bytes = b""
    """The ID of the nearest span above it that had not arrived."""
    provisional_digest: int = 0
    """A digest of how the turn was read, while its spans are kept to be read again. 0 once it is final."""
    at: int = 0
    disposition: Disposition = Disposition("", Outcome.ELIGIBLE)
    labels: Labels = ()
    """The labels that it was counted under."""
    measures: Measures | None = None

    @property
    def figures(self) -> dict[Label, Figures]:
        """What the turn added to the counts by label."""
        if not has_labels(self.disposition):
            return {}
        return by_label([(self.labels, figures_of(self.disposition, self.measures))])


class History:
    """What has been decided about one trace."""

    def __init__(self, turns: list[SettledTurn]) -> None:
        self.turns = turns
        """The turn that goes by the trace's ID comes first."""

    @cached_property
    def gone(self) -> set[bytes]:
        """The keys of the items that have settled for good."""
        return {key for turn in self.turns for key in keys_in(turn.dropped)}


class Decisions:
    def __init__(self, file: IntakeFile) -> None:
        self._file = file

    def decided(self, trace_ids: Iterable[bytes]) -> set[bytes]:
        """The traces among these that have a decision."""
        rows = self._file.among("SELECT turn_id FROM decisions WHERE turn_id IN ({})", trace_ids)
        return {trace_id for (trace_id,) in rows}

    def histories(self, trace_ids: Iterable[bytes]) -> dict[bytes, History]:
        later = f"{_SELECT} WHERE later_turn_of = ? ORDER BY d.id DESC LIMIT {_REMEMBERED_TURNS}"
        return {
            row[0]: History([*map(_settled, [row, *reversed(self._file.run(later, row[0]).fetchall())])])
            for row in self._file.among(f"{_SELECT} WHERE turn_id IN ({{}})", trace_ids)
        }

    def add(self, turns: Iterable[SettledTurn], originals: Mapping[bytes, bytes]) -> None:
        """`originals` has the turn that each duplicate repeats."""
        place, rows = self._file.one("SELECT max(id) FROM decisions") or 0, []
        disposition_id = cache(self.disposition_id)
        for t in turns:
            place += 1 + (len(t.span_ids) + len(t.dropped)) // _DECISION_BYTES
            rows.append(
                (
                    *(place, t.turn_id, None if t.trace_id == t.turn_id else t.trace_id),
                    *(disposition_id(t.disposition, t.labels), t.at),
                    *(t.agent_span_id, t.span_ids, t.dropped, t.parent_id, t.provisional_digest),
                    *(originals.get(t.turn_id), t.measures and msgspec.msgpack.encode(t.measures)),
                )
            )
        self._file.run_each(_ADD, rows)

    def renew(self, turn: SettledTurn) -> None:
        """Record what is now known of a turn's spans. Its disposition stands."""
        self._file.run(
            "UPDATE decisions SET (span_ids, dropped, parent_id, provisional_digest) = (?, ?, ?, ?) "
            "WHERE turn_id = ?",
            *(turn.span_ids, turn.dropped, turn.parent_id, turn.provisional_digest, turn.turn_id),
        )

    def place_of(self, turn_id: bytes) -> tuple[bytes, bytes]:
        """A later turn's trace and agent span. Any other ID is taken for a trace's, and has no span."""
        query = (
            "SELECT later_turn_of, agent_span_id FROM decisions WHERE turn_id = ? AND later_turn_of NOT NULL"
        )
        return self._file.run(query, turn_id).fetchone() or (turn_id, b"")

    def delete(self, turn_ids: Iterable[bytes]) -> None:
        self._file.among("DELETE FROM decisions WHERE turn_id IN ({})", turn_ids)

    def make_final(self, trace_ids: Sequence[bytes]) -> None:
        """Record that these traces' spans are no longer kept."""
        change = "UPDATE decisions SET provisional_digest = 0, dropped = span_ids WHERE provisional_digest"
        for column in ("turn_id", "later_turn_of"):
            self._file.among(f"{change} AND {column} IN ({{}})", trace_ids)

    def traces_with(self, reason: str) -> set[bytes]:
        query = """SELECT coalesce(later_turn_of, turn_id) FROM decisions
            WHERE disposition IN (SELECT id FROM dispositions WHERE reason = ?)"""
        return {trace_id for (trace_id,) in self._file.run(query, reason)}

    def set_reason(self, turn_ids: Iterable[bytes], reason: str) -> None:
        disposition_id = cache(self.disposition_id)
        changes = [
            (disposition_id(msgspec.structs.replace(t.disposition, reason=reason), t.labels), t.turn_id)
            for t in map(_settled, self._file.among(f"{_SELECT} WHERE turn_id IN ({{}})", turn_ids))
        ]
        self._file.run_each("UPDATE decisions SET disposition = ? WHERE turn_id = ?", changes)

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

    def disposition_id(self, disposition: Disposition, labels: Labels = ()) -> int:
        """The row that all decisions with this disposition and these labels share."""
        values = *msgspec.structs.astuple(disposition), msgspec.json.encode(labels).decode()
        query = f"SELECT id FROM dispositions WHERE ({_DISPOSITION}) = (?, ?, ?, ?, ?, ?)"
        insert = f"INSERT INTO dispositions ({_DISPOSITION}) VALUES (?, ?, ?, ?, ?, ?)"
        return int(self._file.one(query, *values) or self._file.insert(insert, *values))


def _settled(row: Any) -> SettledTurn:
    *own, measures, agent, outcome, reason, hint_code, hint_detail, labels = row
    turn = SettledTurn(*own)
    turn.disposition = Disposition(agent, Outcome(outcome), reason, hint_code, hint_detail)
    turn.labels = msgspec.json.decode(labels, type=Labels)
    turn.measures = measures and msgspec.msgpack.decode(measures, type=Measures)
    return turn

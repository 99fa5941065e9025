"""One line for each settled trace. It explains the trace, and shows a resent one for what it is."""

from collections.abc import Mapping, Sequence

from otel_eval_forwarder.intake.pooling import Disposition
from otel_eval_forwarder.intake.store.file import IntakeFile

PUBLISHED = "published"  # The reason of a trace whose fate is in the ledger.

_BY_TRACE = "FROM decisions d JOIN rulings r ON ruling = r.id WHERE trace_id IN ({})"


class Decisions:
    def __init__(self, file: IntakeFile) -> None:
        self._file = file

    def outcomes(self, trace_ids: Sequence[bytes]) -> dict[bytes, str]:
        """Of those that are already decided."""
        return dict(self._file.among(f"SELECT trace_id, outcome {_BY_TRACE}", trace_ids))

    def add(self, traces: Mapping[Disposition, Sequence[bytes]], now: float) -> None:
        for ruling, trace_ids in traces.items():
            number = self._ruling_id(ruling.agent, ruling.outcome, ruling.reason, ruling.hint)
            insert = f"INSERT INTO decisions SELECT NULL, column1, {number}, {int(now)} FROM (VALUES {{}})"
            self._file.among(insert, trace_ids, mark="(?)")

    def set_reason(self, trace_ids: Sequence[bytes], reason: str) -> None:
        rows = self._file.among(f"SELECT d.id, agent, outcome {_BY_TRACE}", trace_ids)
        ids = {key: self._ruling_id(*key, reason, "") for key in {row[1:] for row in rows}}
        changes = [(ids[row[1:]], row[0]) for row in rows]
        self._file.run_each("UPDATE decisions SET ruling = ? WHERE id = ?", changes)

    def forget(self, before: float, keep: int, most: int) -> int:
        """Delete up to `most` of the oldest, if they are too old or too many. A candidate's stays."""
        statement = """
            DELETE FROM decisions WHERE id IN (
                SELECT id FROM decisions WHERE trace_id NOT IN (SELECT trace_id FROM candidates)
                ORDER BY id LIMIT ?
            ) AND (at < ? OR id <= (SELECT max(id) FROM decisions) - ?)"""
        return self._file.run(statement, most, before, keep).rowcount

    def forget_unused_rulings(self) -> None:
        self._file.run("DELETE FROM rulings WHERE id NOT IN (SELECT DISTINCT ruling FROM decisions)")

    def _ruling_id(self, *ruling: str) -> int:
        self._file.run("INSERT OR IGNORE INTO rulings VALUES (NULL, ?, ?, ?, ?)", *ruling)
        query = "SELECT id FROM rulings WHERE (agent, outcome, reason, hint) = (?, ?, ?, ?)"
        return int(self._file.one(query, *ruling))

"""Traces on their way to Application Insights, with DELIVER=all."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from otel_eval_forwarder.intake.store.file import IntakeFile


class Queued(NamedTuple):
    row: int
    trace_id: bytes
    content: bytes


class Undelivered:
    def __init__(self, file: IntakeFile) -> None:
        self._file = file
        self.size = 0

    def recount(self) -> None:
        self.size = self._file.content_bytes("undelivered")

    def add(self, traces: Iterable[tuple[bytes, bytes]], most_bytes: int) -> set[bytes]:
        """Queue those that fit. Returns the IDs of the others."""
        fitting, dropped = [], set()
        for trace_id, content in traces:
            if self.size + len(content) <= most_bytes:
                fitting.append((trace_id, content))
                self.size += len(content)
            else:
                dropped.add(trace_id)
        self._file.run_each("INSERT INTO undelivered VALUES (NULL, ?, ?)", fitting)
        return dropped

    def oldest(self, most: int, most_bytes: int, after: int = 0) -> list[Queued]:
        query = "SELECT id, trace_id, content FROM undelivered WHERE id > ? ORDER BY id LIMIT ?"
        return [Queued(*row) for row in self._file.first(most_bytes, query, after, most)]

    def delete(self, rows: Sequence[int]) -> None:
        self.size -= self._file.delete("undelivered", "id", rows)

    def postpone(self, rows: Sequence[int]) -> None:
        copy = "INSERT INTO undelivered SELECT NULL, trace_id, content FROM undelivered WHERE id IN ({})"
        self._file.among(copy, rows)
        self._file.among("DELETE FROM undelivered WHERE id IN ({})", rows)

    def forget_undecided(self) -> None:
        """Delete those whose decisions have passed retention."""
        self._file.run("DELETE FROM undelivered WHERE trace_id NOT IN (SELECT trace_id FROM decisions)")
        self.recount()

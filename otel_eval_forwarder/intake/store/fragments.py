"""The spans of open traces: one row for what each export held of each trace."""

from collections.abc import Iterable, Iterator, Sequence

from otel_eval_forwarder.intake.assembly import Stored
from otel_eval_forwarder.intake.store.file import IntakeFile


class Fragments:
    def __init__(self, file: IntakeFile) -> None:
        self._file = file

    def __iter__(self) -> Iterator[Stored]:
        rows = self._file.run("SELECT id, trace_id, items, size, length(content), digest FROM fragments")
        for row, trace_id, items, size, packed_size, digest in rows:
            yield Stored(row, trace_id, items, size, packed_size, digest, may_have_agent=True)

    def add(self, fragments: Iterable[tuple[Stored, bytes]]) -> None:
        self._file.run_each(
            "INSERT INTO fragments VALUES (?, ?, ?, ?, ?, ?)",
            [(f.row, f.trace_id, f.items, f.size, f.digest, content) for f, content in fragments],
        )

    def last_row(self) -> int:
        return int(self._file.one("SELECT coalesce(max(id), 0) FROM fragments"))

    def contents(self, rows: Sequence[int]) -> dict[int, bytes]:
        return dict(self._file.among("SELECT id, content FROM fragments WHERE id IN ({})", rows))

    def delete(self, rows: Sequence[int]) -> None:
        self._file.among("DELETE FROM fragments WHERE id IN ({})", rows)

    def probe(self) -> None:
        """Write as much as a small export would, and take it back."""
        self._file.run("INSERT INTO fragments VALUES (0, x'', 0, 0, 0, zeroblob(65536))")
        self.delete([0])

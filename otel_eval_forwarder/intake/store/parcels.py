"""Exports that are stored in one piece, each with the IDs of the open traces for which it is kept."""

from collections.abc import Iterator, Sequence

from otel_eval_forwarder.intake.parcels import Parcel
from otel_eval_forwarder.intake.store.file import IntakeFile

_ID_BYTES = 16


class StoredParcels:
    def __init__(self, file: IntakeFile) -> None:
        self._file = file

    def load(self, now: float) -> Iterator[Parcel]:
        for row, ids, size in self._file.run(
            "SELECT id, trace_ids, length(content) FROM parcels ORDER BY id"
        ):
            yield Parcel(row, now, size, [ids[at : at + _ID_BYTES] for at in range(0, len(ids), _ID_BYTES)])

    def add(self, trace_ids: Sequence[bytes], content: bytes) -> int:
        """Returns its row."""
        return (
            self._file.run("INSERT INTO parcels VALUES (NULL, ?, ?)", b"".join(trace_ids), content).lastrowid
            or 0
        )

    def content(self, row: int) -> bytes:
        return bytes(self._file.one("SELECT content FROM parcels WHERE id = ?", row))

    def delete(self, row: int) -> None:
        self._file.run("DELETE FROM parcels WHERE id = ?", row)

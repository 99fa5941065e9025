"""The round that is being gathered: its window, its counts, and what the sampler has learned."""

from collections.abc import Mapping, Sequence

from otel_eval_forwarder.intake.store.file import IntakeFile
from otel_eval_forwarder.intake.windows import Window
from otel_eval_forwarder.records.v1.shortlist_pb2 import Tally

_WINDOWS_KEPT = 10_000  # How far a clock can step back and still find its window closed.


class CurrentRound:
    def __init__(self, file: IntakeFile) -> None:
        self._file = file

    def window(self) -> Window | None:
        row = self._file.run('SELECT start, "end" FROM windows ORDER BY rowid DESC LIMIT 1').fetchone()
        return Window(*row) if row else None

    def was_opened(self, window: Window) -> bool:
        return bool(self._file.one('SELECT count(*) FROM windows WHERE start = ? AND "end" = ?', *window))

    def open(self, window: Window) -> None:
        row = self._file.run("INSERT INTO windows VALUES (?, ?)", *window).lastrowid or 0
        self._file.run("DELETE FROM windows WHERE rowid <= ?", row - _WINDOWS_KEPT)

    def agents(self) -> list[str]:
        return [agent for (agent,) in self._file.run("SELECT DISTINCT agent FROM tallies")]

    def add_tallies(self, tallies: Mapping[str, Sequence[Tally]]) -> None:
        self._file.run_each(
            """INSERT INTO tallies VALUES (?, ?, ?, ?, ?) ON CONFLICT (agent, outcome) DO UPDATE
               SET traces = traces + excluded.traces, example = excluded.example, hint = excluded.hint""",
            [(a, t.outcome, t.traces, t.example, t.hint) for a, some in tallies.items() for t in some],
        )

    def take_tallies(self, agent: str) -> list[Tally]:
        rows = self._file.run("SELECT outcome, traces, example, hint FROM tallies WHERE agent = ?", agent)
        tallies = [Tally(outcome=o, traces=n, example=e, hint=h) for o, n, e, h in rows]
        self._file.run("DELETE FROM tallies WHERE agent = ?", agent)
        return tallies

    def learned(self) -> dict[str, bytes]:
        return dict(self._file.run("SELECT agent, record FROM learned ORDER BY at"))

    def save_learned(self, agent: str, record: bytes, now: float) -> None:
        self._file.run("INSERT OR REPLACE INTO learned VALUES (?, ?, ?)", agent, now, record)

    def delete_learned(self, agents: Sequence[str]) -> None:
        self._file.among("DELETE FROM learned WHERE agent IN ({})", agents)

    def forget_learned(self, before: float, keep: int) -> None:
        recent = "SELECT agent FROM learned ORDER BY at DESC LIMIT ?"
        self._file.run(f"DELETE FROM learned WHERE at < ? OR agent NOT IN ({recent})", before, keep)

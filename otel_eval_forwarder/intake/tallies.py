"""Counts of turns, by outcome and by label."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.pools import UNPOOLED, Disposition
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.windows import Window
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist, Tally


def tally(ruled: Mapping[Disposition, Sequence[bytes]]) -> dict[str, list[Tally]]:
    """The tallies of each agent."""
    by_agent: defaultdict[str, list[Tally]] = defaultdict(list)
    for ruling, trace_ids in ruled.items():
        by_agent[ruling.agent].append(
            Tally(outcome=ruling.outcome, traces=len(trace_ids), example=trace_ids[-1], hint=ruling.hint)
        )
    return {agent: combine(tallies) for agent, tallies in by_agent.items()}


def combine(tallies: Iterable[Tally]) -> list[Tally]:
    """One tally for each outcome, hint and version."""
    combined: dict[tuple[str, str, str], Tally] = {}
    for one in tallies:
        total = combined.setdefault(
            (one.outcome, one.hint, one.version),
            Tally(outcome=one.outcome, hint=one.hint, version=one.version),
        )
        total.traces += one.traces
        total.example = one.example or total.example
    return list(combined.values())


def count(tallies: Iterable[Tally], outcomes: Container[str]) -> int:
    return sum(one.traces for one in tallies if one.outcome in outcomes)


# The open window, and the counts of turns that have not yet gone into a shortlist.

_WINDOWS_KEPT = 10_000  # How far a clock can step back and still find its window closed.
_VERSIONS = 32  # Of one agent, between two shortlists. Further ones count as having none.
_KEY = "window_start, window_end, agent, outcome, hint, version, sign"
_COUNTED = f"({_KEY}) = (?, ?, ?, ?, ?, ?, 1)"
_ADD = f"""INSERT INTO tallies VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT ({_KEY}) DO UPDATE SET turns = turns + excluded.turns, example = excluded.example"""


class OpenTallies:
    def __init__(self, file: IntakeFile, window_seconds: int) -> None:
        self._file, self._seconds = file, window_seconds
        row = file.run('SELECT start, "end" FROM windows ORDER BY rowid DESC LIMIT 1').fetchone()
        self.window = Window(*row) if row else Window(0, 0)
        self._unreported: Counter[tuple[str, str]] = Counter()
        self._versions: defaultdict[str, set[str]] = defaultdict(set)

    def next_window(self, time: float) -> Window | None:
        """The clock's window, unless that has been open before: the clock may have stepped."""
        window = Window.at(time, self._seconds)
        return None if window == self.window or self._was_opened(window) else window

    def open(self, window: Window) -> None:
        row = self._file.insert("INSERT INTO windows VALUES (?, ?)", *window)
        self._file.run("DELETE FROM windows WHERE rowid <= ?", row - _WINDOWS_KEPT)
        self.window = window

    def pooled_agents(self) -> list[str]:
        query = "SELECT DISTINCT agent FROM tallies WHERE sign > 0 AND outcome NOT IN ({})"
        return [agent for (agent,) in self._file.among(query, UNPOOLED)]

    def version(self, agent: str, version: str) -> str:
        """The version under which to count a turn."""
        versions = self._versions[agent]
        if len(versions) < _VERSIONS:
            versions.add(version)
        return version if version in versions else ""

    def add(self, of: Disposition, version: str, turns: int, example: bytes) -> None:
        self._file.run(_ADD, *self.window, of.agent, of.outcome, of.hint, version, +1, turns, example)
        self._unreported[of.agent, of.outcome] += turns

    def take_back(self, of: Disposition, version: str, counted_at: float) -> None:
        window = Window.at(counted_at, self._seconds)
        key = *(window if self._was_opened(window) else self.window), of.agent, of.outcome, of.hint, version
        if self._file.run(f"UPDATE tallies SET turns = turns - 1 WHERE {_COUNTED}", *key).rowcount:
            self._file.run(f"DELETE FROM tallies WHERE {_COUNTED} AND NOT turns", *key)
        else:
            self._file.run(_ADD, *key, -1, 1, b"")
        self._unreported[of.agent, of.outcome] -= 1

    def take(self) -> list[Shortlist]:
        """All counts, in one shortlist for each window and agent."""
        found: dict[tuple[int, int, str], Shortlist] = {}
        rows = self._file.run("SELECT * FROM tallies").fetchall()
        for start, end, agent, outcome, hint, version, sign, turns, example in rows:
            blank = Shortlist(agent=agent, window_start=start, window_end=end)
            shortlist = found.setdefault((start, end, agent), blank)
            tally = Tally(outcome=outcome, hint=hint, version=version, traces=turns, example=example)
            (shortlist.tallies if sign > 0 else shortlist.corrections).append(tally)
        self._file.run("DELETE FROM tallies")
        self._versions.clear()
        return list(found.values())

    def report(self, metrics: Metrics) -> None:
        """Once the changes are committed. A counter cannot go down, so corrections have one of their own."""
        for labels, turns in self._unreported.items():
            if turns:
                (metrics.traces if turns > 0 else metrics.corrected_traces).labels(*labels).inc(abs(turns))
        self._unreported.clear()

    def _was_opened(self, window: Window) -> bool:
        return bool(self._file.one('SELECT 1 FROM windows WHERE start = ? AND "end" = ?', *window))

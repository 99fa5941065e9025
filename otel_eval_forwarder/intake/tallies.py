"""Counts of turns, by outcome and by label.

Every turn is in one tally. An agent's turn is also counted under each of its labels, with its figures.
Counts wait in `intake.db` until they go into a shortlist.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from operator import attrgetter

import msgspec

from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.labels import EVERY_TURN, MAX_VALUES, OTHER_VALUES, Figures, Label, Labels
from otel_eval_forwarder.model.outcomes import VALID, Hint, Outcome
from otel_eval_forwarder.model.windows import Window
from otel_eval_forwarder.records.v1.shortlist_pb2 import LabelCount, Shortlist, Tally
from otel_eval_forwarder.turns.hints import hint_text
from otel_eval_forwarder.turns.summary import Summary

SHORTLIST_FORMAT = 3
UNPOOLED = frozenset({Outcome.NO_AGENT_SPAN, Outcome.FILTERED})
"""Agent keys with these outcomes have places of their own, so that they take no agent's."""
ANSWER_UNKNOWN = UNPOOLED | {Outcome.NO_CONTENT, Outcome.BROKEN_SESSION}
"""The outcomes that leave open whether an agent answered."""

_WINDOWS_KEPT = 10_000  # How far a clock can step back and still find its window closed.
_TALLY = "window_start, window_end, agent, outcome, hint_code, hint_detail, sign"
_ADD_TALLY = f"""INSERT INTO tallies ({_TALLY}, turns, example) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT ({_TALLY}) DO UPDATE SET turns = turns + excluded.turns, example = excluded.example"""
_LABEL = ("window_start", "window_end", "agent", "sign", "name", "value")
_LABEL_COLUMNS = ", ".join(_LABEL + Figures._fields)
_ADD_LABEL = f"""INSERT INTO label_counts ({_LABEL_COLUMNS})
    VALUES ({", ".join("?" for _ in _LABEL + Figures._fields)}) ON CONFLICT ({", ".join(_LABEL)})
    DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in Figures._fields)}"""

_figures_in = attrgetter(*Figures._fields)


class Disposition(msgspec.Struct, frozen=True, gc=False):
    """What became of a turn in the intake. Many turns share one."""

    agent: str
    outcome: Outcome
    reason: str = ""
    """The `Reason` of a valid turn."""
    hint_code: str = Hint.NONE
    hint_detail: str = ""

    @property
    def hint(self) -> str:
        return hint_text(self.outcome, self.hint_code, self.hint_detail)


class Measures(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One turn's own numbers. Its decision keeps them, so that its count can be taken back."""

    tool_error: bool
    cut_off: bool
    seconds: float
    tokens: int
    weight: float

    @classmethod
    def of(cls, turn: Summary) -> "Measures":
        tokens = turn.input_tokens + turn.output_tokens
        return cls(turn.tool_error, turn.cut_off, turn.latency, tokens, turn.weight)


def figures_of(disposition: Disposition, measures: Measures | None) -> Figures:
    """One turn's part in the figures of its labels."""
    if disposition.outcome in ANSWER_UNKNOWN:
        return Figures(unread=1)
    valid, unanswered = int(disposition.outcome in VALID), int(disposition.outcome is Outcome.NO_RESPONSE)
    if measures is None:
        return Figures(1, valid, unanswered, weight=1, valid_weight=valid)
    return Figures(
        turns=1,
        valid=valid,
        unanswered=unanswered,
        weight=measures.weight,
        valid_weight=measures.weight * valid,
        with_figures=1,
        tool_errors=int(measures.tool_error),
        cut_off=int(measures.cut_off),
        seconds=measures.seconds,
        seconds_squared=measures.seconds**2,
        with_tokens=int(measures.tokens > 0),
        tokens=float(measures.tokens),
        tokens_squared=float(measures.tokens) ** 2,
    )


def has_labels(disposition: Disposition) -> bool:
    """Whether such a turn is counted by label. A paused one is not, since its resumed turn will be."""
    return disposition.outcome not in UNPOOLED and disposition.hint_code != Hint.PAUSED


def by_label(turns: Iterable[tuple[Labels, Figures]]) -> dict[Label, Figures]:
    parts: defaultdict[Label, list[Figures]] = defaultdict(list)
    for labels, figures in turns:
        for label in (EVERY_TURN, *labels):
            parts[label].append(figures)
    return {label: Figures.total(some) for label, some in parts.items()}


def as_records(figures: Mapping[Label, Figures]) -> list[LabelCount]:
    return [LabelCount(name=name, value=value, **one._asdict()) for (name, value), one in figures.items()]


def figures_in(counted: LabelCount) -> Figures:
    return Figures(*_figures_in(counted))


def count_turns(turns: Iterable[tuple[Disposition, Summary]]) -> tuple[list[Tally], list[LabelCount]]:
    """The counts of one agent's turns that are all at hand."""
    tallies, labelled = [], []
    for disposition, turn in turns:
        hint = {"hint_code": disposition.hint_code, "hint_detail": disposition.hint_detail}
        tallies.append(Tally(outcome=disposition.outcome, traces=1, example=turn.trace_id, **hint))
        if has_labels(disposition):
            labelled.append((turn.labels, figures_of(disposition, Measures.of(turn))))
    return combine(tallies), as_records(by_label(labelled))


def combine(tallies: Iterable[Tally]) -> list[Tally]:
    """One tally for each outcome and hint."""
    combined: dict[tuple[str, str, str], Tally] = {}
    for one in tallies:
        blank = Tally(outcome=one.outcome, hint_code=one.hint_code, hint_detail=one.hint_detail)
        total = combined.setdefault((one.outcome, one.hint_code, one.hint_detail), blank)
        total.traces += one.traces
        total.example = one.example or total.example
    return list(combined.values())


def scaled(
    tallies: Iterable[Tally], labels: Iterable[LabelCount], factor: int
) -> tuple[list[Tally], list[LabelCount]]:
    """The counts of the subjects of which one in `factor` was drawn and counted."""
    more = [{(one.name, one.value): Figures._make(n * factor for n in figures_in(one))} for one in labels]
    totals = combine(tallies)
    for tally in totals:
        tally.traces *= factor
    return totals, [record for one in more for record in as_records(one)]


def count(tallies: Iterable[Tally], outcomes: Container[str]) -> int:
    return sum(one.traces for one in tallies if one.outcome in outcomes)


class OpenTallies:
    """The open window, and the counts that have not yet gone into a shortlist.

    A row with the sign -1 takes back what an earlier shortlist counted.
    """

    def __init__(self, file: IntakeFile, window_seconds: int) -> None:
        self._file, self._seconds = file, window_seconds
        row = file.run('SELECT start, "end" FROM windows ORDER BY rowid DESC LIMIT 1').fetchone()
        self.window = Window(*row) if row else Window(0, 0)
        self._unreported: Counter[tuple[str, str]] = Counter()
        self._values: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        """The values that are counted apart, by agent and label name."""
        for agent, name, value in file.run("SELECT agent, name, value FROM label_counts"):
            self._values[agent, name].add(value)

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

    def bounded(self, agent: str, labels: Labels) -> Labels:
        """The labels to count a turn under. Each name's first values since the last shortlist stay apart."""
        kept: dict[Label, None] = {}
        for name, value in labels:
            values = self._values[agent, name]
            if len(values) < MAX_VALUES:
                values.add(value)
            kept[name, value if value in values else OTHER_VALUES] = None
        return tuple(kept)

    def add(self, of: Disposition, turns: int, example: bytes, figures: Mapping[Label, Figures]) -> None:
        self._file.run(_ADD_TALLY, *self.window, *_tally_key(of), +1, turns, example)
        self._add_labels(self.window, of.agent, +1, figures)
        self._unreported[of.agent, of.outcome] += turns

    def take_back(self, of: Disposition, counted_at: float, figures: Mapping[Label, Figures]) -> None:
        """Uncount one turn: in its own rows if they are still here, or else with a correction."""
        window = Window.at(counted_at, self._seconds)
        window = window if self._was_opened(window) else self.window
        key, counted = (*window, *_tally_key(of)), f"({_TALLY}) = (?, ?, ?, ?, ?, ?, 1)"
        if self._file.run(f"UPDATE tallies SET turns = turns - 1 WHERE {counted}", *key).rowcount:
            self._file.run(f"DELETE FROM tallies WHERE {counted} AND NOT turns", *key)
            self._add_labels(window, of.agent, +1, {k: [-n for n in one] for k, one in figures.items()})
        else:
            self._file.run(_ADD_TALLY, *key, -1, 1, b"")
            self._add_labels(window, of.agent, -1, figures)
        self._unreported[of.agent, of.outcome] -= 1

    def take(self) -> list[Shortlist]:
        """Remove all counts, and return them in one shortlist for each window and agent."""
        found: dict[tuple[int, int, str], Shortlist] = {}

        def shortlist(start: int, end: int, agent: str) -> Shortlist:
            blank = Shortlist(agent=agent, window_start=start, window_end=end, format=SHORTLIST_FORMAT)
            return found.setdefault((start, end, agent), blank)

        for start, end, agent, outcome, code, detail, sign, turns, example in self._file.run(
            f"SELECT {_TALLY}, turns, example FROM tallies"
        ):
            own = shortlist(start, end, agent)
            (own.tallies if sign > 0 else own.corrections).add(
                outcome=outcome, hint_code=code, hint_detail=detail, traces=turns, example=example
            )
        for start, end, agent, sign, name, value, *sums in self._file.run(
            f"SELECT {_LABEL_COLUMNS} FROM label_counts WHERE turns OR unread"
        ):
            own = shortlist(start, end, agent)
            (own.labels if sign > 0 else own.label_corrections).extend(
                as_records({(name, value): Figures(*sums)})
            )
        self._file.run("DELETE FROM tallies")
        self._file.run("DELETE FROM label_counts")
        self._values.clear()
        return list(found.values())

    def report(self, metrics: Metrics) -> None:
        """Call it after the commit. A counter cannot go down, so corrections have one of their own."""
        for labels, turns in self._unreported.items():
            if turns:
                (metrics.traces if turns > 0 else metrics.corrected_traces).labels(*labels).inc(abs(turns))
        self._unreported.clear()

    def _add_labels(
        self, window: Window, agent: str, sign: int, figures: Mapping[Label, Iterable[float]]
    ) -> None:
        rows = [(*window, agent, sign, *label, *sums) for label, sums in figures.items()]
        self._file.run_each(_ADD_LABEL, rows)

    def _was_opened(self, window: Window) -> bool:
        return bool(self._file.one('SELECT 1 FROM windows WHERE start = ? AND "end" = ?', *window))


def _tally_key(of: Disposition) -> tuple[str, str, str, str]:
    return of.agent, of.outcome, of.hint_code, of.hint_detail

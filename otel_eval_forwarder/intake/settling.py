"""Reads an open trace, and works out what that changes about its turns. It does no I/O.

A finished turn settles for good, and its spans go. At the timeout the others settle too, but their spans
stay: if more arrives they are read again, and a new reading replaces the old one.
"""

import logging
from collections.abc import Sequence
from enum import IntEnum

import msgspec
from xxhash import xxh3_64_intdigest

from otel_eval_forwarder.errors import describe
from otel_eval_forwarder.intake.decisions import UNKNOWN_SPAN, History, SettledTurn
from otel_eval_forwarder.intake.open_traces import OpenTrace
from otel_eval_forwarder.model.outcomes import VALID, Hint, Outcome
from otel_eval_forwarder.otlp.bundles import KEY_BYTES, batches_in, encode, keys_in, without
from otel_eval_forwarder.turns.agents import UNKNOWN
from otel_eval_forwarder.turns.dialects import may_matter
from otel_eval_forwarder.turns.reader import TraceTurn, read_turns, remainder
from otel_eval_forwarder.turns.summary import Rules, Summary, own_trace_id

log = logging.getLogger(__name__)

_CLOCK_SKEW = 60  # The seconds by which an application's clock may be ahead.


class Urgency(IntEnum):
    """How much of a trace settles now. Each includes those before it."""

    FINISHED_TURNS = 1
    ALL_TURNS = 2
    TIMED_OUT = 3
    """A trace without a turn is counted too."""
    FOR_GOOD = 4
    """No span stays."""


class ReadTurn(msgspec.Struct, gc=False):
    summary: Summary
    bundle: bytes
    decision: SettledTurn
    replaces: Sequence[SettledTurn] = ()
    """The earlier decisions that it corrects."""


class TraceReading(msgspec.Struct, gc=False):
    """What one reading of an open trace found."""

    new: list[ReadTurn]
    rest: bytes
    """The bundle of the spans that stay."""
    confirmed: Sequence[ReadTurn] = ()
    """Turns that read as they did before."""
    late: Sequence[bytes] = ()
    """The bundles of late parts of turns that had settled for good."""

    @property
    def settled(self) -> list[bytes]:
        """The bundles of all that this reading has dealt with."""
        return [*(read.bundle for read in (*self.new, *self.confirmed)), *self.late]


def read_open_trace(
    trace: OpenTrace, bundle: bytes, history: History | None, rules: Rules, urgency: Urgency, *, crowded: bool
) -> TraceReading:
    """In a crowded trace, only the last turn may go on waiting."""
    try:
        return _read_trace(trace, bundle, history, rules, urgency, crowded)
    except Exception as error:  # noqa: BLE001 (or this trace would hold up its batch for ever)
        log.error("Trace %s could not be read. %s", trace.trace_id.hex(), describe(error))
        return _unread(trace, bundle, history, Outcome.BROKEN_SESSION, Hint.READER_FAILED)


def set_aside(trace: OpenTrace, history: History | None) -> TraceReading:
    """Count a trace without reading it, and keep none of its spans."""
    log.error("Trace %s is set aside: the sidecar died twice while reading it.", trace.trace_id.hex())
    return _unread(trace, b"", history, Outcome.SET_ASIDE, Hint.NONE)


def _unread(
    trace: OpenTrace, bundle: bytes, history: History | None, outcome: Outcome, hint: Hint
) -> TraceReading:
    """A trace that already has turns gets one more, so that its loss is counted."""
    trace_id = trace.trace_id
    turn_id = own_trace_id(trace_id, trace.keys[:KEY_BYTES]) if history else trace_id
    summary = Summary(turn_id=turn_id, trace_id=trace_id, agent=UNKNOWN, outcome=outcome, hint_code=hint)
    decision = SettledTurn(turn_id, trace_id, b"", b"", dropped=trace.keys)
    return TraceReading([ReadTurn(summary, bundle, decision)], b"")


def as_one_of_many(trace_id: bytes, bundle: bytes, rules: Rules) -> TraceTurn:
    """The stored first turn of a trace, now that it has turned out to hold others."""
    return read_turns(trace_id, bundle, rules, first=UNKNOWN_SPAN)[0]


def _read_trace(
    trace: OpenTrace, bundle: bytes, history: History | None, rules: Rules, urgency: Urgency, crowded: bool
) -> TraceReading:
    turns = (
        _read_with_history(trace.trace_id, bundle, history, rules)
        if history
        else read_turns(trace.trace_id, bundle, rules)
    )
    if not turns[0].summary.agent_span_id:
        return _read_turnless(trace, bundle, turns[0], history, urgency)
    final = len(turns)
    if urgency < (Urgency.ALL_TURNS if trace.overflowed else Urgency.FOR_GOOD):
        while final and not turns[final - 1].finished and not (crowded and final < len(turns)):
            final -= 1
    due = turns if urgency >= Urgency.ALL_TURNS else turns[:final]
    reads = [_read_turn(turn, final=place < final) for place, turn in enumerate(due)]
    rest = b"" if urgency is Urgency.FOR_GOOD else remainder(bundle, turns[:final])
    if rest and final == len(turns):
        rest = _spans_of_next_turn(trace.trace_id, rest, reads)
    found = _compare_with_history(reads, history, rest) if history else TraceReading(reads, rest)
    if final and (
        settled := [read for read in (*found.new, *found.confirmed) if not read.decision.provisional_digest]
    ):
        staying = _keys(rest) if rest else None
        dropped = b"".join(k for k in keys_in(trace.keys) if k not in staying) if staying else trace.keys
        settled[-1].decision.dropped = dropped
    return found


def _read_with_history(trace_id: bytes, bundle: bytes, history: History, rules: Rules) -> list[TraceTurn]:
    turns = read_turns(trace_id, bundle, rules, history.turns[0].agent_span_id, history.gone)
    parent_id = history.turns[0].parent_id
    for turn in turns if parent_id else ():
        if turn.summary.turn_id != trace_id and parent_id in turn.span_ids:  # It takes the first's place.
            return read_turns(trace_id, bundle, rules, turn.summary.agent_span_id, history.gone)
    return turns


def _read_turnless(
    trace: OpenTrace, bundle: bytes, only: TraceTurn, history: History | None, urgency: Urgency
) -> TraceReading:
    """Even with its root here, an agent's span may yet come, as from a job that the request began."""
    rest = b"" if only.finished or urgency is Urgency.FOR_GOOD else bundle
    if history:
        return TraceReading([], rest, late=() if rest else [bundle])
    if urgency < Urgency.TIMED_OUT:
        return TraceReading([], bundle)
    read = _read_turn(only, final=True)
    read.decision.dropped = b"" if rest else trace.keys
    return TraceReading([read], rest)


def _read_turn(turn: TraceTurn, *, final: bool) -> ReadTurn:
    summary = turn.summary
    decision = SettledTurn(
        turn_id=summary.turn_id,
        trace_id=summary.trace_id,
        agent_span_id=summary.agent_span_id,
        span_ids=b"".join(turn.span_ids),
        parent_id=turn.missing_parent,
        provisional_digest=0 if final else _digest(summary),
    )
    return ReadTurn(summary, turn.bundle(), decision)


def _keys(bundle: bytes) -> set[bytes]:
    return {key for batch in batches_in(bundle) for key in batch.keys}


def _digest(turn: Summary) -> int:
    """A digest of how a turn was read. It is never 0, and fits SQLite's signed integers."""
    read = turn.agent, turn.outcome, turn.hint_code, turn.hint_detail, turn.agent_span_id, turn.ended_at
    return xxh3_64_intdigest(repr(read).encode()) >> 1 | 1


def _spans_of_next_turn(trace_id: bytes, rest: bytes, reads: Sequence[ReadTurn]) -> bytes:
    """The spans to keep once every turn has settled. Those turns' ancestors alone might pass for a turn."""
    taken = {key for read in reads for key in _keys(read.bundle)}
    batches = without(batches_in(rest), {trace_id: taken})
    return encode(batches) if any(may_matter(item) for batch in batches for item in batch.items) else b""


def _compare_with_history(reads: Sequence[ReadTurn], history: History, rest: bytes) -> TraceReading:
    new, confirmed, late = [], [], []
    earlier = _EarlierDecisions(history)
    for read in reads:
        read.replaces = replaced = earlier.take_replaced_by(read)
        if (
            len(replaced) == 1
            and replaced[0].turn_id == read.decision.turn_id
            and replaced[0].provisional_digest == _digest(read.summary)
        ):
            confirmed.append(read)
        elif earlier.is_late(read):
            late.append(read.bundle)
        else:
            new.append(read)
    return TraceReading(new, rest, confirmed, late)


class _EarlierDecisions:
    """A trace's earlier decisions, by the spans that tie a new reading to them."""

    def __init__(self, history: History) -> None:
        self._first = history.turns[0]
        self._by_id = {turn.turn_id: turn for turn in history.turns}
        self._settled_spans = {
            k for t in history.turns if not t.provisional_digest for k in keys_in(t.span_ids)
        }
        self._by_span: dict[bytes, list[bytes]] = {}
        for turn in history.turns:
            for span_id in (turn.agent_span_id, turn.parent_id):
                self._by_span.setdefault(span_id, []).append(turn.turn_id)

    def take_replaced_by(self, read: ReadTurn) -> list[SettledTurn]:
        """The earlier decisions about the same turn, and about turns that it has turned out to contain."""
        inside = (t for span_id in keys_in(read.decision.span_ids) for t in self._by_span.get(span_id, ()))
        return [self._by_id.pop(t) for t in (read.decision.turn_id, *inside) if t in self._by_id]

    def is_late(self, read: ReadTurn) -> bool:
        if read.replaces:  # A wrapper without content must not cost a valid turn its place.
            stands = any(not t.provisional_digest and t.disposition.outcome in VALID for t in read.replaces)
            return stands and read.summary.outcome not in VALID
        if (
            self._first.agent_span_id == UNKNOWN_SPAN
            and read.summary.started_at <= self._first.at + _CLOCK_SKEW
        ):
            return True  # Without the settled turn's span IDs, only the time tells that this is no new turn.
        return read.decision.parent_id in self._settled_spans

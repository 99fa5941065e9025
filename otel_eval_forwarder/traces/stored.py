"""Reads a turn back from the bundle that was stored of it."""

import msgspec
from google.protobuf.message import DecodeError

from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.records.v1.turn_pb2 import TurnMark
from otel_eval_forwarder.traces.context import full_turn
from otel_eval_forwarder.traces.conversation import Turn
from otel_eval_forwarder.traces.runs import find_runs
from otel_eval_forwarder.traces.summary import Rules, Summary
from otel_eval_forwarder.traces.summing import sum_up, sum_up_turnless
from otel_eval_forwarder.traces.trace import Trace, load
from otel_eval_forwarder.traces.turns import Run, find_turn


class Reopened(msgspec.Struct, frozen=True, gc=False):
    turn_id: bytes
    trace: Trace
    runs: list[Run]
    """The first is the turn's."""
    many_turns: bool

    def summary(self, rules: Rules) -> Summary:
        trace = self.trace
        if not self.runs:
            return sum_up_turnless(trace, rules)
        run, first, spans = self.runs[0], self.turn_id == trace.id, trace.spans.values()
        return sum_up(trace, run, find_turn(trace, run), spans, rules, first=first, many=self.many_turns)

    def turn(self) -> Turn | None:
        return full_turn(self.trace, self.runs[0]) if self.runs else None


def trace_id_of(turn_id: bytes, bundle: bytes) -> bytes:
    return _mark(bundle).trace_id or turn_id


def _mark(bundle: bytes) -> TurnMark.Turn:
    try:
        return TurnMark.FromString(bundle).turn
    except DecodeError:
        return TurnMark.Turn()


def reopen(turn_id: bytes, bundle: bytes, *, model_calls: bool) -> Reopened:
    """A bundle without a mark is a whole trace, and stands for its first turn."""
    mark = _mark(bundle)
    trace = load(mark.trace_id or turn_id, bundle)
    agents, wrappers = (
        [trace.spans[i] for i in ids if i in trace.spans] for ids in (mark.agents, mark.wrappers)
    )
    if agents:
        return Reopened(turn_id, trace, [Run(agents, wrappers)], many_turns=True)
    runs = find_runs(trace, model_calls=False) or find_runs(trace, model_calls=model_calls)
    return Reopened(turn_id, trace, runs, many_turns=False)


def read_stored(turn_id: bytes, packed: bytes, rules: Rules) -> Summary:
    return reopen(turn_id, unpack(packed), model_calls=rules.model_calls_as_turns).summary(rules)


def stored_turn(turn_id: bytes, packed: bytes) -> Turn | None:
    """None if it has neither a readable request nor an error."""
    return reopen(turn_id, unpack(packed), model_calls=True).turn()

"""The one way from a trace's spans to its turns."""

from collections.abc import Container

import msgspec

from otel_eval_forwarder.records.v1.turn_pb2 import TurnMark
from otel_eval_forwarder.traces import validation
from otel_eval_forwarder.traces.dialects import Span
from otel_eval_forwarder.traces.runs import find_runs, sub_agents
from otel_eval_forwarder.traces.summary import Rules, Summary
from otel_eval_forwarder.traces.summing import sum_up, sum_up_turnless
from otel_eval_forwarder.traces.trace import NO_PARENT, Trace, bundle_of, is_entry, load
from otel_eval_forwarder.traces.turns import Run, find_turn


class TraceTurn(msgspec.Struct, gc=False):
    summary: Summary
    finished: bool
    """False while spans that would change it may yet come."""
    missing_parent: bytes
    """The parent ID of its furthest ancestor that is here. Empty under a root."""
    trace: Trace
    run: Run | None
    own: dict[Span, None] | None = None
    """Its spans, unless it has all of the trace's."""

    @property
    def span_ids(self) -> list[bytes]:
        """Those of its agent spans and all below them."""
        return [span.id for span in self.trace.below(self.run.tops)] if self.run else []

    def bundle(self) -> bytes:
        """What to store of it. For a turn that is all of its trace, the very bytes that were read."""
        trace, run = self.trace, self.run
        if run is None or self.own is None:
            return trace.sent
        spans = _with_ancestors(trace, run, self.own)
        bundle = bundle_of(spans, (record for span in spans for record in trace.logs.get(span.id, ())))
        if not self.summary.many_turns:
            return bundle
        agents, wrappers = [span.id for span in run.agents], [span.id for span in run.wrappers]
        mark = TurnMark(turn=TurnMark.Turn(trace_id=trace.id, agents=agents, wrappers=wrappers))
        return bundle + mark.SerializeToString()


def read_turns(
    trace_id: bytes, bundle: bytes, rules: Rules, first: bytes = b"", gone: Container[bytes] = ()
) -> list[TraceTurn]:
    """Earliest first, and never none: a trace without a turn gives one refusal.

    Where a trace is read in parts, `first` is the agent span ID of the turn that goes by the trace's ID,
    and `gone` has the IDs of the spans that came before.
    """
    trace = load(trace_id, bundle)
    runs = find_runs(trace, model_calls=rules.model_calls_as_turns, continued=bool(first))
    if not runs:
        tops = trace.tops
        finished = bool(tops) and all(is_entry(top) or top.parent_id in gone for top in tops)
        return [TraceTurn(sum_up_turnless(trace, rules, finished=finished), finished, b"", trace, None)]
    turns, nested = [], None
    for run in runs:
        own = _share(trace, run) if len(runs) == 1 and not first else trace.below(run.tops)
        is_first = trace.spans.get(first) in own if own and first else run is runs[0]
        found, top = find_turn(trace, run), trace.top(run.agents[-1])
        spans = trace.spans.values() if own is None else _with_ancestors(trace, run, own)
        summary = sum_up(trace, run, found, spans, rules, first=is_first, many=len(runs) > 1 or not is_first)
        parent = b"" if top.parent_id in NO_PARENT else top.parent_id
        finished = not parent or is_entry(top) or parent in gone
        if not finished and run in (nested := sub_agents(trace, runs) if nested is None else nested):
            outcome, hint = validation.CALLER_MISSING
            summary = msgspec.structs.replace(summary, outcome=outcome, hint=hint)
        # Under a remote parent, no span's end says that the rest of a tool loop isn't coming.
        if parent and found.response and found.response.on_tool:
            finished = False
        turns.append(TraceTurn(summary, finished, parent, trace, run, own))
    return turns


def remainder(bundle: bytes, turns: list[TraceTurn]) -> bytes:
    """The spans and log records that are none of these turns' own. The turns were read from this bundle."""
    if not turns or turns[0].own is None:
        return b"" if turns else bundle
    trace, taken = turns[0].trace, {span.id for turn in turns for span in turn.own or ()}
    return bundle_of(
        (span for span in trace.spans.values() if span.id not in taken),
        (record for span_id, records in trace.logs.items() if span_id not in taken for record in records),
    )


def _share(trace: Trace, run: Run) -> dict[Span, None] | None:
    """A trace's only turn has all its spans, but for the first ones of the next: those that began after its
    end, and still lack their parent."""
    tops = trace.tops
    if len(tops) == 1:
        return None
    end = max(span.view.end for span in run.tops)
    parents = {trace.top(span).parent_id for span in run.agents}
    orphans = (top for top in tops if top.parent_id not in parents and not is_entry(top))
    later = trace.below(top for top in orphans if top.view.start >= end)
    return {span: None for span in trace.spans.values() if span not in later} if later else None


def _with_ancestors(trace: Trace, run: Run, own: dict[Span, None]) -> list[Span]:
    return list(own | dict.fromkeys(trace.ancestors(run.tops[0])))

"""Decides the open traces whose time has come: reads them, counts them and offers them to the pools."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from otel_eval_forwarder.otlp.packing import pack, unpack
from otel_eval_forwarder.pipeline.assembly import OpenTrace
from otel_eval_forwarder.pipeline.limits import AGENT_MARK
from otel_eval_forwarder.pipeline.tallies import tally
from otel_eval_forwarder.records.v1.publication_pb2 import Tally
from otel_eval_forwarder.sidecar.local import Local
from otel_eval_forwarder.store.intake import Held
from otel_eval_forwarder.traces.trace import Trace, is_complete, load

# One transaction's worth. Exports wait meanwhile, for some tens of milliseconds.
_BATCH_TRACES = 1024
_BATCH_BYTES = 8 * 2**20

Ready = Callable[[OpenTrace, bytes, Trace], bool]
"""Given a trace and its bundle, says whether it settles now."""


@dataclass
class _Counts:
    tallies: dict[str, list[Tally]] = field(default_factory=dict)
    undeliverable: int = 0


def settle_due(local: Local) -> bool:
    """One batch of the traces that have been quiet for long enough. Returns whether more were due."""
    with local.changing():
        assembler, now = local.assembler, local.clock.elapsed()
        due = assembler.take_due(now, _BATCH_TRACES, _BATCH_BYTES)
        overdue = {trace.trace_id for trace in due if assembler.timed_out(trace, now)}
        counts = _settle(
            local,
            [trace for trace in due if trace.may_have_agent or trace.trace_id in overdue],
            lambda trace, _, loaded: trace.trace_id in overdue or is_complete(loaded),
        )
        for trace in due:
            if trace.trace_id in assembler.traces:
                assembler.keep_waiting(trace, now)
        more = assembler.has_due(now)
    _report(local, counts)
    return more


def settle_early(local: Local, wanted: Callable[[OpenTrace], bool], ready: Ready) -> Iterator[None]:
    """Settle traces before their time. Yields after each batch, so that the caller can give up."""
    with local.held():
        queue = [trace.trace_id for trace in reversed(local.assembler.traces.values()) if wanted(trace)]
    while queue:
        with local.changing():
            batch: list[OpenTrace] = []
            size = 0
            while queue and len(batch) < _BATCH_TRACES and size < _BATCH_BYTES:
                if (trace := local.assembler.traces.get(queue.pop())) and wanted(trace):
                    batch.append(trace)
                    size += trace.size
            counts = _settle(local, batch, ready)
        _report(local, counts)
        yield


def is_whole(_: OpenTrace, __: bytes, loaded: Trace) -> bool:
    return is_complete(loaded)


def has_agent_span(_: OpenTrace, bundle: bytes, __: Trace) -> bool:
    return AGENT_MARK in bundle


def _settle(local: Local, traces: Sequence[OpenTrace], ready: Ready) -> _Counts:
    if not traces:
        return _Counts()
    intake, settings = local.intake, local.settings
    packed: dict[bytes, bytes] = {}
    pooled = local.pools.take(_ready_ones(local, traces, ready, packed))
    if not packed:
        return _Counts()
    delivering = settings.deliver == "all"
    dropped = intake.undelivered.add(packed.items(), settings.deliver_queue_bytes) if delivering else set()
    intake.candidates.delete(pooled.evicted)
    intake.candidates.add(
        (
            pooled.rulings[t].agent,
            candidate,
            Held(t, pooled.readings[t].conversation_id, delivering and t not in dropped, packed[t]),
        )
        for t, candidate in pooled.admitted.items()
    )
    tallies = tally(pooled.rulings)
    intake.round.add_tallies(tallies)
    intake.decisions.add(pooled.rulings, local.clock.now())
    settled = [trace for trace in traces if trace.trace_id in packed]
    intake.fragments.delete([row for trace in settled for row in trace.rows.values()])
    for trace in settled:
        local.assembler.close(trace)
    return _Counts(tallies, len(dropped))


def _ready_ones(
    local: Local, traces: Sequence[OpenTrace], ready: Ready, packed: dict[bytes, bytes]
) -> Iterator[tuple[Trace, int]]:
    """Loads one trace at a time, and notes the packed bundle of each that it yields."""
    contents = local.intake.fragments.contents([row for trace in traces for row in trace.rows.values()])
    for trace in traces:
        parts = [contents[row] for row in trace.rows.values()]
        bundle = b"".join(map(unpack, parts))
        loaded = load(trace.trace_id, bundle)
        if ready(trace, bundle, loaded):
            whole = packed[trace.trace_id] = parts[0] if len(parts) == 1 else pack(bundle)
            yield loaded, len(whole)


def _report(local: Local, counts: _Counts) -> None:
    for agent, tallies in counts.tallies.items():
        for one in tallies:
            local.metrics.traces.labels(agent, one.outcome).inc(one.traces)
    if counts.undeliverable:
        local.metrics.deliveries.labels("dropped").inc(counts.undeliverable)

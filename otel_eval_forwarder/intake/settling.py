"""Decides the open traces whose time has come: reads them, counts them and offers them to the pools."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from otel_eval_forwarder.errors import describe
from otel_eval_forwarder.intake.assembly import OpenTrace
from otel_eval_forwarder.intake.limits import AGENT_MARK
from otel_eval_forwarder.intake.local import Local
from otel_eval_forwarder.intake.parcels import Parcel
from otel_eval_forwarder.intake.store import Held
from otel_eval_forwarder.intake.storing import discard, open_parcels, take_out
from otel_eval_forwarder.intake.tallies import tally
from otel_eval_forwarder.otlp.packing import join, pack, unpack
from otel_eval_forwarder.records.v1.shortlist_pb2 import Tally
from otel_eval_forwarder.sampling.sampler import Entry
from otel_eval_forwarder.traces.agents import UNKNOWN
from otel_eval_forwarder.traces.outcomes import Outcome
from otel_eval_forwarder.traces.rules import rules_from
from otel_eval_forwarder.traces.summary import Rules, Summary
from otel_eval_forwarder.traces.trace import is_complete, load
from otel_eval_forwarder.traces.usual import read_usual
from otel_eval_forwarder.traces.validation import read

log = logging.getLogger(__name__)

_FAULT = "The sidecar failed to read it. Please report the line that it logged."

# One transaction's worth. Exports wait meanwhile, for about a tenth of a second.
_BATCH_TRACES, _BATCH_BYTES = 1024, 8 * 2**20
_BATCH_PARCELLED, _BATCH_PARCELS = 4096, 8

Ready = Callable[[OpenTrace, bytes, bool], bool]
"""Given a trace, its bundle and whether it is whole, says whether it settles now."""


@dataclass
class _Counts:
    tallies: dict[str, list[Tally]] = field(default_factory=dict)


def settle_due(local: Local) -> bool:
    """One batch of the traces that have been quiet for long enough. Returns whether more were due."""
    with local.changing():
        assembler, now = local.assembler, local.clock.elapsed()
        parcels = local.parcels.due(now, _BATCH_PARCELLED)
        open_parcels(local, [parcel for parcel in parcels if not parcel.entries])
        due = assembler.take_due(now, _BATCH_TRACES, _BATCH_BYTES)
        counts = _settle(
            local,
            [trace for trace in due if trace.may_have_agent or assembler.timed_out(trace, now)],
            lambda trace, _, whole: whole or assembler.timed_out(trace, now),
            [parcel for parcel in parcels if parcel.entries],
        )
        for trace in due:
            if trace.trace_id in assembler.traces:
                assembler.keep_waiting(trace, now)
        more = assembler.has_due(now) or bool(local.parcels.due(now, 1))
    _report(local, counts)
    return more


def settle_early(local: Local, wanted: Callable[[OpenTrace], bool], ready: Ready) -> Iterator[None]:
    """Settle traces before their time. Yields after each batch, so that the caller can give up."""
    asked_at = local.clock.elapsed()
    while True:
        with local.changing():
            some = [one for one in islice(local.parcels, _BATCH_PARCELS) if one.arrived_at <= asked_at]
            open_parcels(local, some)
        if not some:
            break
        yield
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


def is_whole(_: OpenTrace, __: bytes, whole: bool) -> bool:
    return whole


def has_agent_span(_: OpenTrace, bundle: bytes, __: bool) -> bool:
    return AGENT_MARK in bundle


def _settle(
    local: Local, traces: Sequence[OpenTrace], ready: Ready, parcels: Sequence[Parcel] = ()
) -> _Counts:
    intake, settings = local.intake, local.settings
    entries, parts = _read_ready(local, traces, ready)
    for parcel in parcels:
        entries |= parcel.entries or {}
    if not entries:
        return _Counts()
    pooled = local.pools.take(entries.values())
    delivering = settings.deliver == "all"
    needed = parts if delivering else parts.keys() & pooled.admitted.keys()
    packed = {trace_id: join(parts[trace_id]) for trace_id in needed}
    if delivering:
        local.queue.deliver(packed.items())
    packed |= _from_parcels(local, pooled.admitted)
    intake.candidates.delete(pooled.evicted)
    intake.candidates.add(
        (
            agent,
            candidate,
            Held(t, entries[t].summary.conversation_id, False, packed[t]),
        )
        for t, (agent, candidate) in pooled.admitted.items()
    )
    tallies = tally(pooled.dispositions)
    intake.round.add_tallies(tallies)
    intake.decisions.add(pooled.dispositions, local.clock.now())
    settled = [trace for trace in traces if trace.trace_id in entries]
    intake.fragments.delete([row for trace in settled for row in trace.rows.values()])
    for trace in settled:
        local.assembler.close(trace)
    for parcel in parcels:
        discard(local, parcel)
    return _Counts(tallies)


def _read_ready(
    local: Local, traces: Sequence[OpenTrace], ready: Ready
) -> tuple[dict[bytes, Entry], dict[bytes, list[bytes]]]:
    """Those that are ready, and their packed fragments. Only one is unpacked at a time."""
    contents = local.intake.fragments.contents([row for trace in traces for row in trace.rows.values()])
    rules, entries, packed = rules_from(local.settings), {}, {}
    for trace in traces:
        trace_id, parts = trace.trace_id, [contents[row] for row in trace.rows.values()]
        bundle = b"".join(map(unpack, parts))
        try:
            summary = _read_if_ready(trace, bundle, rules, ready)
        except Exception as error:  # noqa: BLE001 (or this trace would hold up its batch for ever)
            log.error("Trace %s could not be read. %s", trace_id.hex(), describe(error))
            summary = Summary(
                turn_id=trace_id,
                trace_id=trace_id,
                agent=UNKNOWN,
                outcome=Outcome.BROKEN_SESSION,
                hint=_FAULT,
            )
        if summary:
            entries[trace_id], packed[trace_id] = Entry(summary, trace.packed_size), parts
    return entries, packed


def _read_if_ready(trace: OpenTrace, bundle: bytes, rules: Rules, ready: Ready) -> Summary | None:
    if summary := read_usual(trace.trace_id, bundle, rules):
        return summary if ready(trace, bundle, True) else None
    loaded = load(trace.trace_id, bundle)
    return read(loaded, rules) if ready(trace, bundle, is_complete(loaded)) else None


def _from_parcels(local: Local, candidates: Mapping[bytes, object]) -> dict[bytes, bytes]:
    """The packed bundles of those that are in parcels."""
    wanted: defaultdict[Parcel, set[bytes]] = defaultdict(set)
    for trace_id in candidates.keys() & local.parcels.holding.keys():
        wanted[local.parcels.holding[trace_id]].add(trace_id)
    return {
        f.trace_id: pack(f.bundle) for parcel, ids in wanted.items() for f in take_out(local, parcel, ids)
    }


def _report(local: Local, counts: _Counts) -> None:
    for agent, tallies in counts.tallies.items():
        for one in tallies:
            local.metrics.traces.labels(agent, one.outcome).inc(one.traces)

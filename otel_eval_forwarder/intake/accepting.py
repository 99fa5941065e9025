"""Stores an export before it is acknowledged, or says that the exporter must retry."""

from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError
from otel_eval_forwarder.intake.limits import AGENT_MARK
from otel_eval_forwarder.intake.local import Local
from otel_eval_forwarder.intake.parcels import Parcel, usual_entries
from otel_eval_forwarder.intake.storing import open_parcels, to_store
from otel_eval_forwarder.otlp.bundles import Fragment, Rejections, extract, sound_spans, split
from otel_eval_forwarder.otlp.packing import pack
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.sampling.sampler import Entry
from otel_eval_forwarder.settings import PREFIX

_TURN_SECONDS = 3
_MAX_LAG_SECONDS = 5  # Further behind than this, storing more would only grow the backlog.


def accept(local: Local, signal: Signal, export: bytes, rejections: Rejections) -> None:
    usual, fragments = _sort(local, signal, export, rejections)
    if not usual and not fragments:
        return
    packed = pack(export) if usual else b""
    with local.held(_TURN_SECONDS):
        trace_ids = {*usual, *(fragment.trace_id for fragment in fragments)}
        known = (trace_ids & local.assembler.traces.keys()) | (trace_ids & local.parcels.holding.keys())
        with local.intake.file.transaction():
            decided = local.intake.decisions.outcomes(list(trace_ids - known))
        if reason := overload(local, new_traces=len(trace_ids) > len(known) + len(decided)):
            raise StoreUnavailableError(reason)
        fragments += extract(export, known & usual.keys())
        for trace_id in known.union(decided):
            usual.pop(trace_id, None)
        try:
            if reopened := {local.parcels.holding[t] for t in known & local.parcels.holding.keys()}:
                with local.mirrored():
                    open_parcels(local, reopened)
            _store(local, [f for f in fragments if f.trace_id not in decided], usual, packed, rejections)
        except ForwarderError as error:
            local.failure = str(error)
            raise
    if decided:
        if local.settings.deliver == "all":
            late = [f for f in fragments if f.trace_id in decided and AGENT_MARK not in f.bundle]
            local.queue.deliver((f.trace_id, pack(f.bundle)) for f in late)
        local.metrics.late_traces.inc(len(decided))


def overload(local: Local, *, new_traces: bool = True) -> str | None:
    """Why no more can be taken for now. Needs no turn."""
    settings, now = local.settings, local.clock.elapsed()
    if max(local.assembler.lag(now), local.parcels.lag(now)) > _MAX_LAG_SECONDS:
        return "The sidecar is behind with the traces that it has stored."
    if new_traces and local.open_traces >= settings.max_open_traces:
        return f"{PREFIX}MAX_OPEN_TRACES ({settings.max_open_traces}) traces are waiting to settle."
    if local.size >= settings.max_intake_bytes:
        return f"The intake holds {PREFIX}MAX_INTAKE_BYTES ({settings.max_intake_bytes:d})."
    return None


def _sort(
    local: Local, signal: Signal, export: bytes, rejections: Rejections
) -> tuple[dict[bytes, Entry], list[Fragment]]:
    """The traces for a parcel, and the fragments of all others. Needs no turn."""
    sound = sound_spans(export) if signal is Signal.TRACES else None
    if not sound:
        return {}, split(signal, export, rejections)
    has_room = local.parcels.has_room
    usual = usual_entries(export, *sound, local.settings, skip=local.assembler.traces) if has_room else {}
    return usual, extract(export, set(sound[0]).difference(usual))


def _store(
    local: Local, fragments: list[Fragment], usual: dict[bytes, Entry], packed: bytes, rejections: Rejections
) -> None:
    stored, trace_ids = to_store(local, fragments, rejections), list(usual)
    with local.intake.file.transaction():
        local.intake.fragments.add(stored)
        row = local.intake.parcels.add(trace_ids, packed) if usual else 0
    now = local.clock.elapsed()
    local.assembler.add((fragment for fragment, _ in stored), now)
    if usual:
        local.parcels.add(Parcel(row, now, len(packed), trace_ids, usual))

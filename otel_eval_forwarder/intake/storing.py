"""Turns fragments into rows of the intake, and parcels into fragments."""

from collections.abc import Collection, Iterable

from otel_eval_forwarder.intake.assembly import Stored
from otel_eval_forwarder.intake.limits import AGENT_MARK, within_limits
from otel_eval_forwarder.intake.local import Local
from otel_eval_forwarder.intake.parcels import Parcel
from otel_eval_forwarder.otlp.bundles import Fragment, Rejections, extract
from otel_eval_forwarder.otlp.packing import digest, pack, unpack


def to_store(local: Local, fragments: list[Fragment], rejections: Rejections) -> list[tuple[Stored, bytes]]:
    """Leaves out what was resent, and what is past a trace's limits."""
    stored = []
    for fragment in fragments:
        trace, key = local.assembler.traces.get(fragment.trace_id), digest(fragment.bundle)
        if trace and key in trace.rows:
            continue
        items, size = (trace.items, trace.size) if trace else (0, 0)
        if kept := within_limits(fragment, items, size, local.settings, rejections):
            bundle, packed = kept.bundle, pack(kept.bundle)
            local.last_row += 1
            described = kept.trace_id, kept.items, len(bundle), len(packed), key, AGENT_MARK in bundle
            stored.append((Stored(local.last_row, *described), packed))
    return stored


def take_out(local: Local, parcel: Parcel, wanted: Collection[bytes]) -> list[Fragment]:
    return extract(unpack(local.intake.parcels.content(parcel.row)), wanted)


def discard(local: Local, parcel: Parcel) -> None:
    local.intake.parcels.delete(parcel.row)
    local.parcels.remove(parcel)


def open_parcels(local: Local, parcels: Iterable[Parcel]) -> None:
    """Their traces go on as ordinary open ones. Call it while `changing`."""
    for parcel in parcels:
        stored = to_store(local, take_out(local, parcel, set(parcel.trace_ids)), Rejections())
        local.intake.fragments.add(stored)
        local.assembler.add((fragment for fragment, _ in stored), parcel.arrived_at)
        discard(local, parcel)

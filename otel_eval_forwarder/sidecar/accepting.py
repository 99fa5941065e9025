"""Stores an export's fragments before it is acknowledged, or says that the exporter must retry."""

from collections.abc import Sequence

from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError
from otel_eval_forwarder.otlp.bundles import Fragment, Rejections
from otel_eval_forwarder.otlp.packing import digest, pack
from otel_eval_forwarder.pipeline.assembly import Stored
from otel_eval_forwarder.pipeline.limits import AGENT_MARK, within_limits
from otel_eval_forwarder.settings import PREFIX
from otel_eval_forwarder.sidecar.local import Local
from otel_eval_forwarder.traces.outcomes import VALID

_TURN_SECONDS = 3
_MAX_LAG_SECONDS = 5  # Further behind than this, storing more would only grow the backlog.


def accept(local: Local, fragments: Sequence[Fragment], rejections: Rejections) -> None:
    if not fragments:
        return
    with local.held(_TURN_SECONDS):
        open_traces = local.assembler.traces
        unknown = [fragment.trace_id for fragment in fragments if fragment.trace_id not in open_traces]
        with local.intake.file.transaction():
            decided = local.intake.decisions.outcomes(unknown)
        if reason := overload(local, new_traces=len(unknown) > len(decided)):
            raise StoreUnavailableError(reason)
        stored = _to_store(local, [f for f in fragments if f.trace_id not in decided], rejections)
        try:
            with local.intake.file.transaction():
                local.intake.fragments.add(stored)
        except ForwarderError as error:
            local.failure = str(error)
            raise
        local.assembler.add((fragment for fragment, _ in stored), local.clock.elapsed())
    if decided:
        if local.settings.deliver == "all":
            _deliver_late(local, fragments, decided)
        local.metrics.late_traces.inc(len(decided))


def overload(local: Local, *, new_traces: bool = True) -> str | None:
    """Why no more can be taken for now. Needs no turn."""
    settings, assembler = local.settings, local.assembler
    if assembler.lag(local.clock.elapsed()) > _MAX_LAG_SECONDS:
        return "The sidecar is behind with the traces that it has stored."
    if new_traces and len(assembler.traces) >= settings.max_open_traces:
        return f"{PREFIX}MAX_OPEN_TRACES ({settings.max_open_traces}) traces are waiting to settle."
    if local.size >= settings.max_intake_bytes:
        return f"The intake holds {PREFIX}MAX_INTAKE_BYTES ({settings.max_intake_bytes:d})."
    return None


def _to_store(local: Local, fragments: list[Fragment], rejections: Rejections) -> list[tuple[Stored, bytes]]:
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


def _deliver_late(local: Local, fragments: Sequence[Fragment], decided: dict[bytes, str]) -> None:
    """A second copy of a valid trace's agent span could be judged twice. All else goes on."""
    late = [
        (fragment.trace_id, pack(fragment.bundle))
        for fragment in fragments
        if fragment.trace_id in decided
        and not (decided[fragment.trace_id] in VALID and AGENT_MARK in fragment.bundle)
    ]
    with local.changing() as intake:
        dropped = intake.undelivered.add(late, local.settings.deliver_queue_bytes)
    local.metrics.deliveries.labels("dropped").inc(len(dropped))

"""Gathers fragments into whole traces in memory, under the limits that `serve` applies."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from otel_eval_forwarder.intake.limits import within_limits
from otel_eval_forwarder.otlp.bundles import Fragment, Rejections, digest, join, pack
from otel_eval_forwarder.settings import Settings


class _Gathered(msgspec.Struct, gc=False):
    packed: dict[int, bytes] = {}
    items: int = 0
    size: int = 0


class Collection:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._traces: defaultdict[bytes, _Gathered] = defaultdict(_Gathered)

    def add(self, fragments: Iterable[Fragment], rejections: Rejections) -> None:
        for fragment in fragments:
            trace, key = self._traces[fragment.trace_id], digest(fragment.bundle)
            if key in trace.packed:
                continue
            if kept := within_limits(fragment, trace.items, trace.size, self._settings, rejections):
                trace.packed[key] = pack(kept.bundle)
                trace.items += kept.items
                trace.size += len(kept.bundle)

    def bundles(self) -> dict[bytes, bytes]:
        """Each trace's packed bundle, by its ID."""
        return {trace_id: join(list(trace.packed.values())) for trace_id, trace in self._traces.items()}

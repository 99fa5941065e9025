"""A parcel is an export that is stored in one piece, for the usual traces that arrived whole in it.

They are read on arrival and settle together, and only candidates are ever taken out. That spares each
trace a row, a compression and a second parse. If more of one of them arrives, the parcel is opened into
ordinary fragments, so no outcome depends on this.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass

from otel_eval_forwarder.intake.limits import AGENT_MARK
from otel_eval_forwarder.records.v1.span_view_pb2 import FlatBundle, FlatSpan
from otel_eval_forwarder.sampling.sampler import Entry
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.traces.rules import rules_from
from otel_eval_forwarder.traces.usual import applies, read_spans
from otel_eval_forwarder.traces.values import SURELY_SMALL

_MEMORY_BYTES = 48 * 2**20  # For readings that wait to settle: some 70,000 short ones.
_READING_BYTES = 600  # Apart from its texts.


@dataclass(eq=False)
class Parcel:
    row: int
    arrived_at: float
    packed_size: int
    trace_ids: list[bytes]
    entries: dict[bytes, Entry] | None = None
    """None after a restart: the settings may have changed, so it is opened and read anew."""
    memory: int = 0


class Parcels:
    def __init__(self, settle_seconds: float) -> None:
        self._settle = settle_seconds
        self._by_row: dict[int, Parcel] = {}
        self.holding: dict[bytes, Parcel] = {}
        """By trace ID."""
        self.packed_size = self._memory = 0
        self._first_due = float("inf")

    def __iter__(self) -> Iterator[Parcel]:
        """Oldest first."""
        return iter(self._by_row.values())

    @property
    def has_room(self) -> bool:
        return self._memory < _MEMORY_BYTES

    def add(self, parcel: Parcel) -> None:
        summaries = [entry.summary for entry in (parcel.entries or {}).values()]
        parcel.memory = sum([_READING_BYTES + len(r.user_text) + len(r.earlier_text) for r in summaries])
        self._by_row[parcel.row] = parcel
        self.holding |= dict.fromkeys(parcel.trace_ids, parcel)
        self._account(parcel, +1)

    def remove(self, parcel: Parcel) -> None:
        del self._by_row[parcel.row]
        for trace_id in parcel.trace_ids:
            del self.holding[trace_id]
        self._account(parcel, -1)

    def due(self, now: float, most: int) -> list[Parcel]:
        """The oldest of those whose time has come, until they hold so many traces."""
        found = []
        for parcel in self:
            if parcel.arrived_at + self._settle > now or most <= 0:
                break
            found.append(parcel)
            most -= len(parcel.trace_ids)
        return found

    def lag(self, now: float) -> float:
        """How far behind the settling is. Safe to call from any thread."""
        return max(0.0, now - self._first_due)

    def _account(self, parcel: Parcel, sign: int) -> None:
        self.packed_size += sign * parcel.packed_size
        self._memory += sign * parcel.memory
        self._first_due = next((first.arrived_at + self._settle for first in self), float("inf"))


def usual_entries(
    export: bytes, trace_ids: list[bytes], sizes: list[int], settings: Settings, skip: Container[bytes]
) -> dict[bytes, Entry]:
    """The traces of a sound export that can go in a parcel. The lists are those of `sound_spans`."""
    rules, entries = rules_from(settings), {}
    # To deliver every trace, each has to be taken out anyway.
    if settings.deliver == "all" or len(export) > settings.max_trace_bytes:
        return {}
    if AGENT_MARK not in export or all(map(skip.__contains__, trace_ids)):
        return {}
    if not applies(flat := FlatBundle.FromString(export), rules):
        return {}
    spans: defaultdict[bytes, list[FlatSpan]] = defaultdict(list)
    totals: defaultdict[bytes, int] = defaultdict(int)
    for trace_id, size, view in zip(trace_ids, sizes, flat.group.scope.spans[:], strict=True):
        spans[trace_id].append(view)
        totals[trace_id] += size
    most_spans = settings.max_trace_spans
    for trace_id, size in totals.items():
        fits = size <= SURELY_SMALL and len(spans[trace_id]) <= most_spans and trace_id not in skip
        if fits and (summary := read_spans(trace_id, spans[trace_id], rules)):
            entries[trace_id] = Entry(summary, size)
    # The rest of the export is stored twice until the parcel settles.
    return entries if 2 * sum([entry.size for entry in entries.values()]) >= sum(sizes) else {}

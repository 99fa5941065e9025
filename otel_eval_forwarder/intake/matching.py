"""Finds the undecoded spans and log records that have certain attributes."""

from collections.abc import Sequence

from otel_eval_forwarder.otlp.bundles import SpanBatch
from otel_eval_forwarder.records.v1.span_view_pb2 import LogView, ResourceView, SpanView
from otel_eval_forwarder.turns.agents import any_matches


class Matcher:
    """Takes `NAME=PATTERN` pairs. Only an item whose bytes hold one of the names is decoded."""

    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        self._pairs, self._names = pairs, [name.encode() for name, _ in pairs]

    def may_match(self, raw: bytes) -> bool:
        return any(name in raw for name in self._names)

    def matches(self, batch: SpanBatch) -> SpanBatch:
        """The items with a match on themselves, their events or their resource."""
        if not self._pairs:
            return batch.where(())
        if any_matches([ResourceView.FromString(batch.origin.resource).attributes], self._pairs):
            return batch
        test = self._log_matches if batch.origin.is_log else self._span_matches
        return batch.where(self.may_match(item) and test(item) for item in batch.items)

    def _log_matches(self, item: bytes) -> bool:
        return any_matches([LogView.FromString(item).attributes], self._pairs)

    def _span_matches(self, item: bytes) -> bool:
        span = SpanView.FromString(item)
        return any_matches([span.attributes, *(event.attributes for event in span.events)], self._pairs)

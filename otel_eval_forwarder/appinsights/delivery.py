"""Sends traces to Application Insights, which keeps every copy that it gets.

So a span that was taken is not sent again when the rest of its trace is. That memory does not
outlive the process, and a lost reply says nothing, so delivery is at least once.
"""

import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_eval_forwarder.appinsights.failures import DeliveryError
from otel_eval_forwarder.appinsights.setup import connection
from otel_eval_forwarder.appinsights.spans import Outgoing, outgoing
from otel_eval_forwarder.settings import Settings

if TYPE_CHECKING:
    from azure.core.credentials import TokenCredential

__all__ = ["Deliverer", "DeliveryError"]

# Unless these are set before it is built, the exporter reports to Microsoft, asks the cloud's
# metadata address about the machine, and lets a remote service change its settings.
OFF_SWITCHES = (
    "APPLICATIONINSIGHTS_STATSBEAT_DISABLED_ALL",
    "APPLICATIONINSIGHTS_CONTROLPLANE_DISABLED",
    "APPLICATIONINSIGHTS_SDKSTATS_DISABLED",
    "APPLICATIONINSIGHTS_OPENTELEMETRY_RESOURCE_METRIC_DISABLED",
)
_REQUEST_BYTES = 2**20  # Goes out well within the time-out, even on a slow link.
_SLICE_SECONDS = 8  # No request starts later than this. With its time-outs, a call ends within 22 s.
_REMEMBERED_TRACES = 1000  # Partly delivered ones.


class Deliverer:
    def __init__(self, settings: Settings, credential: "TokenCredential | None") -> None:
        os.environ.update(dict.fromkeys(OFF_SWITCHES, "true"))
        from otel_eval_forwarder.appinsights.ingestion import Ingestion

        self._ingestion = Ingestion(connection(settings), credential if settings.deliver_with_entra else None)
        self._lock = threading.Lock()
        self._done: dict[bytes, set[bytes]] = {}
        """Of each trace that is still to be retried, the spans that need no second try."""

    def deliver(self, export: ExportTraceServiceRequest) -> None:
        for failure in self.deliver_each([export]).values():
            raise failure

    def deliver_each(self, exports: Iterable[ExportTraceServiceRequest]) -> dict[bytes, DeliveryError]:
        """The failures, by trace ID. A trace is rejected only if an agent span of it is, or every span."""
        deadline = time.monotonic() + _SLICE_SECONDS
        traces: defaultdict[bytes, list[Outgoing]] = defaultdict(list)
        for export in exports:
            for item in outgoing(export):
                traces[item.trace_id].append(item)
        with self._lock:
            done = {trace_id: self._done.pop(trace_id, set()) for trace_id in traces}
            unsent = [item for t, items in traces.items() for item in items if item.span_id not in done[t]]
            refused = self._send(unsent, deadline)
            failures = {}
            for trace_id, items in traces.items():
                errors = [refused.get((trace_id, item.span_id)) for item in items]
                if failure := _verdict(items, errors):
                    failures[trace_id] = failure
                taken = {item.span_id for item, error in zip(items, errors, strict=True) if not error}
                if failure and failure.retryable and taken:
                    self._remember(trace_id, taken)
        return failures

    def close(self) -> None:
        self._ingestion.close()

    def _send(self, items: Sequence[Outgoing], deadline: float) -> dict[tuple[bytes, bytes], DeliveryError]:
        refused: dict[tuple[bytes, bytes], DeliveryError] = {}
        requests, started = _requests(items), False
        outage: DeliveryError | None = None
        while requests:
            request = requests.popleft()
            if started and not outage and time.monotonic() > deadline:
                outage = DeliveryError("Application Insights is slow to take traces.", retryable=True)
            started = True
            try:
                errors = (
                    dict.fromkeys(range(len(request)), outage)
                    if outage
                    else self._ingestion.send([i.span for i in request])
                )
            except DeliveryError as error:
                if not error.retryable and len(request) > 1:  # Halve it until the span at fault is alone.
                    half = len(request) // 2
                    requests.extendleft((request[half:], request[:half]))
                    continue
                outage = error if error.retryable else None
                errors = dict.fromkeys(range(len(request)), error)
            refused |= {(request[i].trace_id, request[i].span_id): error for i, error in errors.items()}
        return refused

    def _remember(self, trace_id: bytes, span_ids: set[bytes]) -> None:
        self._done[trace_id] = span_ids
        if len(self._done) > _REMEMBERED_TRACES:
            del self._done[next(iter(self._done))]


def _requests(items: Iterable[Outgoing]) -> deque[list[Outgoing]]:
    requests: deque[list[Outgoing]] = deque()
    room = 0
    for item in items:
        if item.size > room:
            requests.append([])
            room = _REQUEST_BYTES
        requests[-1].append(item)
        room -= item.size
    return requests


def _verdict(items: Sequence[Outgoing], errors: Sequence[DeliveryError | None]) -> DeliveryError | None:
    """Foundry reads agent spans alone, so the rejection of another span does not cost the trace."""
    refused = [(item, error) for item, error in zip(items, errors, strict=True) if error]
    retry = next((error for _, error in refused if error.retryable), None)
    return retry or next((error for item, error in refused if item.is_agent or all(errors)), None)

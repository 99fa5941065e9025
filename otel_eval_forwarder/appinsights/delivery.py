"""Sends spans to Application Insights, in requests of a moderate size."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_eval_forwarder.appinsights.connection import connection
from otel_eval_forwarder.appinsights.failures import DeliveryError
from otel_eval_forwarder.appinsights.spans import Outgoing, outgoing
from otel_eval_forwarder.settings import Settings

if TYPE_CHECKING:
    from azure.core.credentials import TokenCredential

Errors = Mapping[int, DeliveryError | None]
"""By the span's digest. None for a span that was taken."""

# Unless these are set before it is built, the exporter reports to Microsoft, asks the cloud's
# metadata address about the machine, and lets a remote service change its settings.
OFF_SWITCHES = (
    "APPLICATIONINSIGHTS_STATSBEAT_DISABLED_ALL",
    "APPLICATIONINSIGHTS_CONTROLPLANE_DISABLED",
    "APPLICATIONINSIGHTS_SDKSTATS_DISABLED",
    "APPLICATIONINSIGHTS_OPENTELEMETRY_RESOURCE_METRIC_DISABLED",
)
_REQUEST_BYTES = 2**20  # Goes out well within the time-out, even on a slow link.


class Deliverer:
    """Serves one thread at a time."""

    def __init__(self, settings: Settings, credential: "TokenCredential | None") -> None:
        os.environ.update(dict.fromkeys(OFF_SWITCHES, "true"))
        from otel_eval_forwarder.appinsights.ingestion import Ingestion

        self._ingestion = Ingestion(connection(settings), credential if settings.deliver_with_entra else None)
        self._max_content = settings.max_content_characters

    def deliver(self, export: ExportTraceServiceRequest) -> None:
        """One trace, in one attempt."""
        spans = outgoing(export, self._max_content)
        errors = {digest: error for reply in self.send(spans) for digest, error in reply.items()}
        if failure := failure_of(spans, errors):
            raise failure

    def send(self, spans: Iterable[Outgoing]) -> Iterator[Errors]:
        """Yields what became of each request's spans, before the next request starts."""
        requests = _requests(spans)
        while requests:
            request = requests.popleft()
            try:
                errors = self._ingestion.send([one.span for one in request])
            except DeliveryError as error:
                if error.retryable:
                    yield {one.digest: error for one in request}
                    untried = DeliveryError(str(error), retryable=True, retry_after=error.retry_after)
                    yield {one.digest: untried for rest in requests for one in rest}
                    return
                if half := len(request) // 2:  # Halve it until the span at fault is alone.
                    requests.extendleft((request[half:], request[:half]))
                    continue
                errors = {0: error}
            yield {one.digest: errors.get(place) for place, one in enumerate(request)}

    def close(self) -> None:
        self._ingestion.close()


def failure_of(trace: Sequence[Outgoing], errors: Errors) -> DeliveryError | None:
    """Foundry reads agent spans alone, so the rejection of another span does not cost the trace."""
    refused = [(one, error) for one in trace if (error := errors.get(one.digest))]
    retry = max((error for _, error in refused if error.retryable), key=lambda e: e.in_doubt, default=None)
    return retry or next(
        (error for one, error in refused if one.is_agent or len(refused) == len(trace)), None
    )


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

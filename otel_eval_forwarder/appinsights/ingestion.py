"""Sends spans to Application Insights through the Azure Monitor exporter, and tells what became of each.

The exporter answers only success or failure. So its retry policy is replaced by one that never
retries and keeps the reply, which says what was refused and whether to try again.
"""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from azure.core.credentials import TokenCredential
from azure.core.exceptions import AzureError, ServiceRequestError
from azure.core.pipeline import PipelineRequest, PipelineResponse
from azure.core.pipeline.policies import HTTPPolicy
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import ReadableSpan

from otel_eval_forwarder.appinsights.connection import CONNECTION_STRING, OFF_SWITCHES, Connection, connection
from otel_eval_forwarder.appinsights.spans import Outgoing, outgoing
from otel_eval_forwarder.appinsights.tokens import NoTokenError, TokenPolicy
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.retry import retry_after
from otel_eval_forwarder.settings import PREFIX, Settings

_CONNECT_SECONDS = 4
_READ_SECONDS = 100  # Patience is cheap, since a request that is given up on may have been stored.
_SILENT = "Application Insights' ingestion endpoint did not answer."
_REQUEST_BYTES = 2**20  # Goes out well within the time-out, even on a slow link.
_WRONG_RESOURCE = f"Check {CONNECTION_STRING} against the resource's Overview page."
_DAILY_CAP = "The resource has reached its daily cap. Raise it, or wait for its reset."
_FIXES = {
    401: f"If the resource requires Entra authentication, set {PREFIX}DELIVER_WITH_ENTRA=true.",
    402: _DAILY_CAP,
    403: "The sidecar's identity needs Monitoring Metrics Publisher on the resource.",
    404: _WRONG_RESOURCE,
    439: _DAILY_CAP,
}
# These statuses fault the trace. Any other refusal passes or can be mended, so the trace waits.
_REJECTIONS = (206, 400, 413)


class DeliveryError(ForwarderError):
    def __init__(
        self, message: str, *, retryable: bool, retry_after: float = 0.0, in_doubt: bool = False
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after
        self.in_doubt = in_doubt
        """Whether the request may have been stored all the same."""


Errors = Mapping[int, DeliveryError | None]
"""Each span's error by its digest, or None if the span was taken."""


class Deliverer:
    """Serves one thread at a time."""

    def __init__(self, settings: Settings, credential: TokenCredential | None) -> None:
        self._ingestion = _Ingestion(
            connection(settings), credential if settings.deliver_with_entra else None
        )
        self._max_content = settings.max_content_characters

    def deliver(self, export: ExportTraceServiceRequest) -> None:
        """Send one trace, in one attempt."""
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


class _ItemError(msgspec.Struct, rename="camel"):
    index: int | None = None
    status_code: int | None = None
    message: str | None = None


class _Receipt(msgspec.Struct):
    errors: list[_ItemError] | None = None


class _ReplyRecorder(HTTPPolicy[Any, Any]):
    seen: Any = None
    """The last response, or the exception that came in its place."""

    def send(self, request: PipelineRequest[Any]) -> PipelineResponse[Any, Any]:
        try:
            response = self.next.send(request)
        except (AzureError, NoTokenError) as error:
            self.seen = error
            raise
        self.seen = response.http_response
        return response


class _Ingestion:
    """Makes one request at a time."""

    def __init__(self, connection: Connection, credential: TokenCredential | None) -> None:
        os.environ.update(dict.fromkeys(OFF_SWITCHES, "true"))  # The exporter reads some at its import.
        from azure.monitor.opentelemetry.exporter import AzureMonitorTraceExporter

        # The exporter logs each rejected envelope whole, prompts included.
        logging.getLogger("azure.monitor.opentelemetry.exporter").setLevel(logging.CRITICAL + 1)
        self._recorder = _ReplyRecorder()
        self._silent = False
        entra = (
            {"credential": None, "authentication_policy": TokenPolicy(credential, connection.scope)}
            if credential
            else {}
        )
        # The exporter parses the variable even when given a string, and fails on a quote or a final `;`.
        as_typed = os.environ.pop(CONNECTION_STRING, None)
        try:
            self._exporter = AzureMonitorTraceExporter(
                connection_string=connection.text,
                disable_offline_storage=True,  # The queue retries, and prompts stay in the state directory.
                max_envelopes_per_second=0,  # Past its limit it would drop spans and report success.
                timeout=_CONNECT_SECONDS,
                read_timeout=_READ_SECONDS,
                retry_policy=self._recorder,
                # On a kept connection that has died, a request is lost in a way that leaves it in doubt.
                headers={"Connection": "close"},
                **entra,
            )
        finally:
            if as_typed is not None:
                os.environ[CONNECTION_STRING] = as_typed

    def send(self, spans: Sequence[ReadableSpan]) -> dict[int, DeliveryError]:
        """The spans that were not taken, by their place. Raises if the request failed as a whole."""
        self._check_answers()
        self._recorder.seen = None
        try:
            self._exporter.export(spans)
        except (AttributeError, TypeError, ValueError):  # The exporter trusts known attributes' types.
            self._recorder.seen = None
        seen, self._recorder.seen = self._recorder.seen, None
        if seen is None:
            raise DeliveryError("The Azure Monitor exporter cannot encode a span of it.", retryable=False)
        if isinstance(seen, NoTokenError):
            raise DeliveryError(str(seen), retryable=True)
        if isinstance(seen, AzureError):
            self._silent = _was_sent(seen)
            raise DeliveryError(_SILENT, retryable=True, in_doubt=self._silent)
        return _refused(seen, spans)

    def _check_answers(self) -> None:
        """After a lost reply, an empty request must get one, so that an outage puts no more in doubt."""
        if self._silent:
            with suppress(AzureError, NoTokenError):
                self._exporter.client.track([])
            if isinstance(self._recorder.seen, Exception):
                raise DeliveryError(_SILENT, retryable=True)
            self._silent = False

    def close(self) -> None:
        self._exporter.shutdown()
        self._exporter.client.close()


def _was_sent(error: AzureError) -> bool:
    """False if no connection was made, or if the upload timed out, which urllib3 reports as an abort."""
    cause: Any = error.inner_exception
    while isinstance(cause, Exception) and cause.args and isinstance(cause.args[-1], Exception):
        cause = cause.args[-1]
    return not isinstance(error, ServiceRequestError) and not isinstance(cause, TimeoutError)


def _refused(response: Any, spans: Sequence[ReadableSpan]) -> dict[int, DeliveryError]:
    status, asked = response.status_code, retry_after(response.headers.get("Retry-After"))
    try:
        errors = msgspec.json.decode(response.content, type=_Receipt).errors or []
    except msgspec.MsgspecError:
        if status in (200, 206):
            raise DeliveryError(
                f"What answered is not Application Insights. Check {CONNECTION_STRING} and any proxy.",
                retryable=True,
            ) from None
        errors = []
    if status not in (200, 206):
        raise _refusal(status, (errors[0].message or "") if errors else "", asked)
    # Each span is one item, and its events follow it. An event cannot be sent again without its span.
    places: dict[int | None, int] = {}
    index = 0
    for place, span in enumerate(spans):
        places[index] = place
        index += 1 + len(span.events)
    return {
        places[e.index]: _refusal(e.status_code or 400, e.message or "", asked)
        for e in errors
        if e.index in places
    }


def _refusal(status: int, message: str, retry_after: float) -> DeliveryError:
    """The service's own words are never repeated, since they can quote a prompt."""
    message = message.lower()
    if "sampled out" in message:
        return DeliveryError(
            "Application Insights' ingestion sampling dropped it. Under Usage and estimated costs, set "
            "Data sampling to 100%.",
            retryable=False,
        )
    wrong_key = "instrumentation key" in message
    if status in _REJECTIONS and not wrong_key:
        return DeliveryError(f"Application Insights rejected it with status {status}.", retryable=False)
    fix = _FIXES.get(status, _WRONG_RESOURCE if wrong_key else "")
    return DeliveryError(
        f"Application Insights answered {status}. {fix}".rstrip(), retryable=True, retry_after=retry_after
    )

"""One request through the Azure Monitor exporter, and what became of each span in it.

The exporter answers only success or failure. So its retry policy is replaced by one that never
retries and keeps the reply, which says what was refused and whether to try again.
"""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from azure.core.credentials import TokenCredential
from azure.core.exceptions import AzureError, ServiceRequestError
from azure.core.pipeline import PipelineRequest, PipelineResponse
from azure.core.pipeline.policies import HTTPPolicy
from azure.monitor.opentelemetry.exporter import AzureMonitorTraceExporter
from opentelemetry.sdk.trace import ReadableSpan

from otel_eval_forwarder.appinsights.connection import CONNECTION_STRING, Connection
from otel_eval_forwarder.appinsights.failures import DeliveryError, refusal
from otel_eval_forwarder.appinsights.tokens import NoTokenError, TokenPolicy
from otel_eval_forwarder.retry import retry_after

_CONNECT_SECONDS = 4
_READ_SECONDS = 100  # Patience is cheap, since a request that is given up on may have been stored.
_SILENT = "Application Insights' ingestion endpoint did not answer."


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


class Ingestion:
    """Serves one thread at a time. Import this module only once the exporter's off switches are set."""

    def __init__(self, connection: Connection, credential: TokenCredential | None) -> None:
        # It logs each rejected envelope whole, prompts included.
        logging.getLogger("azure.monitor.opentelemetry.exporter").setLevel(logging.CRITICAL + 1)
        self._recorder = _ReplyRecorder()
        self._silent = False
        entra = (
            {"credential": None, "authentication_policy": TokenPolicy(credential, connection.scope)}
            if credential
            else {}
        )
        # It parses the variable even when given a string, and fails on a quote or a last semicolon.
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
        except (AttributeError, TypeError, ValueError):  # It trusts the types of well-known attributes.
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
        raise refusal(status, (errors[0].message or "") if errors else "", asked)
    # Each span is one item, and its events follow it. An event cannot be sent again without its span.
    places: dict[int | None, int] = {}
    index = 0
    for place, span in enumerate(spans):
        places[index] = place
        index += 1 + len(span.events)
    return {
        places[e.index]: refusal(e.status_code or 400, e.message or "", asked)
        for e in errors
        if e.index in places
    }

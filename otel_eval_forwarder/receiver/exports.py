"""What HTTP and gRPC share: refusals, replies, access, back-pressure, and the storing of an export."""

import asyncio
import hmac
import logging
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.rpc import code_pb2, error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.memory import LARGE_WORK
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.bundles import Rejections, TooLargeError, UndecodableError
from otel_eval_forwarder.otlp.costs import check_protobuf
from otel_eval_forwarder.otlp.json_encoding import to_protobuf
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.rate_limited_log import RateLimitedLog
from otel_eval_forwarder.receiver.compression import decompress
from otel_eval_forwarder.receiver.protocols import Mismatch
from otel_eval_forwarder.settings import PREFIX, Settings

RETRY_SECONDS = 1  # An SDK gives an export 10 s in all, so a longer pause leaves it few tries.


class Refusal(Enum):
    """How each refusal is spelt in HTTP and gRPC, after OTLP's "Failures" and "Throttling" sections.

    Exporters retry 503 and UNAVAILABLE but drop the data after 500, INTERNAL or UNKNOWN. So whatever is
    not the request's own fault is `RETRY`. RESOURCE_EXHAUSTED without RetryInfo is not retried.
    """

    INVALID = ("invalid", 400, code_pb2.INVALID_ARGUMENT)
    DENIED = ("denied", 401, code_pb2.UNAUTHENTICATED)
    FROM_PAGE = ("from_page", 403, code_pb2.PERMISSION_DENIED)
    NOT_FOUND = ("invalid", 404, code_pb2.NOT_FOUND)
    NOT_POST = ("invalid", 405, code_pb2.UNIMPLEMENTED)
    TOO_LARGE = ("too_large", 413, code_pb2.RESOURCE_EXHAUSTED)
    UNSUPPORTED = ("invalid", 415, code_pb2.INVALID_ARGUMENT)
    RETRY = ("retry", 503, code_pb2.UNAVAILABLE)

    def __init__(self, label: str, http_status: int, grpc_code: int) -> None:
        self.label, self.http_status, self.grpc_code = label, http_status, grpc_code


class RefusedError(Exception):
    def __init__(self, refusal: Refusal, message: str) -> None:
        super().__init__(message)
        self.refusal = refusal

    def status(self) -> status_pb2.Status:
        status = status_pb2.Status(code=self.refusal.grpc_code, message=str(self))
        if self.refusal is Refusal.RETRY:
            status.details.add().Pack(retry_info())
        return status


def retry_info() -> error_details_pb2.RetryInfo:
    return error_details_pb2.RetryInfo(retry_delay=Duration(seconds=RETRY_SECONDS))


_REPLIES: dict[Signal, tuple[Callable[..., Message], str]] = {
    Signal.TRACES: (ExportTraceServiceResponse, "rejected_spans"),
    Signal.LOGS: (ExportLogsServiceResponse, "rejected_log_records"),
    Signal.METRICS: (ExportMetricsServiceResponse, "rejected_data_points"),
}


def reply_to(signal: Signal, rejections: Rejections) -> Message:
    """`partial_success` stays unset unless something was refused."""
    kind, count_field = _REPLIES[signal]
    if not rejections.count:
        return kind()
    return kind(partial_success={count_field: rejections.count, "error_message": rejections.cause})


log = logging.getLogger(__name__)

Sink = Callable[[Signal, bytes, Rejections], None]
"""Stores a protobuf export durably, or raises."""

READ_SECONDS = 30  # The time for a whole request to arrive. Exporters give up after 10 s by default.
WAIT_SECONDS = 3  # The longest wait in a queue. A refusal then still leaves the exporter time to try again.
_THREADS = 2  # One decodes while the other waits for the disk.
_MAX_REQUESTS = 256  # In flight. More would wait for seconds, and their bodies with them.
_SPARE_BYTES = 16 * 2**20  # In flight beside one request of the greatest size.
_LARGE_BYTES = 2 * 2**20  # Decoding takes many times a request's size, so larger ones take turns.

BUSY = "The sidecar has more exports than it can store just now."


@dataclass
class Request:
    signal: Signal
    size: int = 0


class Exports:
    """Admits and stores exports. Only the event loop may call it."""

    def __init__(self, settings: Settings, metrics: Metrics, sink: Sink) -> None:
        self._settings, self._metrics, self._sink = settings, metrics, sink
        self._token = settings.otlp_token.get_secret_value() if settings.otlp_token else None
        self.limit = int(settings.max_request_bytes)
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="export")
        self._released = asyncio.Event()
        self._requests = self._bytes = 0
        self._notices = RateLimitedLog(log, time.monotonic)

    @contextmanager
    def admit(self, signal: Signal, authorization: str) -> Iterator[Request]:
        """Covers a request from its headers to its reply, and counts how it ended."""
        request = Request(signal)
        self._requests += 1
        try:
            self._check_token(authorization)
            if self._requests > _MAX_REQUESTS:
                raise RefusedError(Refusal.RETRY, BUSY)
            yield request
        except Exception as error:  # noqa: BLE001 (whatever went wrong, the reply must be one of OTLP's)
            # Its frames hold the body. Left in a cycle, they would wait for the garbage collector.
            traceback.clear_frames(error.__traceback__)
            raise self._count(signal, _as_refusal(error)) from None
        else:
            self._metrics.exports.labels(signal, "accepted").inc()
        finally:
            self._requests -= 1
            self._bytes -= request.size
            self._released.set()

    async def wait_for_room(self, size: int) -> None:
        """Wait until so many more bytes fit. Requests that were all read in part would refuse one another."""
        self.check_size(size)
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                while self._bytes + size > self.limit + _SPARE_BYTES:
                    self._released.clear()
                    await self._released.wait()
        except TimeoutError:
            raise RefusedError(Refusal.RETRY, BUSY) from None

    def grow(self, request: Request, size: int) -> None:
        """Account for bytes that have arrived, or are about to."""
        request.size += size
        self._bytes += size
        self.check_size(request.size)
        if self._bytes > self.limit + _SPARE_BYTES:
            raise RefusedError(Refusal.RETRY, BUSY)

    def check_size(self, size: int) -> None:
        if size > self.limit:
            raise TooLargeError(
                f"It is past {PREFIX}MAX_REQUEST_BYTES ({self.limit}) uncompressed. Send smaller batches."
            )

    async def export(
        self, request: Request, body: bytes, *, encoding: str = "identity", is_json: bool = False
    ) -> Rejections:
        """Returns once the export is stored."""
        arguments = request.signal, body, encoding, is_json, time.monotonic() + WAIT_SECONDS
        rejections = await asyncio.wrap_future(self._threads.submit(self._store, *arguments))
        if rejections.count:
            self._metrics.rejected_spans.inc(rejections.count)
            self._notices.warn(
                Rejections, f"Part of an export of {request.signal} was refused. {rejections.cause}"
            )
        return rejections

    def refuse_connection(self, mismatch: Mismatch) -> str:
        """Count a connection that speaks the wrong protocol. Returns the hint."""
        self._metrics.exports.labels("unknown", mismatch).inc()
        self._notices.warn(mismatch, hint := mismatch.hint(self._settings))
        return hint

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _store(self, signal: Signal, body: bytes, encoding: str, is_json: bool, latest: float) -> Rejections:
        if time.monotonic() > latest:
            raise RefusedError(Refusal.RETRY, BUSY)
        export, rejections = decompress(body, encoding, _LARGE_BYTES), Rejections()
        is_large = len(export) > _LARGE_BYTES
        with LARGE_WORK if is_large else nullcontext():
            if is_large:
                export = decompress(body, encoding, self.limit)
            self.check_size(len(export))
            if is_json:
                export = to_protobuf(signal, export, rejections)
            check_protobuf(signal, export)
            self._sink(signal, export, rejections)
        return rejections

    def _count(self, signal: Signal, refused: RefusedError) -> RefusedError:
        self._metrics.exports.labels(signal, refused.refusal.label).inc()
        self._notices.warn(refused.refusal, f"An export of {signal} was refused. {refused}")
        return refused

    def _check_token(self, authorization: str) -> None:
        if self._token is None:
            return
        scheme, _, offered = authorization.strip().partition(" ")
        offered_bytes, wanted = (t.strip().encode(errors="surrogateescape") for t in (offered, self._token))
        if scheme.lower() != "bearer" or not hmac.compare_digest(offered_bytes, wanted):
            raise RefusedError(Refusal.DENIED, f"Send {PREFIX}OTLP_TOKEN as `Authorization: Bearer TOKEN`.")


def _as_refusal(error: Exception) -> RefusedError:
    match error:
        case RefusedError():
            return error
        case UndecodableError():
            return RefusedError(Refusal.INVALID, str(error))
        case TooLargeError():
            return RefusedError(Refusal.TOO_LARGE, str(error))
        case ForwarderError():
            return RefusedError(Refusal.RETRY, str(error))
        case TimeoutError() | ConnectionError():
            return RefusedError(Refusal.RETRY, "The request did not arrive whole in time.")
    return RefusedError(Refusal.RETRY, f"It could not be stored: {type(error).__name__}.")

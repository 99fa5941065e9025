"""Sends queued exports to an OTLP back end, in order and at least once.

Replies are judged by OTLP's "Failures" and "Throttling" sections. The SDK's exporters are not used: they
take SDK objects, not bytes, and sleep between their own retries.
"""

from contextlib import suppress
from typing import Any, Protocol

import grpc
import msgspec
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otel_eval_forwarder.http_client import USER_AGENT, HttpClient, NoReplyError
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.relay.exporter import Attempt, Result
from otel_eval_forwarder.relay.queue import SCORES, Queue, Queued, signal_of
from otel_eval_forwarder.relay.targets import Target
from otel_eval_forwarder.settings import PREFIX

_TIMEOUT_SECONDS = 10  # OTLP's default, to which a large export adds a second for each MiB.
_HTTP_RETRIES = (429, 502, 503, 504)
_BAD_DATA = (400, 413)
_GRPC_RETRIES = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")

# One request for each export cannot keep up over a long round trip. Past this backlog, exports are
# joined end to end, which in protobuf is the export that holds them all.
_BACKLOG = 64
_JOINED_EXPORTS, _JOINED_BYTES = 1000, 2**20  # Well under the 4 MiB that gRPC servers take by default.
_FATES = {
    Result.PARTIAL: "They are not sent again",
    Result.RETRY: "They are kept, and sent again",
    Result.REJECTED: "OTLP forbids a retry, so they are lost",
}


class Sender(Protocol):
    """Makes one attempt to send one export."""

    def send(self, signal: Signal, export: bytes) -> Attempt: ...

    def close(self) -> None: ...


def sender_for(target: Target) -> Sender:
    return GrpcSender(target) if target.protocol == "grpc" else HttpSender(target)


class ToBackend:
    """The destination for one of the relay's signals, or for score events."""

    longest_pause = 10  # One small request every few seconds does a struggling back end no harm.

    def __init__(self, queue: Queue, name: str, sender: Sender, metrics: Metrics) -> None:
        self.name = name
        self._queue, self._sender, self._metrics = queue, sender, metrics
        self._joined_bytes = _JOINED_BYTES
        """Lowered when the back end refuses a request as too large."""
        self._singly_until = 0
        """The last row of a joined request that was rejected, perhaps for one export's sake."""
        for loss in ("partial", "rejected", "dropped"):  # An alert on a rate needs the zero before a loss.
            metrics.relayed.labels(name, loss)

    def send_next(self, now: float) -> list[tuple[Queued, Attempt]]:
        while True:
            rows, body = self._next_request(now)
            if not rows:
                return []
            attempt = self._sender.send(signal_of(self.name), body)
            if attempt.too_large:
                self._joined_bytes = min(self._joined_bytes, len(body) // 2)
                if len(rows) > 1 or self._queue.split(rows[0]):
                    continue
            elif attempt.result is Result.REJECTED and len(rows) > 1:
                self._singly_until = max(row.id for row in rows)
                continue
            return [(row, attempt) for row in rows]

    def count(self, result: Result) -> None:
        self._metrics.relayed.labels(self.name, result).inc()

    def describe(self, attempt: Attempt) -> str:
        setting = f"{PREFIX}{'RESULTS' if self.name == SCORES else 'RELAY'}_ENDPOINT"
        return f"Sending {self.name}: the back end at {setting} {attempt.cause}. {_FATES[attempt.result]}."

    def _next_request(self, now: float) -> tuple[list[Queued], bytes]:
        rows: list[Queued] = []
        body = bytearray()
        most = _JOINED_EXPORTS if self._queue.waiting[self.name] > _BACKLOG else 1
        for row in self._queue.due(self.name, now, most, self._joined_bytes):
            export = unpack(row.packed)
            if rows and (rows[0].id <= self._singly_until or len(body) + len(export) > self._joined_bytes):
                break
            rows.append(row)
            body += export
        return rows, bytes(body)


class HttpSender:
    def __init__(self, target: Target) -> None:
        self._client = HttpClient(target.url.geturl(), tls=target.tls(), reuse=True)
        self._headers = target.headers | {"content-type": "application/x-protobuf"}
        self._patient = target.patient

    def send(self, signal: Signal, export: bytes) -> Attempt:
        try:
            reply = self._client.request(signal.http_path, export, self._headers, seconds=_timeout(export))
        except NoReplyError as error:
            return Attempt(Result.RETRY, str(error))
        status, cause = reply.status, f"answered {reply.status}"
        if reply.ok and not reply.is_web_page:
            return _accepted(reply.body)
        if reply.ok:
            cause += " with a web page, so it is no OTLP receiver. Check the port, and any proxy's sign-in"
        elif status < 400:
            cause += ", a redirect that cannot be followed safely. Set the address that it names"
        elif status not in _HTTP_RETRIES and (status in _BAD_DATA or not self._patient):
            return Attempt(Result.REJECTED, cause, too_large=status == 413)
        return Attempt(Result.RETRY, cause, reply.retry_after)

    def close(self) -> None:
        self._client.close()


class GrpcSender:
    def __init__(self, target: Target) -> None:
        self._metadata = tuple(
            (n, v.encode() if n.endswith("-bin") else v) for n, v in target.headers.items()
        )
        options = [
            ("grpc.primary_user_agent", USER_AGENT),
            # The relay has its own pauses. gRPC's would add up to two minutes to each outage.
            ("grpc.initial_reconnect_backoff_ms", 200),
            ("grpc.max_reconnect_backoff_ms", 1000),
        ]
        name = f"dns:///{target.address}"
        if target.url.scheme == "https":
            certificate, key = [file.read_bytes() for file in target.identity or ()] or (None, None)
            authorities = target.ca_file.read_bytes() if target.ca_file else None
            credentials = grpc.ssl_channel_credentials(authorities, key, certificate)
            self._channel = grpc.secure_channel(name, credentials, options)
        else:
            self._channel = grpc.insecure_channel(name, options)

    def send(self, signal: Signal, export: bytes) -> Attempt:
        method: Any = self._channel.unary_unary(f"/{signal.grpc_service}/Export")
        try:
            return _accepted(method(export, timeout=_timeout(export), metadata=self._metadata))
        except grpc.RpcError as error:
            code, asked = error.code().name, _retry_delay(error)
            cause, exhausted = f"gave gRPC status {code}", code == "RESOURCE_EXHAUSTED"
            if code in _GRPC_RETRIES or (exhausted and asked is not None):
                return Attempt(Result.RETRY, cause, asked or 0)
            return Attempt(Result.REJECTED, cause, too_large=exhausted)

    def close(self) -> None:
        self._channel.close()


class _PartialSuccess(msgspec.Struct, rename="camel"):
    rejected_spans: int = 0
    rejected_log_records: int = 0
    rejected_data_points: int = 0


class _JsonResponse(msgspec.Struct, rename="camel"):
    partial_success: _PartialSuccess = msgspec.field(default_factory=_PartialSuccess)


def _timeout(export: bytes) -> float:
    return _TIMEOUT_SECONDS + len(export) / 2**20


def _accepted(reply: bytes) -> Attempt:
    """In protobuf, the three signals' replies have one layout. Some back ends answer in JSON regardless."""
    refused = 0
    with suppress(DecodeError, msgspec.MsgspecError):
        if reply.startswith(b"{"):
            partial = msgspec.json.decode(reply, type=_JsonResponse, strict=False).partial_success
            refused = sum(msgspec.structs.astuple(partial))
        else:
            refused = ExportTraceServiceResponse.FromString(reply).partial_success.rejected_spans
    return Attempt(Result.PARTIAL, f"refused {refused} item(s)") if refused else Attempt(Result.SENT)


def _retry_delay(error: Any) -> float | None:
    details = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b"")
    info = error_details_pb2.RetryInfo()
    with suppress(DecodeError):
        if any(detail.Unpack(info) for detail in status_pb2.Status.FromString(details).details):
            return float(info.retry_delay.ToNanoseconds() / 1e9)
    return None

"""Sends queued exports to an OTLP back end, in order and at least once.

The SDK's exporters are not used: they take SDK objects, not bytes, and sleep between their own retries.
"""

from contextlib import suppress
from typing import Any, Protocol

import grpc
import requests
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otel_eval_forwarder import __version__
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.backoff import retry_after
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.relay.exporter import Attempt, Result
from otel_eval_forwarder.relay.queue import Queue, Queued
from otel_eval_forwarder.relay.targets import Target

_USER_AGENT = f"otel-eval-forwarder/{__version__}"
_TIMEOUT_SECONDS = 10  # OTLP's default, to which a large export adds a second for each MiB.
_REPLY_BYTES = 65_536
_HTTP_RETRIES = (429, 502, 503, 504)
_GRPC_RETRIES = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")


class Sender(Protocol):
    def send(self, signal: Signal, export: bytes) -> Attempt: ...

    def close(self) -> None: ...


class HttpSender:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._session = requests.Session()
        self._session.headers.update({"user-agent": _USER_AGENT} | target.headers)
        self._session.headers["content-type"] = "application/x-protobuf"
        self._session.auth = lambda request: request  # Otherwise ~/.netrc would replace Authorization.
        if target.identity:
            self._session.cert = str(target.identity[0]), str(target.identity[1])

    def send(self, signal: Signal, export: bytes) -> Attempt:
        url, authorities = self._target.url, self._target.ca_file
        try:
            with self._session.post(
                url._replace(path=url.path + signal.http_path).geturl(),
                export,
                timeout=_timeout(export),
                verify=str(authorities) if authorities else True,
                allow_redirects=False,  # Following one would show the headers to another host.
                stream=True,
            ) as response:
                reply = next(response.iter_content(_REPLY_BYTES), b"")
        except requests.exceptions.SSLError:
            return Attempt(Result.RETRY, "failed the TLS handshake")
        except OSError:
            return Attempt(Result.RETRY, "cannot be reached over HTTP")
        status = response.status_code
        if status // 100 == 2:
            return _accepted(reply)
        result = Result.RETRY if status in _HTTP_RETRIES else Result.REJECTED
        return Attempt(result, f"answered {status}", retry_after(response.headers.get("Retry-After")))

    def close(self) -> None:
        self._session.close()


class GrpcSender:
    def __init__(self, target: Target) -> None:
        self._metadata = tuple(
            (n, v.encode() if n.endswith("-bin") else v) for n, v in target.headers.items()
        )
        options = [
            ("grpc.primary_user_agent", _USER_AGENT),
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
            retry = code in _GRPC_RETRIES or (code == "RESOURCE_EXHAUSTED" and asked is not None)
            return Attempt(Result.RETRY if retry else Result.REJECTED, f"gave gRPC status {code}", asked or 0)

    def close(self) -> None:
        self._channel.close()


def _timeout(export: bytes) -> float:
    return _TIMEOUT_SECONDS + len(export) / 2**20


def _accepted(reply: bytes) -> Attempt:
    """The three signals' replies have the same layout."""
    with suppress(DecodeError):
        if refused := ExportTraceServiceResponse.FromString(reply).partial_success.rejected_spans:
            return Attempt(Result.PARTIAL, f"refused {refused} item(s)")
    return Attempt(Result.SENT)


def _retry_delay(error: Any) -> float | None:
    details = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b"")
    info = error_details_pb2.RetryInfo()
    with suppress(DecodeError):
        if any(detail.Unpack(info) for detail in status_pb2.Status.FromString(details).details):
            return float(info.retry_delay.ToNanoseconds() / 1e9)
    return None


# Sends one signal's exports to the relay's back end, in order and at least once.

# One request for each export cannot keep up over a long round trip. Past this backlog, exports are
# joined end to end, which in protobuf is the export that holds them all.
_BACKLOG = 64
_JOINED_EXPORTS, _JOINED_BYTES = 1000, 2**20  # Well under the 4 MiB that gRPC servers take by default.
_FATES = {
    Result.PARTIAL: "They are not sent again",
    Result.RETRY: "They are kept, and sent again",
    Result.REJECTED: "OTLP forbids a retry, so they are lost",
}


class ToRelay:
    longest_pause = 10  # One small request every few seconds does a struggling back end no harm.

    def __init__(self, queue: Queue, signal: Signal, sender: Sender, metrics: Metrics) -> None:
        self.name = signal
        self._queue, self._sender, self._metrics = queue, sender, metrics
        self._singly_until = 0
        """The last row of a joined request that was rejected, perhaps for one export's sake."""
        for loss in ("partial", "rejected", "dropped"):  # An alert on a rate needs the zero before a loss.
            metrics.relayed.labels(signal, loss)

    def send_next(self, now: float) -> list[tuple[Queued, Attempt]]:
        rows: list[Queued] = []
        body = bytearray()
        most = _JOINED_EXPORTS if self._queue.waiting[self.name] > _BACKLOG else 1
        for row in self._queue.due(self.name, now, most, _JOINED_BYTES):
            export = unpack(row.packed)
            if rows and (rows[0].id <= self._singly_until or len(body) + len(export) > _JOINED_BYTES):
                break
            rows.append(row)
            body += export
        if not rows:
            return []
        attempt = self._sender.send(self.name, bytes(body))
        if attempt.result is Result.REJECTED and len(rows) > 1:
            self._singly_until = rows[-1].id
            return self.send_next(now)
        return [(row, attempt) for row in rows]

    def count(self, result: Result) -> None:
        self._metrics.relayed.labels(self.name, result).inc()

    def describe(self, attempt: Attempt) -> str:
        return f"Relaying {self.name}: the back end {attempt.cause}. {_FATES[attempt.result]}."

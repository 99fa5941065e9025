"""One attempt to send an export, judged by OTLP's "Failures" and "Throttling" sections.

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
from otel_eval_forwarder.delivery.exporter import Attempt, Result
from otel_eval_forwarder.delivery.relay.target import Target
from otel_eval_forwarder.otlp.backoff import retry_after
from otel_eval_forwarder.otlp.signals import Signal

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

"""OTLP receivers that share no code with the sidecar: gRPC from OTLP's own stubs, and plain HTTP."""

import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from google.protobuf.duration_pb2 import Duration
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2, logs_service_pb2_grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.environment import free_port

REQUESTS = {
    "traces": trace_service_pb2.ExportTraceServiceRequest,
    "logs": logs_service_pb2.ExportLogsServiceRequest,
    "metrics": metrics_service_pb2.ExportMetricsServiceRequest,
}
_REPLIES = {
    "traces": trace_service_pb2.ExportTraceServiceResponse,
    "logs": logs_service_pb2.ExportLogsServiceResponse,
    "metrics": metrics_service_pb2.ExportMetricsServiceResponse,
}
_REGISTER = {
    "traces": trace_service_pb2_grpc.add_TraceServiceServicer_to_server,
    "logs": logs_service_pb2_grpc.add_LogsServiceServicer_to_server,
    "metrics": metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server,
}


def export(signal, name):
    request = REQUESTS[signal]()
    if signal == "traces":
        span = request.resource_spans.add().scope_spans.add().spans.add(name=name, span_id=b"s" * 8)
        span.trace_id = name.encode().ljust(16, b".")[:16]
    elif signal == "logs":
        request.resource_logs.add().scope_logs.add().log_records.add(event_name=name)
    else:
        request.resource_metrics.add().scope_metrics.add().metrics.add(name=name)
    return request.SerializeToString()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Backend:
    """`refuse(signal, body)` may give an HTTP status or a gRPC code's name. A restart keeps the port."""

    def __init__(self, tls=None):
        self.port, self.tls = free_port(), tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.received, self.headers, self.requests = [], {}, 0
        self.refuse = lambda signal, body: None
        self.retry_after, self.rejected_items = None, 0
        self.reply_headers, self.reply_body = {}, None
        """For HTTP only."""

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def span_names(self):
        requests = [REQUESTS[signal].FromString(body) for signal, body in self.received if signal == "traces"]
        groups = [
            scope for request in requests for group in request.resource_spans for scope in group.scope_spans
        ]
        return [span.name for scope in groups for span in scope.spans]

    def take(self, signal, body, headers):
        self.requests += 1
        self.headers = headers
        if not (refusal := self.refuse(signal, body)):
            self.received.append((signal, body))
        reply = trace_service_pb2.ExportTraceServiceResponse()
        if self.rejected_items:
            reply.partial_success.rejected_spans = self.rejected_items
        return refusal, reply


class HttpBackend(Backend):
    protocol = "http/protobuf"

    def start(self):
        backend = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                length = int(self.headers["Content-Length"])
                if len(body := self.rfile.read(length)) < length:
                    return
                headers = {name.lower(): value for name, value in self.headers.items()} | {":path": self.path}
                status, reply = backend.take(self.path.rpartition("/v1/")[2], body, headers)
                self.send_response(status or 200)
                if backend.retry_after:
                    self.send_header("Retry-After", str(backend.retry_after))
                for name, value in backend.reply_headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(backend.reply_body or reply.SerializeToString())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if self.tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.tls.ca)
            context.load_cert_chain(self.tls.cert, self.tls.key)
            context.verify_mode = ssl.CERT_REQUIRED
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class GrpcBackend(Backend):
    protocol = "grpc"

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(2))
        for signal, register in _REGISTER.items():
            register(
                SimpleNamespace(Export=lambda *call, signal=signal: self._export(signal, *call)), self._server
            )
        if self.tls:
            pair = self.tls.key.read_bytes(), self.tls.cert.read_bytes()
            credentials = grpc.ssl_server_credentials([pair], self.tls.ca.read_bytes(), True)
            self._server.add_secure_port(f"127.0.0.1:{self.port}", credentials)
        else:
            self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()

    def _export(self, signal, request, context):
        code, reply = self.take(signal, request.SerializeToString(), dict(context.invocation_metadata()))
        if code and self.retry_after:
            status = status_pb2.Status(code=grpc.StatusCode[code].value[0])
            status.details.add().Pack(
                error_details_pb2.RetryInfo(retry_delay=Duration(seconds=self.retry_after))
            )
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        if code:
            context.abort(grpc.StatusCode[code], "a secret prompt")
        return _REPLIES[signal].FromString(reply.SerializeToString())


BACKENDS = (HttpBackend, GrpcBackend)

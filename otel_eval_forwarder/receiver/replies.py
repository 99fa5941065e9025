"""The reply to an accepted export."""

from collections.abc import Callable

from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.signals import Signal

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

"""OTLP's three signals, and where each is sent."""

from enum import StrEnum

from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.metrics.v1.metrics_pb2 import Metric
from opentelemetry.proto.trace.v1.trace_pb2 import Span


class Signal(StrEnum):
    TRACES = "traces"
    LOGS = "logs"
    METRICS = "metrics"

    @property
    def request_type(self) -> type[Message]:
        if self is Signal.TRACES:
            return ExportTraceServiceRequest
        return ExportLogsServiceRequest if self is Signal.LOGS else ExportMetricsServiceRequest

    @property
    def item_type(self) -> type[Message]:
        return Span if self is Signal.TRACES else LogRecord if self is Signal.LOGS else Metric

    @property
    def http_path(self) -> str:
        return f"/v1/{self}"

    @property
    def grpc_service(self) -> str:
        name = "trace" if self is Signal.TRACES else self.value
        return f"opentelemetry.proto.collector.{name}.v1.{name.title()}Service"

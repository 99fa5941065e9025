"""OTLP's three signals, and where each is sent."""

from enum import StrEnum


class Signal(StrEnum):
    TRACES = "traces"
    LOGS = "logs"
    METRICS = "metrics"

    @property
    def http_path(self) -> str:
        return f"/v1/{self}"

    @property
    def grpc_service(self) -> str:
        name = "trace" if self is Signal.TRACES else self.value
        return f"opentelemetry.proto.collector.{name}.v1.{name.title()}Service"

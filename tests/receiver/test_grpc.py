import threading

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter as GrpcMetrics
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter as HttpMetrics
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, MetricExportResult

from otel_eval_forwarder.otlp.signals import Signal
from tests.receiver.clients import LIMIT, call, counted, export_of_size, fresh
from tests.support.traffic import export

COMPRESSIONS = [grpc.Compression.NoCompression, grpc.Compression.Gzip]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_success_leaves_partial_success_unset(sidecar, compression):
    span, agent = fresh()
    assert call(sidecar.grpc, export([span]), compression=compression) == b""
    assert counted(sidecar, agent) == 1


@pytest.mark.parametrize("signal", Signal)
def test_an_empty_request_succeeds(sidecar, signal):
    assert call(sidecar.grpc, b"", signal) == b""


def test_a_bad_span_does_not_cost_its_neighbours(sidecar):
    (bad, _), (good, agent) = fresh(span_id=bytes(8)), fresh()
    reply = ExportTraceServiceResponse.FromString(call(sidecar.grpc, export([bad, good])))
    assert reply.partial_success.rejected_spans == 1
    assert counted(sidecar, agent) == 1


def test_undecodable_data_is_an_invalid_argument(sidecar):
    with pytest.raises(grpc.RpcError) as raised:
        call(sidecar.grpc, b"\x0a\xff\xff")
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_the_limit_applies_after_decompression_and_is_not_retried(sidecar, compression):
    assert call(sidecar.grpc, export_of_size(LIMIT), compression=compression) == b""
    with pytest.raises(grpc.RpcError) as raised:
        call(sidecar.grpc, export_of_size(LIMIT + 1), compression=compression)
    assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "google.rpc.retryinfo-bin" not in dict(raised.value.trailing_metadata())


@pytest.mark.parametrize("count", [3, 9])
def test_stalled_calls_hold_up_no_other(sidecar, count):
    released, (span, agent) = threading.Event(), fresh()
    with grpc.insecure_channel(sidecar.grpc) as channel:
        method = channel.stream_unary(f"/{Signal.TRACES.grpc_service}/Export")
        stalled = [method.future(iter(released.wait, True)) for _ in range(count)]
        try:
            assert (
                channel.unary_unary(f"/{Signal.TRACES.grpc_service}/Export")(export([span]), timeout=20)
                == b""
            )
            assert not all(one.done() for one in stalled)
        finally:
            released.set()
    assert counted(sidecar, agent) == 1


def test_metrics_and_logs_succeed_on_both_ports(sidecar):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader])
    provider.get_meter("shop").create_counter("orders").add(1)
    data = reader.get_metrics_data()
    for exporter in (
        GrpcMetrics(sidecar.grpc, insecure=True),
        HttpMetrics(f"http://{sidecar.http}/v1/metrics"),
    ):
        assert exporter.export(data) is MetricExportResult.SUCCESS
    logs = ExportLogsServiceRequest()
    logs.resource_logs.add().scope_logs.add().log_records.add().body.string_value = "Started."
    assert call(sidecar.grpc, logs.SerializeToString(), Signal.LOGS) == b""
    assert sidecar.send(logs.SerializeToString(), "/v1/logs") == b""

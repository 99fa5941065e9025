"""From stock exporters, through the real process and the real Azure SDKs, to the stand-in."""

from collections import Counter

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.standins.foundry import FoundryStandIn
from tests.support.sidecar import Sidecar, rows, until
from tests.support.traffic import agent_attributes, sentence, traces


def emit(exporter, agent, count):
    """Returns the IDs of the valid traces. Every tenth has no answer."""
    provider, valid = TracerProvider(), set()
    provider.add_span_processor(BatchSpanProcessor(exporter, max_export_batch_size=45))
    tracer = provider.get_tracer("shop")
    for number in range(count):
        answer = "Done." if number % 10 else ""
        attributes = agent_attributes(agent, sentence(number), answer)
        with tracer.start_as_current_span(f"invoke_agent {agent}", attributes=attributes) as span:
            tracer.start_span("chat model").end()
        if answer:
            valid.add(f"{span.get_span_context().trace_id:032x}")
    provider.shutdown()
    return valid


def test_exactly_the_budget_of_each_agent_is_judged_once(tmp_path):
    with FoundryStandIn() as foundry, Sidecar(tmp_path, foundry.environment(), budget=10) as sidecar:
        valid = {
            "billing": emit(GrpcExporter(sidecar.grpc, insecure=True), "billing", 300),
            "travel": emit(HttpExporter(f"http://{sidecar.http}/v1/traces"), "travel", 300),
        }
        assert "Chose 20 of 540 valid traces" in sidecar.run("flush").stdout
        until(lambda: sidecar.metric("picks", state="scored") == 20)

        sidecar.send(traces(range(50), "billing"))
        assert sidecar.flush()["chosen"] == 0
        billed = foundry.billed()
        assert set(billed.values()) == {1}
        assert Counter(next(a for a in valid if t in valid[a]) for t in billed) == {
            "billing": 10,
            "travel": 10,
        }
        assert len(foundry.runs) == 4
        assert sidecar.metric("traces_total", agent="travel", outcome="no_response") == 30
        assert {row["agent"] for row in rows(sidecar.run("results", "--json"))} == set(valid)
        assert "at most 1000 turns a day" in sidecar.log
        assert "Neither delivery nor confirmation" in sidecar.log
        assert sidecar.stop() == 0
        assert "Traceback" not in sidecar.log


def test_a_window_closes_by_itself(tmp_path):
    with FoundryStandIn() as foundry, Sidecar(tmp_path, foundry.environment(), window_seconds=1) as sidecar:
        sidecar.send(traces(range(5)))
        until(lambda: len(foundry.billed()) == 5)


def test_a_dry_run_is_never_sent_later(tmp_path):
    with FoundryStandIn() as foundry:
        with Sidecar(tmp_path, foundry.environment(), budget=3, dry_run="true") as sidecar:
            sidecar.send(traces(range(20)))
            assert sidecar.flush()["chosen"] == 3
            assert "Dry run" in sidecar.log
        assert foundry.requests == []
        with Sidecar(tmp_path, foundry.environment()) as sidecar:
            sidecar.send(traces([100], "other"))
            sidecar.flush()
            until(lambda: sidecar.metric("picks", state="scored"))
        assert len(foundry.billed()) == 1

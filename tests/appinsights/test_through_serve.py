"""Delivery and confirmation by a real `serve`, to a Foundry stand-in that scores only what was ingested."""

import json
import time
from collections import Counter

import pytest
from azure.monitor.opentelemetry.exporter import AzureMonitorTraceExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from otel_eval_forwarder.appinsights.connection import DELIVERED
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.turns.summary import own_trace_id
from tests.standins.foundry import FoundryStandIn
from tests.support.sidecar import Sidecar, rows, until
from tests.support.traffic import (
    agent_attributes,
    agent_span,
    child_span,
    export,
    sentence,
    span,
    trace_id,
    traces,
)
from tests.turns.builders import INPUT, OUTPUT, spans_of
from tests.turns.captures import CAPTURES, VALID

# The baseline is drawn before duplicates are dropped, so every valid trace is chosen.
CHOOSE_ALL = {"budget": 200, "baseline_share": 1}


@pytest.fixture
def foundry(insights):
    with FoundryStandIn(insights) as stand_in:
        yield stand_in


@pytest.fixture
def serve(tmp_path, foundry, insights):
    def sidecar(*, confirm=False, **settings):
        env = foundry.environment() | insights.environment()
        return Sidecar(tmp_path, env | (insights.query_environment() if confirm else {}), **settings)

    return sidecar


def just_now(capture):
    """Its spans, moved to the last minute, since a run looks back only so far."""
    request = ExportTraceServiceRequest.FromString(capture.export(Signal.TRACES))
    spans = spans_of(request)
    shift = time.time_ns() - max(span.end_time_unix_nano for span in spans) - 10**9
    for one in spans:
        one.start_time_unix_nano += shift
        one.end_time_unix_nano += shift
    return request.SerializeToString()


def judged(foundry, wanted):
    """The last text of the query and of the response, for each item that a run made of this trace."""

    def last_text(messages):
        parts = [part for message in messages for part in message.get("parts", ())]
        return next((part["content"].strip() for part in reversed(parts) if part["type"] == "text"), None)

    items = [item["datasource_item"] for run in foundry.runs for item in run.items]
    return [(last_text(i["query"]), last_text(i["response"])) for i in items if i["trace_id"] == wanted]


def turn_of(capture):
    return capture.expected["user_text"], capture.expected["final_answer"]


def copies(insights):
    return Counter(row.trace_id for row in insights.rows() if row.is_agent)


def test_every_capture_with_a_text_and_an_answer_is_ingested_before_its_run(serve, foundry, insights):
    insights.faults.entra_only = True
    with serve(deliver="chosen", deliver_with_entra=True, **CHOOSE_ALL) as sidecar:
        for capture in CAPTURES.values():
            sidecar.send(capture.export(Signal.LOGS), "/v1/logs")
            sidecar.send(just_now(capture))
        assert sidecar.flush()["chosen"] == len(VALID)
        until(lambda: sidecar.metric("picks", state="scored") == len(VALID))
        assert "Neither delivery nor confirmation" not in sidecar.log
        assert not any(capture.expected["user_text"] in sidecar.log for capture in VALID)

    assert foundry.billed() == {capture.trace_id.hex(): 1 for capture in VALID}
    ingested = Counter(row.trace_id for row in insights.rows() if row.table in ("dependencies", "requests"))
    assert ingested == {capture.trace_id.hex(): capture.expected["span_count"] for capture in VALID}
    open_to_all = " ".join(row.unprotected for row in insights.rows())
    assert not [capture for capture in VALID if capture.expected["user_text"] in open_to_all]
    for capture in VALID:  # The stand-in reads the spans at the moment that a run is created.
        assert turn_of(capture) in judged(foundry, capture.trace_id.hex()), capture


def test_log_records_count_before_or_after_their_spans_and_across_a_crash(serve, foundry):
    early, late = CAPTURES["google-adk/event_only"], CAPTURES["openai-agents/event_only"]
    with serve(deliver="chosen", settle_seconds=600) as sidecar:
        sidecar.send(early.export(Signal.LOGS), "/v1/logs")
        sidecar.send(just_now(late))
        sidecar.send(late.export(Signal.LOGS), "/v1/logs")
    with serve(deliver="chosen") as sidecar:
        sidecar.settled(1)
        assert sidecar.metric("open_traces") == 1  # Log records alone wait for their spans.
        sidecar.send(just_now(early))
        assert sidecar.flush()["chosen"] == 2
        until(lambda: sidecar.metric("picks", state="scored") == 2)
    for capture in (early, late):
        assert judged(foundry, capture.trace_id.hex()) == [turn_of(capture)]


def test_chosen_sends_the_picks_alone_and_no_run_starts_while_ingestion_is_down(serve, foundry, insights):
    insights.faults.ingestion = [503] * 1000
    with serve(deliver="chosen", confirm=True, budget=4) as sidecar:
        sidecar.send(traces(range(30)))
        sidecar.flush()
        until(lambda: sidecar.metric("deliveries_total", result="retry"))
        assert not foundry.runs
        insights.faults.ingestion.clear()
        until(lambda: sidecar.metric("picks", state="scored") == 4)
    assert copies(insights) == foundry.billed()
    assert list(copies(insights).values()) == [1] * 4


def test_all_sends_every_trace_once_across_an_outage_and_a_crash(serve, foundry, insights):
    insights.faults.ingestion = [503] * 1000
    with serve(deliver="all", budget=4, deny_agents="judge") as sidecar:
        sidecar.send(traces(range(20)))
        sidecar.send(traces([20], answer=""))
        sidecar.send(traces([21], "judge"))
        sidecar.settled(22)
        until(lambda: sidecar.metric("deliveries_total", result="retry"))
    insights.faults.ingestion.clear()
    with serve(deliver="all", budget=4, trace_timeout_seconds=0.3) as sidecar:
        sidecar.send(export([span(22, "GET /cart")]))
        sidecar.send(traces([0]))  # An exporter's retry.
        sidecar.send(export([child_span(1)]))  # A span that comes after its trace was decided.
        until(lambda: len(insights.rows()) == 24)
        sidecar.flush()
        until(lambda: sidecar.metric("picks", state="scored") == 4)
    spans = Counter(row.trace_id for row in insights.rows())
    assert spans == {trace_id(n).hex(): 2 if n == 1 else 1 for n in range(23)}
    assert list(foundry.billed().values()) == [1] * 4


def test_all_buys_no_run_before_its_picks_are_delivered_and_delivers_the_other_candidates_too(
    serve, foundry, insights
):
    insights.faults.ingestion = [503] * 1000
    with serve(deliver="all", budget=4, window_seconds=1) as sidecar:
        sidecar.send(traces(range(10)))
        until(lambda: sidecar.metric("picks", state="chosen") and insights.authorizations)
        assert not foundry.runs
        insights.faults.ingestion.clear()
        until(lambda: sidecar.metric("picks", state="scored") == 4 and len(copies(insights)) == 10)
    assert set(copies(insights).values()) == {1}


def emit(exporters, number, *, on_child=False):
    """One trace from an application with these exporters. Returns its ID."""
    provider = TracerProvider(shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer, attributes = provider.get_tracer("shop"), agent_attributes("support", sentence(number))
    moved = {key: attributes.pop(key) for key in (INPUT, OUTPUT) if on_child}
    with tracer.start_as_current_span("invoke_agent support", attributes=attributes) as agent:
        tracer.start_span("chat model", attributes={"gen_ai.operation.name": "chat"} | moved).end()
    return f"{agent.get_span_context().trace_id:032x}"


def test_beside_the_applications_own_exporter_no_turn_is_judged_twice(serve, foundry, insights):
    settings = {"deliver_only_repairs": True, "confirm_timeout_seconds": 1, **CHOOSE_ALL}
    with serve(deliver="chosen", confirm=True, **settings) as sidecar:
        otlp = OTLPSpanExporter(f"http://{sidecar.http}/v1/traces")
        own = AzureMonitorTraceExporter(
            connection_string=insights.connection_string, disable_offline_storage=True
        )
        as_sent, mended = emit([otlp, own], 1), emit([otlp, own], 2, on_child=True)
        sampled_away = emit([otlp], 3)
        assert sidecar.flush()["chosen"] == 3
        until(lambda: [sidecar.metric("picks", state=state) for state in ("scored", "missing")] == [2, 1])
        explained = rows(sidecar.run("explain", sampled_away, "--json"))

    assert [row.trace_id for row in insights.rows() if DELIVERED in row.properties] == [mended]
    assert judged(foundry, as_sent) == [(sentence(1), "Here is how.")]
    assert judged(foundry, mended) == [(None, None), (sentence(2), "Here is how.")]
    assert sampled_away not in {trace for run in foundry.runs for trace in run.trace_ids}
    assert "OTEL_TRACES_SAMPLER=always_on" in json.dumps(explained)


def test_all_is_not_held_up_by_one_trace_that_keeps_failing(serve, foundry, insights):
    insights.faults.item = lambda row: (500, "Try again.") if trace_id(0).hex() in str(row) else None
    with serve(deliver="all") as sidecar:
        sidecar.send(traces(range(5)))
        sidecar.flush()
        until(lambda: len(foundry.billed()) == 4)
        assert trace_id(0).hex() not in foundry.billed()


def test_all_delivers_a_session_once_and_each_chosen_turn_is_judged_under_its_own_id(
    serve, foundry, insights
):
    ids = [bytes([n] * 8) for n in (1, 2, 3)]
    turns = [
        export(
            [
                agent_span(1, text=sentence(n), span_id=one, end=time.time() - 60 + 10 * n),
                span(1, span_id=n.to_bytes(8), parent=one),
            ]
        )
        for n, one in enumerate(ids, 1)
    ]
    with serve(deliver="all", confirm=True, **CHOOSE_ALL) as sidecar:
        for number, turn in enumerate(turns, 1):
            sidecar.send(turn)
            sidecar.settled(number)
        sidecar.send(turns[0])
        assert sidecar.flush()["chosen"] == 3
        until(lambda: sidecar.metric("picks", state="scored") == 3)
    own = [own_trace_id(trace_id(1), one).hex() for one in ids]
    assert Counter(row.trace_id for row in insights.rows()) == {trace_id(1).hex(): 6} | dict.fromkeys(own, 2)
    assert [judged(foundry, one) for one in own] == [[(sentence(n), "Here is how.")] for n in (1, 2, 3)]

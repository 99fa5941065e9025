"""Traces that go through the queue: each span arrives once, whatever fails."""

import json
import logging
import random
import socket
import threading
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from otel_eval_forwarder.app.delivery import Exporters
from otel_eval_forwarder.app.runtime import Runtime
from otel_eval_forwarder.appinsights import ingestion
from otel_eval_forwarder.appinsights.ingestion import Deliverer, DeliveryError
from otel_eval_forwarder.appinsights.queries import Logs
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.relay import queue as memory
from otel_eval_forwarder.settings import Settings
from tests.appinsights.spans import INPUT, Credential, attributes, messages, spans_of, trace, trace_id
from tests.relay.rig import delivering
from tests.standins.appinsights import LOST_REPLY


class KilledError(BaseException):
    pass


@pytest.fixture
def start(azure, deliverer, tmp_path):
    """Starts a replica, always on the same disk."""
    with ExitStack() as stack:

        def replica(*, confirm=False, **more):
            settings = Settings(state_dir=tmp_path, **azure, **more)
            return stack.enter_context(
                delivering(settings, deliverer, Logs(settings, Credential()) if confirm else None)
            )

        yield replica


def put(rig, *exports):
    rig.queue.deliver([(spans_of(one)[0].trace_id, pack(one.SerializeToString())) for one in exports])


def run(rig, seconds=0):
    rig.run()
    for _ in range(seconds // 60):
        rig.clock.now += 60
        rig.run()


def spans(insights):
    """How many spans each trace has there. Two is all of them, once."""
    return Counter(int(row.trace_id, 16) for row in insights.rows() if row.span_id)


def counted(rig, *results):
    value = rig.metrics.registry.get_sample_value
    return [value("eval_forwarder_deliveries_total", {"result": result}) or 0 for result in results]


def test_spans_that_come_again_are_not_sent_again_however_they_are_batched(insights, start):
    rig, child_alone = start(), trace(2)
    del spans_of(child_alone)[0]
    put(rig, trace(1), trace(1), child_alone)
    run(rig)
    put(rig := start(), trace(1), trace(2))
    run(rig)
    assert (spans(insights), counted(rig, "delivered")) == ({1: 2, 2: 2}, [1])


def test_only_the_newest_spans_and_receipts_are_remembered(start, monkeypatch):
    monkeypatch.setattr(memory, "_REMEMBERED", 2)
    queue = start().queue
    queue.sent_spans.add([1, 2, 3], {})
    queue.receipts.add(dict.fromkeys([b"a", b"b", b"c"], ""))
    assert (queue.sent_spans.among([1, 2, 3]), queue.delivered([b"a", b"b", b"c"])) == ({2, 3}, {b"b", b"c"})


def test_a_retry_sends_only_the_spans_that_were_not_taken_also_after_a_restart(insights, start):
    insights.faults.item = lambda row: None if row.is_agent else (503, "busy")
    put(rig := start(), trace(1))
    run(rig)
    assert not rig.queue.delivered([trace_id(1)])
    insights.faults.item = lambda row: None
    run(rig := start(), 60)
    assert (spans(insights), rig.queue.delivered([trace_id(1)])) == ({1: 2}, {trace_id(1)})


@pytest.mark.parametrize("confirm", [False, True])
def test_a_request_that_was_stored_but_not_answered_is_not_repeated(insights, start, confirm):
    insights.faults.ingestion = [LOST_REPLY] * 3
    put(rig := start(confirm=confirm), trace(1), trace(2))
    run(rig)
    put(rig, trace(3))
    run(rig, 600)
    assert (spans(insights), counted(rig, "unconfirmed")) == ({1: 2, 2: 2, 3: 2}, [2])
    assert len(rig.queue.delivered([trace_id(n) for n in (1, 2, 3)])) == 3


def test_an_unanswered_request_is_repeated_once_a_query_shows_that_it_was_lost(insights, start):
    insights.faults.ingestion, insights.faults.item = [LOST_REPLY], lambda row: (500, "lost")
    put(rig := start(confirm=True), trace(1))
    run(rig)
    insights.faults.item, insights.faults.queries = lambda row: None, [503]
    run(rig, 360)
    assert not spans(insights)
    run(rig, 360)
    assert spans(insights) == {1: 2}


def test_an_unanswered_request_without_an_agent_span_is_simply_repeated(insights, start):
    insights.faults.ingestion, insights.faults.item = [LOST_REPLY], lambda row: (500, "lost")
    plain = trace(1, extra={"gen_ai.operation.name": "other"}, on_child=True)
    del spans_of(plain)[1], spans_of(plain)[0].attributes[:]
    put(rig := start(), plain)
    run(rig)
    insights.faults.item = lambda row: None
    run(rig, 60)
    assert spans(insights) == {1: 1}


def test_a_crash_before_the_reply_leaves_no_second_copy_where_arrival_is_confirmed(
    insights, start, monkeypatch
):
    def killed(*_):
        raise KilledError

    put(rig := start(confirm=True), trace(1))
    monkeypatch.setattr(rig.queue.sent_spans, "add", killed)
    with pytest.raises(KilledError):
        run(rig)
    run(rig := start(confirm=True), 360)
    assert (spans(insights), rig.queue.delivered([trace_id(1)])) == ({1: 2}, {trace_id(1)})


@pytest.mark.parametrize(("size", "in_doubt"), [(0, True), (200, False)])
def test_a_silent_server_leaves_a_request_in_doubt_only_if_all_of_it_went_out(
    insights, monkeypatch, size, in_doubt
):
    monkeypatch.setattr(ingestion, "_READ_SECONDS", 0.1)
    monkeypatch.setattr(ingestion, "_CONNECT_SECONDS", 0.3)
    export = trace(1)
    for _ in range(size):
        spans_of(export)[0].events.add(name="exception").attributes.add(
            key="exception.stacktrace"
        ).value.string_value = "x" * 32_000
    monkeypatch.setattr(ingestion, "_REQUEST_BYTES", 2**30)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        settings = Settings(
            appinsights_connection_string=insights.connection_string.replace(insights.url, url)
        )
        with pytest.raises(DeliveryError) as error:
            Deliverer(settings, None).deliver(export)
    assert (error.value.retryable, error.value.in_doubt) == (True, in_doubt)


def test_a_rejection_costs_one_trace_and_never_reaches_the_log(insights, start, caplog):
    caplog.set_level(logging.DEBUG)
    exports = [trace(n, f"secret {n}") for n in (1, 2, 3)]
    spans_of(exports[0])[1].events.add(name="shifts the indexes of the items after it")
    insights.faults.item = lambda row: (
        (400, "secret") if row.trace_id == trace_id(2).hex() and row.is_agent else None
    )
    put(rig := start(), *exports)
    run(rig)
    assert rig.queue.delivered([trace_id(n) for n in (1, 2, 3)]) == {trace_id(1), trace_id(3)}
    assert (len(insights.authorizations), counted(rig, "rejected")) == (1, [1])
    assert "secret" not in caplog.text


def test_a_request_that_is_too_large_is_halved(insights, start):
    insights.faults.ingestion = [413, 413]
    put(rig := start(), *map(trace, (1, 2, 3, 4)))
    run(rig)
    assert spans(insights) == dict.fromkeys((1, 2, 3, 4), 2)


def test_a_span_that_breaks_the_exporter_costs_only_its_trace(insights, start):
    odd = trace(2, extra={"http.request.method": "GET", "url.full": 5})
    spans_of(odd)[0].kind = spans_of(odd)[0].SPAN_KIND_CLIENT
    put(rig := start(), trace(1), odd, trace(3))
    run(rig)
    assert (spans(insights)[1], spans(insights)[3], rig.queue.waiting.total()) == (2, 2, 0)


def test_a_trace_that_fails_every_request_that_it_is_in_holds_up_no_other(insights, start, monkeypatch):
    handle = insights.handle

    def poisoned(*request):
        return (500, {}, {}) if trace_id(1).hex() in str(request) else handle(*request)

    monkeypatch.setattr(insights, "handle", poisoned)
    put(rig := start(), *map(trace, range(1, 9)))
    run(rig, 1200)
    assert spans(insights) == dict.fromkeys(range(2, 9), 2)


def test_a_stop_sends_what_it_can_and_logs_what_stays(insights, azure, start, tmp_path, caplog):
    rig = start()
    settings = Settings(state_dir=tmp_path, deliver="all", **azure | {"appinsights_resource_id": None})
    parts = {"replica": "r", "clock": time.time, "rng": random.Random(0), "stopping": threading.Event()}
    exporters = Exporters(
        Runtime(settings=settings, ledger=None, metrics=rig.metrics, queue=rig.queue, **parts)
    )
    parts["stopping"].set()
    insights.faults.ingestion, insights.faults.retry_after = [503], 600
    put(rig, *map(trace, range(1, 201)))
    assert not exporters.drain(60)
    assert "200 trace(s) for Application Insights stay" in caplog.text
    assert exporters.drain(60)
    assert spans(insights) == dict.fromkeys(range(1, 201), 2)


def test_prompts_are_delivered_only_where_application_insights_protects_them(insights, start):
    export = trace(1, "a secret", extra={"pydantic_ai.all_messages": messages("user", "a secret")})
    spans_of(export)[1].events.add(name="gen_ai.user.message", attributes=attributes({"content": "a secret"}))
    put(rig := start(), export)
    run(rig)
    assert ["a secret" in row.properties[INPUT] for row in insights.rows() if row.span_id] == [True, True]
    assert not any("a secret" in row.unprotected for row in insights.rows())


def test_a_lower_limit_keeps_json_whole_where_the_service_cuts_sooner(insights, start):
    insights.faults.cut_at = 64_000
    put(rig := start(max_content_characters=60_000), trace(1, "long " * 20_000))
    run(rig)
    assert [json.loads(row.properties[INPUT])[-1]["role"] for row in insights.rows()] == ["user", "user"]

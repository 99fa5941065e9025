from contextlib import contextmanager

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.relay.queue import SCORES
from otel_eval_forwarder.relay.senders import ToBackend, sender_for
from otel_eval_forwarder.relay.targets import check_settings, results_target
from otel_eval_forwarder.results.events import ScoreEvents
from otel_eval_forwarder.settings import Settings
from tests.relay.backends import HttpBackend
from tests.relay.rig import exporting
from tests.results.history import SPAN_ID, Chosen, add_round, many
from tests.support.environment import free_port


@pytest.fixture
def collector():
    with HttpBackend() as backend:
        yield backend


@pytest.fixture
def sidecar(ledger, tmp_path):
    @contextmanager
    def sidecar(url, **given):
        settings = Settings(results_endpoint=url, state_dir=tmp_path / "queue", **given)
        sender = sender_for(results_target(settings))
        with exporting(settings, lambda queue, metrics: [ToBackend(queue, SCORES, sender, metrics)]) as rig:
            rig.step = lambda: (ScoreEvents(ledger, rig.queue).step(), rig.run())
            yield rig

    return sidecar


def events_at(collector):
    requests = [ExportLogsServiceRequest.FromString(body) for _, body in collector.received]
    return [
        e for request in requests for g in request.resource_logs for s in g.scope_logs for e in s.log_records
    ]


def attributes(event):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in event.attributes}


def test_each_score_is_sent_once_and_tied_to_its_trace(ledger, collector, sidecar):
    pick = Chosen({"coherence": "fail", "violence": "errored"}, reason="Off the point.")
    add_round(ledger, [pick], agent="shop:3")
    with sidecar(collector.url + "/", results_headers="x-key=a%20b, x-team=qa") as rig:
        rig.step()
        rig.step()
    assert collector.requests == 1
    path, headers = collector.headers[":path"], collector.headers
    assert (path, headers["x-key"], headers["x-team"]) == ("/v1/logs", "a b", "qa")
    assert {(e.event_name, e.trace_id.hex(), e.span_id) for e in events_at(collector)} == {
        ("gen_ai.evaluation.result", pick.trace_id, SPAN_ID)
    }
    failed, errored = sorted(map(attributes, events_at(collector)), key=lambda a: a["gen_ai.evaluation.name"])
    assert failed == {
        "gen_ai.evaluation.name": "coherence",
        "gen_ai.evaluation.score.value": 2,
        "gen_ai.evaluation.score.label": "fail",
        "gen_ai.evaluation.explanation": "Off the point.",
        "gen_ai.agent.name": "shop",
        "gen_ai.conversation.id": "conversation-1",
        "eval_forwarder.agent": "shop:3",
        "eval_forwarder.kind": "baseline",
    }
    assert "error.type" in errored
    assert "gen_ai.evaluation.score.label" not in errored


@pytest.mark.parametrize("limit", [2**20, 5000])
def test_a_backlog_goes_in_batches_that_the_back_end_takes(ledger, collector, sidecar, limit):
    add_round(ledger, many(25, {f"judge{number}": "pass" for number in range(9)}))
    collector.refuse = lambda _, body: len(body) > limit and 413
    with sidecar(collector.url) as rig:
        for _ in range(3):
            rig.step()
    sent = [(e.trace_id, attributes(e)["gen_ai.evaluation.name"]) for e in events_at(collector)]
    assert len(sent) == len(set(sent)) == 225
    assert (collector.requests == 2) == (limit == 2**20)


@pytest.mark.parametrize("status", [302, 401, 404, 429, 500, 503])
def test_scores_outlast_a_refusal_and_wait_as_long_as_asked(ledger, collector, sidecar, caplog, status):
    add_round(ledger, [Chosen("pass", reason="MARKER")])
    collector.refuse, collector.retry_after = lambda *_: collector.requests == 1 and status, 30
    collector.reply_headers = {"Location": collector.url + "/elsewhere"}
    with sidecar(collector.url, results_headers="x-key=MARKER") as rig:
        for rig.clock.now, sent in ((0, 0), (29, 0), (30, 1)):
            rig.step()
            assert len(events_at(collector)) == sent
    assert (collector.requests, collector.headers[":path"]) == (2, "/v1/logs")
    assert str(status) in caplog.text
    assert "MARKER" not in caplog.text


def test_scores_outlast_an_outage_a_full_relay_and_a_restart(ledger, collector, sidecar):
    add_round(ledger, [Chosen("pass")])
    with sidecar(f"http://127.0.0.1:{free_port()}", relay_queue_bytes=200) as rig:
        rig.step()
        for number in range(5):
            rig.queue.relay("logs", bytes([number]))
    with sidecar(collector.url) as rig:
        rig.step()
        rig.step()
    assert len(events_at(collector)) == 1


def test_an_erasure_reaches_queued_scores(ledger, collector, sidecar):
    add_round(ledger, [erased := Chosen("pass"), kept := Chosen("pass")])
    with sidecar(collector.url) as rig:
        ScoreEvents(ledger, rig.queue).step()
        rig.queue.erase(lambda trace_id, _: trace_id.hex() == erased.trace_id)
        rig.run()
    assert [event.trace_id.hex() for event in events_at(collector)] == [kept.trace_id]


@pytest.mark.parametrize(("status", "result"), [(400, "rejected"), (None, "partial")])
def test_refused_scores_are_counted_and_do_not_block_later_ones(ledger, collector, sidecar, status, result):
    later = Chosen("pass")
    with sidecar(collector.url) as rig:
        for chosen, collector.rejected_items in ((Chosen("pass"), 1), (later, 0)):
            collector.refuse = lambda *_: collector.requests == 1 and status
            add_round(ledger, [chosen])
            rig.step()
    assert (collector.requests, events_at(collector)[-1].trace_id.hex()) == (2, later.trace_id)
    labels = {"signal": "scores", "result": result}
    assert rig.metrics.registry.get_sample_value("eval_forwarder_relayed_total", labels) == 1


@pytest.mark.parametrize(
    "wrong",
    [
        {"results_endpoint": "127.0.0.1:4318"},
        {"results_endpoint": "http://user:MARKER@127.0.0.1:4318"},
        {"results_endpoint": "http://127.0.0.1:port"},
        {"results_headers": "MARKER"},
        {"results_headers": "key=MARKER%0Ax-other: 1"},
    ],
)
def test_a_wrong_setting_is_refused_without_its_secret(wrong):
    with pytest.raises(UsageError, match="EVAL_FORWARDER_RESULTS_") as refused:
        check_settings(Settings(**{"results_endpoint": "http://127.0.0.1:4318"} | wrong))
    assert "MARKER" not in str(refused.value)

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.results.events import ScoreEvents, check_settings
from otel_eval_forwarder.settings import Settings
from tests.results.history import SPAN_ID, Chosen, add_round, many
from tests.support.environment import free_port


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status, headers = self.server.replies.pop(0) if self.server.replies else (200, {})
        self.server.requests.append((self.path, self.headers))
        if status == 200:
            groups = ExportLogsServiceRequest.FromString(body).resource_logs
            self.server.events += [record for g in groups for s in g.scope_logs for record in s.log_records]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.replies, server.requests, server.events = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def sender(ledger, url, clock=lambda: 0, **settings):
    return ScoreEvents(Settings(results_endpoint=url, **settings), ledger, Metrics(), clock=clock)


def attributes(event):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in event.attributes}


def test_each_score_is_sent_once_and_tied_to_its_trace(ledger, collector):
    pick = Chosen({"coherence": "fail", "violence": "errored"}, reason="Off the point.")
    add_round(ledger, [pick], agent="shop:3")
    events = sender(ledger, collector.url + "/", results_headers="x-key=a%20b, x-team=qa")
    events.step()
    events.step()
    ((path, headers),) = collector.requests
    assert (path, headers["x-key"], headers["x-team"]) == ("/v1/logs", "a b", "qa")
    assert {(e.event_name, e.trace_id.hex(), e.span_id) for e in collector.events} == {
        ("gen_ai.evaluation.result", pick.trace_id, SPAN_ID)
    }
    failed, errored = sorted(map(attributes, collector.events), key=lambda a: a["gen_ai.evaluation.name"])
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


def test_a_backlog_goes_in_batches(ledger, collector):
    add_round(ledger, many(25, {f"judge{number}": "pass" for number in range(9)}))
    events = sender(ledger, collector.url)
    for _ in range(3):
        events.step()
    assert len(collector.requests) == 2
    assert len({(e.trace_id, attributes(e)["gen_ai.evaluation.name"]) for e in collector.events}) == 225


@pytest.mark.parametrize("status", [401, 429, 503, 302])
def test_scores_outlast_a_refusal_and_wait_as_long_as_asked(ledger, collector, caplog, status):
    add_round(ledger, [Chosen("pass", reason="MARKER")])
    collector.replies.append((status, {"Retry-After": "30", "Location": collector.url + "/elsewhere"}))
    now = [0]
    events = sender(ledger, collector.url, lambda: now[0], results_headers="x-key=MARKER")
    for now[0], sent in ((0, 0), (29, 0), (30, 1)):
        events.step()
        assert len(collector.events) == sent
    assert [path for path, _ in collector.requests] == ["/v1/logs"] * 2
    assert str(status) in caplog.text
    assert "MARKER" not in caplog.text


def test_scores_outlast_an_outage_and_a_restart(ledger, collector):
    add_round(ledger, [Chosen("pass")])
    sender(ledger, f"http://127.0.0.1:{free_port()}").step()
    sender(ledger, collector.url).step()
    assert len(collector.events) == 1


def test_a_rejected_batch_does_not_block_later_scores(ledger, collector):
    collector.replies.append((400, {}))
    events, later = sender(ledger, collector.url), Chosen("pass")
    for chosen in (Chosen("pass"), later):
        add_round(ledger, [chosen])
        events.step()
    assert [event.trace_id.hex() for event in collector.events] == [later.trace_id]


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

"""The relay of a real `serve`."""

import pytest

from tests.relay.backends import BACKENDS, REQUESTS, export
from tests.support.sidecar import Sidecar, until
from tests.support.traffic import trace_id, traces
from tests.turns.builders import spans_of
from tests.turns.captures import CAPTURES, FOLDER


def relayed_ids(backend):
    requests = [REQUESTS[signal].FromString(body) for signal, body in backend.received if signal == "traces"]
    return [span.trace_id for request in requests for span in spans_of(request)]


@pytest.mark.parametrize("kind", BACKENDS)
def test_every_span_arrives_across_the_back_ends_restart_and_a_crash(kind, tmp_path):
    backend, others = kind(), [(signal, export(signal, "one")) for signal in ("logs", "metrics")]
    settings = {"relay_endpoint": backend.url, "relay_protocol": backend.protocol, "relay_headers": "x-key=k"}
    sidecar = Sidecar(tmp_path, budget=5, **settings)
    with sidecar:
        with backend:
            sidecar.send(traces(range(10)))
            until(lambda: sidecar.metric("relayed_total", result="sent"))
        sidecar.send(traces(range(10, 20)))
        until(lambda: sidecar.metric("relayed_total", result="retry"))
        with backend:
            until(lambda: sidecar.metric("relayed_total", result="sent") == 2)
        sidecar.send(traces(range(20, 30)))
        for signal, body in others:
            sidecar.send(body, f"/v1/{signal}")
        flushed = sidecar.flush()
        assert (flushed["valid"], flushed["chosen"]) == (30, 5)  # A dead back end stalls nothing.
    with backend, sidecar:
        until(lambda: sidecar.metric("relayed_total", result="sent") == 3)
        assert sidecar.metric("relay_queue_bytes") == 0
        assert relayed_ids(backend) == [trace_id(number) for number in range(30)]
        # Each signal has a sender of its own, so only the order within one is promised.
        assert sorted(received for received in backend.received if received[0] != "traces") == others
        assert backend.headers["x-key"] == "k"

        as_json = CAPTURES["vercel-ai/tool"]
        body = (FOLDER / "vercel-ai" / "tool.traces.json").read_bytes()
        assert sidecar.post(body, Content_Type="application/json")[0] == 200
        until(lambda: relayed_ids(backend)[30:] == [as_json.trace_id] * as_json.expected["span_count"])


def test_a_relay_to_the_sidecar_itself_stops_the_start(tmp_path):
    sidecar = Sidecar(tmp_path)
    sidecar.env["EVAL_FORWARDER_RELAY_ENDPOINT"] = f"http://{sidecar.http}"
    result = sidecar.run("serve")
    assert result.returncode == 2
    assert "points at the sidecar itself" in result.stderr

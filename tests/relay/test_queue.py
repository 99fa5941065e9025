import time
from contextlib import closing

import pytest

from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.bundles import pack, unpack
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.relay.queue import APPINSIGHTS, Item, Queue
from otel_eval_forwarder.settings import Settings
from tests.appinsights.spans import spans_of, trace, trace_id
from tests.relay.backends import REQUESTS, export

SECRET = "Zq8xv2Kp7Lw9"


@pytest.fixture
def queue(tmp_path):
    with closing(Queue(Settings(state_dir=tmp_path), Metrics())) as opened:
        yield opened


def contents(queue, destination):
    return [unpack(row.packed) for row in queue.due(destination, time.time(), 100, 2**20)]


def logs(*numbers):
    request = REQUESTS["logs"]()
    for number in numbers:
        request.resource_logs.add().scope_logs.add().log_records.add(trace_id=trace_id(number))
    return request.SerializeToString()


def test_erasure_reaches_every_part_of_a_trace_in_every_destination(queue, tmp_path):
    erased, kept, unnamed_part = trace(1, SECRET), trace(2), trace(1)
    mixed = trace(2)
    kept.CopyFrom(mixed)
    spans_of(mixed).extend(spans_of(erased))
    untouched = export("traces", "other") + b"\xf8\x07\x01"
    for body in (unnamed_part.SerializeToString(), mixed.SerializeToString(), untouched):
        queue.relay(Signal.TRACES, body)
    queue.relay(Signal.LOGS, logs(1, 2))
    queue.relay(Signal.METRICS, export("metrics", "kept"))
    queue.deliver(
        [(trace_id(1), pack(unnamed_part.SerializeToString())), (trace_id(2), pack(kept.SerializeToString()))]
    )
    queue.deliver_picks([Item(pack(erased.SerializeToString()), trace_id(7), trace_id(1), trace_id(7))])

    def on_disk():
        return b"".join(file.read_bytes() for file in tmp_path.glob("relay.db*"))

    assert SECRET.encode() in on_disk()
    assert queue.erase(lambda _, bundle: SECRET.encode() in bundle) == {trace_id(1)}
    assert SECRET.encode() not in on_disk()
    assert contents(queue, "traces") == [kept.SerializeToString(), untouched]
    assert (contents(queue, "logs"), contents(queue, APPINSIGHTS)) == ([logs(2)], [kept.SerializeToString()])
    assert queue.waiting == {"traces": 2, "logs": 1, "metrics": 1, APPINSIGHTS: 1}


def test_a_full_delivery_queue_drops_new_traces_and_leaves_the_relay_its_own_room(tmp_path, caplog):
    metrics, settings = (
        Metrics(),
        Settings(state_dir=tmp_path, deliver_queue_bytes=200, relay_queue_bytes=200),
    )
    with closing(Queue(settings, metrics)) as queue:
        queue.deliver([(trace_id(n), pack(bytes([n]))) for n in (1, 7)], spare=True)
        queue.deliver([(trace_id(n), pack(bytes([n]))) for n in (2, 3)])
        for number in (4, 5, 6):
            queue.relay(Signal.LOGS, bytes([number]))
        assert (contents(queue, APPINSIGHTS), contents(queue, "logs")) == ([b"\1", b"\2"], [b"\5", b"\6"])
    assert metrics.registry.get_sample_value("eval_forwarder_deliveries_total", {"result": "dropped"}) == 2
    assert "DELIVER_QUEUE_BYTES" in caplog.text


def test_what_no_destination_takes_goes_with_retention(queue, caplog):
    queue.deliver([(trace_id(1), pack(b"trace"))])
    queue.relay(Signal.LOGS, logs(1))
    queue.expire(time.time() - 60)
    assert queue.waiting.total() == 2
    queue.expire(time.time() + 60)
    assert (queue.waiting.total(), "Dropped 2" in caplog.text) == (0, True)

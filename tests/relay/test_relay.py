import random
import shutil
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.relay.queue import APPINSIGHTS, FILE_NAME, Queue
from otel_eval_forwarder.relay.senders import ToBackend, sender_for
from otel_eval_forwarder.relay.targets import relay_target
from otel_eval_forwarder.settings import Settings
from tests.appinsights.spans import spans_of, trace_id
from tests.relay.backends import BACKENDS, REQUESTS, GrpcBackend, HttpBackend, eventually, export
from tests.relay.rig import exporting

either = pytest.mark.parametrize("kind", BACKENDS)


def settings_for(backend, path, **more):
    return Settings(
        **{"state_dir": path, "relay_endpoint": backend.url, "relay_protocol": backend.protocol} | more
    )


def counted(metrics, result, signal="traces"):
    labels = {"signal": signal, "result": result}
    return metrics.registry.get_sample_value("eval_forwarder_relayed_total", labels) or 0


@contextmanager
def stepped(backend, path, **more):
    settings = settings_for(backend, path, **more)
    sender = sender_for(relay_target(settings))
    with (
        closing(sender),
        exporting(
            settings, lambda queue, metrics: [ToBackend(queue, s, sender, metrics) for s in Signal]
        ) as rig,
    ):
        rig.put = lambda name, signal=Signal.TRACES: rig.queue.relay(signal, export(signal, name))
        yield rig


def all_sent(rig):
    rig.clock.now += 10
    rig.run()
    return not rig.queue.waiting.total()


@pytest.fixture
def tls(tmp_path):
    authority, files = trustme.CA(), SimpleNamespace(**{n: tmp_path / n for n in ("ca", "cert", "key")})
    leaf = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(files.ca)
    leaf.cert_chain_pems[0].write_to_path(files.cert)
    leaf.private_key_pem.write_to_path(files.key)
    return files


@either
def test_all_three_signals_pass_unchanged_with_headers_over_mutual_tls(kind, tmp_path, tls):
    unknown_field = b"\xf8\x07\x01"
    sent = [(signal, export(signal, "one") + unknown_field) for signal in Signal]
    files = {"relay_ca_file": tls.ca, "relay_cert_file": tls.cert, "relay_key_file": tls.key}
    headers = "Authorization=Basic%20dXNlcg==, x-tenant = a b"
    with (
        kind(tls) as backend,
        stepped(backend, tmp_path, relay_headers=headers, **files) as rig,
    ):
        for signal, body in sent:
            rig.queue.relay(signal, body)
        rig.run()
    assert sorted(backend.received) == sorted(sent)
    assert (backend.headers["authorization"], backend.headers["x-tenant"]) == ("Basic dXNlcg==", "a b")


@either
def test_a_back_end_that_is_not_trusted_gets_nothing(kind, tmp_path, tls):
    with (
        kind(tls) as backend,
        stepped(backend, tmp_path, relay_cert_file=tls.cert, relay_key_file=tls.key) as rig,
    ):
        rig.put("one")
        rig.run()
    assert (backend.requests, counted(rig.metrics, "retry")) == (0, 1)


@either
def test_every_span_arrives_in_order_across_both_restarts(kind, tmp_path):
    backend, names = kind(), [f"span {n}" for n in range(30)]
    with stepped(backend, tmp_path) as rig:
        with backend:
            for name in names[:10]:
                rig.put(name)
            rig.run()
        for name in names[10:20]:
            rig.put(name)
        rig.run()
        assert (counted(rig.metrics, "sent"), counted(rig.metrics, "retry")) == (10, 1)
    with stepped(backend, tmp_path) as rig:
        assert rig.metrics.registry.get_sample_value("eval_forwarder_relay_queue_bytes") > 0
        for name in names[20:]:
            rig.put(name)
        with backend:
            eventually(lambda: all_sent(rig))
        assert rig.metrics.registry.get_sample_value("eval_forwarder_relay_queue_bytes") == 0
    assert backend.span_names() == names


@pytest.mark.parametrize(
    ("kind", "refusal", "asked", "result"),
    [
        *((HttpBackend, status, 40, "retry") for status in (301, 308, 429, 502, 503, 504)),
        *((HttpBackend, status, None, "rejected") for status in (400, 401, 413, 500)),
        (GrpcBackend, "UNAVAILABLE", 40, "retry"),
        (GrpcBackend, "RESOURCE_EXHAUSTED", 40, "retry"),
        (GrpcBackend, "RESOURCE_EXHAUSTED", None, "rejected"),
        (GrpcBackend, "INVALID_ARGUMENT", None, "rejected"),
    ],
)
def test_it_retries_what_otlp_allows_and_no_sooner_than_asked(kind, refusal, asked, result, tmp_path, caplog):
    with kind() as backend, stepped(backend, tmp_path) as rig:
        backend.refuse, backend.retry_after = lambda *_: refusal if backend.requests == 1 else None, asked
        rig.put("one")
        for rig.clock.now in (0, 39):
            rig.run()
        assert (backend.requests, counted(rig.metrics, result)) == (1, 1)
        rig.clock.now = 40
        rig.run()
    assert backend.span_names() == (["one"] if result == "retry" else [])
    assert str(refusal) in caplog.text
    assert "secret" not in caplog.text


@either
def test_a_partial_success_is_counted_and_not_sent_again(kind, tmp_path):
    with kind() as backend, stepped(backend, tmp_path) as rig:
        backend.rejected_items = 1
        rig.put("one")
        assert all_sent(rig)
    assert counted(rig.metrics, "partial") == 1


def test_a_partial_success_is_read_from_json_too(tmp_path):
    with HttpBackend() as backend, stepped(backend, tmp_path) as rig:
        backend.reply_body = b'{"partialSuccess": {"rejectedSpans": "1"}}'
        rig.put("one")
        assert all_sent(rig)
    assert counted(rig.metrics, "partial") == 1


@pytest.mark.parametrize(
    ("body", "kind", "result"),
    [
        (b"\n<!DOCTYPE html><title>Sign in</title>", "text/html; charset=utf-8", "retry"),
        (b"\xef\xbb\xbf<html></html>", "application/octet-stream", "retry"),
        (b"OK", "text/html", "sent"),
        (b"{}", "application/json", "sent"),
        (b"\n<\x12:" + b"w" * 58, "application/x-protobuf", "sent"),
    ],
)
def test_a_web_page_with_status_200_is_not_a_receipt(tmp_path, body, kind, result):
    with HttpBackend() as backend, stepped(backend, tmp_path) as rig:
        backend.reply_body, backend.reply_headers = body, {"Content-Type": kind}
        rig.put("one")
        assert all_sent(rig) == (result == "sent")
    assert counted(rig.metrics, result) == 1


def test_a_redirect_is_followed_within_the_server_and_waited_out_beyond_it(tmp_path):
    with (
        HttpBackend() as other,
        HttpBackend() as backend,
        stepped(backend, tmp_path, relay_headers="x-key=k") as rig,
    ):
        backend.refuse = lambda *_: None if backend.headers[":path"].startswith("/moved") else 308
        backend.reply_headers = {"Location": f"{other.url}/v1/traces"}
        rig.put("one")
        assert not all_sent(rig)
        backend.reply_headers = {"Location": "/moved/v1/traces"}
        assert all_sent(rig)
    assert (backend.span_names(), backend.headers["x-key"], other.requests) == (["one"], "k", 0)


@pytest.mark.parametrize(("kind", "refusal"), [(HttpBackend, 413), (GrpcBackend, "RESOURCE_EXHAUSTED")])
def test_an_export_that_is_too_large_is_split_in_order_even_across_an_outage(kind, refusal, tmp_path):
    names = [f"span {n}" for n in range(20)]
    huge, outage = "x" * 500, 503 if kind is HttpBackend else "UNAVAILABLE"
    with kind() as backend, stepped(backend, tmp_path) as rig:
        backend.refuse = lambda _, body: outage if backend.requests == 6 else len(body) > 200 and refusal
        rig.queue.relay(Signal.TRACES, b"".join(export("traces", n) for n in [*names[:9], huge, *names[9:]]))
        rig.put("later")
        eventually(lambda: all_sent(rig))
    assert backend.span_names() == [*names, "later"]
    assert counted(rig.metrics, "rejected") == 1


def test_a_signal_that_is_refused_does_not_hold_up_the_others(tmp_path):
    with HttpBackend() as backend, stepped(backend, tmp_path) as rig:
        backend.refuse = lambda signal, _: 503 if signal == "logs" else None
        rig.put("log", Signal.LOGS)
        for name in ("one", "two"):
            rig.put(name)
            rig.run()
    assert (backend.span_names(), rig.queue.waiting[Signal.LOGS]) == (["one", "two"], 1)


@pytest.mark.parametrize("bad", [None, "span 7"])
def test_a_backlog_goes_in_joined_requests_and_one_bad_export_costs_only_itself(tmp_path, bad):
    names = [f"span {n}" for n in range(70)]
    with HttpBackend() as backend, stepped(backend, tmp_path) as rig:
        backend.refuse = lambda _, body: 400 if bad and export("traces", bad) in body else None
        for name in names:
            rig.put(name)
        rig.run()
    assert backend.span_names() == [name for name in names if name != bad]
    assert (backend.requests, counted(rig.metrics, "rejected")) == ((71, 1) if bad else (1, 0))


def test_a_full_queue_drops_the_oldest_counts_them_and_bounds_its_file(tmp_path, caplog):
    backend, rng = HttpBackend(), random.Random(0)
    names = [f"{n:02} {rng.randbytes(10_000).hex()}" for n in range(60)]
    with stepped(backend, tmp_path, relay_queue_bytes=100_000) as rig:
        for name in [*names, rng.randbytes(200_000).hex()]:
            rig.put(name)
        with backend:
            rig.run()
    assert counted(rig.metrics, "sent") + counted(rig.metrics, "dropped") == 61
    kept = backend.span_names()
    assert 3 < len(kept) <= 10
    assert kept == names[-len(kept) :]
    assert caplog.text.count("queue is full") == 1
    assert (tmp_path / FILE_NAME).stat().st_size < 200_000
    assert names[-1][-40:].encode() not in b"".join(file.read_bytes() for file in tmp_path.iterdir())


def test_a_full_disk_refuses_the_export_and_loses_nothing(tmp_path):
    with HttpBackend() as backend, stepped(backend, tmp_path) as rig:
        rig.put("kept")
        rig.queue._file.db.execute("PRAGMA max_page_count = 8")
        with pytest.raises(StoreUnavailableError, match="full"):
            rig.put(random.Random(0).randbytes(100_000).hex())
        assert all_sent(rig)
    assert backend.span_names() == ["kept"]


def released_queue(commit, folder):
    shutil.copy(Path(__file__).parent / "released" / f"{commit}.db", folder / FILE_NAME)


@pytest.mark.parametrize("commit", ["5801f98", "33e2ded"])
def test_the_exports_that_a_release_queued_are_sent_in_order(tmp_path, commit):
    released_queue(commit, tmp_path)
    with HttpBackend() as backend, stepped(backend, tmp_path) as rig:
        rig.put("three")
        rig.queue.expire(0)
        rig.run()
        assert not any(rig.queue.waiting[signal] for signal in Signal)
    assert backend.span_names() == ["one", "two", "three"]
    assert backend.received[3:] == [("logs", export("logs", "log")), ("metrics", export("metrics", "metric"))]


def test_the_first_release_s_exports_do_not_count_as_expired(tmp_path):
    released_queue("5801f98", tmp_path)
    with stepped(HttpBackend(), tmp_path) as rig:
        rig.queue.expire(rig.clock.now - 60)
        assert rig.queue.waiting.total() == 4


def test_a_release_s_deliveries_receipts_and_sent_spans_are_kept(tmp_path):
    released_queue("33e2ded", tmp_path)
    keys = [trace_id(number) for number in range(1, 6)]
    with closing(Queue(Settings(state_dir=tmp_path), Metrics())) as queue:
        rows = queue.due(APPINSIGHTS, 100, 9, 2**20)
        assert [(row.key, row.turn_id, row.in_doubt) for row in rows] == [
            (keys[0], b"", False),
            (keys[1], keys[1], True),
        ]
        assert [len(spans_of(REQUESTS["traces"].FromString(unpack(row.packed)))) for row in rows] == [2, 2]
        assert queue.queued(keys) == {keys[0]: "", keys[1]: "No reply came."}
        assert queue.receipts.of(keys) == {keys[2]: "", keys[3]: "", keys[4]: "It was rejected."}
        assert (queue.delivered(keys), queue.sent_spans.among([1, 3, 4])) == ({keys[2]}, {1, 3})


def test_a_damaged_queue_is_left_untouched(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"not a database" * 100)
    with pytest.raises(ForwarderError, match="damaged"):
        Queue(Settings(state_dir=tmp_path), Metrics())
    assert (tmp_path / FILE_NAME).read_bytes() == b"not a database" * 100


@pytest.mark.parametrize(("typed", "path"), [("/", ""), ("/v1/traces", ""), ("/otlp/v1/logs/", "/otlp")])
def test_a_base_url_may_end_in_a_signals_path(tmp_path, typed, path):
    with HttpBackend() as backend, stepped(backend, tmp_path, relay_endpoint=backend.url + typed) as rig:
        rig.put("one", Signal.METRICS)
        rig.run()
    assert backend.headers[":path"] == f"{path}/v1/metrics"

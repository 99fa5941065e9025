import base64
import gzip
import json
import socket
import zlib

import pytest
import zstandard
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests.receiver.clients import LIMIT, counted, export_of_size, fresh, otlp_json, post_json
from tests.support.sidecar import fetch, rows
from tests.support.traffic import export

CODECS = {"gzip": gzip.compress, "GZIP": gzip.compress, "deflate": zlib.compress, "zstd": zstandard.compress}


def test_success_leaves_partial_success_unset(sidecar):
    span, agent = fresh()
    status, headers, reply = sidecar.post(export([span]))
    assert (status, headers["Content-Type"], reply) == (200, "application/x-protobuf", b"")
    assert counted(sidecar, agent) == 1


@pytest.mark.parametrize("signal", ["traces", "logs", "metrics"])
def test_an_empty_request_succeeds(sidecar, signal):
    assert sidecar.post(b"", f"/v1/{signal}")[0] == 200
    assert post_json(sidecar, {}, f"/v1/{signal}") == (200, {})


@pytest.mark.parametrize("encoding", CODECS)
def test_compressed_bodies_are_read(sidecar, encoding):
    span, agent = fresh()
    packed = CODECS[encoding](export([span]))
    assert sidecar.post(packed[:-9], Content_Encoding=encoding)[0] == 400
    assert sidecar.post(packed, Content_Encoding=encoding)[0] == 200
    assert counted(sidecar, agent) == 1


@pytest.mark.parametrize("encoding", ["identity", *CODECS])
def test_the_limit_applies_after_decompression(sidecar, encoding):
    pack = CODECS.get(encoding, bytes)
    assert sidecar.post(pack(export_of_size(LIMIT)), Content_Encoding=encoding)[0] == 200
    status, headers, reply = sidecar.post(pack(export_of_size(LIMIT + 1)), Content_Encoding=encoding)
    assert (status, headers["Retry-After"]) == (413, None)
    assert "MAX_REQUEST_BYTES" in Status.FromString(reply).message


def test_a_body_may_come_in_chunks_with_no_length(sidecar):
    span, agent = fresh()
    body = export([span])
    assert sidecar.post(iter([body[:10], body[10:]]))[0] == 200
    assert counted(sidecar, agent) == 1


def test_a_client_that_waits_for_continue_is_answered(sidecar):
    body = export([fresh()[0]])
    head = "POST /v1/traces HTTP/1.1\r\nHost: x\r\nContent-Type: application/x-protobuf\r\n"
    with socket.create_connection(sidecar.http.split(":"), 30) as client, client.makefile("rb") as replies:
        client.sendall(f"{head}Content-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n".encode())
        assert replies.readline() + replies.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(body)
        assert replies.readline() == b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize("spell", [bytes.hex, lambda raw: raw.hex().upper()])
def test_json_ids_are_hex_in_either_case(sidecar, spell):
    span, agent = fresh()
    document = otlp_json([span], spell)
    written = document["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
    written |= {"kind": 1, "fromTheFuture": [1], "endTimeUnixNano": span.end_time_unix_nano}
    assert post_json(sidecar, document, content_type="Application/JSON; charset=utf-8") == (200, {})
    assert counted(sidecar, agent) == 1
    assert rows(sidecar.run("explain", span.trace_id.hex(), "--json"))[0]["agent"] == agent


def test_base64_ids_are_rejected_with_the_cause(sidecar):
    status, reply = post_json(sidecar, otlp_json([fresh()[0]], lambda raw: base64.b64encode(raw).decode()))
    assert (status, reply["partialSuccess"]["rejectedSpans"]) == (200, "1")
    assert "not base64" in reply["partialSuccess"]["errorMessage"]


@pytest.mark.parametrize("trace_id", [b"", bytes(16), b"short", base64.b64decode("ab" * 16)])
def test_a_bad_id_does_not_cost_its_neighbours(sidecar, trace_id):
    (bad, _), (good, agent) = fresh(), fresh()
    bad.trace_id = trace_id
    partial = ExportTraceServiceResponse.FromString(sidecar.send(export([bad, good]))).partial_success
    assert partial.rejected_spans == 1
    assert "16 bytes" in partial.error_message
    assert counted(sidecar, agent) == 1


def test_bad_text_does_not_cost_its_neighbours(sidecar):
    (bad, _), (good, agent) = fresh(text="????"), fresh()
    reply = sidecar.send(export([bad, good]).replace(b"????", b"\xff\xfe\xfd\xfc"))
    assert ExportTraceServiceResponse.FromString(reply).partial_success.rejected_spans == 1
    assert counted(sidecar, agent) == 1


@pytest.mark.parametrize("text", [rb"\ud83d", rb"\uDE00 \ud83d\ude00", rb"\ud83d\u0041"])
def test_half_an_emoji_costs_nothing(sidecar, text):
    span, agent = fresh(text="Thanks ????")
    assert post_json(sidecar, json.dumps(otlp_json([span])).encode().replace(b"????", text)) == (200, {})
    assert counted(sidecar, agent) == 1


def test_bad_text_in_json_does_not_cost_its_neighbours(sidecar):
    (bad, _), (good, agent) = fresh(text="????"), fresh()
    status, reply = post_json(sidecar, json.dumps(otlp_json([bad, good])).encode().replace(b"????", b"\xff"))
    assert (status, reply["partialSuccess"]["rejectedSpans"]) == (200, "1")
    assert counted(sidecar, agent) == 1


def test_undecodable_protobuf_gets_a_status(sidecar):
    status, _, reply = sidecar.post(b"\x0a\xff\xff")
    assert (status, Status.FromString(reply).code) == (400, 3)


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"resourceSpans": 1}', b'{"x":' + b"[" * 100_000])
def test_undecodable_json_gets_a_status(sidecar, body):
    status, reply = post_json(sidecar, body)
    assert (status, reply["code"]) == (400, 3)


def test_what_is_not_otlp_is_told_what_is(sidecar):
    assert sidecar.post(b"", Content_Type="text/plain")[0] == 415
    assert sidecar.post(b"", Content_Encoding="br")[0] == 415
    assert sidecar.post(b"", "//v1/traces")[0] == 200
    status, _, reply = sidecar.post(b"", "/")
    assert (status, "/v1/traces" in Status.FromString(reply).message) == (404, True)
    assert fetch(f"http://{sidecar.http}/v1/traces")[0] == 405

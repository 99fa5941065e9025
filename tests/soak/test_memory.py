"""Promise 5: with default settings, no input takes the sidecar past 512 MiB, judging included."""

import base64
import gzip
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from otel_eval_forwarder.ledger import tables
from tests.receiver.clients import call, otlp_json
from tests.standins.model import ModelStandIn
from tests.support.sidecar import COMMAND, Sidecar, until
from tests.support.traffic import agent_span, child_span, export, sentence, web_span

MIB, MOST_MIB = 2**20, 512
# The kernel holds its heap to the limit in `deploy/`. That counts even what is reserved and never touched,
# such as threads' stacks, so the promise itself is checked against the resident peak.
CAPPED = "sh", "-c", f'ulimit -s 1024 && ulimit -d {640 * 1024} && exec "$@"', "sh", *COMMAND, "serve"
PROTOBUF, JSON = "application/x-protobuf", "application/json"


def rows(size):
    return json.dumps([{"id": n % 10, "ok": 1} for n in range(size // 16)], separators=(",", ":"))


def noise(size, seed=0):
    """Text that does not compress, and is no base64. Its emoji makes a `str` of it four times as large."""
    return "\N{GRINNING FACE}" + random.Random(seed).randbytes(size * 4 // 9).hex(" ", 4)


def wide_results(seed):
    return [f'"{noise(MIB - 99, 15 * seed + n)}"' for n in range(15)]


def with_result(number, *results):
    """A turn whose messages hold a tool's results, which are given as JSON."""
    call = {
        "role": "assistant",
        "parts": [{"type": "tool_call", "id": "1", "name": "query", "arguments": {}}],
    }
    reply = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "1", "response": "RESULT"}]}
    answer = {"role": "assistant", "parts": [{"type": "text", "content": "Here they are."}]}
    steps = [json.dumps([call, reply])[1:-1].replace('"RESULT"', result) for result in results]
    output = f"[{', '.join([*steps, json.dumps(answer)])}]"
    return agent_span(number, attributes={"gen_ai.output.messages": output})


def tool_span(number, result, index=2):
    attributes = {"gen_ai.tool.name": "query", "gen_ai.tool.call.result": result}
    return child_span(number, index, name="execute_tool query", attributes=attributes)


def field(number, content):
    """A field of protobuf's encoding, which builds millions of messages far quicker than its classes do."""
    length, size = bytearray(), len(content)
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + content


def with_events(span, count):
    return field(1, field(2, field(2, span.SerializeToString() + field(11, b"") * count)))


def json_with_events(count):
    document = otlp_json([agent_span(0)])
    document["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["events"] = "EVENTS"
    return json.dumps(document).replace('"EVENTS"', f"[{'{},' * count}{{}}]").encode()


def send(sidecar, body, kind=PROTOBUF):
    """Resends as an exporter would, gzipped. Returns whether the export was accepted, or was too large."""
    packed = gzip.compress(body, 1) if kind == JSON else body

    def status():
        if kind in (PROTOBUF, JSON):
            found = sidecar.post(packed, Content_Type=kind, Content_Encoding="gzip" * (kind == JSON))[0]
            return found != 503 and found
        try:
            return call(sidecar.grpc, body, compression=kind) is not None and 200
        except grpc.RpcError as error:
            return {"UNAVAILABLE": False, "RESOURCE_EXHAUSTED": 413}[error.code().name]

    return {200: True, 413: False}[until(status, 600)]


def large(start):
    result = sentence(start) * 3000
    return [one for n in range(start, start + 145) for one in (agent_span(n), tool_span(n, result))]


def nine_large_exports():
    for start in range(0, 9000, 3000):
        yield export(large(start)), grpc.Compression.NoCompression
        yield export(large(start + 1000)), PROTOBUF
        yield json.dumps(otlp_json(large(start + 2000))).encode(), JSON


def each(make, count, kind=PROTOBUF):
    return lambda: [(export(make(number)), kind) for number in range(count)]


PLAIN_GRPC = grpc.Compression.NoCompression
# What is sent, all at once, and how many valid turns it holds.
ACCEPTED = {
    "rows in messages": (each(lambda n: [with_result(n, rows(15 * MIB))], 4), 4),
    "rows on both spans": (
        each(lambda n: [tool_span(n, rows(11 * MIB)), with_result(n, rows(11 * MIB))], 4, PLAIN_GRPC),
        4,
    ),
    "rows as a string": (each(lambda n: [with_result(n, json.dumps(rows(12 * MIB)))], 4), 4),
    "rows that just fit": (each(lambda n: [with_result(n, json.dumps([{"a": {}}] * 130_000))], 12), 12),
    "rows in many spans": (
        each(lambda n: [*(tool_span(n, rows(MIB // 4), i) for i in range(2, 62)), agent_span(n)], 4),
        4,
    ),
    "long results": (each(lambda n: [with_result(n, f'"{noise(15 * MIB, n)}"')], 8), 8),
    "results that just fit": (each(lambda n: [with_result(n, *wide_results(n))], 5), 5),
    "long requests": (each(lambda n: [agent_span(n, text=noise(23 * MIB, n))], 4, PLAIN_GRPC), 4),
    "long requests in JSON": (
        lambda: [
            (json.dumps(otlp_json([agent_span(n, text=noise(23 * MIB, n))])).encode(), JSON) for n in range(4)
        ],
        4,
    ),
    "many long requests": (
        each(lambda n: [agent_span(100 * n + i, text=noise(MIB // 4, 100 * n + i)) for i in range(80)], 3),
        240,
    ),
    "pictures": (
        each(lambda n: [with_result(n, f'"{base64.b64encode(os.urandom(11 * MIB)).decode()}"')], 8),
        8,
    ),
    "secrets": (each(lambda n: [with_result(n, json.dumps("password: hunter2\n" * 300_000))], 2), 2),
    "nine large exports": (nine_large_exports, 9 * 145),
    "large calls": (each(lambda n: large(1000 * n), 12, PLAIN_GRPC), 12 * 145),
    "many calls": (each(lambda n: large(1000 * n)[:12], 250, PLAIN_GRPC), 250 * 6),
    "small spans": (each(lambda n: [web_span(10**5 * n + i) for i in range(100_000)], 3), 0),
    "events within the limit": (
        lambda: [(with_events(agent_span(n), 990_000), PROTOBUF) for n in range(4)],
        0,
    ),
}
REFUSED = {
    "events in JSON": lambda: (json_with_events(7 * 10**6), JSON),
    "events": lambda: (with_events(agent_span(0), 11 * MIB), PROTOBUF),
    "empty spans": lambda: (field(1, field(2, field(2, b"") * 900_000)), PROTOBUF),
    "empty resources": lambda: (field(1, b"") * 11 * MIB, PLAIN_GRPC),
    "a compressed call": lambda: (bytes(700 * MIB), grpc.Compression.Gzip),
}
QUICK = ("rows in messages", "events in JSON", "events")


@pytest.fixture
def judged(tmp_path, long, request):
    """A sidecar with default limits, and a judge."""
    if not (long or request.node.callspec.id in QUICK):
        pytest.skip("Only in `make soak`")
    with (
        ModelStandIn() as model,
        Sidecar(tmp_path, model.environment(), CAPPED, evaluators="coherence") as sidecar,
    ):
        if long:  # The judge's libraries take 130 MiB, from its first turn on.
            sidecar.send(export([agent_span(-1, "first")]))
            sidecar.flush()
            until(lambda: sidecar.rows(tables.scores))
        yield sidecar
        assert "MemoryError" not in sidecar.log
        print(f"\n{request.node.callspec.id}: {sidecar.peak_mib:.0f} MiB")
        assert sidecar.peak_mib < MOST_MIB


@pytest.mark.parametrize("name", ACCEPTED)
def test_large_turns_are_read_and_judged(judged, long, name):
    make, valid = ACCEPTED[name]
    sends = list(make())
    if not long:
        sends, valid = sends[:1], 1
    with ThreadPoolExecutor(len(sends)) as clients:
        assert all(clients.map(lambda one: send(judged, *one), sends))
    until(lambda: not judged.metric("open_traces"), 600)
    if valid:
        assert judged.flush()["valid"] == valid
        until(lambda: len(judged.rows(tables.scores)) == min(valid, 25) + long, 300)


@pytest.mark.parametrize("name", REFUSED)
def test_an_export_that_is_small_only_until_it_is_decoded_is_refused(judged, name):
    assert not send(judged, *REFUSED[name]())

"""OTLP however it is wrapped, and files that are none of the known formats."""

import gzip
import json
from base64 import b64encode
from pathlib import Path

import pytest
import zstandard
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.files import FORMATS, containers
from otel_eval_forwarder.otlp.signals import Signal
from tests.receiver.clients import otlp_json
from tests.support.traffic import agent_span, export, trace_id
from tests.turns.captures import CAPTURES

FOLDER = Path(__file__).parents[1] / "fixtures" / "files"
CASES = json.loads((FOLDER / "expected.json").read_text())
TEXTS = ["Where is my order?", "注文はどこですか", 'Is "}\n{" a smiley?']
SPANS = [agent_span(number, text=text, end=1_800_000_000) for number, text in enumerate(TEXTS)]
BINARY = [export([span]) for span in SPANS]
DOCUMENTS = [otlp_json([span]) for span in SPANS]
LINES = [json.dumps(document).encode() + b"\n" for document in DOCUMENTS]


def framed(messages):
    return b"".join(len(message).to_bytes(4) + message for message in messages)


def pretty(indent, between="\n"):
    return between.join(json.dumps(document, indent=indent) for document in DOCUMENTS)


WRAPPED = {
    "gzip of binary": gzip.compress(b"".join(BINARY)),
    "joined gzips": b"".join(map(gzip.compress, LINES)),
    "joined zstds": b"".join(map(zstandard.compress, LINES)),
    "framed binary": framed([BINARY[0], b"", *BINARY[1:]]),
    "framed zstd of binary": framed(map(zstandard.compress, BINARY)),
    "framed zstd of JSON": framed(map(zstandard.compress, LINES)),
    "zstd of framed": zstandard.compress(framed(BINARY)),
    "gzip of UTF-16": gzip.compress(pretty(2).encode("utf-16")),
    "pretty": pretty(2, "\n\n").replace("\n", "\r\n"),
    "pretty with no indent": pretty(0),
    "on one line": pretty(None, ""),
    "joined with byte order marks": b"".join(b"\xef\xbb\xbf" + line for line in LINES),
    "an array": json.dumps(DOCUMENTS, indent=2),
}


@pytest.mark.parametrize("name", CASES)
def test_each_reported_file(read, name):
    found, expected = read((FOLDER / name).read_bytes()), CASES[name]
    (summary,) = found.summaries
    assert (summary.agent, summary.user_text, summary.answer) == tuple(
        expected[field] for field in ("agent", "user_text", "answer")
    )
    assert (summary.outcome, summary.started_at) == ("eligible", 1_790_000_000)
    assert (summary.latency, list(summary.tools)) == (expected.get("seconds", 6), expected.get("tools", []))
    assert found.warnings == []


@pytest.mark.parametrize("form", WRAPPED)
def test_wrapping_changes_nothing(read, form):
    found = read(WRAPPED[form])
    assert (found.spans, found.warnings) == (SPANS, [])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (framed(BINARY)[:-9], "cut short"),
        (framed(BINARY[:2]) + bytes(4096), "cut short"),
        (b"".join(map(zstandard.compress, LINES))[:-9], "cut short"),
        (b"".join(map(gzip.compress, LINES))[:-40], "cut short"),
        (pretty(2)[:-40], "is broken or cut short"),
        (LINES[0] + LINES[2][:90] + b"\n" + LINES[1], "1 unreadable line(s) skipped. The first: line 2."),
        (b"Starting\nup\n" + LINES[0] + LINES[1], "2 unreadable line(s) skipped. The first: line 1."),
        (LINES[0] + b'{"resourceSpans": 1}\n' + LINES[1], "line 2. This is not an OTLP JSON export"),
    ],
    ids=range(8),
)
def test_a_damaged_part_costs_only_itself(read, content, words):
    found = read(content)
    assert found.texts == TEXTS[:2]
    assert words in found.warnings[0]


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(b" " * 2**21),
        zstandard.compress(b" " * 2**21),
        framed([zstandard.compress(b" " * 2**19)] * 3),
    ],
    ids=["gzip", "zstd", "in all"],
)
def test_decompression_is_bounded(read, monkeypatch, content):
    monkeypatch.setattr(containers, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(ForwarderError, match="over 1 GiB"):
        read(content)


def test_damaged_compression_is_refused(read):
    whole = gzip.compress(b"".join(LINES))
    with pytest.raises(ForwarderError, match="damaged"):
        read(whole[:-8] + bytes(4) + whole[-4:])


def test_binary_logs_and_metrics_are_not_taken_for_spans(read):
    logs, metrics = ExportLogsServiceRequest(), ExportMetricsServiceRequest()
    records = logs.resource_logs.add().scope_logs.add().log_records
    records.add(time_unix_nano=1, trace_id=trace_id(0), span_id=b"12345678").body.string_value = "Started"
    metric = metrics.resource_metrics.add().scope_metrics.add().metrics.add(name="gen_ai.tokens.in")
    metric.description, metric.sum.is_monotonic = "A number", True
    others = logs.SerializeToString(), metrics.SerializeToString()
    for found in read(*others, *BINARY), read(b"".join([*others, *BINARY])), read(framed([*others, *BINARY])):
        assert (found.spans, found.warnings) == (SPANS, [])


def test_binary_logs_give_their_trace_its_messages(read):
    capture = CAPTURES["google-adk/event_only"]
    spans, logs = capture.export(Signal.TRACES), capture.export(Signal.LOGS)
    assert logs
    for found in read(logs, spans), read(logs + spans):
        assert (found.bundles[capture.trace_id].count(b"gen_ai."), found.warnings) == (
            capture.whole.count(b"gen_ai."),
            [],
        )


@pytest.mark.parametrize(
    "spell",
    [lambda id_: b64encode(id_).decode(), lambda id_: id_.hex().lstrip("0").upper()],
    ids=["base64", "short"],
)
@pytest.mark.parametrize(
    "wrap", [lambda groups: {"batches": groups}, lambda groups: {"trace": {"resourceSpans": groups}}]
)
def test_tempo_s_spellings_of_an_id(read, spell, wrap):
    span = agent_span(1, span_id=bytes(7) + b"\x01")
    span.trace_id = bytes(8) + span.trace_id[8:]
    groups = otlp_json([span], spell)["resourceSpans"]
    groups[0]["scopeSpans"][0]["spans"][0]["parentSpanId"] = "0" * 16
    assert read(json.dumps(wrap(groups))).spans == [span]


@pytest.mark.parametrize(
    "content",
    [
        b"PK\x03\x04\x14\x00\x00\x00",
        b"trace_id,text\n1,2\n",
        b'[{"traceId": "1", "id": "2", "localEndpoint": {}}]',
        b'{"spans": []}',
        b'{"data": ' * 50 + b"{}" + b"}" * 50,
        b"[" * 5000,
        BINARY[0][:-5],
        gzip.compress(b"Dear diary"),
        b"\xff\xfe\x00",
    ],
    ids=range(9),
)
def test_anything_else_is_told_what_is_read(read, content):
    with pytest.raises(ForwarderError, match=r"Cannot read .*0\.dat\.") as raised:
        read(content)
    assert FORMATS in str(raised.value)

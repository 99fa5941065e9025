import base64
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.otlp.bundles import Rejections, TooLargeError, UndecodableError
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.bundle_pb2 import Bundle
from otel_eval_forwarder.redaction import detector
from otel_eval_forwarder.redaction.placeholders import PLACEHOLDER
from otel_eval_forwarder.redaction.texts import TextMasker
from tests.redaction.values import ALL, VALUES, leaked, redactor
from tests.support.commands import invoke
from tests.support.traffic import agent_span, export, span, trace_id, traces

REQUESTS = {
    Signal.TRACES: ExportTraceServiceRequest,
    Signal.LOGS: ExportLogsServiceRequest,
    Signal.METRICS: ExportMetricsServiceRequest,
}
EVERYTHING = redactor()


def masked_span(one, redaction=EVERYTHING):
    masked = redaction.export(Signal.TRACES, export([one]), Rejections())
    return ExportTraceServiceRequest.FromString(masked).resource_spans[0].scope_spans[0].spans[0]


def paths(descriptor, seen=()):
    """To every field that can hold text."""
    for field in descriptor.fields:
        if field.type == field.TYPE_STRING or field.name == "bytes_value":
            yield (field,)
        elif field.message_type and field not in seen:
            yield from ((field, *rest) for rest in paths(field.message_type, (*seen, field)))


@pytest.mark.parametrize("signal", Signal)
def test_every_field_of_otlp_that_can_hold_text_is_masked(signal):
    for *parents, last in paths(REQUESTS[signal].DESCRIPTOR):
        message = request = REQUESTS[signal]()
        for field in parents:
            message = (
                getattr(message, field.name).add() if field.is_repeated else getattr(message, field.name)
            )
        text = VALUES["email"].encode() if last.type == last.TYPE_BYTES else VALUES["email"]
        getattr(message, last.name).append(text) if last.is_repeated else setattr(message, last.name, text)
        masked = EVERYTHING.export(signal, request.SerializeToString(), Rejections())
        assert b"[EMAIL_" in masked, [field.name for field in (*parents, last)]
        assert not leaked(REQUESTS[signal].FromString(masked).SerializeToString())


def test_an_export_with_nothing_to_mask_stays_byte_for_byte():
    sent = traces(range(20), text="On 2026-12-26, order 12345678901 went to @home.")
    assert EVERYTHING.export(Signal.TRACES, sent, Rejections()) is sent


def test_ids_times_and_counts_stay_but_an_integer_may_be_a_card():
    sent = span(1)
    for key, number in {"pan": 4111111111111111, "memory.bytes": 501800000009, "user.ssn": 536904399}.items():
        sent.attributes.add(key=key).value.int_value = number
    sent.span_id = b"a@b.com "
    masked = masked_span(sent)
    assert [a.value.string_value[:4] or a.value.int_value for a in masked.attributes[1:]] == [
        "[CAR",
        501800000009,
        "[SSN",
    ]
    for one in (sent, masked):
        one.ClearField("attributes")
    assert masked == sent


def test_a_value_has_one_placeholder_in_a_trace_and_a_conversation_s_id_in_all():
    email = VALUES["email"]
    content = {"arguments": json.dumps({"to": email}), "gen_ai.conversation.id": email}
    first, second = (masked_span(agent_span(n, text=email, attributes=content)) for n in (1, 2))
    assert first.attributes[-1] == second.attributes[-1]
    in_first, in_second = (
        {m[0] for m in PLACEHOLDER.finditer(str(s.attributes[:-1]))} for s in (first, second)
    )
    assert in_first == {EVERYTHING.text(email, trace_id(1))} != in_second


def test_a_picture_stays_whole_as_bytes_or_in_base64():
    picture, sent = random.Random(0).randbytes(200_000) + b" a@b.com ", span(1)
    sent.attributes.add(key="bytes").value.bytes_value = picture
    sent.attributes.add(key="text").value.string_value = base64.b64encode(picture).decode()
    assert masked_span(sent) == sent


def test_what_cannot_be_walked_is_left_out():
    request, rejections = Bundle.FromString(traces([1])), Rejections()
    items, unknown_field = request.spans[0].scopes[0].items, b"\xfa\x3e\x18" + VALUES["email"].encode()
    items.extend(
        [b"\xff" + ALL.encode(), items[0] + unknown_field, b"\x2a\x18" + unknown_field[3:] + items[0]]
    )
    request.spans.add(resource=b"\xff" + ALL.encode()).scopes.add(items=[items[0]])
    masked = EVERYTHING.export(Signal.TRACES, request.SerializeToString() + unknown_field, rejections)
    assert (leaked(masked), rejections.count) == ([], 2)
    assert len(Bundle.FromString(masked).spans[0].scopes[0].items) == 3
    with pytest.raises(UndecodableError):
        EVERYTHING.export(Signal.TRACES, b"\xff" + ALL.encode(), rejections)


_DISGUISES = [
    lambda c: c,
    lambda c: c,
    lambda c: f"%{ord(c):02X}",
    lambda c: rf"\u{ord(c):04x}",
    lambda c: "\u00a0" if c == " " else "\u2013" if c == "-" else chr(ord(c) + 0xFEE0),
]


@given(st.sampled_from([*VALUES.values(), "pwd: a1b2c3", "fe80::1", "090-1234-5678"]), st.data())
def test_the_quick_test_of_raw_bytes_misses_nothing(value, data):
    place = data.draw(st.integers(0, len(value) - 1))
    text = value[:place] + data.draw(st.sampled_from(_DISGUISES))(value[place]) + value[place + 1 :]
    assert PLACEHOLDER.search(EVERYTHING.text(text))
    for _ in range(data.draw(st.integers(0, 2))):
        text = json.dumps([f"\n{text}"])
    assert PLACEHOLDER.search(masked_span(span(1, attributes={"a": text})).attributes[1].value.string_value)


@pytest.mark.parametrize("harmless", ["2026-12-26", "0.1234567", "0e2f1c3a-7712-4345-8456-501800000009"])
def test_dates_fractions_and_uuids_cost_no_decoding_and_hide_nothing(harmless, monkeypatch):
    for value in VALUES.values():
        for text in (f"{harmless} {value}", f"{value}, {harmless}"):
            assert not leaked(masked_span(span(1, attributes={"a": text})).SerializeToString())
    monkeypatch.setattr(TextMasker, "mask", lambda *_: pytest.fail("It was decoded."))
    masked_span(span(1, end=0x7FFF_FFFF, attributes={"a": f"At {harmless} 10:30."}))


@pytest.fixture
def team(tmp_path):
    def load(text):
        (path := tmp_path / "redact.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return redactor((), redact_file=path)

    return load


def test_a_team_s_patterns_and_attributes(team):
    redaction = team(
        "patterns:\n  Patient ID: '^MRN-\\d{7}\\b'\n  member: 会員(?P<value>\\d+)\n"
        "drop_attributes: [http.request.header.*, Gen_AI.operation.name]\n"
    )
    sent = {"a": "MRN-1234567", "b": json.dumps(["会員42"]), "http.request.header.cookie": "x"}
    first, second = (
        a.value.string_value for a in masked_span(span(1, attributes=sent), redaction).attributes
    )
    assert PLACEHOLDER.fullmatch(first)[1] == "PATIENT_ID"
    assert json.loads(second)[0].startswith("会員[MEMBER_")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("patterns:\n  a: '(?<=x)y'", "line 2: .* no look-around"),
        ("patterns:\n  a: 'x*'", "line 2: .* empty text"),
        ('patterns:\n  a: "\\d"', "line 2: .* single quotes"),
        ('patterns:\n  a: "\\bx"', "line 2: .* backspace"),
        ("patterns:\n  a: case #\\d+", "line 2: YAML drops"),
        ("pattern:\n  a: x", "line 1: The file takes"),
    ],
)
def test_a_bad_file_names_the_line(team, text, complaint):
    with pytest.raises(UsageError, match=complaint):
        team(text)


def test_a_team_s_pattern_cannot_hang(team, monkeypatch):
    redaction = team("patterns:\n  a: '(a+)+$'\n  b: 'b*c|b'")
    assert redaction.text(text := "a" * 10_000 + "!") == text
    monkeypatch.setattr(detector, "_MAX_PATTERN_SECONDS", 0)
    with pytest.raises(TooLargeError, match="`b`"):
        redaction.text("b" * 10_000)


def test_sample_shows_what_is_masked_and_stores_no_key(tmp_path, capfd, monkeypatch):
    (path := tmp_path / "traces.pb").write_bytes(traces([1, 2], text=ALL))
    monkeypatch.setenv("EVAL_FORWARDER_REDACT", "Email, all")
    ran = invoke(capfd, "sample", path, "--all", "--json")
    assert PLACEHOLDER.findall(ran.rows[0]["user_text"]) == [kind.upper() for kind in VALUES]
    assert ran.rows[0]["masked"] == dict.fromkeys(VALUES, 1)
    assert not (tmp_path / "state").exists()
    monkeypatch.setenv("EVAL_FORWARDER_REDACT", "emails")
    assert invoke(capfd, "sample", path).status == 2

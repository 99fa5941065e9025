"""Jaeger's JSON, the console exporter's output and Application Insights' rows."""

import csv
import io
import json
from datetime import UTC, datetime

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import ConsoleLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode

from tests.support.traffic import agent_attributes

TRACE, ROOT, CHILD = "0a" * 16, "0b" * 8, "0c" * 8
REQUEST = "Wo ist meine Bestellung, für 3 €?"
AGENT = agent_attributes("support", REQUEST)


def tags(values):
    return [{"key": key, "type": "any", "value": value} for key, value in values.items()]


def jaeger_span(span_id, values, **fields):
    timing = {"startTime": 1_790_000_000_000_001, "duration": 5}
    return {
        "traceID": TRACE[1:],
        "spanID": span_id[1:],
        "processID": "p",
        "tags": tags(values),
        **timing,
        **fields,
    }


def reference(kind, trace, span):
    return {"refType": kind, "traceID": trace, "spanID": span}


@pytest.mark.parametrize("wrap", [lambda trace: {"data": [trace], "errors": None}, lambda trace: trace])
def test_jaeger_s_tags_become_otlp_s_fields(read, wrap):
    failed = {"error": True, "otel.status_description": "Refused", "span.kind": "client", "tokens": 7}
    spans = [
        jaeger_span(
            ROOT, AGENT | {"otel.scope.name": "a.library"}, references=[reference("FOLLOWS_FROM", "1", "2")]
        ),
        jaeger_span(
            CHILD,
            failed,
            references=[reference("FOLLOWS_FROM", TRACE, "3"), reference("CHILD_OF", TRACE, ROOT)],
            logs=[{"timestamp": 9, "fields": tags({"event": "exception", "exception.type": "OSError"})}],
        ),
        {"traceID": "not hex", "spanID": "1"},
    ]
    found = read(
        json.dumps(wrap({"spans": spans, "processes": {"p": {"serviceName": "shop", "tags": None}}}))
    )
    root, child = found.spans
    assert (found.texts, root.trace_id.hex(), root.parent_span_id) == ([REQUEST], TRACE, b"")
    assert (child.parent_span_id.hex(), child.kind) == (ROOT, Span.SPAN_KIND_CLIENT)
    assert child.status == Status(code=Status.STATUS_CODE_ERROR, message="Refused")
    assert (child.start_time_unix_nano, child.end_time_unix_nano) == (
        1_790_000_000_000_001_000,
        1_790_000_000_000_006_000,
    )
    assert [(each.key, each.value.int_value) for each in child.attributes] == [("tokens", 7)]
    assert [(event.name, event.attributes[0].key) for event in child.events] == [
        ("exception", "exception.type")
    ]
    assert all(word in found.bundles[root.trace_id] for word in (b"a.library", b"shop"))
    assert "1 span(s) refused" in found.warnings[0]


def test_the_real_console_exporters_are_read_among_a_program_s_own_output(read):
    out, spans, logs = io.StringIO(), TracerProvider(), LoggerProvider()
    spans.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=out)))
    logs.add_log_record_processor(SimpleLogRecordProcessor(ConsoleLogRecordExporter(out=out)))
    tracer, logger = spans.get_tracer("app"), logs.get_logger("app")
    out.write("[INFO] {'ready': True}\n")
    with tracer.start_as_current_span("invoke_agent", attributes=dict(list(AGENT.items())[:2])):
        chat = {"gen_ai.operation.name": "chat", "gen_ai.response.finish_reasons": ["stop"]}
        with tracer.start_as_current_span("chat", kind=SpanKind.CLIENT, attributes=chat) as span:
            logger.emit(event_name="gen_ai.user.message", body={"content": REQUEST})
            logger.emit(
                event_name="gen_ai.choice", body={"message": {"role": "assistant", "content": "Hier."}}
            )
            span.add_event("retry", {"after": 0.5})
            span.set_status(StatusCode.OK)
            out.write("A streamed answer with no line end")
    found = read(out.getvalue())
    (summary,), (chat, agent) = found.summaries, found.spans
    assert (summary.user_text, summary.answer, chat.parent_span_id) == (REQUEST, "Hier.", agent.span_id)
    assert (chat.kind, chat.status.code, chat.events[0].name) == (
        Span.SPAN_KIND_CLIENT,
        Status.STATUS_CODE_OK,
        "retry",
    )
    assert chat.attributes[1].value.array_value.values[0].string_value == "stop"
    assert "2 unreadable line(s)" in found.warnings[0]


CLASSIC = {
    "timestamp [UTC]": "9/1/2026, 2:13:20.500\u202fPM",
    "id": ROOT,
    "name": "invoke_agent support",
    "success": "True",
    "duration": "1250.5",
    "customDimensions": json.dumps(AGENT | {"padding": "x" * 140_000}, ensure_ascii=False),
    "operation_Id": TRACE,
    "operation_ParentId": TRACE,
    "itemType": "dependency",
}
WORKSPACE = {
    "TimeGenerated": "2026-09-01T14:13:20.5000000Z",
    "Id": ROOT,
    "Name": "invoke_agent support",
    "Success": True,
    "DurationMs": 1250.5,
    "Properties": AGENT,
    "OperationId": TRACE,
    "ParentId": "None",
    "Type": "AppDependencies",
}
STARTED = datetime(2026, 9, 1, 14, 13, 20, 500_000, UTC).timestamp()


def table(*rows, delimiter=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, dict.fromkeys(name for row in rows for name in row), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def changed(time=CLASSIC["timestamp [UTC]"], **columns):
    return CLASSIC | {"timestamp [UTC]": time, **columns}


EXPORTS = {
    "portal": table(CLASSIC).encode("utf-8-sig"),
    "a title and empty rows": f"Query results,,\n\n{table(CLASSIC)},,,\n\n",
    "joined": table(CLASSIC) + table(CLASSIC),
    "German": table(changed("1.9.2026, 14:13:20.500", duration="1.250,5"), delimiter=";"),
    "Japanese": table(changed("2026/9/1 14:13:20.500", duration="1,250.5"), delimiter="\t").encode("utf-16"),
    "with a log row": table(CLASSIC, {"operation_Id": TRACE, "message": "Started", "itemType": "trace"}),
    "workspace CSV": table(WORKSPACE | {"Properties": json.dumps(AGENT), "ParentId": ""}),
    "workspace CLI": json.dumps([WORKSPACE], indent=2),
    "JSON Lines": json.dumps(WORKSPACE) + "\n",
    "API": json.dumps(
        {"tables": [{"columns": [{"name": n} for n in WORKSPACE], "rows": [[*WORKSPACE.values()]]}]}
    ),
}


@pytest.mark.parametrize("form", EXPORTS)
def test_application_insights_rows_however_they_were_saved(read, form):
    found = read(EXPORTS[form])
    (summary,), (span,) = found.summaries, found.spans
    assert (summary.user_text, summary.started_at, found.warnings) == (REQUEST, STARTED, [])
    assert (span.end_time_unix_nano - span.start_time_unix_nano, span.parent_span_id) == (1_250_500_000, b"")


def test_the_other_dates_tell_whether_the_day_comes_first(read):
    first = changed("01/09/2026, 14:13:20.500")
    settled, unclear = (
        read(table(first, changed("21/09/2026, 10:00:00", operation_Id="0d" * 16))),
        read(table(first)),
    )
    assert (settled.summaries[0].started_at, settled.warnings) == (STARTED, [])
    assert "either way round" in unclear.warnings[0]


def test_a_duration_that_could_be_read_two_ways_is_warned_of(read):
    found = read(table(changed(duration="6,000")))
    assert (found.texts, "decimal mark" in found.warnings[0]) == ([REQUEST], True)


def test_messages_are_taken_from_the_content_table_in_another_file(read):
    pointers = AGENT | {"gen_ai.input.messages": "pointer", "gen_ai.output.messages": "pointer"}
    spans = table(changed(customDimensions=json.dumps(pointers)))
    messages = {
        "InputMessages": AGENT["gen_ai.input.messages"],
        "OutputMessages": AGENT["gen_ai.output.messages"],
    }
    both = read(table({"TraceId": TRACE, "SpanId": ROOT, "Id": "content", **messages}), spans)
    assert (both.texts, both.warnings) == ([REQUEST], [])
    assert "AppGenAIContent" in read(spans).warnings[0]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (changed(customDimensions=CLASSIC["customDimensions"][:32_767]), "32,767 characters"),
        (changed("13:20.5"), "not a date and time"),
        (changed(duration="nan"), "not a number"),
        (changed(operation_Id="1.23E+31"), "not a trace ID"),
        ({"operation_Id": TRACE, "id": ROOT}, "no `customDimensions`"),
    ],
    ids=range(5),
)
def test_a_row_that_cannot_be_rebuilt_is_refused_with_the_cause(read, row, words):
    found = read(table(row))
    assert found.spans == []
    assert words in found.warnings[0]


FLAT_SPAN = {
    "traceId": TRACE,
    "spanId": ROOT,
    "startTimeUnixNano": "1790000000000000000",
    "endTimeUnixNano": 1790000002000000000,
    "attributes": {"gen_ai.operation.name": "invoke_agent"},
}
SIDES = {"input": ("user", REQUEST), "output": ("assistant", "Hier.")}
FLAT_LOG = {
    "traceId": TRACE,
    "spanId": ROOT,
    "body": {side: {"messages": [{"role": role, "content": text}]} for side, (role, text) in SIDES.items()},
}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda records: records,
        lambda records: [{"@timestamp": "2026-09-21", "@message": one} for one in records],
        lambda records: {"events": [{"timestamp": 1, "message": json.dumps(one)} for one in records]},
        lambda records: {
            "results": [
                [{"field": "@ptr", "value": "x"}, {"field": "@message", "value": json.dumps(one)}]
                for one in records
            ]
        },
    ],
    ids=["bare", "the console", "filter-log-events", "get-query-results"],
)
def test_cloudwatch_s_spans_get_their_messages_from_its_log_records(read, wrap):
    found = read(json.dumps(wrap([FLAT_SPAN, FLAT_LOG])))
    assert ([(one.user_text, one.answer) for one in found.summaries], found.warnings) == (
        [(REQUEST, "Hier.")],
        [],
    )


OBSERVED = {"traceId": "chat-7", "startTime": "2026-09-21T14:13:21Z", "endTime": "2026-09-21T14:13:22Z"}
OBSERVATIONS = [
    OBSERVED | {"id": "look", "type": "RETRIEVER", "name": "search", "output": ["Es liegt im Lager."]},
    OBSERVED | {"id": "say", "type": "GENERATION", "name": "chat", "input": REQUEST, "output": "Hier."},
]
LANGFUSE = {
    "id": "chat-7",
    "name": "support",
    "timestamp": "2026-09-21T14:13:20Z",
    "sessionId": "s1",
    "input": REQUEST,
    "output": "Hier.",
}


@pytest.mark.parametrize(
    "download",
    [
        LANGFUSE | {"observations": OBSERVATIONS},
        {"trace": LANGFUSE, "observations": OBSERVATIONS},
        {"data": [LANGFUSE | {"observations": ["look", "say"]}], "meta": {}},
        [LANGFUSE],
    ],
    ids=["the API", "the interface", "a list of traces", "the table of traces"],
)
def test_a_langfuse_trace_with_ids_of_its_own_is_one_turn(read, download):
    (only,) = read(json.dumps(download)).summaries
    assert (only.agent, only.user_text, only.answer, only.conversation_id) == (
        "support",
        REQUEST,
        "Hier.",
        "s1",
    )

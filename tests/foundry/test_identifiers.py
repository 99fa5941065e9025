from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.foundry import identifiers
from otel_eval_forwarder.judging.foundry.identifiers import (
    CONVERSATIONS,
    RESPONSES,
    TRACES,
    from_arguments,
    from_file,
)

A, B = "4bf92f3577b34da6a3ce929d0e0e4736", "0af7651916cd43dd8448eb211c80319c"
PARENT = "1" * 32
PORTAL = (
    '"timestamp [UTC]",id,customDimensions,operation_ParentId,operation_Id\r\n'
    f'"3/1/2026, 2:30:05.123 PM",00f067aa0ba902b7,"{{""q"":""Café,\n{PARENT}""}}",{PARENT},{A}\r\n'
    f'"3/1/2026, 2:31:05.123 PM",b7ad6b7169203331,{{}},{PARENT},{B}\r\n'
)
LISTS = {
    "lines": f"{A}\n{B}",
    "upper case and blank lines": f"\r\n  {A.upper()} \r\n\r\n{B.upper()}\r\n\r\n",
    "commas and quotes": f"'{A}', “{B}”,",
    "bullets and comments": f"# Friday\n- {A}  # slow\n2. `{B}`\n",
    "a GUID and a traceparent": f"4bf92f35-77b3-4da6-a3ce-929d0e0e4736\n00-{B}-b7ad6b7169203331-01",
    "the console exporter's spelling": f"0x{A}\n0x{B}",
    "a JSON array": f'[\n  "{A}",\n  "{B}"\n]',
    "JSON Lines": f'{{"trace_id": "{A}", "id": 1}}\n{{"traceId": "{B}"}}\n',
    "a request's field": f'{{"trace_ids": ["{A}", "{B}"]}}',
    "the portal's CSV": PORTAL,
    "one column": f"operation_Id\n{A}\n{B}\n",
    "semicolons under a title": f"Failures\n\nName;OperationId\na,b;{A}\n;\nc;{B}\n",
    "tabs": f"Trace ID\tnote\n{A}\tone, two\n{B}\t\n",
    "a total": f"trace_id,spans\n{A},3\n{B},4\nTotal,7\n",
    "two exports joined": f"trace_id,n\n{A},1\ntrace_id,n\n{B},2\n",
    "Markdown": f"| n | trace id |\n|---|---|\n| 1 | {A} |\n| 2 | {B} |\n",
}


@pytest.mark.parametrize("name", LISTS)
def test_trace_ids_are_read_as_people_paste_or_export_them(name):
    assert from_file("ids", LISTS[name].encode(), TRACES) == [A, B]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_table_is_read_as_windows_saves_it(encoding):
    assert from_file("ids", PORTAL.encode(encoding), TRACES) == [A, B]


def test_arguments_may_be_a_pasted_list():
    assert from_arguments([f'["{A.upper()}",', f'"{B}"]'], TRACES) == [A, B]


@pytest.mark.parametrize(
    "text",
    [
        "Conv_A\n\nthread-17\n",
        "conversation_id,turns\nConv_A,3\nthread-17,1\nGrand Total,4\n",
        "id,customDimensions.gen_ai.conversation.id\n00f067aa0ba902b7,Conv_A\nb7ad6b7169203331,thread-17\n",
    ],
)
def test_other_ids_keep_their_case(text):
    assert from_file("ids", text.encode(), CONVERSATIONS) == ["Conv_A", "thread-17"]


@pytest.mark.parametrize(
    ("content", "kind", "message"),
    [
        (f"{A}\n\n{B[:-1]}\n", TRACES, "line 3: .* is not a trace ID"),
        ("0" * 32, TRACES, "not all zero"),
        ("id,name\n00f067aa0ba902b7,x\n", TRACES, "line 2: .* span ID"),
        ("trace_id\n1.23457E+31\n", TRACES, "spreadsheet has turned it into a number"),
        ("PK\x03\x04", TRACES, "Save the IDs as CSV"),
        ('{"trace_id": ', TRACES, "not valid JSON"),
        ('{"name": "x"}', RESPONSES, "record 1: it has no `response_id`"),
        ("user,turns\nAl,3\n", CONVERSATIONS, "a table with a `conversation_id` column"),
        ("resp_1\x00", RESPONSES, "printable"),
    ],
)
def test_a_list_that_is_wrong_anywhere_is_refused_with_the_place(content, kind, message):
    with pytest.raises(UsageError, match=message):
        from_file("ids", content.encode(), kind)


def test_a_file_is_read_up_to_its_limit(monkeypatch):
    monkeypatch.setattr(identifiers, "MAX_FILE_BYTES", 2**20)
    assert from_file("ids", A.encode().ljust(2**20), TRACES) == [A]
    with pytest.raises(UsageError, match="over 1 MiB"):
        from_file("ids", A.encode().ljust(2**20 + 1), TRACES)


PIECES = [A, "trace_id", "id", '{"', '":', *'",;\t|\r\n\0[]{}#- é\x85', "\ufeff"]


@settings(max_examples=200)
@given(
    st.binary() | st.lists(st.sampled_from(PIECES), max_size=30).map(lambda some: "".join(some).encode()),
    st.sampled_from([TRACES, CONVERSATIONS]),
)
def test_any_bytes_give_ids_or_a_refusal(content, kind):
    with suppress(UsageError):
        assert all(id_ and id_.isprintable() for id_ in from_file("ids", content, kind))

import json
from pathlib import Path

import pytest

from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.results.transcript import transcript
from otel_eval_forwarder.turns.messages import Message, Other, Text, ToolCall, ToolResult, Turn
from otel_eval_forwarder.turns.stored import stored_turn


def response(*parts):
    turn = Turn((), Message.of("user", [Text("Hello")]), tuple(Message.of("assistant", [p]) for p in parts))
    return transcript(turn)[1:]


def test_a_transcript_shows_a_framework_s_tool_calls():
    export = (Path(__file__).parents[1] / "fixtures/captures/pydantic-ai/tool.traces.pb").read_bytes()
    roles = [line.role for line in transcript(stored_turn(b"1" * 16, pack(export)))]
    assert roles[-4:] == ["user", "tool call", "tool", "assistant"]


def test_a_huge_transcript_is_whole():
    lines = response(*(ToolCall("1", "look", {"n": 1}), ToolResult("1", "ok")) * 500, Text("x" * 4001))
    assert [line.text for line in lines] == ['look({"n":1})', "ok"] * 500 + ["x" * 4001]


def test_a_result_follows_its_call_and_one_with_no_call_is_kept():
    calls = [ToolCall("a", "first"), ToolCall("b", "second"), ToolCall("c", "unanswered")]
    lines = response(*calls, ToolResult("b", "2"), ToolResult("z", "stray"), ToolResult("a", "1"))
    assert [line.text for line in lines] == ["first()", "1", "second()", "2", "unanswered()", "stray"]


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        (json.dumps({"title": "吾輩 🙂", "price": "x"}), '{"title": "吾輩 🙂", "price": "x"}'),
        (json.dumps("吾輩"), '"吾輩"'),
        (json.dumps([json.dumps(["吾"])]), r'["[\"吾\"]"]'),
        (r'{"n": 1.10, "cut": "\u543e', '{"n": 1.10, "cut": "吾'),
        (r'["\ud83d", "\u0022"]', r'["\ud83d", "\""]'),
        (r'["\u543e\u8f', r'["吾\u8f'),
        ({"path": r"C:\Users\u123456"}, r'{"path":"C:\\Users\\u123456"}'),
        (json.dumps([r"D:\u4e00\吾"]), r'["D:\\u4e00\\吾"]'),
        (r'{"path": "C:\Users\u123456"}', r'{"path": "C:\Users\u123456"}'),
        ("Found: " + json.dumps({"title": "吾輩"}), 'Found: {"title": "吾輩"}'),
        (r"Write \u543e for that letter.", r"Write \u543e for that letter."),
    ],
)
def test_json_s_letters_are_unescaped_and_nothing_else_changes(sent, shown):
    assert response(ToolResult("1", sent))[0].text == shown


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"type": "reasoning", "content": "Hm."}, "[reasoning] Hm."),
        ({"type": "blob", "mime_type": "image/png", "content": "AAAA"}, "[A picture, image/png: not shown]"),
        ({"type": "uri", "modality": "image", "uri": "data:,AAAA"}, "[A picture: not shown]"),
        ({"type": "file", "file_id": "file-1"}, "[A file, file-1: not shown]"),
    ],
)
def test_reasoning_is_shown_and_an_attachment_is_described(fields, shown):
    assert response(Other(fields))[0].text == shown

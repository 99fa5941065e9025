"""The messages that the short cut can read: plain texts, tool calls and their results."""

from typing import Any

import msgspec

from otel_eval_forwarder.traces.agents import label
from otel_eval_forwarder.traces.dialects import google_adk, openai_reprs
from otel_eval_forwarder.traces.summary import EARLIER_MESSAGES, MOST_TOOLS, earlier_text
from otel_eval_forwarder.traces.values import MAX_DEPTH, is_placeholder


class UnusualError(Exception):
    pass


class _Text(msgspec.Struct, tag="text", gc=False):
    content: str


class _Call(msgspec.Struct, tag="tool_call", forbid_unknown_fields=True, gc=False):
    name: str
    id: str | None = None
    arguments: dict[str, Any] | str | None = None


class _Result(msgspec.Struct, tag="tool_call_response", gc=False):
    pass


class _Message(msgspec.Struct, gc=False):
    role: str
    parts: list[_Text | _Call | _Result]


decode_messages = msgspec.json.Decoder(list[_Message]).decode
decode_json = msgspec.json.Decoder().decode
_SPEAKERS = frozenset({"user", "assistant"})


def plain_text(message: _Message, role: str) -> str:
    """Of a message that is one plain text."""
    parts = message.parts
    if message.role != role or len(parts) != 1 or type(part := parts[0]) is not _Text:
        raise UnusualError
    text = part.content.strip()
    if not text or is_placeholder(text) or text.startswith(openai_reprs.OPENINGS):
        raise UnusualError
    return text


def history_text(messages: list[_Message], written: bytes) -> str:
    if len(messages) == 1 and messages[0].role == "system":
        plain_text(messages[0], "system")
        return ""
    _check_depth(written)
    texts = [_aside(message) for message in messages]
    return earlier_text([text for text in texts[-EARLIER_MESSAGES:] if text])


def _aside(message: _Message) -> str:
    """What a message beside the request and the reply says to the other side, if anything."""
    kinds = set(map(type, message.parts))
    if kinds == ({_Call} if message.role == "assistant" else {_Result}):
        return ""
    if message.role in _SPEAKERS:
        return plain_text(message, message.role)
    plain_text(message, "system")
    return ""


def call_names(outputs: list[_Message], written: bytes, history: list[_Message]) -> tuple[str, ...]:
    """The outputs must open with a call that is no echo of the history."""
    _check_depth(written)
    if not outputs[0].parts or type(first := outputs[0].parts[0]) is not _Call:
        raise UnusualError
    if any(type(p) is _Call and (p.id or "") == (first.id or "") for m in history for p in m.parts):
        raise UnusualError
    names = []
    for message in outputs:
        _aside(message)
        for part in message.parts:
            if type(part) is _Call:
                if type(part.arguments) is str:
                    decode_json(part.arguments)
                names.append(tool_label(part.name))
    return tuple(names[:MOST_TOOLS])


def tool_label(name: str) -> str:
    name = name.strip()
    if not name or name == google_adk.MERGED_TOOLS:
        raise UnusualError
    return label(name)


def _check_depth(written: bytes) -> None:
    if written.count(b"{") + written.count(b"[") >= MAX_DEPTH:
        raise UnusualError

"""Content in a span's events or log records.

The conventions have had two forms: one event for each message, and later one event that carries the
same attributes as a span. Some libraries list the first form's events in an attribute, and AWS's distro moves
a span's content into one log record.
"""

import re
from typing import Any

from otel_eval_forwarder.records.v1.span_view_pb2 import LogView, SpanView, ValueView
from otel_eval_forwarder.turns.dialects.chat_formats import messages_from, messages_in
from otel_eval_forwarder.turns.dialects.conventions import INPUT
from otel_eval_forwarder.turns.dialects.payloads import request_in, response_in
from otel_eval_forwarder.turns.messages import Message
from otel_eval_forwarder.turns.values import (
    Attributes,
    as_text,
    decoded,
    first_of,
    leniently,
    parsed,
    plain,
    text_of,
)

_INPUT_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_OUTPUT_ROLES = {"gen_ai.choice": "assistant"}
NAMES = (*_INPUT_ROLES, *_OUTPUT_ROLES)
LISTS = ("events", "all_messages_events")
"""The attributes in which Pydantic AI's first format and Logfire list the events, as JSON."""
_JSON_BODY = "gen_ai.event.content"  # Where Azure's SDKs put the body of a span event.
# Strands writes either plain text or Bedrock's blocks, as JSON, into the same attribute.
_BLOCKS = re.compile(r'\[\{"(text|toolUse|toolResult|reasoningContent|image|document|video|\w+Content)":')

_Event = tuple[str, Attributes, ValueView | None]


def attribute_of(view: SpanView, logs: list[LogView] | None, key: str) -> Any:
    """An attribute's value, from the first of a span's events or log records that has it."""
    sets = [event.attributes for event in view.events] + [record.attributes for record in logs or ()]
    return next((plain(attributes[key]) for attributes in sets if key in attributes), None)


def messages_of(view: SpanView, logs: list[LogView] | None, key: str, listed: str) -> list[Message]:
    """What belongs in the attribute `key`. Events and log records repeat each other, so only one is read."""
    if not logs and not view.events and not listed:
        return []
    role, roles = ("user", _INPUT_ROLES) if key == INPUT else ("assistant", _OUTPUT_ROLES)
    events: list[_Event] = [(event.name, event.attributes, None) for event in view.events]
    records: list[_Event] = [
        (record.event_name or text_of(record.attributes, "event.name"), record.attributes, record.body)
        for record in logs or ()
    ]
    for source in filter(None, (events, records)):
        messages = [
            m for _, found, _ in source if key in found for m in messages_in(plain(found[key]), role)[0]
        ]
        messages = messages or [
            message
            for name, attributes, body in source
            if name in roles
            for message in _message(_body(attributes, body), roles[name])
        ]
        if messages:
            return messages
    bodies = decoded(listed) if "gen_ai." in listed else None
    named = (
        [(as_text(b.get("event.name")), b) for b in bodies if isinstance(b, dict)]
        if isinstance(bodies, list)
        else []
    )
    messages = [m for name, body in named if name in roles for m in _message(body, roles[name])]
    return messages or _moved_messages(logs or [], role)


def _moved(logs: list[LogView], side: str) -> list[dict[str, Any]]:
    """The entries under `input.messages` or `output.messages` in a log record's body."""
    for record in logs:
        body = leniently(plain(record.body))
        match body.get(side) if isinstance(body, dict) else None:
            case {"messages": list(entries)}:
                return [entry for entry in entries if isinstance(entry, dict)]
    return []


def _moved_messages(logs: list[LogView], role: str) -> list[Message]:
    """The distro files every assistant's message under the output, also those of earlier steps and turns."""
    given, made = _moved(logs, "input"), _moved(logs, "output")
    if role == "assistant":
        return [message for entry in made[-1:] for message in _moved_message(entry, role)]
    system = [entry for entry in given if entry.get("role") == "system"]
    asked = [entry for entry in given if entry.get("role") != "system"]
    if len(asked) == len(made):
        asked = [entry for pair in zip(asked, made, strict=True) for entry in pair][:-1]
    return [message for entry in (*system, *asked) for message in _moved_message(entry, role)]


def _moved_message(entry: dict[str, Any], role: str) -> list[Message]:
    """An entry's content is an event's attributes, or one attribute: a text, or a function's payload."""
    role, content = (
        role if entry.get("role") in (None, "unknown") else as_text(entry["role"]),
        entry.get("content"),
    )
    if isinstance(content, dict):
        return _message({key: _blocks(value) for key, value in content.items()}, role)
    payload = leniently(content)
    read = {"user": request_in, "assistant": response_in}.get(role)
    found = read(payload) if read and isinstance(payload, list | dict) else []
    return found or _message({"content": _blocks(content)}, role)


def moved_value(logs: list[LogView], side: str) -> Any:
    """A function's `input` or `output`, from a log record's body."""
    content = next((entry.get("content") for entry in reversed(_moved(logs, side))), None)
    if isinstance(content, dict) and (inner := first_of(content, "content", "message")) is not None:
        content = inner
    match leniently(content):
        case [{"text": str(text)}]:
            return text
    return content


def _body(attributes: Attributes, body: ValueView | None) -> dict[str, Any]:
    content = plain(body) or plain(attributes.get(_JSON_BODY))
    if content is None:
        return {key: _blocks(plain(attributes[key])) for key in attributes}
    if isinstance(content, str) and content.startswith('{"'):
        content = parsed(content)
    return content if isinstance(content, dict) else {"content": content}


def _blocks(value: Any) -> Any:
    return parsed(value) if isinstance(value, str) and _BLOCKS.match(value) else value


def _message(body: dict[str, Any], role: str) -> list[Message]:
    match body:
        case {"message": dict(fields)} | {"content": {"parts": _} as fields}:
            body = fields
        case {"message": content}:
            body = body | {"content": content}
    return messages_from(body | {"role": body.get("role") or role})

"""Content in a span's events or log records.

The conventions have had two forms: one event for each message, and later one event that carries the
same attributes as a span.
"""

import re
from typing import Any

from otel_eval_forwarder.records.v1.span_view_pb2 import LogView, SpanView, ValueView
from otel_eval_forwarder.turns.dialects.chat_formats import messages_from, messages_in
from otel_eval_forwarder.turns.dialects.conventions import INPUT
from otel_eval_forwarder.turns.messages import Message
from otel_eval_forwarder.turns.values import Attributes, parsed, plain, text_of

_INPUT_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_OUTPUT_ROLES = {"gen_ai.choice": "assistant"}
NAMES = (*_INPUT_ROLES, *_OUTPUT_ROLES)
_JSON_BODY = "gen_ai.event.content"  # Where Azure's SDKs put the body of a span event.
# Strands writes either plain text or Bedrock's blocks, as JSON, into the same attribute.
_BLOCKS = re.compile(r'\[\{"(text|toolUse|toolResult|reasoningContent|image|document|video|\w+Content)":')

_Event = tuple[str, Attributes, ValueView | None]


def attribute_of(view: SpanView, logs: list[LogView] | None, key: str) -> Any:
    """An attribute's value, from the first of a span's events or log records that has it."""
    sets = [event.attributes for event in view.events] + [record.attributes for record in logs or ()]
    return next((plain(attributes[key]) for attributes in sets if key in attributes), None)


def messages_of(view: SpanView, logs: list[LogView] | None, key: str) -> list[Message]:
    """What belongs in the attribute `key`. Events and log records repeat each other, so only one is read."""
    if not logs and not view.events:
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
    return []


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

"""Message attributes that hold no array: one message, `{"messages": [...]}`, or JSON encoded twice."""

from typing import Any

from otel_eval_forwarder.traces.conversation import Message
from otel_eval_forwarder.traces.dialects.conventions import INPUT, OUTPUT
from otel_eval_forwarder.traces.dialects.messages import messages_from
from otel_eval_forwarder.traces.values import UnreadableError, is_placeholder, parsed, text_of


def inputs(span: Any) -> list[Message]:
    return _unwrapped(text_of(span.attributes, INPUT).strip())


def outputs(span: Any) -> list[Message]:
    return _unwrapped(text_of(span.attributes, OUTPUT).strip())


def _unwrapped(text: str) -> list[Message]:
    if not text or text.startswith("[") or is_placeholder(text):
        return []
    match parsed(parsed(text)):
        case None:
            return []
        case list(elements) | {"messages": list(elements)}:
            return [message for element in elements for message in messages_from(element)]
        case dict(fields):
            return messages_from(fields)
    raise UnreadableError

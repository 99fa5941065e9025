"""A turn as the conventions spell it, for the agent span of a judged copy."""

from collections.abc import Iterable, Iterator
from typing import Any

from otel_eval_forwarder.traces.conversation import Message, Other, Text, ToolCall, ToolResult, Turn
from otel_eval_forwarder.traces.dialects.conventions import DEFINITIONS, INPUT, OUTPUT
from otel_eval_forwarder.traces.judged import judgeable
from otel_eval_forwarder.traces.shortening import notice, shortened
from otel_eval_forwarder.traces.values import as_text

LEFT_OUT = "eval_forwarder.left_out"
"""What the judged copy lacks of the turn, in words."""

_EARLIER = "The conversation before the user's present message:"


def content_attributes(turn: Turn, limit: int) -> dict[str, str]:
    """Foundry takes every user message of the input for the request, and every assistant message for the
    answer. So the history is written into the system message."""
    turn, left_out = shortened(judgeable(turn), limit)
    history = "\n".join([_EARLIER, *_lines(turn.history)]) if turn.history else ""
    system = "\n\n".join(filter(None, [turn.instructions, history, notice(left_out)]))
    opening = [Message.of("system", [Text(system)])] if system else []
    written = {
        INPUT: _messages([*opening, turn.request]),
        OUTPUT: _messages(turn.response),
        DEFINITIONS: as_text(turn.definitions) if turn.definitions else "",
        LEFT_OUT: "; ".join(left_out),
    }
    return {key: text for key, text in written.items() if text}


def _lines(history: Iterable[Message]) -> Iterator[str]:
    for message in history:
        for part in message.parts:
            match part:
                case Text(content):
                    yield f"[{message.role}] {content.strip()}"
                case ToolCall(_, name, arguments):
                    yield f"[tool call] {name}({as_text(arguments)})"
                case ToolResult(_, response):
                    yield f"[tool result] {as_text(response)}"


def _messages(messages: Iterable[Message]) -> str:
    """The evaluators raise on an attachment's part, so the system message only mentions it."""
    return as_text(
        [
            {"role": message.role, "parts": [_part(p) for p in message.parts if not isinstance(p, Other)]}
            | ({"finish_reason": message.finish_reason} if message.finish_reason else {})
            for message in messages
        ]
    )


def _part(part: Text | ToolCall | ToolResult) -> dict[str, Any]:
    match part:
        case Text(content):
            return {"type": "text", "content": content}
        case ToolCall(call_id, name, arguments):
            return {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}
        case ToolResult(call_id, response):
            return {"type": "tool_call_response", "id": call_id, "response": response}

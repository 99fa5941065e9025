"""A turn as a row of a data set."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from otel_eval_forwarder.traces.conversation import Message, ToolCall, ToolResult, Turn, calls_in
from otel_eval_forwarder.traces.values import as_text

Row = dict[str, Any]


def evaluation_row(turn: Turn) -> Row:
    """The inputs of Foundry's evaluators, and the earlier messages that a follow-up needs."""
    calls: list[Row] = []
    unanswered: defaultdict[str, deque[Row]] = defaultdict(deque)
    for part in (part for message in turn.response for part in message.parts):
        if isinstance(part, ToolCall):
            arguments = {} if part.arguments is None else part.arguments
            calls.append(
                {"type": "tool_call", "tool_call_id": part.id, "name": part.name, "arguments": arguments}
            )
            unanswered[part.id].append(calls[-1])
        elif isinstance(part, ToolResult) and unanswered[part.id]:
            unanswered[part.id].popleft()["tool_result"] = part.response
    return {
        "query": turn.user_text,
        "response": turn.answer,
        "tool_calls": calls,
        "tool_definitions": list(turn.definitions),
        "history": _chat_messages(turn.history),
    }


def chat_row(turn: Turn) -> Row:
    """The form of OpenAI's Chat Completions, which fine-tuning takes. Attachments are left out."""
    system = [{"role": "system", "content": turn.instructions}] if turn.instructions else []
    row: Row = {"messages": system + _chat_messages(turn.messages)}
    if tools := [definition for definition in turn.definitions if definition["type"] == "function"]:
        row["tools"] = [
            {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
            for tool in tools
        ]
    return row


def _chat_messages(messages: Iterable[Message]) -> list[Row]:
    rows: list[Row] = []
    for message in messages:
        if results := [part for part in message.parts if isinstance(part, ToolResult)]:
            rows += [{"role": "tool", "tool_call_id": r.id, "content": as_text(r.response)} for r in results]
        elif calls := calls_in([message]):
            rows.append(
                {"role": "assistant", "content": message.text or None, "tool_calls": list(map(_call, calls))}
            )
        elif message.text:
            rows.append({"role": message.role, "content": message.text})
    return rows


def _call(call: ToolCall) -> Row:
    function = {"name": call.name, "arguments": as_text(call.arguments) or "{}"}
    return {"id": call.id, "type": "function", "function": function}

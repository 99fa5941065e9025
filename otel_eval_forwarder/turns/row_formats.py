"""A turn as a row of a data set."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from otel_eval_forwarder.turns.judged import in_words, judgeable, notice, recorded, shortened
from otel_eval_forwarder.turns.messages import Message, Other, Text, ToolCall, ToolResult, Turn, calls_in
from otel_eval_forwarder.turns.values import MAX_CONTENT, as_text

Row = dict[str, Any]


def agent_row(turn: Turn, limit: int = MAX_CONTENT) -> Row:
    """Message arrays, as Microsoft's agent evaluators read them, and plain texts for those that take none.

    The query, the response and the definitions each take at most `limit` bytes of JSON.
    """
    turn, left_out = shortened(judgeable(turn), limit)
    # The evaluators can't format a conversation that the assistant opens.
    start = next((i for i, message in enumerate(turn.history) if message.role == "user"), len(turn.history))
    greetings = [f"The assistant opened with: {m.text}" for m in turn.history[:start] if m.text]
    system = "\n\n".join(filter(None, [turn.instructions, *greetings, notice(left_out)]))
    opening = [Message.of("system", [Text(system)])] if system else []
    response = _agent_messages(turn.response)
    return {
        "query": _agent_messages([*opening, *turn.history[start:], turn.request]),
        "response": response,
        "tool_calls": [item for m in response for item in m["content"] if item["type"] == "tool_call"],
        "tool_definitions": list(turn.definitions),
        "query_text": turn.user_text,
        "response_text": turn.answer,
    }


def evaluation_row(turn: Turn) -> Row:
    """The inputs of Foundry's evaluators, and the earlier messages that a follow-up needs."""
    calls: list[Row] = []
    unanswered: defaultdict[str, deque[Row]] = defaultdict(deque)
    for part in (part for message in recorded(turn.response) for part in message.parts):
        if isinstance(part, ToolCall):
            calls.append(_call_item(part))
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


def _agent_messages(messages: Iterable[Message]) -> list[Row]:
    rows: list[Row] = []
    for message in messages:
        items: list[Row] = []
        for part in message.parts:
            match part:
                case ToolResult(call_id, response):
                    result = {"type": "tool_result", "tool_result": response}
                    rows.append({"role": "tool", "tool_call_id": call_id, "content": [result]})
                case ToolCall():
                    items.append(_call_item(part))
                case Text() | Other():
                    items.append({"type": "text", "text": in_words(part)})
        if items:
            rows.append({"role": message.role, "content": items})
    return rows


def _call_item(call: ToolCall) -> Row:
    arguments = {} if call.arguments is None else call.arguments
    return {"type": "tool_call", "tool_call_id": call.id, "name": call.name, "arguments": arguments}


def _chat_messages(messages: Iterable[Message]) -> list[Row]:
    rows: list[Row] = []
    for message in recorded(messages):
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

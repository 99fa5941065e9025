"""A turn as a row of a data set, and a row read back as a turn."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from otel_eval_forwarder.turns.dialects.chat_formats import definitions_from, is_message, messages_from
from otel_eval_forwarder.turns.dialects.parts import tool_call
from otel_eval_forwarder.turns.dialects.payloads import passages_in
from otel_eval_forwarder.turns.grounding import SEPARATOR, context_of, not_in
from otel_eval_forwarder.turns.judged import (
    PASSAGES_HEADING,
    in_words,
    judgeable,
    listed_passages,
    notice,
    recorded,
    shortened,
)
from otel_eval_forwarder.turns.messages import (
    Message,
    Other,
    Text,
    ToolCall,
    ToolResult,
    Turn,
    calls_in,
    last_reply,
)
from otel_eval_forwarder.turns.values import MAX_CONTENT, UnreadableError, as_text, leniently, shallow

Row = dict[str, Any]

_SEARCH = re.compile("search|retriev|grounding", re.IGNORECASE)
# The evaluators can't format a conversation that the assistant opens.
_NO_OPENING = Message.of("user", [Text("[The record starts with the agent's message.]")])


def agent_row(turn: Turn, limit: int = MAX_CONTENT) -> Row:
    """Message arrays, as Microsoft's agent evaluators read them, and plain texts for those that take none.

    The query, the response and the definitions each take at most `limit` bytes of JSON.
    """
    turn, left_out = shortened(judgeable(turn), limit)
    system = _system_text(turn, notice(left_out))
    opening = [Message.of("system", [Text(system)])] if system else []
    if turn.history and turn.history[0].role != "user":
        opening.append(_NO_OPENING)
    response = _agent_messages(turn.response)
    return {
        "query": _agent_messages([*opening, *turn.history, turn.request]),
        "response": response,
        "tool_calls": [item for m in response for item in m["content"] if item["type"] == "tool_call"],
        "tool_definitions": list(turn.definitions),
        "query_text": turn.user_text,
        "response_text": turn.answer,
        "context": context_of(turn),
    }


def conversation_row(whole: Turn) -> Row:
    """A whole conversation, as Foundry's evaluators of conversations read it."""
    row = agent_row(whole)
    return {"messages": row["query"] + row["response"], "tool_definitions": row["tool_definitions"]}


def why_ungroundable(row: Row) -> str:
    """Why groundedness cannot judge an `agent_row`, or empty if it can."""
    answered = {message.get("tool_call_id") for message in row["response"]}
    if any(
        call["tool_call_id"] not in answered and _SEARCH.search(call["name"]) for call in row["tool_calls"]
    ):
        return "The agent searched, and what it found was not recorded."
    if not row["context"]:
        return "The turn has no passages, tool results or facts in its instructions to check the answer by."
    return ""


def _system_text(turn: Turn, left_out: str = "") -> str:
    passages = listed_passages(not_in(turn.instructions, turn.passages))
    return "\n\n".join(filter(None, [turn.instructions, left_out, passages]))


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
        "context": context_of(turn),
    }


def chat_row(turn: Turn) -> Row:
    """The form of OpenAI's Chat Completions, which fine-tuning takes. Attachments are left out."""
    system = [{"role": "system", "content": text}] if (text := _system_text(turn)) else []
    row: Row = {"messages": system + _chat_messages(turn.messages)}
    if tools := [definition for definition in turn.definitions if definition["type"] == "function"]:
        row["tools"] = [
            {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
            for tool in tools
        ]
    return row


def turn_from_row(row: Mapping[str, Any]) -> Turn:
    """The turn in a row of any of the three formats. A row may lack all but its `query`.

    The request is empty if the row has none. Raises UnreadableError.
    """
    row = shallow(dict(row))
    query = row.get("query") or row.get("messages") or row.get("query_text")
    messages = [*_read(row.get("history"), "user"), *_read(query, "user")]
    system = "\n\n".join(message.text for message in messages if message.role == "system")
    messages = [message for message in messages if message.role != "system" and message != _NO_OPENING]
    index = max((i for i, message in enumerate(messages) if message.role == "user"), default=-1)
    if index < 0:
        return Turn((), Message.of("user", []))
    response = messages[index + 1 :] + _read(row.get("response") or row.get("response_text"), "assistant")
    if not calls_in(response):
        response = [*_listed_calls(row.get("tool_calls")), *response]
    instructions, _, listed = system.partition(PASSAGES_HEADING)
    turn = Turn(
        history=tuple(messages[:index]),
        request=messages[index],
        response=tuple(response),
        reply=last_reply(response[-1:]),
        tools=tuple(call.name for call in calls_in(response)),
        instructions=instructions.strip(),
        definitions=tuple(definitions_from(leniently(row.get("tool_definitions") or row.get("tools")))),
    )
    # A context repeats the instructions and the tools' results, and the rest of it is passages.
    context = row.get("context", listed)
    texts = passages_in(context.split(SEPARATOR) if isinstance(context, str) else context)
    return replace(turn, passages=tuple(not_in(context_of(turn), texts)))


def _read(value: Any, role: str) -> list[Message]:
    """A list of messages, one message, or a text. Any other JSON is a structured request or answer."""
    listed = value if isinstance(value, list) else [value]
    if all(map(is_message, listed)):
        return [message for fields in listed for message in messages_from(without_envelope(fields))]
    if any(map(is_message, listed)):
        raise UnreadableError
    return [Message.of(role, [Text(text)])] if (text := as_text(value)).strip() else []


def without_envelope(fields: Row) -> Row:
    """Microsoft's evaluators have a tool's result in an item, and its call's ID on the message."""
    match fields:
        case {"role": "tool", "content": [{"tool_result": result}]}:
            return {
                "role": "tool",
                "parts": [fields | {"type": "tool_result", "result": result, "content": None}],
            }
    return fields


def _listed_calls(items: Any) -> Iterator[Message]:
    for item in items if isinstance(items, list) else ():
        call = tool_call(item)
        if call.malformed:
            raise UnreadableError
        yield Message.of("assistant", [call])
        if "tool_result" in item:
            yield Message.of("tool", [ToolResult(call.id, item["tool_result"])])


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

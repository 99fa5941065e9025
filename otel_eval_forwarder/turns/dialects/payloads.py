"""Finds messages in what a traced function was given and what it returned.

That may be a model API's request and response, a graph's state, or an application's own arguments. Where
nothing is recognised nothing is found, and the model calls below the span are asked.
"""

import re
from typing import Any

from otel_eval_forwarder.turns.dialects import langchain
from otel_eval_forwarder.turns.dialects.chat_formats import is_message, messages_from, said
from otel_eval_forwarder.turns.messages import Message, last_reply
from otel_eval_forwarder.turns.user_request import request_index
from otel_eval_forwarder.turns.values import as_text, first_of, is_placeholder

# The names of fields that hold a request or an answer, the surest first.
_REQUESTS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(user_?)?(question|query|utterance)|user_?(input|prompt|message|msg)|str_or_query_bundle",
        r"input|message|msg|task|request|prompt",
        r"(?!system)\w+_(question|query|input|message|request)|(user_?|input_?)?(text|content)",
    )
]
_ANSWERS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(final_?|structured_?)?(answer|response|reply|output|result)|generation|completion|raw",
        r"(output_?)?(text|content|message)",
    )
]
_CONVERSATIONS = ("messages", "contents", "input", "prompt", "chat_history", "history", "conversation")
_PYTHON_OBJECT = re.compile(r"[A-Z]\w+\((\)$|\s*\w+=)|<[\w.<> ]+ at 0x|\w+='[^']*' \w+=")
# Where a retriever's output has its documents, and where a document has its text.
_DOCUMENT_FIELDS = (
    *("page_content", "pageContent", "content", "text", "chunk", "snippet", "document", "node", "kwargs"),
    *("documents", "nodes", "results", "matches", "output", "outputs", "payload", "entity"),
)
_ABOUT_A_DOCUMENT = re.compile(r"(\w+_)?(id|score|distance)|type|count|query")
_DEPTH = 4  # Enough for a request in the state in the arguments of a call.


def request_in(payload: Any, depth: int = _DEPTH) -> list[Message]:
    if isinstance(payload, str):
        return _text("user", payload)
    if messages := _conversation(payload):
        return messages
    if not isinstance(payload, dict) or not depth or langchain.is_command(payload):
        return []
    earlier = next(filter(None, (_conversation(payload[k]) for k in _CONVERSATIONS if k in payload)), [])
    if earlier and earlier[-1].role != "assistant" and request_index(earlier) >= 0:
        return _system(payload) + earlier
    found = next(filter(None, (request_in(value, depth - 1) for value in _candidates(payload))), [])
    return _system(payload) + earlier + found if found != earlier and found else earlier


def response_in(payload: Any, depth: int = _DEPTH) -> list[Message]:
    """A graph's state holds the whole conversation, of which only the end is the response."""
    if isinstance(payload, str):
        return _text("assistant", payload)
    if messages := _conversation(payload):
        return messages[request_index(messages) + 1 :]
    if not isinstance(payload, dict) or not depth:
        return []
    match payload:
        case (
            {"choices": [dict(one), *_]}
            | {"candidates": [dict(one), *_]}
            | {"generations": [[dict(one), *_], *_]}
        ):
            return response_in(first_of(one, "message", "content", "text"), depth - 1)
    listed = payload.get("messages")
    messages = response_in(listed, 0) if isinstance(listed, list | dict) else []
    if last_reply(messages):
        return messages
    return messages + next(filter(None, (response_in(v, depth - 1) for v in _named(payload, _ANSWERS))), [])


def passages_in(payload: Any, depth: int = 2 * _DEPTH) -> list[str]:
    """The texts of a retriever's documents. A record with no field that is known for text is given whole."""
    match payload:
        case str():
            return [] if is_placeholder(payload) or not payload.strip() else [payload.strip()]
        case list() if depth:
            return [text for document in payload for text in passages_in(document, depth - 1)]
        case dict() if depth:
            if inner := next(filter(None, map(payload.get, _DOCUMENT_FIELDS)), None):
                return passages_in(inner, depth - 1)
            rest = {k: v for k, v in payload.items() if v and not _ABOUT_A_DOCUMENT.fullmatch(k)}
            return [as_text(rest)] if any(" " in as_text(value) for value in rest.values()) else []
    return []


def arguments_in(payload: Any) -> Any:
    """A tool's arguments, without the envelope of a Python call or of LangChain's."""
    match payload:
        case {"type": "tool_call", "args": arguments} | {"input_str": _, "inputs": dict(arguments)}:
            return arguments
        case {"input_str": text}:
            return text
        case {"kwargs": dict(named)} if payload.keys() <= {"args", "kwargs", "sanitize_inputs_outputs"}:
            match payload.get("args"):
                case [dict(only)] if not named:
                    return only
                case [_, *_] as positional:
                    return {"args": positional} | named
            return named
    return payload


def _text(role: str, text: str) -> list[Message]:
    return [] if _PYTHON_OBJECT.match(text) else said(role, text)


def _conversation(value: Any) -> list[Message]:
    """The messages, if the value is one message or a list of nothing else."""
    match value:
        case [[dict(), *_] as batch]:
            value = batch
        case dict() | ["user" | "human", str()]:
            value = [value]
    if not isinstance(value, list):
        return []
    elements = list(map(_unpaired, value))
    if not all(map(is_message, elements)):
        return []
    return [message for element in elements for message in messages_from(element)]


def _unpaired(element: Any) -> Any:
    match element:
        case ["user" | "human" | "assistant" | "ai" | "system" as role, content]:
            return {"role": role, "content": content}
    return element


def _system(request: dict[str, Any]) -> list[Message]:
    config = request.get("config")
    fields = request | config if isinstance(config, dict) else request
    content = first_of(fields, "system", "instructions", "system_instruction")
    return messages_from({"role": "system", "content": content}) if content else []


def _named(fields: dict[str, Any], names: list[re.Pattern[str]]) -> list[Any]:
    return [value for name in names for key, value in fields.items() if name.fullmatch(key)]


def _candidates(call: dict[str, Any]) -> list[Any]:
    """Where the request may be, the likeliest first. An unnamed argument of one word is more often an ID."""
    unnamed = first_of(call, "args", "messages", "contents")
    unnamed = unnamed if isinstance(unnamed, list) else [unnamed]
    texts = sorted((value for value in unnamed if isinstance(value, str)), key=len, reverse=True)
    values = [
        *_named(call, _REQUESTS),
        *(text for text in texts if " " in text or not text.isascii()),
        *(value for value in unnamed if isinstance(value, list | dict)),
        *(value for value in call.values() if isinstance(value, dict)),
        *(texts if len(unnamed) == 1 else ()),
    ]
    return list({id(value): value for value in values}.values())

"""A turn in the strict form that Microsoft's evaluators take, whichever judge is given it.

They raise on a call without a string ID or object arguments, on a call without a definition, on a
definition without parameters, and on an assistant's part that is neither a text nor a call.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

from msgspec.structs import replace

from otel_eval_forwarder.traces.conversation import (
    MEDIA,
    Message,
    Other,
    Part,
    Text,
    ToolCall,
    ToolResult,
    Turn,
    calls_in,
)
from otel_eval_forwarder.traces.values import as_text

_INFERRED = "Its definition was not recorded. These parameters are those that it was called with."


def judgeable(turn: Turn) -> Turn:
    """Its response ends on the answer in words, also where that was a tool's result or a picture."""
    steps = recorded(turn.response)
    messages = tied([*turn.history, turn.request, *steps])
    history, response = _strict(messages[: len(turn.history)]), _strict(messages[len(turn.history) + 1 :])
    said = [Text(in_words(p)) for p in turn.reply.parts if _is_shown(p)] if turn.reply else []
    reply = Message.of("assistant", said) if said else None
    if reply and not (response and response[-1].text == reply.text and not calls_in(response[-1:])):
        response.append(reply)
    return replace(
        turn,
        history=tuple(history),
        request=Message.of("user", [part for part in turn.request.parts if _is_shown(part)]),
        response=tuple(response),
        reply=reply,
        definitions=tuple(_definitions(turn.definitions, calls_in(response))),
    )


def recorded(messages: Iterable[Message]) -> list[Message]:
    """Less the calls of which only the name is known: a judge would fault them for lacking arguments."""
    kept, unknown = [], set[str]()
    for message in messages:
        unknown.update(call.id for call in calls_in([message]) if not call.recorded)
        parts = [p for p in message.parts if not (isinstance(p, ToolCall | ToolResult) and p.id in unknown)]
        if len(parts) == len(message.parts):
            kept.append(message)
        elif parts:
            kept.append(Message.of(message.role, parts, message.finish_reason))
    return kept


def tied(messages: Iterable[Message]) -> list[Message]:
    """Each call has an ID of its own, and each result that of its call. Frameworks omit and reuse IDs."""
    taken: set[str] = set()
    waiting: defaultdict[str, deque[str]] = defaultdict(deque)

    def renamed(part: Part) -> Part:
        if isinstance(part, ToolCall):
            call_id = part.id
            while not call_id or call_id in taken:
                call_id = f"{call_id or 'call'}_{len(taken) + 1}"
            taken.add(call_id)
            waiting[part.id].append(call_id)
            return replace(part, id=call_id)
        if isinstance(part, ToolResult) and waiting[part.id]:
            return replace(part, id=waiting[part.id].popleft())
        return part

    kept = []
    for message in messages:
        if message.role == "user":
            waiting.clear()
        parts = tuple(map(renamed, message.parts))
        kept.append(message if parts == message.parts else replace(message, parts=parts))
    return kept


def in_words(part: Text | Other) -> str:
    if isinstance(part, Text):
        return part.content
    kind = as_text(part.fields.get("modality") or part.fields["type"])
    return f"[An attachment ({kind:.40}), not shown here]"


def _is_shown(part: Part) -> TypeGuard[Text | Other]:
    return bool(part.content.strip()) if isinstance(part, Text) else _is_media(part)


def _is_media(part: Part) -> bool:
    return isinstance(part, Other) and part.fields["type"] in MEDIA


def _strict(messages: Sequence[Message]) -> list[Message]:
    called = {call.id for call in calls_in(messages)}
    kept = []
    for message in messages:
        parts: list[Part] = []
        strays: list[Part] = []  # Only the assistant may call a tool.
        for part in message.parts:
            if isinstance(part, ToolCall):
                call = replace(part, name=part.name or "unnamed", arguments=_object(part.arguments))
                (parts if message.role == "assistant" else strays).append(call)
            elif isinstance(part, ToolResult):
                parts += [replace(part, response=_response(part))] if part.id in called else []
            elif message.role in ("user", "assistant") and _is_shown(part):
                parts.append(Text(in_words(part)))
        if parts:
            kept.append(Message.of(message.role, parts, message.finish_reason))
        if strays:
            kept.append(Message.of("assistant", strays))
    return kept


def _object(arguments: Any) -> dict[str, Any]:
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else {"input": arguments}


def _response(result: ToolResult) -> Any:
    if result.response is not None:
        return result.response
    return f"The tool failed. {result.error}".strip() if result.failed else ""


def _definitions(declared: Iterable[dict[str, Any]], calls: list[ToolCall]) -> Iterator[dict[str, Any]]:
    used: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for call in calls:
        used[call.name].update((name, {}) for name in call.arguments)
    known = {definition["name"]: definition for definition in declared}
    for name in known | used:
        definition = known.get(name) or {"type": "function", "name": name, "description": _INFERRED}
        if not isinstance(definition.get("parameters"), dict):
            definition = definition | {"parameters": {"type": "object", "properties": used.get(name, {})}}
        yield definition | {"description": as_text(definition.get("description"))}

"""A turn as a judge is given it: in the strict form that Microsoft's evaluators take, and within a size.

The evaluators raise on a call without a string ID or object arguments, on a call without a definition, on
a definition without parameters, and on an assistant's part that is neither a text nor a call.

Media bytes always go. The rest is given up in the order in which a judge misses it least: the ends of
long tool data, the oldest history or the earliest steps, and last the ends of long texts. Passages may take
half of the room.
"""

import re
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any, TypeGuard

import msgspec
from msgspec.structs import replace

from otel_eval_forwarder.turns.grounding import SEPARATOR
from otel_eval_forwarder.turns.messages import (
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
from otel_eval_forwarder.turns.values import MAX_CONTENT, as_text

_INFERRED = "Its definition was not recorded. These parameters are those that it was called with."


def judgeable(turn: Turn) -> Turn:
    """The strict form. The response ends on the answer in words, even a tool's result or a picture."""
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
    """The messages, less the calls of which only the name is known: a judge would fault their arguments."""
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
    """Gives each call an ID of its own, and each result that of its call. Frameworks omit and reuse IDs."""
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
                parts += [replace(part, response=result_or_error(part))] if part.id in called else []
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


def result_or_error(result: ToolResult) -> Any:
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


PASSAGES_HEADING = "The passages that the agent was given for this request:"
CUT_MARK = " [cut by otel-eval-forwarder]"
_MEDIA_MARK = "[bytes left out by otel-eval-forwarder]"
_SHORTEST_DATA = 256  # Characters. Below this a tool's data says nothing, and steps go instead.
_PART_BYTES = 128  # The most that any of the written forms puts around a part.
_NOTICE_BYTES = 768  # For the notice, and the headings above history and passages.
_SHORTEST_MEDIA = 1024  # Characters. A shorter stretch of base64 may be a token or an ID.
_BASE64 = re.compile(rf"(?<![\w+/-])[\w+/-]{{{_SHORTEST_MEDIA},}}={{0,2}}", re.ASCII)


def shortened(turn: Turn, limit: int) -> tuple[Turn, list[str]]:
    """A `judgeable` turn cut to size, and what was left out, in words.

    The instructions, passages, history and request together take at most `limit` bytes of JSON. So does the
    response, and so do the definitions.
    """
    left_out: list[str] = []
    system = Message.of("system", [Text(turn.instructions)])
    history, (request,), response = (
        _without_media(messages, left_out) for messages in (turn.history, [turn.request], turn.response)
    )
    passages = _without_media([Message.of("passage", [Text(text)]) for text in turn.passages], left_out)
    if _size(passages) > limit // 2:
        passages = passages[: limit // (4 * _SHORTEST_DATA)]
        passages = _cut_to_fit(passages, limit // 2, least=0, texts=True)
        left_out.append("parts of the passages")
    room = limit - _NOTICE_BYTES - _size(passages)
    history, (system, request) = _fitted(history, [system, request], room, left_out)
    if len(history) < len(turn.history):
        history = _from_first(history, "user")
        left_out.append(f"the {len(turn.history) - len(history)} oldest messages")
    end = max((place for place, message in enumerate(response) if message.text), default=len(response))
    closing = [Message.of("assistant", [Text(turn.answer)])] if turn.answer else []
    if _size(response[end:]) <= limit // 2:  # Otherwise only the answer's text is kept.
        closing = response[end:]
    steps, closing = _fitted(response[:end], closing, limit, left_out)
    if dropped := end - len(steps):
        steps = _from_first(steps, "assistant")
        left_out.append(f"the first {dropped} messages of the response")
    definitions = _fitting_definitions(turn, limit)
    if dropped := len(turn.definitions) - len(definitions):
        left_out.append(f"{dropped} tool definitions")
    reply = turn.reply and closing[0] if closing else None
    fitted = Turn(tuple(history), request, (*steps, *closing), reply, turn.tools, system.text, definitions)
    return replace(fitted, passages=tuple(passage.text for passage in passages)), list(
        dict.fromkeys(left_out)
    )


def without_middle(
    exchanges: Sequence[Sequence[Message]], texts: Sequence[str], limit: int = MAX_CONTENT
) -> tuple[list[list[Message]], list[str]]:
    """Fit a conversation's exchanges beside these texts, so that `shortened` need drop none of its start.

    Exchanges from the middle become empty. Also gives what else was left out, in words.
    """
    left_out: list[str] = []
    beside = _size([Message.of("system", [Text(text)]) for text in texts])
    room = max(limit // 4, limit - beside - 4 * _NOTICE_BYTES)
    kept = [_without_media(exchange, left_out) for exchange in exchanges]
    if sum(map(_size, kept)) > room:
        whole = [message for exchange in kept for message in exchange]
        cut = iter(shorter := _cut_to_fit(whole, room, least=4 * _SHORTEST_DATA, texts=False))
        left_out += ["the ends of long tool data"] if shorter != whole else []
        kept = [list(islice(cut, len(exchange))) for exchange in kept]
    if sum(map(_size, kept)) > room and any(_size(exchange) > room // 3 for exchange in kept):
        left_out.append("parts of long texts")
        kept = [
            one if _size(one) <= room // 3 else _cut_to_fit(one, room // 3, least=0, texts=True)
            for one in kept
        ]
    ends_first = sorted(range(len(kept)), key=lambda place: min(place, len(kept) - 1 - place))
    fitting = bisect_left(list(accumulate(_size(kept[place]) for place in ends_first)), room + 1)
    for place in ends_first[max(3, fitting) :]:
        kept[place] = []
    return kept, list(dict.fromkeys(left_out))


def notice(left_out: Sequence[str]) -> str:
    """Tells the judge what is missing, so that it does not hold the gaps against the agent."""
    return f"[Left out of this record, though the agent had it: {'; '.join(left_out)}.]" if left_out else ""


def listed_passages(passages: Sequence[str]) -> str:
    return f"{PASSAGES_HEADING}\n\n{SEPARATOR.join(passages)}" if passages else ""


def _without_media(messages: Sequence[Message], left_out: list[str]) -> list[Message]:
    lighter = [Message.of(m.role, list(map(_lighter, m.parts)), m.finish_reason) for m in messages]
    if any(new.parts != old.parts for new, old in zip(lighter, messages, strict=True)):
        left_out.append("the content of attachments")
    return lighter


def _lighter(part: Part) -> Part:
    match part:
        case Text(content):
            return Text(_without_base64(content)) if ";base64," in content else part
        case ToolCall():
            return replace(part, arguments=_without_base64(part.arguments))
        case ToolResult():
            return replace(part, response=_without_base64(part.response))
        case Other(fields):
            return Other(
                {"type": as_text(fields.get("modality") or fields["type"])[:_SHORTEST_DATA], "content": None}
            )


def _without_base64(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_base64(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_base64, value))
    return _BASE64.sub(_marked, value) if isinstance(value, str) else value


def _marked(found: re.Match[str]) -> str:
    """A stretch in one letter case is no base64, but hex or a gene."""
    return found[0] if found[0] in (found[0].lower(), found[0].upper()) else _MEDIA_MARK


def _fitted(
    spare: list[Message], needed: list[Message], limit: int, left_out: list[str]
) -> tuple[list[Message], list[Message]]:
    """The last of the spare messages that fit beside the needed ones, and the needed ones."""
    room = limit - _size(needed)
    if room < 0:
        left_out.append("parts of long texts")
        needed = [_one_text(message) for message in needed]
        return [], _cut_to_fit(needed, limit, least=0, texts=True)
    if _size(spare) <= room:
        return spare, needed
    cut = _cut_to_fit(spare, room, least=_SHORTEST_DATA, texts=False)
    count = bisect_left(list(accumulate(_size([message]) for message in reversed(cut))), room + 1)
    first = len(cut) - count
    if cut[first:] != spare[first:]:
        left_out.append("the ends of long tool data")
    return cut[first:], needed


def _one_text(message: Message) -> Message:
    return Message.of(message.role, [Text(message.text)])


def _cut_to_fit(messages: list[Message], room: int, *, least: int, texts: bool) -> list[Message]:
    """Cuts every part to one length: within a quarter of the longest that fits, or else the least."""
    length = room
    while True:
        length = max(least, length * 3 // 4)
        cut = [
            Message.of(m.role, [_cut_part(p, m.role, length, texts=texts) for p in m.parts], m.finish_reason)
            for m in messages
        ]
        if length == least or _size(cut) <= room:
            return cut


def _cut_part(part: Part, role: str, length: int, *, texts: bool) -> Part:
    match part:
        case Text(content) if texts and len(content) > length:
            tail = length // 2 if role == "user" else 0  # A question often follows what was pasted.
            return Text(content[: length - tail] + CUT_MARK + content[len(content) - tail :])
        case ToolCall(arguments=arguments):
            return replace(part, arguments={key: _cut(value, length) for key, value in arguments.items()})
        case ToolResult(response=response):
            return replace(part, response=_cut(response, length))
    return part


def _cut(value: Any, length: int) -> Any:
    return value if len(text := as_text(value)) <= length else text[:length] + CUT_MARK


def _size(messages: Sequence[Message]) -> int:
    """An upper bound on the bytes of every written form, also where a tool's data is quoted in a text."""
    return sum(
        _PART_BYTES + len(msgspec.json.encode([message.finish_reason, *map(as_text, _part_values(part))]))
        for message in messages
        for part in message.parts
    )


def _part_values(part: Part) -> tuple[Any, ...]:
    match part:
        case Text(content):
            return (content,)
        case ToolCall(call_id, name, arguments):
            return call_id, name, arguments
        case ToolResult(call_id, response):
            return call_id, response
        case Other(fields):
            return (fields,)


def _from_first(messages: list[Message], role: str) -> list[Message]:
    """What stands before the first message of this role answers something that is gone."""
    return next((messages[place:] for place, message in enumerate(messages) if message.role == role), [])


def _fitting_definitions(turn: Turn, limit: int) -> tuple[dict[str, Any], ...]:
    """The definitions that fit. The tools that were called come first."""
    if len(msgspec.json.encode(turn.definitions)) <= limit:
        return turn.definitions
    called = set(turn.tools)
    ordered = sorted(turn.definitions, key=lambda definition: definition["name"] not in called)
    sizes = list(accumulate(len(msgspec.json.encode(definition)) + 1 for definition in ordered))
    return tuple(ordered[: bisect_left(sizes, limit - 1)])

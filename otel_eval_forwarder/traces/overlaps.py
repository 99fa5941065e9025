"""One step is often recorded several times: by the model call, by the tool and by the agent span."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from otel_eval_forwarder.traces.conversation import Message, Part, Text, ToolCall, ToolResult
from otel_eval_forwarder.traces.requests import request_index
from otel_eval_forwarder.traces.values import as_text


def counted(messages: Iterable[Message]) -> Counter[Hashable]:
    return Counter(_key(message, part) for message in messages for part in message.parts)


def unseen(messages: Iterable[Message], seen: Counter[Hashable]) -> list[Message]:
    """The messages, less each part as often as it was seen. A call that was really made twice stays."""
    kept = []
    met: Counter[Hashable] = Counter()
    for message in messages:
        parts = []
        for part in message.parts:
            met[key := _key(message, part)] += 1
            if met[key] > seen[key]:
                parts.append(part)
        if parts:
            kept.append(Message.of(message.role, parts, message.finish_reason))
    return kept


def joined(first: list[Message], second: list[Message]) -> list[Message]:
    """Two accounts of the same run, as one."""
    return first + (unseen(second, counted(first)) if first and second else second)


def without_echoes(outputs: list[Message], history: Sequence[Message]) -> list[Message]:
    """Some frameworks repeat earlier turns' answers, or the whole conversation, in the output."""
    if outputs[0].role in ("system", "user") and (index := request_index(outputs)) < len(outputs) - 1:
        return outputs[index + 1 :]
    if not any(message.text for message in outputs[:-1]):
        return outputs
    earlier = _keys(history)
    start = 0
    while start < len(outputs) - 1 and _keys([outputs[start]]) <= earlier:
        start += 1
    # The same call may be made again in a new turn, so an echo ends with an answer.
    while start and not outputs[start - 1].text:
        start -= 1
    return outputs[start:]


def _keys(messages: Iterable[Message]) -> set[Hashable]:
    return {_key(message, part) for message in messages for part in message.parts}


def _key(message: Message, part: Part) -> Hashable:
    """Equal for two records of the same part."""
    if isinstance(part, Text):
        return "text", message.role, part.content.strip()
    if isinstance(part, ToolCall):
        return "call", part.id, part.name
    if isinstance(part, ToolResult):
        return "result", part.id
    return "other", as_text(part.fields)

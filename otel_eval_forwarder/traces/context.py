"""A turn with all that a judge or a reader needs beside it: history, instructions and tool definitions.

Sampling needs none of this, so it is looked for only in the traces that are delivered or shown.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from otel_eval_forwarder.traces import dialects
from otel_eval_forwarder.traces.conversation import Message, Turn, request_index
from otel_eval_forwarder.traces.dialects import events, google_adk
from otel_eval_forwarder.traces.dialects.conventions import DEFINITIONS, INSTRUCTIONS
from otel_eval_forwarder.traces.dialects.messages import messages_from
from otel_eval_forwarder.traces.steps import speakers
from otel_eval_forwarder.traces.trace import Span, Trace
from otel_eval_forwarder.traces.turns import find_turn
from otel_eval_forwarder.traces.values import UnreadableError, is_placeholder, parsed, plain, shallow

_SCHEMAS = ("parameters", "parameters_json_schema", "inputSchema", "input_schema")


def full_turn(trace: Trace) -> Turn | None:
    """None if the trace has no readable text of the user's."""
    found = find_turn(trace) if trace.agents else None
    if found is None or found.turn is None or not found.turn.user_text:
        return None
    spoken = speakers(found.work)
    # The first model call may be recorded twice over, by the framework and by the model's client.
    opening = [trace.agents[0], *spoken[:2]]
    histories = [found.turn.history, *_histories(opening[1:], found.turn.user_text)]
    systems = [[m.text for m in history if m.role == "system" and m.text] for history in histories]
    earlier = [tuple(m for m in history if m.role != "system") for history in histories]
    definitions: dict[str, dict[str, Any]] = {}
    for span in (*trace.agents, *spoken):
        with suppress(UnreadableError):
            for definition in _definitions(_declared_tools(span)):
                definitions.setdefault(definition["name"], definition)
    return msgspec.structs.replace(
        found.turn,
        history=next(filter(None, earlier), ()),
        instructions="\n\n".join(systems[0])
        or next(_instructions(opening), "")
        or "\n\n".join(next(filter(None, systems), [])),
        definitions=tuple(definitions.values()),
    )


def _histories(spans: list[Span], user_text: str) -> Iterator[tuple[Message, ...]]:
    """Many frameworks record only the new message on the agent span, and the history on a model call."""
    for span in spans:
        with suppress(UnreadableError):
            inputs = dialects.inputs(span)[0]
            if (index := request_index(inputs)) >= 0 and inputs[index].text == user_text:
                yield tuple(inputs[:index])


def _instructions(spans: list[Span]) -> Iterator[str]:
    for span in spans:
        with suppress(UnreadableError):
            content = _attribute(span, INSTRUCTIONS)
            if isinstance(content, str) and content.startswith("[{"):
                content = parsed(content)
            for message in messages_from({"role": "system", "content": content}):
                if message.text:
                    yield message.text


def _attribute(span: Span, key: str) -> Any:
    found = (plain(attributes[key]) for attributes in events.attribute_sets(span) if key in attributes)
    value = next(found, None)
    return None if isinstance(value, str) and is_placeholder(value) else value


def _declared_tools(span: Span) -> Any:
    return shallow(parsed(_attribute(span, DEFINITIONS)) or google_adk.definitions(span))


def _definitions(declared: Any) -> Iterator[dict[str, Any]]:
    """In the conventions' flat form."""
    match declared:
        case list(entries) | {"function_declarations": list(entries)}:
            for entry in entries:
                yield from _definitions(entry)
        case {"function": dict(function)}:
            yield from _definitions(function)
        case {"name": str(name)}:
            schema = next((declared[key] for key in _SCHEMAS if declared.get(key) is not None), None)
            if isinstance(schema, dict) and schema.keys() == {"json"}:  # Bedrock's wrapping.
                schema = schema["json"]
            flat = {
                "type": declared.get("type") or "function",
                "name": name,
                "description": declared.get("description"),
                "parameters": schema,
            }
            yield {key: value for key, value in flat.items() if value is not None}
        case {"type": str(kind)}:  # A hosted tool, such as web search, is known by its type.
            yield declared | {"name": kind}

"""A turn with all that a judge or a reader needs beside it: history, instructions, tools and errors.

Sampling needs none of this, so it is looked for only in the turns that are judged or shown.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from otel_eval_forwarder.traces.conversation import Message, Turn
from otel_eval_forwarder.traces.dialects import Span
from otel_eval_forwarder.traces.kinds import TOOL
from otel_eval_forwarder.traces.requests import own_words, request_index
from otel_eval_forwarder.traces.steps import speakers
from otel_eval_forwarder.traces.summing import failure_of
from otel_eval_forwarder.traces.tool_spans import error_of, with_tool_spans
from otel_eval_forwarder.traces.trace import Trace
from otel_eval_forwarder.traces.turns import Run, find_turn
from otel_eval_forwarder.traces.values import UnreadableError


def full_turn(trace: Trace, run: Run) -> Turn | None:
    """None if it has neither a readable request nor an error."""
    found = find_turn(trace, run)
    turn = found.turn or Turn((), Message.of("user", []))
    failure = None if turn.reply else failure_of(run, found)
    if not turn.user_text and not failure:
        return None
    spoken = speakers(found.work)
    # The first model call may be recorded twice over, by the framework and by the model's client.
    opening = [run.agents[0], *spoken[:2]]
    accounts = list(_accounts([found.inputs, *_inputs(opening[1:])], turn.user_text))
    systems = [
        "\n\n".join(m.text for m in history if m.role == "system" and m.text) for history, _ in accounts
    ]
    instructions = (*systems[:1], *_instructions(opening), *systems)
    supplied = next((texts for _, texts in accounts if texts), [])
    earlier = (tuple(m for m in history if m.role not in ("system", "context")) for history, _ in accounts)
    definitions: dict[str, dict[str, Any]] = {}
    for span in (*run.agents, *spoken, *(span for span in found.work if span.kind is TOOL)):
        with suppress(UnreadableError):
            for definition in span.definitions():
                definitions[definition["name"]] = definition | definitions.get(definition["name"], {})
    return replace(
        turn,
        history=next(filter(None, earlier), ()),
        response=tuple(with_tool_spans(turn, found.work)),
        instructions="\n\n".join(filter(None, [next(filter(None, instructions), ""), *supplied])),
        definitions=tuple(definitions.values()),
        error=error_of(failure) if failure else "",
    )


def _instructions(spans: list[Span]) -> Iterator[str]:
    for span in spans:
        with suppress(UnreadableError):
            yield span.instructions()


def _inputs(spans: list[Span]) -> Iterator[list[Message]]:
    for span in spans:
        with suppress(UnreadableError):
            yield span.inputs()[0]


def _accounts(
    recorded: list[Sequence[Message]], user_text: str
) -> Iterator[tuple[Sequence[Message], list[str]]]:
    """Each record's history, and the passages and reminders that came with the request.

    Many frameworks record only the new message on the agent span, and the rest on a model call.
    """
    for inputs in recorded:
        if (index := request_index(inputs)) < 0:
            continue
        request, supplied = own_words(inputs[index])
        if request.text == user_text:
            after = takewhile(lambda message: message.role != "assistant", inputs[index + 1 :])
            yield (
                inputs[:index],
                supplied + [m.text for m in after if m.text and m.role in ("user", "system")],
            )

"""A turn with all that a judge or a reader needs beside it: history, instructions, tools and errors.

Sampling needs none of this, so it is looked for only in the turns that are judged or shown.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from otel_eval_forwarder.turns.dialects import Span, ToolExecution
from otel_eval_forwarder.turns.dialects.conventions import TOOL
from otel_eval_forwarder.turns.extraction import TurnSpans, extract_turn, failure_of, speakers
from otel_eval_forwarder.turns.messages import Message, Part, ToolCall, ToolResult, Turn, calls_in
from otel_eval_forwarder.turns.trace import Trace
from otel_eval_forwarder.turns.user_request import own_words, request_index
from otel_eval_forwarder.turns.values import UnreadableError, as_text

_MATCHING: tuple[Callable[[ToolCall | ToolExecution], str], ...] = (
    lambda one: one.id,
    lambda one: as_text(one.arguments),
    lambda _: "any",
)


def error_of(span: Span) -> str:
    kind, message = span.error_type(), span.error_message()
    if message.startswith(kind):
        return message or "It failed, and recorded no error."
    return f"{kind}: {message}" if message else kind


def with_tool_spans(turn: Turn, work: list[Span]) -> list[Message]:
    """The response, with what only the tool spans show: further calls, results and failures."""
    spans = [span for span in work if span.kind is TOOL and span.tool_name()]
    if not spans:
        return list(turn.response)
    ran, unmatched = _matched(calls_in(turn.response), spans)
    messages = _with_outcomes(turn.response, ran)
    extra = [message for span in unmatched for message in _alone(span)]
    end = len(messages) - bool(turn.reply and messages and messages[-1].text == turn.reply.text)
    return messages[:end] + extra + messages[end:]


def _matched(calls: list[ToolCall], spans: list[Span]) -> tuple[list[Span | None], list[Span]]:
    """Each call's span, by ID, then by arguments, then in order, and the spans that match no call."""
    ran: list[Span | None] = [None] * len(calls)
    left = {span: span.tool_execution() for span in spans}
    for key in _MATCHING:
        waiting: defaultdict[tuple[str, str], deque[Span]] = defaultdict(deque)
        for span, execution in left.items():
            waiting[span.tool_name(), key(execution)].append(span)
        for place, call in enumerate(calls):
            if ran[place] is None and key(call) and (queue := waiting[call.name, key(call)]):
                ran[place] = span = queue.popleft()
                del left[span]
    return ran, list(left)


def _with_outcomes(response: tuple[Message, ...], ran: list[Span | None]) -> list[Message]:
    """Results are marked where their tool failed, and those that the messages lack follow their call."""
    spans = iter(ran)
    waiting: defaultdict[str, deque[tuple[int, Span | None]]] = defaultdict(deque)
    messages = []
    for place, message in enumerate(response):
        parts: list[Part] = []
        for part in message.parts:
            parts.append(part)
            if isinstance(part, ToolCall):
                waiting[part.id].append((place, next(spans)))
            elif (
                isinstance(part, ToolResult) and waiting[part.id] and (span := waiting[part.id].popleft()[1])
            ):
                # Without IDs, only their spans tell the results of parallel calls apart.
                own = None if part.id else span.tool_execution().result
                parts[-1] = _marked(part if own is None else replace(part, response=own), span)
        messages.append([replace(message, parts=tuple(parts))])
    for call_id, calls in waiting.items():
        for place, span in calls:
            messages[place] += _result(call_id, span) if span else []
    return [message for some in messages for message in some]


def _alone(span: Span) -> list[Message]:
    ran = span.tool_execution()
    recorded = ran.arguments is not None or ran.result is not None
    call = ToolCall(ran.id or span.id.hex(), span.tool_name(), ran.arguments, recorded=recorded)
    return [Message.of("assistant", [call]), *_result(call.id, span)]


def _result(call_id: str, span: Span) -> list[Message]:
    result = _marked(ToolResult(call_id, span.tool_execution().result), span)
    return [Message.of("tool", [result])] if result.failed or result.response is not None else []


def _marked(result: ToolResult, span: Span) -> ToolResult:
    return replace(result, failed=True, error=error_of(span)) if span.failed else result


def full_turn(trace: Trace, turn_spans: TurnSpans) -> Turn | None:
    """The whole turn, or None if it has neither a readable request nor an error."""
    found = extract_turn(trace, turn_spans)
    turn = found.turn or Turn((), Message.of("user", []))
    failure = None if turn.reply else failure_of(turn_spans, found)
    if not turn.user_text and not failure:
        return None
    spoken = speakers(found.work)
    # The first model call may be recorded twice over, by the framework and by the model's client.
    opening = [turn_spans.agents[0], *spoken[:2]]
    accounts = list(_accounts([found.inputs, *_inputs(opening[1:])], turn.user_text))
    systems = [
        "\n\n".join(m.text for m in history if m.role == "system" and m.text) for history, _ in accounts
    ]
    instructions = (*systems[:1], *_instructions(opening), *systems)
    supplied = next((texts for _, texts in accounts if texts), [])
    earlier = (tuple(m for m in history if m.role not in ("system", "context")) for history, _ in accounts)
    definitions: dict[str, dict[str, Any]] = {}
    for span in (*turn_spans.agents, *spoken, *(span for span in found.work if span.kind is TOOL)):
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

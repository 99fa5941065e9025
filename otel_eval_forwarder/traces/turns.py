"""Finds a trace's turn: the earliest agent span gives the request, and the latest gives the answer.

Each is taken from the agent span if it is there, and otherwise from the spans around it. A span's
messages are parsed only when they are needed.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

import msgspec

from otel_eval_forwarder.traces import dialects
from otel_eval_forwarder.traces.conversation import (
    Message,
    Part,
    Text,
    ToolCall,
    ToolResult,
    Turn,
    calls_in,
    last_reply,
    request_index,
)
from otel_eval_forwarder.traces.steps import gather, is_model_call
from otel_eval_forwarder.traces.trace import AGENT, Span, Trace, by_end
from otel_eval_forwarder.traces.values import UnreadableError, as_text


class Found(msgspec.Struct, frozen=True, gc=False):
    turn: Turn | None
    """None without a message of the user's."""
    work: list[Span]
    """The spans below the turn's agent spans."""
    in_place: bool = False
    """Whether both request and reply were read from an agent span's message attributes."""
    error: UnreadableError | None = None


def find_turn(trace: Trace) -> Found:
    """The trace must have an agent span."""
    works = [trace.work(agent) for agent in trace.agents]
    work = works[0] if len(works) == 1 else [span for spans in works for span in spans]
    turn = None
    try:
        inputs, index, asked_in_place = _request(trace, work)
        if index < 0:
            return Found(None, work)
        history, request = tuple(inputs[:index]), inputs[index]
        if not request.text:
            return Found(Turn(history, request), work)
        try:
            response, reply, tools, answered_in_place = _response(trace, works, history, inputs[index + 1 :])
        except UnreadableError:
            turn = Turn(history, request)
            raise
    except UnreadableError as error:
        return Found(turn, work, error=error.with_traceback(None))
    turn = Turn(history, request, tuple(response), reply, tuple(tools))
    return Found(turn, work, asked_in_place and answered_in_place)


def _request(trace: Trace, work: list[Span]) -> tuple[list[Message], int, bool]:
    """The first inputs with a user's text, and its place in them. Failing that, the first without one."""
    textless: tuple[list[Message], int, bool] = ([], -1, False)
    for span in _listeners(trace, work):
        inputs, standard = dialects.inputs(span)
        index = request_index(inputs)
        if index >= 0 and inputs[index].text:
            return inputs, index, standard and span.operation == AGENT
        if textless[1] < 0:
            textless = inputs, index, False
    return textless


def _listeners(trace: Trace, work: list[Span]) -> Iterator[Span]:
    """The spans that may have been given the request, the most trustworthy first."""
    yield trace.agents[0]
    yield from _wrappers(trace, trace.agents[0])
    yield from (span for span in work if span.operation == AGENT or is_model_call(span))
    yield from trace.agents[1:]


def _wrappers(trace: Trace, agent: Span) -> Iterator[Span]:
    return (span for span in trace.ancestors(agent) if span.operation == AGENT)


def _response(
    trace: Trace, works: list[list[Span]], history: Sequence[Message], begun: list[Message]
) -> tuple[list[Message], Message | None, list[str], bool]:
    """`begun` is what followed the request in the same inputs."""
    response, tools = _Response(), []
    reply, in_place = None, False
    runs = list(zip(trace.agents, works, strict=True))
    if len(runs) > 1:
        runs.sort(key=lambda run: run[0].view.end)
    for agent, work in runs:
        given = begun if agent is trace.agents[0] else _continuation(agent)
        known = response.add_repeated([m for m in given if m.role in ("assistant", "tool")]) if given else []
        outputs, standard = _outputs(trace, agent, work, is_last=agent is runs[-1][0])
        if len(outputs) > 1:
            outputs = _without_echoes(outputs, history)
        reply = last_reply(outputs)
        in_place = standard and reply is not None
        if known and outputs:
            outputs = _unseen(outputs, Counter(_key(p) for m in known for p in m.parts))
        called = [call.name for call in calls_in(known + outputs)]
        if work and (reply is None or not called):
            steps, names = gather(work, reply)
            if steps:
                outputs = _joined(steps, outputs, known)
                reply = reply or (None if agent.failed else last_reply(steps))
            called = names if steps or not called else called
        response.add(outputs)
        tools += called
    if reply is not None and calls_in(response.messages[-2:]) and _ends_unanswered(response.messages, agent):
        reply = None
    return response.messages, reply, tools, in_place


def _ends_unanswered(response: list[Message], agent: Span) -> bool:
    """ "Let me check", a tool call and a crash make no answer."""
    return agent.failed and (response[-1].role == "tool" or bool(calls_in(response[-1:])))


def _continuation(agent: Span) -> list[Message]:
    """What a later agent span was given of this turn: a tool's result, or the steps before a handoff."""
    inputs = dialects.inputs(agent)[0]
    return inputs[request_index(inputs) + 1 :]


def _outputs(trace: Trace, agent: Span, work: list[Span], *, is_last: bool) -> tuple[list[Message], bool]:
    """An agent span's own outputs, or those of the agent span that speaks for it: one that it ends with,
    such as a server's, or the wrapper around it."""
    outputs, standard = dialects.outputs(agent)
    if last_reply(outputs) or agent.failed:
        return outputs, standard
    speakers = [span for span in work if span.operation == AGENT or is_model_call(span)]
    others = [span for span in sorted(speakers, key=by_end)[-1:] if span.operation == AGENT]
    for span in [*others, *(_wrappers(trace, agent) if is_last else ())]:
        with suppress(UnreadableError):
            theirs, standard = dialects.outputs(span)
            if last_reply(theirs):
                return theirs, standard
    return outputs, False


def _without_echoes(outputs: list[Message], history: Sequence[Message]) -> list[Message]:
    """Some frameworks repeat earlier turns' answers, or the whole conversation, in the output."""
    outputs = outputs[request_index(outputs) + 1 :]
    earlier = {_key(part) for message in history for part in message.parts}
    start = 0
    while start < len(outputs) - 1 and all(_key(part) in earlier for part in outputs[start].parts):
        start += 1
    # The same call may be made again in a new turn, so an echo ends with an answer.
    while start and not outputs[start - 1].text:
        start -= 1
    return outputs[start:]


def _joined(steps: list[Message], outputs: list[Message], known: list[Message]) -> list[Message]:
    steps = _unseen(steps, Counter(_key(p) for m in known for p in m.parts))
    return steps + _unseen(outputs, Counter(_key(p) for m in steps for p in m.parts))


class _Response:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._counts: Counter[Hashable] | None = None
        self._counted = 0

    def add(self, messages: list[Message]) -> None:
        self.messages += messages

    def add_repeated(self, messages: list[Message]) -> list[Message]:
        """Add those of these messages that aren't here yet, and give them."""
        counts = self._counts = self._counts or Counter()
        counts.update(_key(part) for message in self.messages[self._counted :] for part in message.parts)
        self._counted = len(self.messages)
        keys = {_key(part) for message in messages for part in message.parts}
        new = _unseen(messages, Counter({key: counts[key] for key in keys}))
        self.messages += new
        return new


def _unseen(messages: list[Message], seen: Counter[Hashable]) -> list[Message]:
    """The messages, less each part as often as it was seen. Uses `seen` up."""
    kept = []
    for message in messages:
        parts = []
        for part in message.parts:
            seen[key := _key(part)] -= 1
            if seen[key] < 0:
                parts.append(part)
        if parts:
            kept.append(Message.of(message.role, parts, message.finish_reason))
    return kept


def _key(part: Part) -> Hashable:
    """Equal for two records of the same part."""
    if isinstance(part, Text):
        return part.content.strip()
    if isinstance(part, ToolCall):
        return "call", part.id, part.name
    if isinstance(part, ToolResult):
        return "result", part.id
    return "other", as_text(part.fields)

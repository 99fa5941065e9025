"""Reads a turn from its spans: the earliest agent span gives the request, and the latest the answer.

Each is taken from the agent span if it is there, and otherwise from the spans around it. A span's
messages are parsed only when they are needed.
"""

from collections import deque
from collections.abc import Container, Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import islice, takewhile

import msgspec
from msgspec.structs import replace

from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.turns.dialects import Span
from otel_eval_forwarder.turns.dialects.conventions import AGENT, MODEL, TOOL
from otel_eval_forwarder.turns.endings import Response, conclude, last_step
from otel_eval_forwarder.turns.messages import (
    Message,
    Part,
    Text,
    ToolCall,
    ToolResult,
    Turn,
    calls_in,
    last_reply,
    results_in,
)
from otel_eval_forwarder.turns.trace import Trace, by_end
from otel_eval_forwarder.turns.user_request import own_words, request_index
from otel_eval_forwarder.turns.values import UnreadableError, as_text

_MOST_PARALLEL = 64  # Calls that are searched for a match, which keeps a huge turn linear.


def speakers(work: list[Span]) -> list[Span]:
    """The spans whose messages may be the turn's: model calls, and agents that took the turn over."""
    return [span for span in work if span.kind is MODEL or span.kind is AGENT]


class _Steps(msgspec.Struct, gc=False):
    """Pieces together what an agent did from its model calls and tool spans.

    One instance serves a whole turn, since a call's result may show only in the next agent's inputs.
    """

    unrecorded: list[str] = []
    """The names of tools that ran, and of which nothing else is known."""
    _calls_without_span: dict[str, deque[ToolCall]] = {}
    """The calls that a model asked for and that no tool span has been matched to, by the tool's name."""
    _unanswered: dict[str, None] = {}
    """The IDs of calls without a result, in order."""
    _answered: set[str] = set()
    _read: set[bytes] = set()
    """The IDs of the model calls that were read, and of the spans below them."""
    _was_silent: bool = False
    """Whether the last model call recorded no output, so that only the next one's inputs show its calls."""

    def gather(self, work: list[Span], given_steps: list[Message], reply: Message | None) -> list[Message]:
        """The messages that these spans show. `given_steps` is what the agent's inputs held of this turn.

        If the agent span has the reply, only tool calls are looked for, and a span that can't be read
        is passed over. If not, these spans are the only source, and must be readable."""
        if given_steps:  # A turn that was paused starts with the calls that waited.
            self._expect([call for call in calls_in(given_steps[-1:]) if call.id not in self._unanswered])
        messages: list[Message] = []
        has_tool_spans = False
        for span in work:
            if span.kind is TOOL:
                has_tool_spans = True
                messages += self._tool(span)
            elif span.parent_id in self._read:  # Two instrumentations recorded the same model call.
                self._read.add(span.id)
            elif span.kind is MODEL:
                if self._unanswered:
                    messages += self._results(span)
                elif self._was_silent and not has_tool_spans:
                    messages += _steps_given_to(span)
                messages += self._model_output(span, reply)
        return messages

    def _model_output(self, span: Span, reply: Message | None) -> list[Message]:
        try:
            if reply and not span.may_call_tools():
                return []
            outputs = span.outputs()[0]
        except UnreadableError as error:
            if reply is None or _reply_was_cut_too(reply, error):
                raise
            return []
        calls = calls_in(outputs)
        if calls or any(message.text for message in outputs):
            self._read.add(span.id)
        self._was_silent = not any(message.parts for message in outputs)
        self._expect(calls)
        return outputs if calls or reply is None else []

    def _expect(self, calls: list[ToolCall]) -> None:
        for call in calls:
            self._calls_without_span.setdefault(call.name, deque()).append(call)
            self._unanswered[call.id] = None

    def _tool(self, span: Span) -> list[Message]:
        if not (name := span.tool_name()):
            return []
        ran = span.tool_execution()
        call_id, messages = ran.id, []
        if waiting := self._calls_without_span.get(name):
            asked = _pop_matching_call(waiting, ran.arguments).id
            call_id = call_id if call_id in self._unanswered else asked
        elif ran.arguments is None and ran.result is None:
            self.unrecorded.append(name)
        else:
            messages.append(Message.of("assistant", [ToolCall(call_id, name, ran.arguments)]))
            self._unanswered[call_id] = None
        if ran.result is not None:
            self._unanswered.pop(call_id, None)
            self._answered.add(call_id)
            messages.append(Message.of("tool", [ToolResult(call_id, ran.result)]))
        return messages

    def _results(self, span: Span) -> list[Message]:
        """Results that no tool span recorded, as the next model call was given them."""
        try:
            inputs = span.inputs()[0]
        except UnreadableError:
            return []
        steps = inputs[request_index(inputs) + 1 :]
        if "" in self._unanswered:  # Where calls have no IDs, their results are the last messages.
            del self._unanswered[""]
            last = list(takewhile(lambda message: message.role != "assistant", reversed(steps)))
            return [Message.of("tool", [replace(result, id="")]) for result in results_in(reversed(last))]
        results = {result.id: result for result in results_in(steps)}  # The last result of each ID counts.
        matched = {call_id: result for call_id, result in results.items() if call_id in self._unanswered}
        new = [result for call_id, result in results.items() if call_id not in self._answered]
        if not matched and len(new) == len(self._unanswered):  # Some libraries give a call another ID.
            matched = dict(zip(self._unanswered, new, strict=True))
        self._answered.update(results)
        for call_id in matched:
            del self._unanswered[call_id]
        return [Message.of("tool", [replace(result, id=call_id)]) for call_id, result in matched.items()]


def _steps_given_to(span: Span) -> list[Message]:
    """The last calls in a model's inputs, with their results."""
    with suppress(UnreadableError):
        inputs = span.inputs()[0]
        steps = [m for m in inputs[request_index(inputs) + 1 :] if m.role in ("assistant", "tool")]
        return last_step(steps)[1] if steps and steps[-1].role == "tool" else []
    return []


def _pop_matching_call(waiting: deque[ToolCall], arguments: object) -> ToolCall:
    """The call that a tool's span ran. Parallel calls of one tool start in any order."""
    for place, call in enumerate(islice(waiting, _MOST_PARALLEL)):
        if call.arguments == arguments or (
            isinstance(call.arguments, dict) and list(call.arguments.values()) == [arguments]
        ):
            del waiting[place]
            return call
    return waiting.popleft()


def _reply_was_cut_too(reply: Message, error: UnreadableError) -> bool:
    """Whether the reply was cut too. A cut shows only in JSON, but a text of the same length shares it."""
    return error.outcome is Outcome.TRUNCATED and any(
        type(part) is Text and len(part.content) == error.length for part in reply.parts
    )


def _count_parts(messages: Iterable[Message], counts: dict[Hashable, int]) -> dict[Hashable, int]:
    for key in [_key(message, part) for message in messages for part in message.parts]:
        counts[key] = counts.get(key, 0) + 1
    return counts


def _without_seen_parts(messages: Iterable[Message], seen: dict[Hashable, int]) -> list[Message]:
    """The messages, less each part as often as it was seen. A call that was really made twice stays."""
    kept = []
    met: dict[Hashable, int] = {}
    for message in messages:
        parts = []
        for part in message.parts:
            key = _key(message, part)
            met[key] = met.get(key, 0) + 1
            if met[key] > seen.get(key, 0):
                parts.append(part)
        if len(parts) == len(message.parts) > 0:
            kept.append(message)
        elif parts:
            kept.append(Message.of(message.role, parts, message.finish_reason))
    return kept


def _merged_records(first: list[Message], second: list[Message]) -> list[Message]:
    """Two records of one turn, as one. A model call, a tool and the agent span may each record a step."""
    return first + (_without_seen_parts(second, _count_parts(first, {})) if first and second else second)


def _without_echoes(outputs: list[Message], history: Sequence[Message]) -> list[Message]:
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
    """A key that is equal for two records of the same part."""
    if isinstance(part, Text):
        return "text", message.role, part.content.strip()
    if isinstance(part, ToolCall):
        return "call", part.id, part.name
    if isinstance(part, ToolResult):
        return "result", part.id
    return "other", as_text(part.fields)


class TurnSpans(msgspec.Struct, gc=False, eq=False):
    """The spans that make one turn: these, and all below them."""

    agents: list[Span]
    """The spans whose messages are read, earliest first. A handoff or a client's tool loop gives several."""
    wrappers: list[Span] = []
    """The workflow spans around the agents that hold no request, outermost first."""
    unlinked: list[Span] = []
    """Sub-agents whose link to their caller is missing, and second records of the turn. They add nothing."""

    @property
    def tops(self) -> list[Span]:
        return self.wrappers + self.agents + self.unlinked


class Extraction(msgspec.Struct, gc=False):
    """What was read from a turn's spans, also where they make no sound turn."""

    work: list[Span]
    """The spans below the turn's agent spans."""
    inputs: Sequence[Message] = ()
    """The messages among which the request stands, or else the first that were found."""
    turn: Turn | None = None
    """The turn, or None if no message of the user's was found."""
    response: Response | None = None
    in_place: bool = False
    """Whether both request and reply were read from an agent span's message attributes."""
    error: UnreadableError | None = None


def extract_turn(trace: Trace, turn_spans: TurnSpans) -> Extraction:
    found, works = Extraction([]), {}
    for agent in turn_spans.agents:
        works[agent] = trace.work(agent)
        found.work += works[agent]
    history: tuple[Message, ...] = ()
    request, in_place = None, False
    try:
        inputs, index, in_place = _request(turn_spans, found.work, works)
        found.inputs = inputs
        if index >= 0:
            history, request = tuple(inputs[:index]), own_words(inputs[index])[0]
        found.response = response = _response(turn_spans, works, history, inputs[index + 1 :])
    except UnreadableError as error:
        found.error, response = UnreadableError(error.outcome), Response([])
    if request:
        found.turn = Turn(history, request, tuple(response.messages), response.reply, response.tools)
        found.in_place = in_place and response.in_place
    return found


def _request(
    turn_spans: TurnSpans, work: list[Span], agents: Container[Span]
) -> tuple[list[Message], int, bool]:
    """The first inputs with a user's text, and its place in them. Failing that, the first without one.

    The first agent span is the most trustworthy, then the spans below it.
    """
    textless: tuple[list[Message], int, bool] = ([], -1, False)
    for span in (turn_spans.agents[0], *work, *turn_spans.agents[1:]):
        if span.kind is MODEL or span.kind is AGENT or span in agents:
            inputs, in_place = span.inputs()
            index = request_index(inputs)
            if index >= 0 and inputs[index].text:
                return inputs, index, in_place
            if textless[1] < 0 and (index >= 0 or not textless[0]):
                textless = inputs, index, False
    return textless


def _response(
    turn_spans: TurnSpans,
    works: dict[Span, list[Span]],
    history: Sequence[Message],
    steps_in_inputs: list[Message],
) -> Response:
    """All that the agents did about the request. `steps_in_inputs` are the messages after it."""
    steps, last = _Steps(), turn_spans.agents[0]
    if len(works) == 1:
        response = _response_of_one_agent(
            last, works[last], steps_in_inputs, history, turn_spans.wrappers, steps
        )
    else:
        response, earlier, agents = Response([]), dict[Hashable, int](), sorted(works, key=by_end)
        for agent in agents:
            given_steps = steps_in_inputs if agent is turn_spans.agents[0] else _continuation(agent)
            if earlier and calls_in(given_steps):  # After a handoff, the inputs tell the whole turn again.
                given_steps = _without_seen_parts(given_steps, earlier)
            echoed, wrappers = (
                history if agent is agents[0] else (),
                turn_spans.wrappers if agent is agents[-1] else (),
            )
            part = _response_of_one_agent(agent, works[agent], given_steps, echoed, wrappers, steps)
            _count_parts(part.messages, earlier)
            # Skip an agent span with no message, error or model call.
            if part.messages or agent.failed or speakers(works[agent]):
                response.messages += part.messages
                response, last = replace(part, messages=response.messages), agent
    conclude(response, last, works[last], steps.unrecorded)
    return response


def _response_of_one_agent(
    agent: Span,
    work: list[Span],
    given_steps: list[Message],
    history: Sequence[Message],
    wrappers: Sequence[Span],
    steps: _Steps,
) -> Response:
    """What one agent span did. `given_steps` is what its inputs held of this turn."""
    if given_steps:
        given_steps = [message for message in given_steps if message.role in ("assistant", "tool")]
    outputs, reply, in_place = _outputs(agent, work, wrappers)
    if len(outputs) > 1:
        outputs = _without_echoes(outputs, history)
        reply = last_reply(outputs)  # An earlier turn's answer is no answer to this one.
    declared = reply is not None and reply is outputs[-1]
    if work and not (declared and calls_in(given_steps + outputs)):
        if not declared and not speakers(work):  # Tool spans answer the agent span's own calls.
            given_steps = _merged_records(given_steps, outputs)
        gathered = steps.gather(work, given_steps, reply)
        given_steps = _merged_records(given_steps, gathered) if given_steps else gathered
        if reply is None and not agent.failed:
            reply, in_place = last_reply(gathered), in_place and not gathered
            declared = reply is not None and reply is gathered[-1]
    return Response(
        _merged_records(given_steps, outputs) if given_steps else outputs, reply, declared, in_place
    )


def _continuation(agent: Span) -> list[Message]:
    """What a later agent span was given of this turn: a tool's result, or the steps before a handoff."""
    inputs = agent.inputs()[0]
    return inputs[request_index(inputs) + 1 :]


def _outputs(
    agent: Span, work: list[Span], wrappers: Sequence[Span]
) -> tuple[list[Message], Message | None, bool]:
    """An agent span's outputs, the reply in them, and whether that stands where Foundry reads it.

    Another agent span may speak for it: one that it ends with, such as a server's, or its wrapper.
    """
    outputs, in_place = agent.outputs()
    if (reply := last_reply(outputs)) or agent.failed:
        return outputs, reply, in_place
    others = [span for span in sorted(speakers(work), key=by_end)[-1:] if span.kind is not MODEL]
    for span in [*others, *reversed(wrappers)]:
        with suppress(UnreadableError):
            theirs, theirs_in_place = span.outputs()
            if reply := last_reply(theirs):
                return theirs, reply, theirs_in_place
    return outputs, None, in_place


def failure_of(turn_spans: TurnSpans, found: Extraction) -> Span | None:
    """The failed span that best tells why a turn has no answer."""
    if found.response and found.response.paused:
        return None
    steps = sorted((span for span in found.work if span.kind in (MODEL, TOOL)), key=by_end)
    candidates = (*reversed(turn_spans.agents), *steps[-1:], *turn_spans.wrappers)
    failed = [span for span in candidates if span.failed]
    return next((span for span in failed if span.error_type()), failed[0] if failed else None)

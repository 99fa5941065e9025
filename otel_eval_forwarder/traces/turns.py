"""Finds a trace's turn: the earliest agent span gives the request, and the latest gives the answer.

Each is taken from the agent span if it is there, and otherwise from the spans around it. A span's
messages are parsed only when they are needed.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import chain

import msgspec

from otel_eval_forwarder.traces import dialects
from otel_eval_forwarder.traces.conversation import Message, Turn, calls_in, last_reply, request_index
from otel_eval_forwarder.traces.overlaps import counted, joined, unseen, without_echoes
from otel_eval_forwarder.traces.steps import Steps, speakers
from otel_eval_forwarder.traces.trace import AGENT, Span, Trace, by_end
from otel_eval_forwarder.traces.values import UnreadableError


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
    works = {agent: trace.work(agent) for agent in trace.agents}
    work = list(chain.from_iterable(works.values()))
    turn = None
    try:
        inputs, index, asked_in_place = _request(trace, work)
        if index < 0:
            return Found(None, work)
        turn = Turn(tuple(inputs[:index]), inputs[index])
        if not turn.request.text:
            return Found(turn, work)
        turn, answered_in_place = _answered(turn, inputs[index + 1 :], trace, works)
    except UnreadableError as error:
        return Found(turn, work, error=UnreadableError(error.outcome))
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
    yield from speakers(work)
    yield from trace.agents[1:]


def _wrappers(trace: Trace, agent: Span) -> Iterator[Span]:
    return (span for span in trace.ancestors(agent) if span.operation == AGENT)


def _answered(
    turn: Turn, begun: list[Message], trace: Trace, works: dict[Span, list[Span]]
) -> tuple[Turn, bool]:
    """The turn with its response. `begun` is what followed the request in the same inputs."""
    agents = sorted(works, key=by_end) if len(works) > 1 else trace.agents
    response: list[Message] = []
    earlier: Counter[Hashable] | None = Counter() if len(agents) > 1 else None
    steps = Steps()
    for agent in agents:
        run = begun if agent is trace.agents[0] else _continuation(agent)
        run = run and [message for message in run if message.role in ("assistant", "tool")]
        if earlier and calls_in(run):  # After a handoff, the inputs tell the whole turn again.
            run = unseen(run, earlier)
        outputs, reply, in_place = _outputs(trace, agent, works[agent], is_last=agent is agents[-1])
        if len(outputs) > 1:
            outputs = without_echoes(outputs, turn.history if agent is agents[0] else ())
            reply = last_reply(outputs)  # An earlier turn's answer is no answer to this one.
            in_place = in_place and reply is not None
        if works[agent] and (reply is None or not calls_in(run + outputs)):
            gathered = steps.gather(works[agent], reply)
            run = joined(run, gathered)
            if reply is None and not agent.failed:
                reply = last_reply(gathered)
        run = joined(run, outputs)
        response += run
        if earlier is not None:
            earlier.update(counted(run))
    tools = [call.name for call in calls_in(response)]
    if tools and agents[-1].failed and (response[-1].role == "tool" or calls_in(response[-1:])):
        reply = None  # "Let me check", a tool call and a crash make no answer.
    return Turn(turn.history, turn.request, tuple(response), reply, (*tools, *steps.unrecorded)), in_place


def _continuation(agent: Span) -> list[Message]:
    """What a later agent span was given of this turn: a tool's result, or the steps before a handoff."""
    inputs = dialects.inputs(agent)[0]
    return inputs[request_index(inputs) + 1 :]


def _outputs(
    trace: Trace, agent: Span, work: list[Span], *, is_last: bool
) -> tuple[list[Message], Message | None, bool]:
    """An agent span's outputs, the reply in them, and whether that stands where Foundry reads it.

    Another agent span may speak for it: one that it ends with, such as a server's, or its wrapper.
    """
    outputs, standard = dialects.outputs(agent)
    if (reply := last_reply(outputs)) or agent.failed:
        return outputs, reply, standard
    others = [span for span in sorted(speakers(work), key=by_end)[-1:] if span.operation == AGENT]
    for span in [*others, *(_wrappers(trace, agent) if is_last else ())]:
        with suppress(UnreadableError):
            theirs, standard = dialects.outputs(span)
            if reply := last_reply(theirs):
                return theirs, reply, standard
    return outputs, None, False

"""Reads a run as a turn: its earliest agent span gives the request, and its latest the answer.

Each is taken from the agent span if it is there, and otherwise from the spans around it. A span's
messages are parsed only when they are needed.
"""

from collections import Counter
from collections.abc import Container, Hashable, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from otel_eval_forwarder.traces.conversation import Message, Turn, calls_in, last_reply
from otel_eval_forwarder.traces.dialects import Span
from otel_eval_forwarder.traces.endings import Response, conclude
from otel_eval_forwarder.traces.kinds import AGENT, MODEL
from otel_eval_forwarder.traces.overlaps import counted, joined, unseen, without_echoes
from otel_eval_forwarder.traces.requests import own_words, request_index
from otel_eval_forwarder.traces.steps import Steps, speakers
from otel_eval_forwarder.traces.trace import Trace, by_end
from otel_eval_forwarder.traces.values import UnreadableError


class Run(msgspec.Struct, gc=False, eq=False):
    """The spans that make one turn: these, and all below them."""

    agents: list[Span]
    """Those whose messages are read, earliest first. Several after a handoff or in a client's tool loop."""
    wrappers: list[Span] = []
    """Workflow spans around them that hold no request, outermost first."""
    unlinked: list[Span] = []
    """Sub-agents whose link to their caller is missing. They add nothing to the turn."""

    @property
    def tops(self) -> list[Span]:
        return self.wrappers + self.agents + self.unlinked


class FoundTurn(msgspec.Struct, gc=False):
    work: list[Span]
    """The spans below the run's agent spans."""
    inputs: Sequence[Message] = ()
    """The messages among which the request stands, or else the first that were found."""
    turn: Turn | None = None
    """None without a message of the user's."""
    response: Response | None = None
    in_place: bool = False
    """Whether both request and reply were read from an agent span's message attributes."""
    error: UnreadableError | None = None


def find_turn(trace: Trace, run: Run) -> FoundTurn:
    found, works = FoundTurn([]), {}
    for agent in run.agents:
        works[agent] = trace.work(agent)
        found.work += works[agent]
    history: tuple[Message, ...] = ()
    request, in_place = None, False
    try:
        inputs, index, in_place = _request(run, found.work, works)
        found.inputs = inputs
        if index >= 0:
            history, request = tuple(inputs[:index]), own_words(inputs[index])[0]
        found.response = response = _response(run, works, history, inputs[index + 1 :])
    except UnreadableError as error:
        found.error, response = UnreadableError(error.outcome), Response([])
    if request:
        found.turn = Turn(history, request, tuple(response.messages), response.reply, response.tools)
        found.in_place = in_place and response.in_place
    return found


def _request(run: Run, work: list[Span], agents: Container[Span]) -> tuple[list[Message], int, bool]:
    """The first inputs with a user's text, and its place in them. Failing that, the first without one.

    The first agent span is the most trustworthy, then the spans below it.
    """
    textless: tuple[list[Message], int, bool] = ([], -1, False)
    for span in (run.agents[0], *work, *run.agents[1:]):
        if span.kind is MODEL or span.kind is AGENT or span in agents:
            inputs, in_place = span.inputs()
            index = request_index(inputs)
            if index >= 0 and inputs[index].text:
                return inputs, index, in_place
            if textless[1] < 0 and (index >= 0 or not textless[0]):
                textless = inputs, index, False
    return textless


def _response(
    run: Run, works: dict[Span, list[Span]], history: Sequence[Message], begun: list[Message]
) -> Response:
    """`begun` is what followed the request in the same inputs."""
    steps, last = Steps(), run.agents[0]
    if len(works) == 1:
        response = _account(last, works[last], begun, history, run.wrappers, steps)
    else:
        response, earlier, agents = Response([]), Counter[Hashable](), sorted(works, key=by_end)
        for agent in agents:
            told = begun if agent is run.agents[0] else _continuation(agent)
            if earlier and calls_in(told):  # After a handoff, the inputs tell the whole turn again.
                told = unseen(told, earlier)
            echoed, wrappers = (
                history if agent is agents[0] else (),
                run.wrappers if agent is agents[-1] else (),
            )
            part = _account(agent, works[agent], told, echoed, wrappers, steps)
            earlier.update(counted(part.messages))
            if (
                part.messages or agent.failed or speakers(works[agent])
            ):  # Or it adds nothing, not even silence.
                response.messages += part.messages
                response, last = replace(part, messages=response.messages), agent
    conclude(response, last, works[last], steps.unrecorded)
    return response


def _account(
    agent: Span,
    work: list[Span],
    told: list[Message],
    history: Sequence[Message],
    wrappers: Sequence[Span],
    steps: Steps,
) -> Response:
    """What one agent span did. `told` is what its inputs held of this turn."""
    if told:
        told = [message for message in told if message.role in ("assistant", "tool")]
    outputs, reply, in_place = _outputs(agent, work, wrappers)
    if len(outputs) > 1:
        outputs = without_echoes(outputs, history)
        reply = last_reply(outputs)  # An earlier turn's answer is no answer to this one.
    declared = reply is not None and reply is outputs[-1]
    if work and not (declared and calls_in(told + outputs)):
        if not declared and not speakers(work):  # Its tools' spans answer its own calls.
            told = joined(told, outputs)
        gathered = steps.gather(work, told, reply)
        told = joined(told, gathered) if told else gathered
        if reply is None and not agent.failed:
            reply, in_place = last_reply(gathered), in_place and not gathered
            declared = reply is not None and reply is gathered[-1]
    return Response(joined(told, outputs) if told else outputs, reply, declared, in_place)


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

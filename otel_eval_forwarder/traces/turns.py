"""Reads a run as a turn: its earliest agent span gives the request, and its latest the answer.

Each is taken from the agent span if it is there, and otherwise from the spans around it. A span's
messages are parsed only when they are needed.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

import msgspec

from otel_eval_forwarder.traces.conversation import Message, Turn, calls_in, last_reply
from otel_eval_forwarder.traces.dialects import Span
from otel_eval_forwarder.traces.endings import Response, conclude
from otel_eval_forwarder.traces.overlaps import counted, joined, unseen, without_echoes
from otel_eval_forwarder.traces.requests import own_words, request_index
from otel_eval_forwarder.traces.steps import Steps, speakers
from otel_eval_forwarder.traces.trace import MODEL, Trace, by_end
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


class Found(msgspec.Struct, gc=False):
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


def find_turn(trace: Trace, run: Run) -> Found:
    works = {agent: trace.work(agent) for agent in run.agents}
    found = Found([span for work in works.values() for span in work])
    try:
        inputs, index, in_place = _request(run, found.work)
        found.inputs, history = inputs, tuple(inputs[: max(index, 0)])
        if index >= 0:
            found.turn = Turn(history, own_words(inputs[index])[0])
        found.response = response = _response(run, works, history, inputs[index + 1 :])
    except UnreadableError as error:
        found.error = UnreadableError(error.outcome)
        return found
    if found.turn:
        found.turn = Turn(
            history, found.turn.request, tuple(response.messages), response.reply, response.tools
        )
        found.in_place = in_place and response.in_place
    return found


def _request(run: Run, work: list[Span]) -> tuple[list[Message], int, bool]:
    """The first inputs with a user's text, and its place in them. Failing that, the first without one."""
    textless: tuple[list[Message], int, bool] = ([], -1, False)
    for span in _listeners(run, work):
        inputs, in_place = span.inputs()
        index = request_index(inputs)
        if index >= 0 and inputs[index].text:
            return inputs, index, in_place
        if textless[1] < 0 and (index >= 0 or not textless[0]):
            textless = inputs, index, False
    return textless


def _listeners(run: Run, work: list[Span]) -> Iterator[Span]:
    """The spans that may have been given the request, the most trustworthy first."""
    yield run.agents[0]
    yield from speakers(work)
    yield from run.agents[1:]


def _response(
    run: Run, works: dict[Span, list[Span]], history: Sequence[Message], begun: list[Message]
) -> Response:
    """`begun` is what followed the request in the same inputs."""
    agents = sorted(works, key=by_end) if len(works) > 1 else run.agents
    response = Response([])
    earlier: Counter[Hashable] | None = Counter() if len(agents) > 1 else None
    steps, last = Steps(), agents[0]
    for agent in agents:
        work = works[agent]
        told = begun if agent is run.agents[0] else _continuation(agent)
        if told:
            told = [message for message in told if message.role in ("assistant", "tool")]
            if earlier and calls_in(told):  # After a handoff, the inputs tell the whole turn again.
                told = unseen(told, earlier)
        outputs, reply, in_place = _outputs(agent, work, run.wrappers if agent is agents[-1] else ())
        if len(outputs) > 1:
            outputs = without_echoes(outputs, history if agent is agents[0] else ())
            reply = last_reply(outputs)  # An earlier turn's answer is no answer to this one.
        declared = reply is not None and reply is outputs[-1]
        if work and (not declared or not calls_in(told + outputs)):
            if not declared and not speakers(work):  # Its tools' spans answer its own calls.
                told = joined(told, outputs)
            steps.resume(told)
            gathered = steps.gather(work, reply)
            told = joined(told, gathered)
            if reply is None and not agent.failed:
                reply, in_place = last_reply(gathered), in_place and not gathered
                declared = reply is not None and reply is gathered[-1]
        told = joined(told, outputs)
        if told or agent.failed or speakers(work):  # Or it has nothing to add, not even silence.
            response.messages += told
            response.reply, response.declared, response.in_place, last = reply, declared, in_place, agent
        if earlier is not None:
            earlier.update(counted(told))
    conclude(response, last, works[last], steps.unrecorded)
    return response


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

"""Divides a trace's spans into runs, one for each turn.

A handoff, a sub-agent and a client's tool loop carry a run on. An outermost agent span that brings a new
request starts another. A workflow is one run, unless it merely holds those of a session or a batch job.
"""

from contextlib import suppress

import msgspec

from otel_eval_forwarder.traces.conversation import ToolResult, calls_in
from otel_eval_forwarder.traces.dialects import Span
from otel_eval_forwarder.traces.kinds import AGENT, MODEL, TOOL, WORKFLOW
from otel_eval_forwarder.traces.requests import request_index
from otel_eval_forwarder.traces.trace import NO_PARENT, Trace
from otel_eval_forwarder.traces.turns import FoundTurn, Run, find_turn
from otel_eval_forwarder.traces.values import UnreadableError

_DEEPEST_WRAPPER = 8  # Each level reads all that is below it.
_SHORTEST_QUOTE = 20  # Characters. A shorter text is found in another by chance.


def find_runs(trace: Trace, *, model_calls: bool, continued: bool = False) -> list[Run]:
    """Earliest first. `continued` says that earlier spans of the trace have been read apart from these."""
    heads = trace.agents
    if len(heads) == 1 and heads[0].kind is AGENT and not (model_calls or continued):
        return [Run([heads[0]])]
    if len(heads) > 1:
        heads = _outermost(trace, trace.tops, stop_at_tools=False)[0] or [min(heads, key=_order)]
    heads = [span for span in heads if not _is_hollow(trace, span, continued=continued)]
    runs = _grouped(trace, [run for head in heads for run in _opened(trace, head, _DEEPEST_WRAPPER)])
    if model_calls and (calls := _bare_model_calls(trace)):
        return sorted(runs + calls, key=lambda run: _order(run.agents[0]))
    return runs


def sub_agents(trace: Trace, runs: list[Run]) -> set[Run]:
    """Those that seem to be part of a run whose own span has not come: they ran inside a tool, or after
    a model call with the same missing ancestor."""
    calls = [span for span in _outermost(trace, trace.tops, stop_at_tools=False)[1] if span.kind is MODEL]
    begun = {trace.top(span).parent_id: span.view.start for span in reversed(calls)}
    return {
        run
        for run in runs
        if (first := run.tops[0]).kind is not MODEL
        and (
            begun.get(trace.top(first).parent_id, first.view.start) < first.view.start
            or any(span.kind is TOOL for span in trace.ancestors(first))
        )
    }


def _outermost(trace: Trace, spans: list[Span], *, stop_at_tools: bool) -> tuple[list[Span], list[Span]]:
    """The first agent or workflow spans at or below these, and the model calls and tools outside them."""
    heads, steps, queue = [], [], list(spans)
    for span in queue:
        if span.kind is AGENT or span.kind is WORKFLOW:
            heads.append(span)
            continue
        if span.kind is MODEL or span.kind is TOOL:
            steps.append(span)
        if not (stop_at_tools and span.kind is TOOL):
            queue += trace.children.get(span.id, ())
    return sorted(heads, key=_order), sorted(steps, key=_order)


def _order(span: Span) -> tuple[int, int, bytes]:
    return span.view.start, -span.view.end, span.id


def _is_hollow(trace: Trace, span: Span, *, continued: bool = False) -> bool:
    """A traced function that involved no model, or a wrapper whose turns have been read without it."""
    if span.kind is WORKFLOW:
        return not any(below.kind in (MODEL, AGENT, TOOL) for below in trace.below([span]))
    return continued and not (span.id in trace.children or span.agent_name() or _has_request(span))


def _has_request(span: Span) -> bool:
    with suppress(UnreadableError):
        inputs = span.inputs()[0]
        return (index := request_index(inputs)) >= 0 and bool(inputs[index].text)
    return False


def _has_reply(span: Span) -> bool:
    with suppress(UnreadableError):
        return any(message.is_reply for message in span.outputs()[0])
    return False


def _opened(trace: Trace, span: Span, depth: int) -> list[Run]:
    """The runs that an outermost span stands for."""
    if len(trace.agents) == 1 or not depth or (span.kind is AGENT and span.agent_name()):
        return [Run([span])]
    inner, steps = _outermost(trace, trace.children.get(span.id, []), stop_at_tools=True)
    inner = [head for head in inner if not _is_hollow(trace, head)]
    if not inner or span in inner or _is_at_work(steps, inner[0]):
        return [Run([span])]
    asked = _has_request(span)
    if asked and _has_reply(span):
        return [Run([span])]
    runs = _grouped(trace, [run for head in inner for run in _opened(trace, head, depth - 1)])
    repeats = len({run.agents[0].agent_name() for run in runs}) < len(runs)
    if repeats or (len(runs) > 1 and not asked and not span.agent_name()):
        return runs
    if asked or steps:
        return [Run([span])]
    wrappers = [span, *(wrapper for run in runs for wrapper in run.wrappers)]
    return [Run([agent for run in runs for agent in run.agents], wrappers)]


def _is_at_work(steps: list[Span], first_inner: Span) -> bool:
    """Whether a wrapper does a run's work itself. Beside `invoke_agent` spans, tools are a client's loop."""
    if steps and _order(steps[0]) < _order(first_inner):
        return True
    return not first_inner.invokes_agent and any(step.kind is TOOL for step in steps)


def _bare_model_calls(trace: Trace) -> list[Run]:
    calls = [span for span in _outermost(trace, trace.tops, stop_at_tools=True)[1] if span.kind is MODEL]
    ids = {span.id for span in calls}
    outer = [span for span in calls if not any(above.id in ids for above in trace.ancestors(span))]
    runs = _grouped(trace, [Run([span]) for span in outer])
    tops = {trace.top(span) for span in outer}
    if len(runs) == len(tops) == 1 and not trace.agents:
        return [Run(list(tops))]  # The application's own span, which holds its tools' spans too.
    return runs


class _Piece(msgspec.Struct, gc=False):
    """What one outermost span shows of its run."""

    run: Run
    agent: str
    request: str
    asked_before: int
    """How often the user had said the same, in the history."""
    answer: str | None
    """None if it ended otherwise than on the agent's own words."""
    found: FoundTurn


def _grouped(trace: Trace, runs: list[Run]) -> list[Run]:
    """Joins each run to the earlier one that it carries on, if there is one."""
    if len(runs) < 2:
        return runs
    grouped: list[Run] = []
    # The latest piece of all, and that with each parent, request and open call. Runs may be concurrent.
    latest: dict[object, _Piece] = {}
    for run in runs:
        piece, parent = _piece(trace, run), run.tops[0].parent_id
        previous = latest.get(parent) or latest.get(None)
        if previous and _is_unlinked(trace, piece, previous):
            previous.run.unlinked += run.tops
            continue
        keys = [("call", p.id) for m in piece.found.inputs[-1:] for p in m.parts if type(p) is ToolResult]
        waiting = (one for key in [*keys, piece.request] if (one := latest.get(key)) and one.answer is None)
        earlier = next((one for one in (*waiting, previous) if one and _carries_on(piece, one)), None)
        if earlier:
            earlier.run.agents += run.agents
            earlier.run.wrappers += run.wrappers
            earlier.answer = piece.answer  # Under its other keys, it waits no more.
            piece.run, piece.request = earlier.run, piece.request or earlier.request
        else:
            grouped.append(run)
        calls = calls_in(piece.found.response.messages[-1:]) if piece.found.response else []
        latest.update(dict.fromkeys([None, parent, piece.request or None], piece))
        latest.update((("call", call.id), piece) for call in calls)
    return grouped


def _piece(trace: Trace, run: Run) -> _Piece:
    found = find_turn(trace, run)
    turn, response = found.turn, found.response
    request = turn.user_text if turn else ""
    asked_before = sum(m.role == "user" and m.text == request for m in turn.history) if turn else 0
    answer = response.reply.text if response and response.reply and not response.on_tool else None
    return _Piece(run, run.agents[0].agent_name(), request, asked_before, answer, found)


def _is_unlinked(trace: Trace, piece: _Piece, previous: _Piece) -> bool:
    """Whether it is another agent that ran within the previous one, with spans missing between them."""
    inner, outer = piece.run.agents[0], previous.run.agents[-1]
    return (
        bool(previous.request)
        and piece.agent != previous.agent
        and piece.request != previous.request
        and inner.view.end <= outer.view.end
        and trace.top(inner).parent_id not in (*NO_PARENT, trace.top(outer).parent_id)
    )


def _carries_on(piece: _Piece, earlier: _Piece) -> bool:
    same_agent, answered = piece.agent == earlier.agent, earlier.answer is not None
    on_tool = earlier.found.response is not None and earlier.found.response.on_tool
    if not piece.request:
        is_given_results = any(message.role == "tool" for message in piece.found.inputs[-1:])
        return is_given_results or not same_agent or (bool(earlier.request) and not answered)
    if not earlier.request:  # A gateway's span, say, that holds no messages.
        return not same_agent or piece.run.agents[0].view.end <= earlier.run.agents[-1].view.end
    if piece.request == earlier.request:
        return piece.asked_before <= earlier.asked_before and not (same_agent and answered)
    # A handoff may reword the request, and a pipeline passes on the request or the answer.
    return not same_agent and (
        on_tool or _quotes(piece, earlier.request) or _quotes(piece, earlier.answer or "")
    )


def _quotes(piece: _Piece, text: str) -> bool:
    return text == piece.request or (len(text) >= _SHORTEST_QUOTE and text in piece.request)

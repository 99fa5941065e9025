"""Divides a trace's spans into runs, one for each turn.

A handoff, a sub-agent and a client's tool loop carry a run on. An outermost agent span that brings a new
request starts another. A workflow is one run, unless it merely holds those of a session or a batch job.
"""

import re
from contextlib import suppress
from itertools import pairwise

import msgspec

from otel_eval_forwarder.turns.dialects import Span
from otel_eval_forwarder.turns.dialects.conventions import AGENT, MODEL, TOOL, WORKFLOW
from otel_eval_forwarder.turns.extraction import Extraction, TurnSpans, extract_turn
from otel_eval_forwarder.turns.messages import calls_in, results_in
from otel_eval_forwarder.turns.trace import NO_PARENT, Trace
from otel_eval_forwarder.turns.user_request import looks_supplied, request_index
from otel_eval_forwarder.turns.values import UnreadableError, as_text

# Tells from their messages which neighbouring runs work on the same request.

_HANDOFF = re.compile("transfer|hand_?(off|over)|delegate|route|escalate", re.IGNORECASE)
_SHORTEST_QUOTE = 20  # Characters. A shorter text is found in another by chance.


class _Segment(msgspec.Struct, gc=False):
    """What one outermost span shows of its run."""

    run: TurnSpans
    agent: str
    request: str
    asked_before: int
    """How often the user had said the same, in the history."""
    answer: str | None
    """None if it ended otherwise than on the agent's own words."""
    found: Extraction


def grouped(trace: Trace, runs: list[TurnSpans]) -> list[TurnSpans]:
    """Joins each run to the earlier one that it carries on, if there is one."""
    if len(runs) < 2:
        return runs
    kept: list[TurnSpans] = []
    # The latest piece of all, and that with each parent, request, answer and open call.
    latest: dict[object, _Segment] = {}
    overlap = any(b.agents[0].view.start < a.agents[-1].view.end for a, b in pairwise(runs))
    for run in runs:
        piece, parent = _segment(trace, run), run.tops[0].parent_id
        previous = latest.get(parent) or latest.get(None)
        if previous and _is_unlinked(trace, piece, previous):
            previous.run.unlinked += run.tops
            continue
        keys = [("call", result.id) for result in results_in(piece.found.inputs[-1:])]
        # Among concurrent pipelines, the step that answered need not be the previous one.
        is_telling = overlap and len(piece.request) >= _SHORTEST_QUOTE
        waiting = (
            one
            for key in [*keys, piece.request, ("answer", piece.request)]
            if (one := latest.get(key)) and (one.answer is None or is_telling)
        )
        earlier = next((one for one in (*waiting, previous) if one and _carries_on(piece, one)), None)
        if earlier:
            earlier.run.agents += run.agents
            earlier.run.wrappers += run.wrappers
            earlier.answer = piece.answer  # Under its other keys, it waits no more.
            piece.run, piece.request = earlier.run, piece.request or earlier.request
        else:
            kept.append(run)
        calls = calls_in(piece.found.response.messages[-1:]) if piece.found.response else []
        latest.update(dict.fromkeys([None, parent, piece.request or None, ("answer", piece.answer)], piece))
        latest.update((("call", call.id), piece) for call in calls)
    return kept


def is_job(trace: Trace, runs: list[TurnSpans], returned: list[str]) -> bool:
    """Whether the last of several runs is an earlier one's step over again, for an unrelated request.

    A chain's last step has instructions of its own, or is given the first request or an earlier answer, or
    gives the answer that is `returned`.
    """
    *earlier, last = (_segment(trace, run) for run in runs)
    first = earlier[0].request
    if not (first and last.request) or last.answer in returned:
        return False
    if looks_supplied(last.request) and any(message.text == first for message in last.found.inputs):
        return False  # A tool's result, in a loop that is written in plain text.
    passed_on = (first, *(one.answer for one in earlier if one.answer))
    is_repeat = _instructions(last) in map(_instructions, earlier)
    return is_repeat and not any(_quotes(last, text) for text in passed_on)


def is_series(trace: Trace, runs: list[TurnSpans]) -> bool:
    """Whether one agent was given another request each time, as in a session or a batch job."""
    pieces = [_segment(trace, run) for run in runs]
    requests = {piece.request for piece in pieces} - {""}
    return len({piece.agent for piece in pieces}) == 1 and len(requests) == len(pieces)


def _segment(trace: Trace, run: TurnSpans) -> _Segment:
    found = extract_turn(trace, run)
    turn, response = found.turn, found.response
    request = turn.user_text if turn else ""
    asked_before = sum(m.role == "user" and m.text == request for m in turn.history) if turn else 0
    answer = response.reply.text if response and response.reply and not response.on_tool else None
    return _Segment(run, run.agents[0].agent_name(), request, asked_before, answer, found)


def _is_unlinked(trace: Trace, piece: _Segment, previous: _Segment) -> bool:
    """Whether it is another agent that ran within the previous one, with spans missing between them."""
    inner, outer = piece.run.agents[0], previous.run.agents[-1]
    return (
        bool(previous.request)
        and piece.agent != previous.agent
        and piece.request != previous.request
        and inner.view.end <= outer.view.end
        and trace.top(inner).parent_id not in (*NO_PARENT, trace.top(outer).parent_id)
    )


def _carries_on(piece: _Segment, earlier: _Segment) -> bool:
    same_agent, answered = piece.agent == earlier.agent, earlier.answer is not None
    if not piece.request:
        is_given_results = any(message.role == "tool" for message in piece.found.inputs[-1:])
        first, before = piece.run.agents[0], earlier.run.agents[-1]
        # A model's client may record, without content, the call that an instrumentation of it does.
        is_echo = first.kind is MODEL and first.view.end <= before.view.end
        return is_given_results or not same_agent or (bool(earlier.request) and (is_echo or not answered))
    if not earlier.request:  # A gateway's span, say, that holds no messages.
        return not same_agent or piece.run.agents[0].view.end <= earlier.run.agents[-1].view.end
    if piece.request == earlier.request:
        return piece.asked_before <= earlier.asked_before and not (same_agent and answered)
    # A handoff may reword the request, and a pipeline passes on the request or the answer.
    return not same_agent and (
        _hands_over(earlier, piece) or _quotes(piece, earlier.request) or _quotes(piece, earlier.answer or "")
    )


def _hands_over(earlier: _Segment, piece: _Segment) -> bool:
    """Whether it stopped at a call that leads to this agent. Any other is a pause, or gives the answer."""
    response = earlier.found.response
    if not (response and response.on_tool and response.calls):
        return False
    call = response.calls[-1]
    said = f"{call.name} {as_text(call.arguments)}".lower()
    is_named = any(text and text.lower() in said for text in (piece.agent, piece.request))
    return is_named or _HANDOFF.search(call.name) is not None


def _instructions(piece: _Segment) -> list[str]:
    texts = [message.text for message in piece.found.inputs if message.role == "system"]
    with suppress(UnreadableError):
        texts.append(piece.run.agents[0].instructions())
    return texts


def _quotes(piece: _Segment, text: str) -> bool:
    return text == piece.request or (len(text) >= _SHORTEST_QUOTE and text in piece.request)


_DEEPEST_WRAPPER = 8  # Each level reads all that is below it.


def split_into_turns(trace: Trace, *, model_calls: bool, continued: bool = False) -> list[TurnSpans]:
    """Earliest first. `continued` says that earlier spans of the trace have been read apart from these."""
    heads = trace.agents
    if len(heads) == 1 and heads[0].kind is AGENT and not (model_calls or continued):
        return [TurnSpans([heads[0]])]
    if len(heads) > 1:
        heads = _outermost(trace, trace.tops, stop_at_tools=False)[0] or [min(heads, key=_order)]
    heads = [span for span in heads if not _is_hollow(trace, span, continued=continued)]
    runs = grouped(trace, [run for head in heads for run in _opened(trace, head, _DEEPEST_WRAPPER)])
    if model_calls and (calls := _bare_model_calls(trace)):
        return sorted(runs + calls, key=lambda run: _order(run.agents[0]))
    return runs


def sub_agents(trace: Trace, runs: list[TurnSpans]) -> set[TurnSpans]:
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


def _replies(span: Span) -> list[str]:
    with suppress(UnreadableError):
        return [message.text for message in span.outputs()[0] if message.is_reply]
    return []


def _opened(trace: Trace, span: Span, depth: int) -> list[TurnSpans]:
    """The runs that an outermost span stands for."""
    if not depth or (span.kind is AGENT and len(trace.agents) == 1):
        return [TurnSpans([span])]
    inner, steps = _outermost(trace, trace.children.get(span.id, []), stop_at_tools=True)
    inner = [head for head in inner if not _is_hollow(trace, head)]
    if span.kind is AGENT and span.agent_name():
        holds = len(inner) > 1 and not steps and not _has_request(span) and not _replies(span)
        runs = [TurnSpans([head]) for head in inner]
        return runs if holds and is_series(trace, runs) else [TurnSpans([span])]
    if not inner and span.kind is WORKFLOW:
        return _job_of_calls(trace, span, steps) or [TurnSpans([span])]
    if not inner or span in inner or _is_at_work(steps, inner[0]):
        return [TurnSpans([span])]
    asked = _has_request(span)
    if asked and _replies(span):
        return [TurnSpans([span])]
    runs = grouped(trace, [run for head in inner for run in _opened(trace, head, depth - 1)])
    repeats = len({run.agents[0].agent_name() for run in runs}) < len(runs)
    if repeats or (len(runs) > 1 and not asked and not span.agent_name()):
        return runs
    if asked or steps:
        return [TurnSpans([span])]
    wrappers = [span, *(wrapper for run in runs for wrapper in run.wrappers)]
    return [TurnSpans([agent for run in runs for agent in run.agents], wrappers)]


def _is_at_work(steps: list[Span], first_inner: Span) -> bool:
    """Whether a wrapper does a run's work itself. Beside `invoke_agent` spans, tools are a client's loop."""
    if steps and _order(steps[0]) < _order(first_inner):
        return True
    return not first_inner.invokes_agent and any(step.kind is TOOL for step in steps)


def _job_of_calls(trace: Trace, workflow: Span, steps: list[Span]) -> list[TurnSpans]:
    """The runs of a workflow's model calls, unless they may be a chain of steps towards one answer."""
    if sum(step.kind is MODEL for step in steps) < 2 or _has_request(workflow):
        return []
    runs = grouped(trace, [TurnSpans([span]) for span in _outer_calls(trace, steps)])
    return runs if len(runs) > 1 and is_job(trace, runs, _replies(workflow)) else []


def _outer_calls(trace: Trace, steps: list[Span]) -> list[Span]:
    """Two instrumentations may have recorded the same call, one inside the other."""
    calls = {span: None for span in steps if span.kind is MODEL}
    return [span for span in calls if not any(above in calls for above in trace.ancestors(span))]


def _bare_model_calls(trace: Trace) -> list[TurnSpans]:
    outer = _outer_calls(trace, _outermost(trace, trace.tops, stop_at_tools=True)[1])
    runs = grouped(trace, [TurnSpans([span]) for span in outer])
    tops = {trace.top(span) for span in outer}
    if len(runs) == len(tops) == 1 and not trace.agents:
        return [TurnSpans(list(tops))]  # The application's own span, which holds its tools' spans too.
    return runs

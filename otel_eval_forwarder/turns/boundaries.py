"""Divides a trace's spans into turns.

A handoff, a sub-agent and a client's tool loop carry a turn on. An outermost agent span that brings a new
request starts another. A workflow is one turn, unless it merely holds the turns of a session or a batch job.
"""

import re
from bisect import bisect_right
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

_DEEPEST_WRAPPER = 8  # Opening a wrapper reads all that is below it, so the levels are bounded.
_HANDOFF = re.compile("transfer|hand_?(off|over)|delegate|route|escalate", re.IGNORECASE)
_MOST_CONCURRENT = 16  # Turns that are searched for the one that made a model call.
_SHORTEST_QUOTE = 20  # A text of fewer characters is found in another by chance.


def split_into_turns(trace: Trace, *, model_calls: bool, continued: bool = False) -> list[TurnSpans]:
    """Each turn's spans, earliest first. `continued` says that earlier spans of the trace were read apart."""
    heads = trace.agents
    if len(heads) == 1 and heads[0].kind is AGENT and not (model_calls or continued):
        return [TurnSpans([heads[0]])]
    if len(heads) > 1:
        heads = _outermost(trace, trace.tops, stop_at_tools=False)[0] or [min(heads, key=_order)]
    heads = [span for span in heads if not _did_no_work(trace, span, continued=continued)]
    turns = _join_continuations(
        trace, [turn for head in heads for turn in _turns_under(trace, head, _DEEPEST_WRAPPER)]
    )
    if model_calls and (calls := _calls_of_no_agent(trace, turns, _bare_model_calls(trace))):
        return sorted(turns + calls, key=lambda turn: _order(turn.agents[0]))
    return turns


def sub_agents(trace: Trace, turns: list[TurnSpans]) -> set[TurnSpans]:
    """The turns that seem to be part of a larger one whose agent span has not come: they ran inside a tool,
    or after a model call with the same missing ancestor."""
    calls = [span for span in _outermost(trace, trace.tops, stop_at_tools=False)[1] if span.kind is MODEL]
    begun = {trace.top(span).parent_id: span.view.start for span in reversed(calls)}
    return {
        turn
        for turn in turns
        if (first := turn.tops[0]).kind is not MODEL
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


def _did_no_work(trace: Trace, span: Span, *, continued: bool = False) -> bool:
    """Whether a span is a traced function that involved no model, or a wrapper of turns that were read."""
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


def _turns_under(trace: Trace, span: Span, depth: int) -> list[TurnSpans]:
    """The turns that an outermost agent or workflow span stands for."""
    whole = [TurnSpans([span])]
    if not depth or (span.kind is AGENT and len(trace.agents) == 1):
        return whole
    inner, steps = _outermost(trace, trace.children.get(span.id, []), stop_at_tools=True)
    inner = [head for head in inner if not _did_no_work(trace, head)]
    if span.kind is AGENT and span.agent_name():
        only_holds = len(inner) > 1 and not steps and not _has_request(span) and not _replies(span)
        turns = [TurnSpans([head]) for head in inner]
        return turns if only_holds and _is_series(trace, turns) else whole
    if not inner and span.kind is WORKFLOW:
        return _batch_of_calls(trace, span, steps) or whole
    if not inner or span in inner or _does_the_work(steps, inner[0]):
        return whole
    asked = _has_request(span)
    if asked and _replies(span):
        return whole
    turns = _join_continuations(
        trace, [turn for head in inner for turn in _turns_under(trace, head, depth - 1)]
    )
    repeats = len({turn.agents[0].agent_name() for turn in turns}) < len(turns)
    if repeats or (len(turns) > 1 and not asked and not span.agent_name()):
        return turns
    if asked or steps:
        return whole
    wrappers = [span, *(wrapper for turn in turns for wrapper in turn.wrappers)]
    return [TurnSpans([agent for turn in turns for agent in turn.agents], wrappers)]


def _does_the_work(steps: list[Span], first_inner: Span) -> bool:
    """Whether a wrapper does a turn's work itself. Beside `invoke_agent` spans, tools are a client's loop."""
    if steps and _order(steps[0]) < _order(first_inner):
        return True
    return not first_inner.invokes_agent and any(step.kind is TOOL for step in steps)


def _batch_of_calls(trace: Trace, workflow: Span, steps: list[Span]) -> list[TurnSpans]:
    """The turns of a workflow's model calls, unless the calls may be a chain of steps towards one answer."""
    if sum(step.kind is MODEL for step in steps) < 2 or _has_request(workflow):
        return []
    turns = _join_continuations(trace, [TurnSpans([span]) for span in _outer_calls(trace, steps)])
    return turns if len(turns) > 1 and _is_batch(trace, turns, _replies(workflow)) else []


def _outer_calls(trace: Trace, steps: list[Span]) -> list[Span]:
    """The model calls that are inside no other. Two instrumentations may have recorded the same call."""
    calls = {span: None for span in steps if span.kind is MODEL}
    return [span for span in calls if not any(above in calls for above in trace.ancestors(span))]


def _bare_model_calls(trace: Trace) -> list[TurnSpans]:
    """The turns of the model calls that have no agent or workflow span above them."""
    outer = _outer_calls(trace, _outermost(trace, trace.tops, stop_at_tools=True)[1])
    turns = _join_continuations(trace, [TurnSpans([span]) for span in outer])
    tops = {trace.top(span) for span in outer}
    if len(turns) == len(tops) == 1 and not trace.agents:
        return [TurnSpans(list(tops))]  # The application's own span holds its tools' spans too.
    return turns


def _calls_of_no_agent(trace: Trace, turns: list[TurnSpans], bare: list[TurnSpans]) -> list[TurnSpans]:
    """The bare model calls that no agent made. A client's span may stand beside its agent's."""
    starts, apart = [turn.agents[0].view.start for turn in turns], []
    segments: dict[TurnSpans, _Segment] = {}
    for calls in bare:
        first = calls.agents[0]
        place = bisect_right(starts, first.view.start)
        for turn in reversed(turns[max(0, place - _MOST_CONCURRENT) : place]):
            if first.view.start < turn.agents[-1].view.end:
                segment = segments[turn] = segments.get(turn) or _segment(trace, turn)
                own = _segment(trace, calls)
                if segment.request and (
                    not own.request
                    or segment.request in own.request
                    or (own.answer and own.answer == segment.answer)
                ):
                    turn.unlinked += calls.tops
                    break
        else:
            apart.append(calls)
    return apart


class _Segment(msgspec.Struct, gc=False):
    """What one outermost span shows of its turn."""

    spans: TurnSpans
    agent: str
    request: str
    asked_before: int
    """How often the user had said the same, in the history."""
    answer: str | None
    """The agent's last words, or None if the segment ended in another way."""
    found: Extraction


def _segment(trace: Trace, spans: TurnSpans) -> _Segment:
    found = extract_turn(trace, spans)
    turn, response = found.turn, found.response
    request = turn.user_text if turn else ""
    asked_before = sum(m.role == "user" and m.text == request for m in turn.history) if turn else 0
    answer = response.reply.text if response and response.reply and not response.on_tool else None
    return _Segment(spans, spans.agents[0].agent_name(), request, asked_before, answer, found)


def _join_continuations(trace: Trace, candidates: list[TurnSpans]) -> list[TurnSpans]:
    """Joins each candidate to the earlier turn that it carries on, as their messages show."""
    if len(candidates) < 2:
        return candidates
    turns: list[TurnSpans] = []
    # The latest segment of all, and the latest with each parent, request, answer and open call.
    latest: dict[object, _Segment] = {}
    overlap = any(b.agents[0].view.start < a.agents[-1].view.end for a, b in pairwise(candidates))
    for spans in candidates:
        segment, parent = _segment(trace, spans), spans.tops[0].parent_id
        previous = latest.get(parent) or latest.get(None)
        if previous and _is_unlinked(trace, segment, previous):
            previous.spans.unlinked += spans.tops
            continue
        keys = [("call", result.id) for result in results_in(segment.found.inputs[-1:])]
        # Among concurrent pipelines, the step that answered need not be the previous one.
        is_distinctive = overlap and len(segment.request) >= _SHORTEST_QUOTE
        waiting = (
            one
            for key in [*keys, segment.request, ("answer", segment.request)]
            if (one := latest.get(key)) and (one.answer is None or is_distinctive)
        )
        earlier = next((one for one in (*waiting, previous) if one and _carries_on(segment, one)), None)
        if earlier:
            earlier.spans.agents += spans.agents
            earlier.spans.wrappers += spans.wrappers
            earlier.answer = segment.answer  # The earlier segment waits no more, under any of its keys.
            segment.spans, segment.request = earlier.spans, segment.request or earlier.request
        else:
            turns.append(spans)
        calls = calls_in(segment.found.response.messages[-1:]) if segment.found.response else []
        own_keys = [None, parent, segment.request or None, ("answer", segment.answer)]
        latest.update(dict.fromkeys([*own_keys, *(("call", call.id) for call in calls)], segment))
    return turns


def _is_batch(trace: Trace, turns: list[TurnSpans], returned: list[str]) -> bool:
    """Whether the last of several model calls is an earlier one's step over again, for an unrelated request.

    A chain's last step has instructions of its own, or is given the first request or an earlier answer, or
    gives the answer that is `returned`.
    """
    *earlier, last = (_segment(trace, turn) for turn in turns)
    first = earlier[0].request
    if not (first and last.request) or last.answer in returned:
        return False
    if looks_supplied(last.request) and any(message.text == first for message in last.found.inputs):
        return False  # The last request is a tool's result, in a loop that is written in plain text.
    passed_on = (first, *(one.answer for one in earlier if one.answer))
    is_repeat = _instructions(last) in map(_instructions, earlier)
    return is_repeat and not any(_quotes(last, text) for text in passed_on)


def _is_series(trace: Trace, turns: list[TurnSpans]) -> bool:
    """Whether one agent was given another request each time, as in a session or a batch job."""
    segments = [_segment(trace, turn) for turn in turns]
    requests = {segment.request for segment in segments} - {""}
    return len({segment.agent for segment in segments}) == 1 and len(requests) == len(segments)


def _is_unlinked(trace: Trace, segment: _Segment, previous: _Segment) -> bool:
    """Whether a segment adds nothing to the previous one: it is a second instrumentation's record of the same
    work, or another agent that ran within it, with spans missing between."""
    inner, outer = segment.spans.agents[0], previous.spans.agents[-1]
    is_concurrent = inner.scope.scope != outer.scope.scope and inner.view.start < outer.view.end
    if (
        is_concurrent
        and previous.answer
        and (segment.request, segment.answer) == (previous.request, previous.answer)
    ):
        return True
    return (
        bool(previous.request)
        and segment.agent != previous.agent
        and segment.request != previous.request
        and inner.view.end <= outer.view.end
        and trace.top(inner).parent_id not in (*NO_PARENT, trace.top(outer).parent_id)
    )


def _carries_on(segment: _Segment, earlier: _Segment) -> bool:
    same_agent, answered = segment.agent == earlier.agent, earlier.answer is not None
    first, before = segment.spans.agents[0], earlier.spans.agents[-1]
    if not segment.request:
        is_given_results = any(message.role == "tool" for message in segment.found.inputs[-1:])
        # A model's client may record, without content, the call that an instrumentation of it does.
        is_echo = first.kind is MODEL and first.view.end <= before.view.end
        return is_given_results or not same_agent or (bool(earlier.request) and (is_echo or not answered))
    if not earlier.request:  # The earlier span holds no messages, as a gateway's doesn't.
        return not same_agent or first.view.end <= before.view.end
    if segment.request == earlier.request:
        is_next_step = any(message.role in ("tool", "passage") for message in segment.found.inputs[-1:])
        is_repeat = same_agent and answered and not (is_next_step and _was_told(segment, earlier.answer))
        return segment.asked_before <= earlier.asked_before and not is_repeat
    # A handoff may reword the request, and a pipeline passes on the request or the answer.
    is_passed_on = _quotes(segment, earlier.request) or _quotes(segment, earlier.answer or "")
    return not same_agent and (is_passed_on or _hands_over(earlier, segment))


def _was_told(segment: _Segment, answer: str | None) -> bool:
    return any(message.role == "assistant" and message.text == answer for message in segment.found.inputs)


def _hands_over(earlier: _Segment, segment: _Segment) -> bool:
    """Whether the earlier segment stopped at a call that leads to this segment's agent."""
    response = earlier.found.response
    if not (response and response.on_tool and response.calls):
        return False
    call = response.calls[-1]
    said = f"{call.name} {as_text(call.arguments)}".lower()
    is_named = any(text and text.lower() in said for text in (segment.agent, segment.request))
    return is_named or _HANDOFF.search(call.name) is not None


def _instructions(segment: _Segment) -> list[str]:
    texts = [message.text for message in segment.found.inputs if message.role == "system"]
    with suppress(UnreadableError):
        texts.append(segment.spans.agents[0].instructions())
    return texts


def _quotes(segment: _Segment, text: str) -> bool:
    return text == segment.request or (len(text) >= _SHORTEST_QUOTE and text in segment.request)

"""Divides a trace's spans into runs, one for each turn.

A handoff, a sub-agent and a client's tool loop carry a run on. An outermost agent span that brings a new
request starts another. A workflow is one run, unless it merely holds those of a session or a batch job.
"""

from contextlib import suppress

from otel_eval_forwarder.traces.dialects import Span
from otel_eval_forwarder.traces.grouping import grouped, is_job, is_series
from otel_eval_forwarder.traces.kinds import AGENT, MODEL, TOOL, WORKFLOW
from otel_eval_forwarder.traces.requests import request_index
from otel_eval_forwarder.traces.trace import Trace
from otel_eval_forwarder.traces.turns import Run
from otel_eval_forwarder.traces.values import UnreadableError

_DEEPEST_WRAPPER = 8  # Each level reads all that is below it.


def find_runs(trace: Trace, *, model_calls: bool, continued: bool = False) -> list[Run]:
    """Earliest first. `continued` says that earlier spans of the trace have been read apart from these."""
    heads = trace.agents
    if len(heads) == 1 and heads[0].kind is AGENT and not (model_calls or continued):
        return [Run([heads[0]])]
    if len(heads) > 1:
        heads = _outermost(trace, trace.tops, stop_at_tools=False)[0] or [min(heads, key=_order)]
    heads = [span for span in heads if not _is_hollow(trace, span, continued=continued)]
    runs = grouped(trace, [run for head in heads for run in _opened(trace, head, _DEEPEST_WRAPPER)])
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


def _replies(span: Span) -> list[str]:
    with suppress(UnreadableError):
        return [message.text for message in span.outputs()[0] if message.is_reply]
    return []


def _opened(trace: Trace, span: Span, depth: int) -> list[Run]:
    """The runs that an outermost span stands for."""
    if not depth or (span.kind is AGENT and len(trace.agents) == 1):
        return [Run([span])]
    inner, steps = _outermost(trace, trace.children.get(span.id, []), stop_at_tools=True)
    inner = [head for head in inner if not _is_hollow(trace, head)]
    if span.kind is AGENT and span.agent_name():
        holds = len(inner) > 1 and not steps and not _has_request(span) and not _replies(span)
        runs = [Run([head]) for head in inner]
        return runs if holds and is_series(trace, runs) else [Run([span])]
    if not inner and span.kind is WORKFLOW:
        return _job_of_calls(trace, span, steps) or [Run([span])]
    if not inner or span in inner or _is_at_work(steps, inner[0]):
        return [Run([span])]
    asked = _has_request(span)
    if asked and _replies(span):
        return [Run([span])]
    runs = grouped(trace, [run for head in inner for run in _opened(trace, head, depth - 1)])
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


def _job_of_calls(trace: Trace, workflow: Span, steps: list[Span]) -> list[Run]:
    """The runs of a workflow's model calls, unless they may be a chain of steps towards one answer."""
    if sum(step.kind is MODEL for step in steps) < 2 or _has_request(workflow):
        return []
    runs = grouped(trace, [Run([span]) for span in _outer_calls(trace, steps)])
    return runs if len(runs) > 1 and is_job(trace, runs, _replies(workflow)) else []


def _outer_calls(trace: Trace, steps: list[Span]) -> list[Span]:
    """Two instrumentations may have recorded the same call, one inside the other."""
    calls = {span: None for span in steps if span.kind is MODEL}
    return [span for span in calls if not any(above in calls for above in trace.ancestors(span))]


def _bare_model_calls(trace: Trace) -> list[Run]:
    outer = _outer_calls(trace, _outermost(trace, trace.tops, stop_at_tools=True)[1])
    runs = grouped(trace, [Run([span]) for span in outer])
    tops = {trace.top(span) for span in outer}
    if len(runs) == len(tops) == 1 and not trace.agents:
        return [Run(list(tops))]  # The application's own span, which holds its tools' spans too.
    return runs

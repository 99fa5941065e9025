"""Sums a turn up for the sampler."""

import re
from collections.abc import Collection, Sequence
from operator import attrgetter

from otel_eval_forwarder.traces import validation
from otel_eval_forwarder.traces.agents import UNKNOWN, agent_key, label, naming_span, service_name
from otel_eval_forwarder.traces.conversation import Message, Turn
from otel_eval_forwarder.traces.dialects import Span
from otel_eval_forwarder.traces.kinds import MODEL, TOOL
from otel_eval_forwarder.traces.outcomes import Outcome
from otel_eval_forwarder.traces.steps import speakers
from otel_eval_forwarder.traces.summary import Rules, Summary, own_trace_id
from otel_eval_forwarder.traces.trace import Trace, by_end, service_of
from otel_eval_forwarder.traces.turns import FoundTurn, Run
from otel_eval_forwarder.traces.values import MAX_CONTENT, as_text

_EARLIER_MESSAGES, _EARLIER_CHARACTERS = 20, 2000  # A few exchanges, which is all that a follow-up refers to.
_ANSWER_END = 2000  # The characters that are kept of each end of an answer.
_MOST_TOOLS = 256  # A longer run says nothing more about what kind of run it is.
_CUT_OFF = re.compile("length|max_|content_filter", re.IGNORECASE)
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese go by characters.
_id = attrgetter("id")  # The order of arrival must not decide.
_end = attrgetter("view.end")
_ELIGIBLE = Outcome.ELIGIBLE, ""
_NO_TURN = Turn((), Message.of("user", []))


def sum_up(
    trace: Trace,
    run: Run,
    found: FoundTurn,
    spans: Collection[Span],
    rules: Rules,
    *,
    first: bool,
    many: bool,
) -> Summary:
    """`spans` are the run's own and their ancestors. `first` says that the turn goes by the trace's ID."""
    named, turn = naming_span(run, found.work), found.turn or _NO_TURN
    agent, span_id = agent_key(named, rules), standing_span(run, named).id
    failure = None if turn.reply else failure_of(run, found)
    excluded = validation.exclusion(spans, agent, rules)
    refusal = excluded or validation.fault(run, found, failure)
    as_sent = None if refusal else validation.fault_as_sent(spans, found, rules, many_turns=many)
    if trace.overflowed and not excluded:  # The spans that were dropped may be the cause of any fault.
        refusal, as_sent = refusal and validation.OVERFLOWED, validation.OVERFLOWED
    outcome, hint = refusal or (not rules.delivering and as_sent) or _ELIGIBLE
    if excluded:
        turn = _NO_TURN
    steps, tool_error = _steps(turn, found.work)
    version = service_of(named)[1]
    conversation_id, user_id = identities(run.agents[0], spans)
    return Summary(
        turn_id=trace.id if first else own_trace_id(trace.id, span_id),
        trace_id=trace.id,
        agent=agent,
        outcome=outcome,
        hint=hint,
        user_text=turn.request.text[:MAX_CONTENT].replace("\0", "\ufffd"),
        earlier_text=_earlier_text(turn.history),
        answer=_both_ends(turn.answer).replace("\0", "\ufffd"),
        tools=tuple(map(label, turn.tools[:_MOST_TOOLS])),
        tool_error=tool_error,
        steps=steps,
        loops=_loops(turn) if len(turn.tools) > 1 else 0,
        cut_off=_is_cut_off(turn, run, found.work),
        repeated=_repetition(turn) if len(turn.history) > 1 else 0.0,
        error=validation.error_label(failure) if failure else "",
        started_at=run.agents[0].view.start / 1e9,
        ended_at=max(map(_end, run.agents)) / 1e9,
        conversation_id=conversation_id,
        user_id=user_id,
        version=version and label(version),
        agent_span_id=span_id,
        many_turns=many,
        needs_copy=as_sent is not None,
    )


def sum_up_turnless(trace: Trace, rules: Rules, *, finished: bool = True) -> Summary:
    spans = list(trace.spans.values())
    outcome, hint = validation.exclusion(spans, None, rules) or validation.why_no_turn(
        trace, finished=finished
    )
    conversation_id, user_id = identities(spans[0], spans) if spans else ("", "")
    return Summary(
        turn_id=trace.id,
        trace_id=trace.id,
        agent=label(service_name(spans[0])) if spans else UNKNOWN,
        outcome=outcome,
        hint=hint,
        started_at=min((span.view.start for span in spans), default=0) / 1e9,
        ended_at=max((span.view.end for span in spans), default=0) / 1e9,
        conversation_id=conversation_id,
        user_id=user_id,
    )


def standing_span(run: Run, named: Span) -> Span:
    """The span that stands for the turn, in its ID and in the judged copy."""
    outermost = (run.wrappers or run.agents)[0]
    return named if named is outermost or named.invokes_agent else outermost


def failure_of(run: Run, found: FoundTurn) -> Span | None:
    """Of an unanswered run: the failed span that best tells why."""
    if found.response and found.response.paused:
        return None
    steps = sorted((span for span in found.work if span.kind in (MODEL, TOOL)), key=by_end)
    failed = [span for span in (*reversed(run.agents), *steps[-1:], *run.wrappers) if span.failed]
    return next((span for span in failed if span.error_type()), failed[0] if failed else None)


def identities(agent: Span, spans: Collection[Span]) -> tuple[str, str]:
    """The IDs of the conversation and the user: the agent span's own, or else any other's."""
    session, user = agent.session(), agent.user()
    for span in () if session and user else sorted(spans, key=_id):
        if span is not agent:
            session, user = session or span.session(), user or span.user()
    return session and label(session), user and label(user)


def _steps(turn: Turn, work: list[Span]) -> tuple[int, bool]:
    """How many model calls and tool calls there were, and whether a tool failed."""
    steps, tool_error = 0, False
    for span in work:
        if span.kind is TOOL:
            steps += 1
            tool_error = tool_error or span.failed
        elif span.kind is MODEL:
            steps += 1
    if len(turn.response) > 1:
        tool_error = tool_error or any(result.failed for result in turn.results)
    return steps or len(turn.tools) + sum(m.role == "assistant" for m in turn.response), tool_error


def _loops(turn: Turn) -> int:
    calls = turn.calls
    return len(calls) - len({(call.name, as_text(call.arguments)) for call in calls})


def _is_cut_off(turn: Turn, run: Run, work: list[Span]) -> bool:
    if turn.reply and (reason := turn.reply.finish_reason):
        return reason != "stop" and _CUT_OFF.search(reason) is not None
    return any(span.cut_off() for span in (run.agents[-1], *speakers(work)[-1:]))


def _repetition(turn: Turn) -> float:
    """The Jaccard similarity of the words of the request and the previous one."""
    previous = next((m.text for m in reversed(turn.history) if m.role == "user" and m.text), "")
    now, before = (set(_WORD.findall(t[:_EARLIER_CHARACTERS].lower())) for t in (turn.user_text, previous))
    return len(now & before) / len(now | before) if before else 0.0


def _both_ends(text: str) -> str:
    return text if len(text) <= 2 * _ANSWER_END else text[:_ANSWER_END] + text[-_ANSWER_END:]


def _earlier_text(history: Sequence[Message]) -> str:
    if not history or (len(history) == 1 and history[0].role == "system"):
        return ""
    texts = [m.text for m in history[-_EARLIER_MESSAGES:] if m.text and m.role in ("user", "assistant")]
    return "\n".join(texts)[-_EARLIER_CHARACTERS:].replace("\0", "\ufffd")

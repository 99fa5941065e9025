"""Gives each trace its outcome: the first check that it fails, or `eligible`."""

from collections.abc import Sequence
from contextlib import suppress

from otel_eval_forwarder.settings import PREFIX
from otel_eval_forwarder.traces.agents import (
    UNKNOWN,
    agent_key,
    excluding_list,
    has_excluded_attribute,
    label,
    service_name,
)
from otel_eval_forwarder.traces.conversation import WITHHELD, Message, Turn
from otel_eval_forwarder.traces.dialects import conventions, events, google_adk, pydantic_ai, wrapped
from otel_eval_forwarder.traces.frameworks import content_switch
from otel_eval_forwarder.traces.outcomes import Outcome
from otel_eval_forwarder.traces.summary import EARLIER_MESSAGES, MOST_TOOLS, Rules, Summary, earlier_text
from otel_eval_forwarder.traces.trace import (
    AGENT,
    CONVERSATION_ID,
    MODEL_CALLS,
    TOOL,
    TOOL_STATUS,
    Span,
    Trace,
)
from otel_eval_forwarder.traces.turns import Found, find_turn
from otel_eval_forwarder.traces.values import MAX_CONTENT, SURELY_SMALL, UnreadableError, parsed, text_of

_CONTENT = (
    conventions.INPUT,
    conventions.OUTPUT,
    conventions.INSTRUCTIONS,
    conventions.DEFINITIONS,
    conventions.ARGUMENTS,
    conventions.RESULT,
    pydantic_ai.MESSAGES,
    google_adk.REQUEST,
    google_adk.RESPONSE,
)

_OVERFLOWED = f"The trace passed {PREFIX}MAX_TRACE_SPANS or {PREFIX}MAX_TRACE_BYTES. Raise that limit."
_NO_TEXT = "The user's message has pictures, audio or files, but no text to sample by."
_NO_USER = "The messages hold none of the user's. Keep a tool loop in one trace, under a span of your own."
_FAILED = "The agent failed before it answered. Look at the error on its span."
_FAILED_UNRECORDED = "The agent failed and recorded no message. If its other traces have none either: "
_NO_ARRAY = f"Foundry reads only JSON arrays of messages. Write one, or set {PREFIX}DELIVER=chosen."

_Verdict = tuple[Outcome, str]
_ELIGIBLE = Outcome.ELIGIBLE, ""


def read(trace: Trace, rules: Rules) -> Summary:
    if not trace.agents:
        return _agentless(trace, rules)
    first = trace.agents[0]
    agent = agent_key(first, rules)
    verdict = _screen(trace, agent, rules)
    found = Found(None, []) if verdict else find_turn(trace)
    outcome, hint = verdict or _judge(trace, found, rules)
    turn = found.turn
    steps, tool_error = 0, False
    for span in found.work:
        if span.operation == TOOL:
            steps += 1
            tool_error = tool_error or span.failed or text_of(span.attributes, TOOL_STATUS) == "error"
        elif span.operation in MODEL_CALLS:
            steps += 1
    if turn and not steps:
        steps = len(turn.tools) + sum(message.role == "assistant" for message in turn.response)
    conversation_id = text_of(first.attributes, CONVERSATION_ID)
    return Summary(
        turn_id=trace.id,
        trace_id=trace.id,
        agent=agent,
        outcome=outcome,
        hint=hint,
        user_text=turn.request.text[:MAX_CONTENT].replace("\0", "\ufffd") if turn else "",
        earlier_text=_earlier_text(turn.history) if turn else "",
        answer=turn.answer[:4000].replace("\0", "\ufffd") if turn else "",
        tools=tuple(map(label, turn.tools[:MOST_TOOLS])) if turn else (),
        tool_error=tool_error,
        steps=steps,
        started_at=first.view.start / 1e9,
        ended_at=max([span.view.end for span in trace.agents]) / 1e9,
        conversation_id=conversation_id and label(conversation_id),
        agent_span_id=first.id,
    )


def _agentless(trace: Trace, rules: Rules) -> Summary:
    spans = list(trace.spans.values())
    outcome, hint = _screen_trace(trace, rules) or _general(Outcome.NO_AGENT_SPAN)
    return Summary(
        turn_id=trace.id,
        trace_id=trace.id,
        agent=label(service_name(spans[0])) if spans else UNKNOWN,
        outcome=outcome,
        hint=hint,
        started_at=min((span.view.start for span in spans), default=0) / 1e9,
        ended_at=max((span.view.end for span in spans), default=0) / 1e9,
    )


def _general(outcome: Outcome) -> _Verdict:
    return outcome, outcome.hint


def _filtered(setting: str) -> _Verdict:
    return Outcome.FILTERED, f"{PREFIX}{setting} excludes it."


def _screen(trace: Trace, agent: str, rules: Rules) -> _Verdict | None:
    """The checks that need no message parsed."""
    if setting := excluding_list(agent, rules.allow_agents, rules.deny_agents):
        return _filtered(setting)
    if verdict := _screen_trace(trace, rules):
        return verdict
    if trace.size > SURELY_SMALL and any(map(_has_oversized_content, trace.spans.values())):
        return _general(Outcome.TOO_LARGE)
    return None


def _screen_trace(trace: Trace, rules: Rules) -> _Verdict | None:
    if rules.exclude_attributes and has_excluded_attribute(trace, rules):
        return _filtered("EXCLUDE_ATTRIBUTES")
    return (Outcome.TOO_LARGE, _OVERFLOWED) if trace.bundle.overflowed else None


def _has_oversized_content(span: Span) -> bool:
    return any(
        len(text_of(attributes, key)) > MAX_CONTENT
        for attributes in events.attribute_sets(span)
        for key in _CONTENT
        if key in attributes
    )


def _judge(trace: Trace, found: Found, rules: Rules) -> _Verdict:
    turn, first = found.turn, trace.agents[0]
    if found.error:
        return _general(found.error.outcome)
    if turn is None or not turn.request.text:
        return Outcome.NO_CONTENT, _why_no_text(turn, first)
    if _has_cut_definitions(first):
        return _general(Outcome.TRUNCATED)
    if turn.tools and any(call.malformed for call in turn.calls):
        return _general(Outcome.MALFORMED_TOOL_CALL)
    if turn.reply is None:
        return _why_no_reply(trace, turn)
    if len(turn.request.text) > MAX_CONTENT or len(turn.reply.text) > MAX_CONTENT:
        return _general(Outcome.TOO_LARGE)
    return _ELIGIBLE if rules.delivering or found.in_place else _judge_as_sent(trace, turn)


def _judge_as_sent(trace: Trace, turn: Turn) -> _Verdict:
    """Without delivery, Foundry sees only the agent spans' own arrays of messages."""
    texts = set()
    for span in trace.spans.values():
        if span.operation == AGENT:
            with suppress(UnreadableError):
                texts |= {(m.role, m.text) for m in conventions.inputs(span) + conventions.outputs(span)}
    if {("user", turn.user_text), ("assistant", turn.answer)} <= texts:
        return _ELIGIBLE
    if any(wrapped.inputs(span) or wrapped.outputs(span) for span in trace.agents):
        return Outcome.BROKEN_SESSION, _NO_ARRAY
    return _general(Outcome.CONTENT_ELSEWHERE)


def _why_no_text(turn: Turn | None, agent: Span) -> str:
    if turn is not None:
        return content_switch(agent) if WITHHELD in turn.request.parts else _NO_TEXT
    if any(part is not WITHHELD for message in conventions.inputs(agent) for part in message.parts):
        return _NO_USER
    return (_FAILED_UNRECORDED if agent.failed else "") + content_switch(agent)


def _why_no_reply(trace: Trace, turn: Turn) -> _Verdict:
    if any(agent.failed for agent in trace.agents):
        return Outcome.NO_RESPONSE, _FAILED
    if turn.response and WITHHELD in turn.response[-1].parts:  # It did answer, so this is no failure of its.
        return Outcome.NO_CONTENT, content_switch(trace.agents[0])
    return _general(Outcome.NO_RESPONSE)


def _has_cut_definitions(agent: Span) -> bool:
    try:
        if text := text_of(agent.attributes, conventions.DEFINITIONS):
            parsed(text)
    except UnreadableError as error:
        return error.outcome is Outcome.TRUNCATED
    return False


def _earlier_text(history: Sequence[Message]) -> str:
    return earlier_text([m.text for m in history[-EARLIER_MESSAGES:] if m.text and m.role != "system"])

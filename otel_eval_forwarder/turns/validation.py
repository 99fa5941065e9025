"""Gives each turn its outcome: the first check that it fails, or `eligible`."""

import re
from collections.abc import Collection
from contextlib import suppress

from otel_eval_forwarder.model.outcomes import PAUSED, Outcome, crash_hint
from otel_eval_forwarder.settings import PREFIX
from otel_eval_forwarder.turns.agents import excluding_list, has_attribute
from otel_eval_forwarder.turns.dialects import Span
from otel_eval_forwarder.turns.dialects.conventions import DEFINITIONS, INPUT, MODEL, OUTPUT
from otel_eval_forwarder.turns.extraction import Extraction, TurnSpans, speakers
from otel_eval_forwarder.turns.messages import WITHHELD, Turn
from otel_eval_forwarder.turns.summary import Rules
from otel_eval_forwarder.turns.trace import Trace
from otel_eval_forwarder.turns.values import UnreadableError, is_placeholder, parsed

Fault = tuple[Outcome, str]
"""With its hint."""

_ANY_COPY = f"{PREFIX}DELIVER=chosen, or {PREFIX}JUDGE=inline or local"
_NO_TEXT = "The user's message has pictures, audio or files, but no text to sample by."
_NO_USER = "The run has no user message, and a judge needs one. Record its task under the role user."
_MID_LOOP = "The messages hold none of the user's. Keep a tool loop in one trace, under a span of your own."
_FAILED_UNRECORDED = "The agent failed with {} and recorded no message. If its other traces have none: "
_NO_ARRAY = f"Foundry reads only JSON arrays of messages. Write one, or set {_ANY_COPY}."
_ONLY_MODEL_CALLS = (
    f"It has model calls with no agent or workflow span above them. Set {PREFIX}MODEL_CALLS_AS_TURNS=true to "
    "sample those, unless they are a judge's own or a background job's."
)
_ONLY_LOGS = "Only its log records came. Export the spans too, and check that none are sampled out."
_STILL_RUNNING = " If an agent is still running, its turn is read when its span arrives."
_SOME_ERROR = "an error"
_ERROR_TYPE = re.compile(r"[\w.:$+-]{1,80}|<class '[\w.]{1,70}'>", re.ASCII)

SHARED_TRACE = (
    Outcome.CONTENT_ELSEWHERE,
    f"Its trace holds several turns, and a trace run selects by trace ID. Set {_ANY_COPY}.",
)
OVERFLOWED = (
    Outcome.TOO_LARGE,
    f"The trace passed {PREFIX}MAX_TRACE_SPANS or {PREFIX}MAX_TRACE_BYTES. Raise that limit.",
)
CALLER_MISSING = (
    Outcome.NO_AGENT_SPAN,
    "Only a sub-agent's span has arrived: its caller is still running, or that span was lost. The turn is "
    "read again when it arrives.",
)

# Writing a structured value as JSON makes it at most so many times longer.
_JSON_GROWTH = 8


def exclusion(spans: Collection[Span], agent: str | None, rules: Rules) -> Fault | None:
    setting = ""
    if agent and (rules.allow_agents or rules.deny_agents):
        setting = excluding_list(agent, rules.allow_agents, rules.deny_agents)
    if not setting and rules.exclude_attributes and has_attribute(spans, rules.exclude_attributes):
        setting = "EXCLUDE_ATTRIBUTES"
    return (Outcome.FILTERED, f"{PREFIX}{setting} excludes it.") if setting else None


def why_no_turn(trace: Trace, *, finished: bool) -> Fault:
    if trace.overflowed:
        return OVERFLOWED
    if trace.logs and not trace.spans:
        return Outcome.NO_AGENT_SPAN, _ONLY_LOGS
    if any(span.kind is MODEL for span in trace.spans.values()):
        return Outcome.NO_AGENT_SPAN, _ONLY_MODEL_CALLS + ("" if finished else _STILL_RUNNING)
    return _general(Outcome.NO_AGENT_SPAN)


def error_label(failure: Span) -> str:
    """Its error's type. One that reads like a message may quote the user, and hints hold no content."""
    kind = failure.error_type()
    return kind if _ERROR_TYPE.fullmatch(kind) else _SOME_ERROR


def fault(run: TurnSpans, found: Extraction, failure: Span | None) -> Fault | None:
    """Why no judge can score it."""
    turn = found.turn
    if found.error and (turn is None or turn.user_text):
        return _general(found.error.outcome)
    if turn is None or not turn.request.text:
        return Outcome.NO_CONTENT, _why_no_text(run, found, failure)
    if _has_cut_definitions(run.agents[0]):
        return _general(Outcome.TRUNCATED)
    if found.response and found.response.calls and any(call.malformed for call in found.response.calls):
        return _general(Outcome.MALFORMED_TOOL_CALL)
    return None if turn.reply else _why_no_reply(run, found, turn, failure)


def fault_as_sent(
    spans: Collection[Span], found: Extraction, rules: Rules, *, many_turns: bool
) -> Fault | None:
    """Why a trace run can't score a sound turn from the application's own spans."""
    if many_turns:
        return SHARED_TRACE
    for span in spans:
        if len(span.item) * _JSON_GROWTH > rules.max_content and _would_be_cut(span, rules.max_content):
            return _general(Outcome.TOO_LARGE)
    if found.in_place or found.turn is None:
        return None
    agents = [span for span in spans if span.has_messages and span.invokes_agent]
    texts = set()
    for span in agents:
        with suppress(UnreadableError):
            sides = span.inputs(), span.outputs()
            texts |= {(m.role, m.text) for messages, in_place in sides if in_place for m in messages}
    if {("user", found.turn.user_text), ("assistant", found.turn.answer)} <= texts:
        return None
    if any(_is_no_array(span.text(key)) for span in agents for key in (INPUT, OUTPUT)):
        return Outcome.BROKEN_SESSION, _NO_ARRAY
    return _general(Outcome.CONTENT_ELSEWHERE)


def _general(outcome: Outcome) -> Fault:
    return outcome, outcome.hint


def _would_be_cut(span: Span, limit: int) -> bool:
    return span.invokes_agent and any(len(span.text(key)) > limit for key in (INPUT, OUTPUT, DEFINITIONS))


def _is_no_array(text: str) -> bool:
    return bool(text) and not text.startswith("[") and not is_placeholder(text)


def _why_no_text(run: TurnSpans, found: Extraction, failure: Span | None) -> str:
    if found.turn is not None:
        return _content_hint(run, found) if WITHHELD in found.turn.request.parts else _NO_TEXT
    if any(message.role == "tool" for message in found.inputs):
        return _MID_LOOP
    if any(message.text for message in found.inputs) or (found.response and found.response.reply):
        return _NO_USER
    return (_FAILED_UNRECORDED.format(error_label(failure)) if failure else "") + _content_hint(run, found)


def _why_no_reply(run: TurnSpans, found: Extraction, turn: Turn, failure: Span | None) -> Fault:
    if found.response and found.response.paused:
        return Outcome.NO_RESPONSE, PAUSED
    if failure:
        return Outcome.NO_RESPONSE, crash_hint(error_label(failure))
    if turn.response and WITHHELD in turn.response[-1].parts:  # It did answer, so this is no failure of its.
        return Outcome.NO_CONTENT, _content_hint(run, found)
    return _general(Outcome.NO_RESPONSE)


def _content_hint(run: TurnSpans, found: Extraction) -> str:
    """The agent span may be the application's own, above the library that has the switch."""
    hints = (span.content_hint() for span in [run.agents[0], *speakers(found.work)[:2]])
    return next((hint for hint in hints if hint != Outcome.NO_CONTENT.hint), Outcome.NO_CONTENT.hint)


def _has_cut_definitions(agent: Span) -> bool:
    try:
        if (text := agent.text(DEFINITIONS)) and not text.endswith("}]"):
            parsed(text)
    except UnreadableError as error:
        return error.outcome is Outcome.TRUNCATED
    return False

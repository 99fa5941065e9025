"""How a turn ended: on an answer, on a tool that stands for one, in a pause or in a crash."""

import re
from collections.abc import Sequence

import msgspec

from otel_eval_forwarder.turns.dialects import Span
from otel_eval_forwarder.turns.dialects.conventions import MODEL, TOOL
from otel_eval_forwarder.turns.messages import (
    APPROVAL_REQUEST,
    Message,
    Text,
    ToolCall,
    ToolResult,
    calls_in,
    results_in,
)
from otel_eval_forwarder.turns.trace import by_end
from otel_eval_forwarder.turns.values import as_text

_PAUSES = frozenset(
    {"interrupt", "suspended", "pause_turn", "requires_action", "input_required", "compaction"}
)
_ERROR = re.compile(r"\W*error\b", re.IGNORECASE)  # How a model is told to try a call again.


class Response(msgspec.Struct, gc=False):
    """All that the agent did about a request."""

    messages: list[Message]
    reply: Message | None = None
    declared: bool = False
    """Whether the reply is the last thing that an agent span or a model said."""
    in_place: bool = False
    """Whether the reply stands where a trace run reads it."""
    calls: Sequence[ToolCall] = ()
    tools: tuple[str, ...] = ()
    paused: bool = False
    """Whether the agent stopped to wait for an approval or an outside tool."""
    on_tool: bool = False
    """Whether the agent stopped at a tool's call or result, so that another agent span may carry on."""


def conclude(response: Response, agent: Span, work: list[Span], unrecorded: Sequence[str]) -> None:
    """Settles the reply and the tools' names. `agent` is the turn's last agent span, with its `work`."""
    calls = calls_in(response.messages)
    if any(call.final for call in calls):
        _take_final(response, calls, failed=agent.failed)
        calls = calls_in(response.messages)
    response.calls = calls
    response.tools = (*[call.name for call in calls], *unrecorded)
    stops_at_tool = calls and _stops_at_tool(response)
    is_doubtful = stops_at_tool or not (response.declared and response.in_place)
    last = response.messages[-1] if response.messages else None
    waits = last and (_stopped_to_wait(last, agent, work) or last.parts[-1] is APPROVAL_REQUEST)
    if waits or agent.paused() or (is_doubtful and any(span.paused() for span in work)):
        response.reply, response.paused, response.on_tool = None, True, True
    elif stops_at_tool:
        _end_on_tool(response, agent, work, calls[-1])


def _stopped_to_wait(last: Message, agent: Span, work: list[Span]) -> bool:
    """Whether the last message, the agent span or its last model call gives a pause as the finish reason."""
    if last.finish_reason.lower() in _PAUSES or agent.finish_reason().lower() in _PAUSES:
        return True
    for span in reversed(work):
        if span.kind is MODEL:
            return span.finish_reason().lower() in _PAUSES
    return False


def _take_final(response: Response, calls: list[ToolCall], *, failed: bool) -> None:
    """A call that only carries the answer is that answer, and no use of a tool."""
    ids = {call.id for call in calls if call.final} - {call.id for call in calls if not call.final}
    kept = []
    for message in response.messages:
        parts = [
            part
            for part in message.parts
            if not ((type(part) is ToolCall and part.final) or (type(part) is ToolResult and part.id in ids))
        ]
        if parts:
            kept.append(Message.of(message.role, parts, message.finish_reason))
    said = response.reply is not None and response.declared and not calls_in([response.reply])
    final = next(call for call in reversed(calls) if call.final)
    if not said and not failed and (reply := _saying(_payload(final))):
        response.reply, response.declared, response.in_place = reply, True, False
        kept.append(reply)
    response.messages = kept


def _stops_at_tool(response: Response) -> bool:
    reply, last = response.reply, response.messages[-1]
    if reply and response.declared and (reply.finish_reason == "stop" or not calls_in([reply])):
        return False
    return last.role == "tool" or type(last.parts[-1]) is ToolCall


def _end_on_tool(response: Response, agent: Span, work: list[Span], call: ToolCall) -> None:
    """Words before a call are no answer unless the tool ran, and the turn was meant to end there."""
    words, response.reply = response.reply, None
    step = max((span for span in work if span.kind in (MODEL, TOOL)), key=by_end, default=None)
    if agent.failed or (step and step.failed):
        return
    response.on_tool = True
    result = response.messages[-1].parts[-1]
    if _has_waiting_call(response.messages, work):
        response.paused = True
    elif not (
        (type(result) is ToolResult and result.failed)
        or _was_asked_again(step, work)
        or agent.cut_off()
        or _went_on_before(response.messages, work)
    ):
        given = _last_result(response.messages)
        said = _saying(as_text(given)) or words or _saying(_payload(call))
        # The agent's words and the tool's result may each be a mere acknowledgement of the other.
        response.reply = max(filter(None, (said, words)), key=lambda reply: len(reply.text), default=None)


def last_step(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The messages before the last calls, and those from these calls on."""
    start = len(messages)
    while start and messages[start - 1].role == "tool":
        start -= 1
    while start and messages[start - 1].role != "tool":
        start -= 1
    return messages[:start], messages[start:]


def _has_waiting_call(messages: list[Message], work: list[Span]) -> bool:
    """Whether one of the last calls has no result, and no tool's span."""
    last = last_step(messages)[1]
    asked_at = max((span.view.start for span in work if span.kind is MODEL), default=0)
    ran = sum(span.kind is TOOL and span.view.start >= asked_at for span in work)
    return len(calls_in(last)) > max(len(results_in(last)), ran)


def _was_asked_again(step: Span | None, work: list[Span]) -> bool:
    """Whether a model was called after the last tool, so that the answer was to be the model's."""
    if step is None or step.kind is TOOL:
        return False
    return any(span.kind in (MODEL, TOOL) and span.view.end <= step.view.start for span in work)


def _went_on_before(messages: list[Message], work: list[Span]) -> bool:
    """Whether the last tools had all worked earlier in the turn. A tool that gives the answer would have
    ended the turn then, so a limit on steps did."""
    earlier, last = last_step(messages)
    failed = {r.id for r in results_in(earlier) if r.failed or _ERROR.match(as_text(r.response))}
    worked = {call.name for call in calls_in(earlier) if call.id not in failed}
    worked -= {span.tool_name() for span in work if span.kind is TOOL and span.failed}
    return bool(worked) and all(call.name in worked for call in calls_in(last))


def _last_result(messages: list[Message]) -> object:
    for message in reversed(messages):
        if message.role != "tool":
            break
        for part in reversed(message.parts):
            if type(part) is ToolResult:
                return part.response
    return None


def _payload(call: ToolCall) -> str:
    match call.arguments:
        case dict(fields) if len(fields) == 1 and isinstance(text := next(iter(fields.values())), str):
            return text
    return as_text(call.arguments)


def _saying(text: str) -> Message | None:
    return Message.of("assistant", [Text(text)]) if text.strip() else None

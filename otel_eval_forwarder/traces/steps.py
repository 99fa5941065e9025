"""What an agent did, pieced together from its model calls and tool spans."""

from collections import deque
from contextlib import suppress
from typing import Any

from otel_eval_forwarder.traces import dialects
from otel_eval_forwarder.traces.conversation import (
    Message,
    Text,
    ToolCall,
    ToolResult,
    calls_in,
    request_index,
)
from otel_eval_forwarder.traces.dialects import conventions, google_adk
from otel_eval_forwarder.traces.outcomes import Outcome
from otel_eval_forwarder.traces.trace import AGENT, MODEL_CALLS, TOOL, TOOL_NAME, Span
from otel_eval_forwarder.traces.values import UnreadableError, is_placeholder, parsed, plain, shallow, text_of

_ARGUMENTS = (conventions.ARGUMENTS, google_adk.ARGUMENTS)
_RESULTS = (conventions.RESULT, google_adk.RESULT)
RECORDED = _ARGUMENTS + _RESULTS


def speakers(work: list[Span]) -> list[Span]:
    """The spans whose messages may be the turn's: model calls, and agents that it was passed to."""
    return [span for span in work if span.operation == AGENT or _is_model_call(span)]


def may_hold_calls(messages: str) -> bool:
    """Every spelling of a call has one of these words."""
    return "tool" in messages or "Tool" in messages or "function" in messages


def _is_model_call(span: Span) -> bool:
    return span.operation in MODEL_CALLS or (not span.operation and google_adk.REQUEST in span.attributes)


class Steps:
    """One for a whole turn, since a call's result may show only in the next agent's inputs."""

    def __init__(self) -> None:
        self.unrecorded: list[str] = []
        """The names of tools that ran, and of which nothing else is known."""
        self._unrun: dict[str, deque[ToolCall]] = {}
        """By name: calls that a model asked for, and that no tool span has been matched to."""
        self._unanswered: set[str] = set()
        self._read: set[bytes] = set()

    def gather(self, work: list[Span], reply: Message | None) -> list[Message]:
        """If the agent span has the reply, only tool calls are looked for, and a span that can't be read
        is passed over. If not, these spans are the only source, and must be readable."""
        messages: list[Message] = []
        for span in work:
            if span.operation == TOOL:
                messages += self._tool(span)
            elif span.parent_id in self._read:  # Two instrumentations recorded the same model call.
                self._read.add(span.id)
            elif _is_model_call(span):
                if self._unanswered:
                    messages += self._results(span)
                try:
                    messages += self._said(span, calls_only=reply is not None)
                except UnreadableError as error:
                    if reply is None or _cut_alike(reply, error):
                        raise
        return messages

    def _said(self, span: Span, *, calls_only: bool) -> list[Message]:
        text = text_of(span.attributes, conventions.OUTPUT) if calls_only else ""
        if text and not may_hold_calls(text):
            return []
        outputs = dialects.outputs(span)[0]
        calls = calls_in(outputs)
        if calls or any(message.text for message in outputs):
            self._read.add(span.id)
        for call in calls:
            self._unrun.setdefault(call.name, deque()).append(call)
            self._unanswered.add(call.id)
        return outputs if calls or not calls_only else []

    def _tool(self, span: Span) -> list[Message]:
        name = text_of(span.attributes, TOOL_NAME).strip()
        if not name or name == google_adk.MERGED_TOOLS:
            return []
        call_id, result = text_of(span.attributes, "gen_ai.tool.call.id"), _recorded(span, _RESULTS)
        messages = []
        if self._unrun.get(name):
            asked = self._unrun[name].popleft().id
            call_id = call_id if call_id in self._unanswered else asked
        elif (arguments := _recorded(span, _ARGUMENTS)) is None and result is None:
            self.unrecorded.append(name)
        else:
            with suppress(UnreadableError):  # The tool ran, so its call was sound however it is written.
                arguments = shallow(parsed(arguments))
            messages.append(Message.of("assistant", [ToolCall(call_id, name, arguments)]))
            self._unanswered.add(call_id)
        if result is not None:
            self._unanswered.discard(call_id)
            messages.append(Message.of("tool", [ToolResult(call_id, result)]))
        return messages

    def _results(self, span: Span) -> list[Message]:
        """Results that no tool span recorded, as the next model call was given them."""
        try:
            inputs = dialects.inputs(span)[0]
        except UnreadableError:
            return []
        # The last of each ID, since IDs may be reused.
        results = {
            part.id: part
            for message in inputs[request_index(inputs) + 1 :]
            for part in message.parts
            if type(part) is ToolResult and part.id in self._unanswered
        }
        self._unanswered.difference_update(results)
        return [Message.of("tool", [result]) for result in results.values()]


def _cut_alike(reply: Message, error: UnreadableError) -> bool:
    """A cut shows only in JSON. Plain text of the very same length was cut by the same limit."""
    return error.outcome is Outcome.TRUNCATED and any(
        type(part) is Text and len(part.content) == error.length for part in reply.parts
    )


def _recorded(span: Span, keys: tuple[str, str]) -> Any:
    for key in keys:
        if key in span.attributes:
            value = plain(span.attributes[key])
            # With content off, ADK writes an empty object.
            withheld = isinstance(value, str) and (is_placeholder(value) or (key, value) == (keys[1], "{}"))
            return None if withheld else value
    return None

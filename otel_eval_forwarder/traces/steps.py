"""What an agent did, pieced together from its model calls and tool spans."""

from collections import deque
from itertools import islice, takewhile

import msgspec
from msgspec.structs import replace

from otel_eval_forwarder.traces.conversation import Message, Text, ToolCall, ToolResult, calls_in, results_in
from otel_eval_forwarder.traces.dialects import Span
from otel_eval_forwarder.traces.kinds import AGENT, MODEL, TOOL
from otel_eval_forwarder.traces.outcomes import Outcome
from otel_eval_forwarder.traces.requests import request_index
from otel_eval_forwarder.traces.values import UnreadableError

_MOST_PARALLEL = 64  # Calls that are searched for a match, which keeps a huge run linear.


def speakers(work: list[Span]) -> list[Span]:
    """The spans whose messages may be the turn's: model calls, and agents that it was passed to."""
    return [span for span in work if span.kind is MODEL or span.kind is AGENT]


class Steps(msgspec.Struct, gc=False):
    """One for a whole turn, since a call's result may show only in the next agent's inputs."""

    unrecorded: list[str] = []
    """The names of tools that ran, and of which nothing else is known."""
    _unrun: dict[str, deque[ToolCall]] = {}
    """By name: calls that a model asked for, and that no tool span has been matched to."""
    _unanswered: dict[str, None] = {}
    """The IDs of calls without a result, in order."""
    _answered: set[str] = set()
    _read: set[bytes] = set()

    def gather(self, work: list[Span], told: list[Message], reply: Message | None) -> list[Message]:
        """If the agent span has the reply, only tool calls are looked for, and a span that can't be read
        is passed over. If not, these spans are the only source, and must be readable."""
        if told:  # A run that was paused starts with the calls that waited.
            self._expect([call for call in calls_in(told[-1:]) if call.id not in self._unanswered])
        messages: list[Message] = []
        for span in work:
            if span.kind is TOOL:
                messages += self._tool(span)
            elif span.parent_id in self._read:  # Two instrumentations recorded the same model call.
                self._read.add(span.id)
            elif span.kind is MODEL:
                if self._unanswered:
                    messages += self._results(span)
                try:
                    if reply is None or span.may_call_tools():
                        messages += self._said(span, calls_only=reply is not None)
                except UnreadableError as error:
                    if reply is None or _cut_alike(reply, error):
                        raise
        return messages

    def _said(self, span: Span, *, calls_only: bool) -> list[Message]:
        outputs = span.outputs()[0]
        calls = calls_in(outputs)
        if calls or any(message.text for message in outputs):
            self._read.add(span.id)
        self._expect(calls)
        return outputs if calls or not calls_only else []

    def _expect(self, calls: list[ToolCall]) -> None:
        for call in calls:
            self._unrun.setdefault(call.name, deque()).append(call)
            self._unanswered[call.id] = None

    def _tool(self, span: Span) -> list[Message]:
        if not (name := span.tool_name()):
            return []
        ran = span.tool_run()
        call_id, messages = ran.id, []
        if waiting := self._unrun.get(name):
            asked = _take(waiting, ran.arguments).id
            call_id = call_id if call_id in self._unanswered else asked
        elif ran.arguments is None and ran.result is None:
            self.unrecorded.append(name)
        else:
            messages.append(Message.of("assistant", [ToolCall(call_id, name, ran.arguments)]))
            self._unanswered[call_id] = None
        if ran.result is not None:
            self._unanswered.pop(call_id, None)
            self._answered.add(call_id)
            messages.append(Message.of("tool", [ToolResult(call_id, ran.result)]))
        return messages

    def _results(self, span: Span) -> list[Message]:
        """Results that no tool span recorded, as the next model call was given them."""
        try:
            inputs = span.inputs()[0]
        except UnreadableError:
            return []
        steps = inputs[request_index(inputs) + 1 :]
        if "" in self._unanswered:  # Without IDs, as Gemini's, the last calls' results are the last messages.
            del self._unanswered[""]
            last = list(takewhile(lambda message: message.role == "tool", reversed(steps)))
            return [Message.of("tool", [replace(result, id="")]) for result in results_in(reversed(last))]
        results = {result.id: result for result in results_in(steps)}  # The last of each, as IDs are reused.
        matched = {call_id: result for call_id, result in results.items() if call_id in self._unanswered}
        new = [result for call_id, result in results.items() if call_id not in self._answered]
        if not matched and len(new) == len(self._unanswered):  # Some libraries give a call another ID.
            matched = dict(zip(self._unanswered, new, strict=True))
        self._answered.update(results)
        for call_id in matched:
            del self._unanswered[call_id]
        return [Message.of("tool", [replace(result, id=call_id)]) for call_id, result in matched.items()]


def _take(waiting: deque[ToolCall], arguments: object) -> ToolCall:
    """The call that a tool's span ran. Parallel calls of one tool start in any order."""
    for place, call in enumerate(islice(waiting, _MOST_PARALLEL)):
        if call.arguments == arguments or (
            isinstance(call.arguments, dict) and list(call.arguments.values()) == [arguments]
        ):
            del waiting[place]
            return call
    return waiting.popleft()


def _cut_alike(reply: Message, error: UnreadableError) -> bool:
    """A cut shows only in JSON. Plain text of the very same length was cut by the same limit."""
    return error.outcome is Outcome.TRUNCATED and any(
        type(part) is Text and len(part.content) == error.length for part in reply.parts
    )

"""What an agent did, pieced together from its model calls and tool spans."""

from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

from otel_eval_forwarder.traces import dialects
from otel_eval_forwarder.traces.conversation import Message, ToolCall, ToolResult, calls_in, request_index
from otel_eval_forwarder.traces.dialects import conventions, google_adk
from otel_eval_forwarder.traces.outcomes import Outcome
from otel_eval_forwarder.traces.trace import MODEL_CALLS, TOOL, Span
from otel_eval_forwarder.traces.values import UnreadableError, is_placeholder, parsed, plain, shallow, text_of

_ARGUMENTS = (conventions.ARGUMENTS, google_adk.ARGUMENTS)
_RESULTS = (conventions.RESULT, google_adk.RESULT)
_MERGED_TOOLS = "(merged tools)"  # ADK adds a span of this name beside those of parallel calls.


def is_model_call(span: Span) -> bool:
    return span.operation in MODEL_CALLS or (not span.operation and google_adk.REQUEST in span.attributes)


def tool_name(span: Span) -> str:
    name = text_of(span.attributes, "gen_ai.tool.name")
    return "" if name == _MERGED_TOOLS else name


def gather(work: list[Span], reply: Message | None) -> tuple[list[Message], list[str]]:
    """The messages of these spans, and the names of the tools called.

    If the agent span has the reply, only tool calls are looked for, and a span that can't be read is
    passed over. If not, these spans are the only source, and must be readable.
    """
    steps = _Steps()
    for span in work:
        if span.operation == TOOL:
            steps.add_tool(span)
        elif is_model_call(span):
            try:
                steps.add_model_call(span, calls_only=reply is not None)
            except UnreadableError as error:
                if reply is None or _cut_alike(reply, error):
                    raise
    return steps.messages, steps.tools


def _cut_alike(reply: Message, error: UnreadableError) -> bool:
    """A cut shows only in JSON. Plain text of the very same length was cut by the same limit."""
    return error.outcome is Outcome.TRUNCATED and any(
        len(getattr(part, "content", "")) == error.length for part in reply.parts
    )


class _Steps:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.tools: list[str] = []
        self._unrun: defaultdict[str, deque[ToolCall]] = defaultdict(deque)
        """By name: calls that a model asked for, and that no tool span has been matched to."""
        self._unanswered: set[str] = set()
        self._read: set[bytes] = set()

    def add_model_call(self, span: Span, *, calls_only: bool) -> None:
        if span.parent_id in self._read:  # Two instrumentations recorded the same call.
            self._read.add(span.id)
            return
        if self._unanswered:
            with suppress(UnreadableError):
                self._add_results(dialects.inputs(span)[0])
        if calls_only and (text := text_of(span.attributes, conventions.OUTPUT)):
            if "call" not in text and "Call" not in text and "tool_use" not in text:
                return
        outputs = dialects.outputs(span)[0]
        calls = calls_in(outputs)
        if calls or any(message.text for message in outputs):
            self._read.add(span.id)
        if calls or not calls_only:
            self.messages += outputs
        for call in calls:
            self.tools.append(call.name)
            self._unrun[call.name].append(call)
            self._unanswered.add(call.id)

    def add_tool(self, span: Span) -> None:
        if not (name := tool_name(span)):
            return
        call_id, result = text_of(span.attributes, "gen_ai.tool.call.id"), _recorded(span, _RESULTS)
        if name in self._unrun and self._unrun[name]:
            asked = self._unrun[name].popleft().id
            call_id = call_id if call_id in self._unanswered else asked
        else:
            self.tools.append(name)
            arguments = _recorded(span, _ARGUMENTS)
            if arguments is None and result is None:
                return
            with suppress(UnreadableError):  # The tool ran, so its call was sound however it is written.
                arguments = shallow(parsed(arguments))
            self.messages.append(Message.of("assistant", [ToolCall(call_id, name, arguments)]))
            self._unanswered.add(call_id)
        if result is not None:
            self._add_result(ToolResult(call_id, result))

    def _add_results(self, inputs: list[Message]) -> None:
        for message in inputs[request_index(inputs) + 1 :]:
            for part in message.parts:
                if type(part) is ToolResult and part.id in self._unanswered:
                    self._add_result(part)

    def _add_result(self, result: ToolResult) -> None:
        self._unanswered.discard(result.id)
        self.messages.append(Message.of("tool", [result]))


def _recorded(span: Span, keys: tuple[str, str]) -> Any:
    for key in keys:
        if key in span.attributes:
            value = plain(span.attributes[key])
            withheld = isinstance(value, str) and (is_placeholder(value) or (key, value) == (keys[1], "{}"))
            return None if withheld else value
    return None

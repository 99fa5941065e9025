"""Vercel's AI SDK before version 7, which has attributes of its own."""

from typing import Any

from otel_eval_forwarder.traces.conversation import Message
from otel_eval_forwarder.traces.dialects.messages import messages_from
from otel_eval_forwarder.traces.dialects.payloads import request_in
from otel_eval_forwarder.traces.dialects.span import Span, ToolRun
from otel_eval_forwarder.traces.kinds import AGENT, MODEL, TOOL, GenAiKind
from otel_eval_forwarder.traces.values import decoded, leniently

_OPERATION, _METADATA = "ai.operationId", "ai.telemetry.metadata."
_RUNS = ("ai.generateText", "ai.streamText", "ai.generateObject", "ai.streamObject")
_KINDS = {
    **dict.fromkeys(_RUNS, AGENT),
    **{f"{run}.{call}": MODEL for run in _RUNS for call in ("doGenerate", "doStream")},
    "ai.toolCall": TOOL,
}


class VercelAiSpan(Span):
    MARKS = (_OPERATION,)
    CONTENT = (
        *(
            "ai.prompt",
            "ai.response.text",
            "ai.response.object",
            "ai.response.toolCalls",
            "ai.response.reasoning",
        ),
        *("ai.result.", "ai.toolCall.args", "ai.toolCall.result", "ai.value"),
    )
    LIBRARY = "gen_ai"
    SESSIONS = (
        *(_METADATA + key for key in ("sessionId", "session_id", "threadId", "conversationId")),
        *Span.SESSIONS,
    )
    USERS = (_METADATA + "userId", _METADATA + "user_id", *Span.USERS)

    def classify(self) -> GenAiKind:
        return _KINDS.get(self.text(_OPERATION)) or super().classify()

    def agent_name(self) -> str:
        return super().agent_name() or self.text("ai.telemetry.functionId")

    def own_inputs(self) -> list[Message]:
        return request_in(decoded(self.text("ai.prompt.messages", "ai.prompt")))

    def own_outputs(self) -> list[Message]:
        calls = decoded(self.text("ai.response.toolCalls", "ai.result.toolCalls"))
        if calls and self.kind is AGENT:  # They are those of the last step alone.
            return []
        text = self.text("ai.response.text", "ai.response.object", "ai.result.text", "ai.result.object")
        return messages_from({"role": "assistant", "content": text or None, "tool_calls": calls})

    def own_tools(self) -> Any:
        return decoded(self.content("ai.prompt.tools"))

    def tool_name(self) -> str:
        return self.text("ai.toolCall.name") or super().tool_name()

    def tool_run(self) -> ToolRun:
        arguments, result = (leniently(self.content(f"ai.toolCall.{key}")) for key in ("args", "result"))
        return ToolRun(self.text("ai.toolCall.id"), arguments, result)

    def finish_reason(self) -> str:
        return self.text("ai.response.finishReason")

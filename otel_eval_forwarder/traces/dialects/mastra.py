"""Mastra. An agent's span has its request and answer, and a model call shows earlier tools only by name."""

import re
from typing import Any, ClassVar

from otel_eval_forwarder.traces.conversation import Message, ToolResult
from otel_eval_forwarder.traces.dialects.function_span import FunctionSpan
from otel_eval_forwarder.traces.dialects.span import Span, ToolRun
from otel_eval_forwarder.traces.kinds import AGENT, WORKFLOW

_TOOL_MENTION = re.compile(r"(\[tool(-result)?: [^\]\n]*\]\s*)+")


class MastraSpan(FunctionSpan):
    TYPE, GIVEN, RETURNED = "mastra.span.type", "mastra.agent_run.input", "mastra.agent_run.output"
    KINDS: ClassVar = {"agent_run": AGENT, "workflow_run": WORKFLOW}
    MARKS = (TYPE,)
    CONTENT = tuple(
        f"mastra.{kind}"
        for kind in (
            "agent_",
            "workflow_",
            "model_",
            "processor_",
            "memory_",
            "generic",
            "tool_",
            "mcp_",
            "metadata.body",
        )
    )
    LIBRARY = "@mastra"
    SESSIONS = (*Span.SESSIONS, "mastra.metadata.threadId")
    USERS = (*Span.USERS, "mastra.metadata.userId", "mastra.metadata.resourceId")

    def function_name(self) -> str:
        return self.view.name.partition(" ")[2]

    def given(self) -> Any:
        return self.payload(f"mastra.{self.text(self.TYPE)}.input")

    def returned(self) -> Any:
        return self.payload(f"mastra.{self.text(self.TYPE)}.output")

    def inputs(self) -> tuple[list[Message], bool]:
        messages, in_place = super().inputs()
        return [message for message in messages if not _mentions_tool(message)], in_place

    def tool_run(self) -> ToolRun:
        return Span.tool_run(self)


def _mentions_tool(message: Message) -> bool:
    match message.parts:
        case [ToolResult(response=str(text))]:
            return _TOOL_MENTION.fullmatch(text) is not None
    return message.role == "assistant" and _TOOL_MENTION.fullmatch(message.text) is not None

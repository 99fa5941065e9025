"""The dialects of agent frameworks that trace themselves."""

import re
from typing import Any, ClassVar

from otel_eval_forwarder.turns.dialects import span_events
from otel_eval_forwarder.turns.dialects.chat_formats import messages_from, messages_in, said
from otel_eval_forwarder.turns.dialects.conventions import AGENT, INPUT, MODEL, TOOL, WORKFLOW, GenAiKind
from otel_eval_forwarder.turns.dialects.function_span import FunctionSpan
from otel_eval_forwarder.turns.dialects.openinference import OpenInferenceSpan
from otel_eval_forwarder.turns.dialects.payloads import request_in, response_in
from otel_eval_forwarder.turns.dialects.span import Span, ToolExecution
from otel_eval_forwarder.turns.messages import WITHHELD, Message, ToolResult
from otel_eval_forwarder.turns.user_request import request_index
from otel_eval_forwarder.turns.values import (
    UnreadableError,
    as_text,
    decoded,
    leniently,
    parsed,
    plain,
    shallow,
)

_MESSAGES, _RESULT = "pydantic_ai.all_messages", "final_result"
_FIRST_FORMAT = "all_messages_events"
_TOOL_ARGUMENTS, _TOOL_RESPONSE = "tool_arguments", "tool_response"


class PydanticAiSpan(Span):
    """Pydantic AI keeps the whole conversation in one attribute of its agent span, and the result apart.

    Its earlier formats name no operation.
    """

    MARKS = (_MESSAGES, _FIRST_FORMAT, _TOOL_ARGUMENTS)
    CONTENT = (_MESSAGES, _RESULT, _FIRST_FORMAT, _TOOL_ARGUMENTS, _TOOL_RESPONSE, "model_request_parameters")
    LIBRARY = "pydantic-ai"

    def classify(self) -> GenAiKind:
        return super().classify() if self.operation else TOOL if _TOOL_ARGUMENTS in self.names else AGENT

    def agent_name(self) -> str:
        name = super().agent_name() or self.text("agent_name")
        return "" if name == "agent" and not self.invokes_agent else name

    def tool_execution(self) -> ToolExecution:
        ran = super().tool_execution()
        if _TOOL_ARGUMENTS not in self.names:
            return ran
        return ToolExecution(ran.id, leniently(self.content(_TOOL_ARGUMENTS)), self.content(_TOOL_RESPONSE))

    def own_inputs(self) -> list[Message]:
        if _MESSAGES not in self.names:
            return span_events.messages_of(self.view, None, INPUT, self.text(_FIRST_FORMAT))
        return messages_in(plain(self.attributes[_MESSAGES]), "user")[0]

    def own_outputs(self) -> list[Message]:
        # A structured result is a tool call among the messages, so only this attribute has it as an answer.
        if (result := self.text(_RESULT)) and not self.paused():
            return said("assistant", result)
        messages = self.own_inputs()
        return messages[request_index(messages) + 1 :]

    def paused(self) -> bool:
        """The result of a paused turn is a list of the calls that wait."""
        match leniently(self.text(_RESULT)):
            case {"calls": list(), "approvals": list()}:
                return True
        return False


_OPERATION, _METADATA = "ai.operationId", "ai.telemetry.metadata."
_FUNCTIONS = ("ai.generateText", "ai.streamText", "ai.generateObject", "ai.streamObject")
_KINDS = {
    **dict.fromkeys(_FUNCTIONS, AGENT),
    **{f"{function}.{call}": MODEL for function in _FUNCTIONS for call in ("doGenerate", "doStream")},
    "ai.toolCall": TOOL,
}


class VercelAiSpan(Span):
    """Vercel's AI SDK before version 7, which has attributes of its own."""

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
    MODELS = ("ai.model.id", *Span.MODELS)
    TOKENS = (*Span.TOKENS, ("ai.usage.promptTokens", "ai.usage.completionTokens"))
    SESSIONS = (
        *(_METADATA + key for key in ("sessionId", "session_id", "threadId", "conversationId")),
        *Span.SESSIONS,
    )
    USERS = (_METADATA + "userId", _METADATA + "user_id", *Span.USERS)

    def classify(self) -> GenAiKind:
        return _KINDS.get(self.text(_OPERATION)) or super().classify()

    def metadata(self, *keys: str) -> str:
        return self.text(*(_METADATA + key for key in keys))

    def agent_name(self) -> str:
        return super().agent_name() or self.text("ai.telemetry.functionId")

    def own_inputs(self) -> list[Message]:
        return request_in(decoded(self.text("ai.prompt.messages", "ai.prompt")))

    def own_outputs(self) -> list[Message]:
        calls = decoded(self.text("ai.response.toolCalls", "ai.result.toolCalls"))
        if calls and self.kind is AGENT:  # An agent span has the calls of its last step alone.
            return []
        text = self.text("ai.response.text", "ai.response.object", "ai.result.text", "ai.result.object")
        return messages_from({"role": "assistant", "content": text or None, "tool_calls": calls})

    def own_tools(self) -> Any:
        return decoded(self.content("ai.prompt.tools"))

    def tool_name(self) -> str:
        return self.text("ai.toolCall.name") or super().tool_name()

    def tool_execution(self) -> ToolExecution:
        arguments, result = (leniently(self.content(f"ai.toolCall.{key}")) for key in ("args", "result"))
        return ToolExecution(self.text("ai.toolCall.id"), arguments, result)

    def finish_reason(self) -> str:
        return self.text("ai.response.finishReason")


_TOOL_MENTION = re.compile(r"(\[tool(-result)?: [^\]\n]*\]\s*)+")


class MastraSpan(FunctionSpan):
    """Mastra has the request and answer on the agent span. A model call shows earlier tools only by name."""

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

    def tool_execution(self) -> ToolExecution:
        return Span.tool_execution(self)


def _mentions_tool(message: Message) -> bool:
    match message.parts:
        case [ToolResult(response=str(text))]:
            return _TOOL_MENTION.fullmatch(text) is not None
    return message.role == "assistant" and _TOOL_MENTION.fullmatch(message.text) is not None


_BANNER = re.compile(r"\A\[(?:TOOL (?:INPUT|RESULT)|USER)[^\]\n]*\]\n")


class ClaudeCodeSpan(Span):
    """Claude Code and its Agent SDK. Only detailed tracing records what the model said."""

    MARKS = ("span.type",)
    KINDS: ClassVar = {"interaction": AGENT, "llm_request": MODEL, "tool": TOOL}
    CONTENT = (
        *("user_prompt", "response.model_output", "response.thinking_output", "tool_input", "new_context"),
        *("system_prompt_preview", "user_system_prompt", "system_reminders", "full_command", "tool.output"),
    )
    TOKENS = (*Span.TOKENS, ("input_tokens", "output_tokens"))

    def classify(self) -> GenAiKind:
        return (self.is_claude_code() and self.KINDS.get(self.text("span.type"))) or super().classify()

    def is_claude_code(self) -> bool:
        """Other tracers have the attribute `span.type` too."""
        return self.view.name.startswith("claude_code.")

    def own_inputs(self) -> list[Message]:
        return said("user", self.text("user_prompt"))

    def own_outputs(self) -> list[Message]:
        if self.kind is not MODEL or not self.is_claude_code() or self.failed:
            return []
        is_unrecorded = "response.model_output" not in self.names and self.finish_reason() != "tool_use"
        return (
            [Message.of("assistant", [WITHHELD])]
            if is_unrecorded
            else said("assistant", self.text("response.model_output"))
        )

    def finish_reason(self) -> str:
        return super().finish_reason() or self.text("stop_reason")

    def library(self) -> str:
        return "com.anthropic.claude_code" if self.is_claude_code() else super().library()

    def instructions(self) -> str:
        return super().instructions() or self.text("user_system_prompt")

    def tool_name(self) -> str:
        return super().tool_name() or self.text("tool_name")

    def tool_execution(self) -> ToolExecution:
        ran = super().tool_execution()
        arguments, result = (_BANNER.sub("", self.text(key)) or None for key in ("tool_input", "new_context"))
        return ToolExecution(ran.id, ran.arguments or leniently(arguments), ran.result or result)


_TURN = "turn.number"


class PipecatSpan(Span):
    """Pipecat has a span for each turn. Its model calls have bare `input` and `output`, as others' may."""

    MARKS = (_TURN, "input", "output")
    SESSIONS = (*Span.SESSIONS, "conversation.id")

    def classify(self) -> GenAiKind:
        return WORKFLOW if _TURN in self.names and not self.operation else super().classify()

    def own_inputs(self) -> list[Message]:
        return request_in(shallow(decoded(self.content("input"))))

    def own_outputs(self) -> list[Message]:
        output = self.content("output")
        return response_in(leniently(output)) or said("assistant", as_text(output))

    def own_tools(self) -> Any:
        return leniently(self.content("tools")) or super().own_tools()

    def tool_execution(self) -> ToolExecution:
        ran = super().tool_execution()
        arguments = leniently(self.content("input")) if ran.arguments is None else ran.arguments
        return ToolExecution(ran.id, arguments, self.content("output") if ran.result is None else ran.result)


class AutoGenRuntimeSpan(Span):
    """AutoGen's runtime. Its spans hold each message that passes between a team's agents."""

    MARKS = ("recipient_agent_class", "sender_agent_class")
    SCOPE = "autogen SingleThreadedAgentRuntime"
    CONTENT = ("message",)


_REQUEST, _RESPONSE = "gcp.vertex.agent.llm_request", "gcp.vertex.agent.llm_response"
_ARGUMENTS, _ADK_RESULT = "gcp.vertex.agent.tool_call_args", "gcp.vertex.agent.tool_response"


class AdkSpan(Span):
    """Google's ADK, in its first schema, keeps Gemini's request and response on `call_llm` spans."""

    MARKS = (_REQUEST, _ARGUMENTS)
    CONTENT = (_REQUEST, _RESPONSE, _ARGUMENTS, _ADK_RESULT, "gcp.vertex.agent.data")

    def classify(self) -> GenAiKind:
        return super().classify() if self.operation else MODEL

    def own_inputs(self) -> list[Message]:
        match self._payload(_REQUEST):
            case {"contents": list(contents)} as request:
                system = _config(request).get("system_instruction")
                opening = (
                    messages_from({"role": "system", "content": system}) if isinstance(system, str) else []
                )
                return opening + [message for content in contents for message in _content(content, "user")]
        return []

    def own_outputs(self) -> list[Message]:
        content = self._payload(_RESPONSE).get("content")
        return _content(content, "assistant") if content else []

    def own_tools(self) -> Any:
        return _config(self._payload(_REQUEST)).get("tools")

    def tool_execution(self) -> ToolExecution:
        ran = super().tool_execution()
        arguments = leniently(self._recorded(_ARGUMENTS)) if ran.arguments is None else ran.arguments
        return ToolExecution(
            ran.id, arguments, self._recorded(_ADK_RESULT) if ran.result is None else ran.result
        )

    def _recorded(self, key: str) -> Any:
        """With content off, ADK writes an empty object."""
        return None if (value := self.content(key)) == "{}" else value

    def _payload(self, key: str) -> dict[str, Any]:
        text = self.text(key)
        payload = parsed(text) if text.startswith("{") else {}
        return payload if isinstance(payload, dict) else {}


class AdkOpenInferenceSpan(OpenInferenceSpan):
    SCOPE = "openinference.instrumentation.google_adk"

    def returned(self) -> Any:
        match returned := super().returned():
            case {"name": _, "response": response}:  # A tool's result.
                return response
        return returned


def _config(request: dict[str, Any]) -> dict[str, Any]:
    config = request.get("config")
    return config if isinstance(config, dict) else {}


def _content(content: Any, role: str) -> list[Message]:
    if not isinstance(content, dict):
        raise UnreadableError
    return messages_from({"role": role} | content)

"""OpenInference, and the quirks of its packages for single libraries."""

import re
from contextlib import suppress
from typing import Any, ClassVar

from msgspec.structs import replace

from otel_eval_forwarder.turns.dialects.chat_formats import definitions_from, messages_from
from otel_eval_forwarder.turns.dialects.conventions import (
    AGENT,
    AGENT_NAME,
    DEFINITIONS,
    MODEL,
    OTHER,
    RERANKER,
    RETRIEVER,
    TOOL,
    WORKFLOW,
    GenAiKind,
)
from otel_eval_forwarder.turns.dialects.function_span import FunctionSpan
from otel_eval_forwarder.turns.dialects.parts import tool_call
from otel_eval_forwarder.turns.dialects.payloads import passages_in, request_in, response_in
from otel_eval_forwarder.turns.dialects.span import EVENT, ToolExecution, numbered
from otel_eval_forwarder.turns.messages import Message, Part, Text, ToolCall, ToolResult, calls_in
from otel_eval_forwarder.turns.user_request import request_index
from otel_eval_forwarder.turns.values import UnreadableError, as_text, from_repr, leniently

_HOSTED_TOOL = re.compile(r'"(?:(?:web_search|file_search|code_interpreter|mcp)_call|server_tool_use)"')


class OpenInferenceSpan(FunctionSpan):
    """A model call has its messages in numbered attributes, whichever API it went to."""

    TYPE, GIVEN, RETURNED = "openinference.span.kind", "input.value", "output.value"
    KINDS: ClassVar = {"agent": AGENT, "chain": WORKFLOW, "llm": MODEL, "tool": TOOL}
    KINDS |= {"retriever": RETRIEVER, "reranker": RERANKER}
    MARKS = (TYPE,)
    CONTENT: ClassVar[tuple[str, ...]] = (
        *(GIVEN, RETURNED, "llm.input_messages", "llm.output_messages", "llm.prompt", "llm.choices"),
        *("llm.function_call", "llm.invocation_parameters", "llm.tools", "tool.parameters"),
        *("retrieval.documents", "reranker.", "embedding.embeddings"),
    )
    LIBRARY = "openinference"
    MODELS = ("llm.request.model_name", "llm.model_name", *FunctionSpan.MODELS)
    TOKENS = (("llm.token_count.prompt", "llm.token_count.completion"), *FunctionSpan.TOKENS)

    def classify(self) -> GenAiKind:
        # LangChain's tools have the type AGENT if their names hold that word, and so have BeeAI's events.
        if self.text(self.TYPE) == "AGENT" and "tool.name" in self.names:
            return TOOL
        return super().classify()

    def title(self) -> str:
        return self.text("agent.name", AGENT_NAME) or super().title()

    def own_inputs(self) -> list[Message]:
        messages = self.listed("llm.input_messages")
        return messages if request_index(messages) >= 0 else super().own_inputs() or messages

    def own_outputs(self) -> list[Message]:
        """The numbered messages have a hosted tool's name at most, and the raw response has the rest."""
        if self.kind is MODEL and _HOSTED_TOOL.search(self.text(self.RETURNED)):
            with suppress(UnreadableError):
                if calls_in(raw := super().own_outputs()):
                    return raw
        return self.listed("llm.output_messages") or super().own_outputs()

    def listed(self, name: str) -> list[Message]:
        """A model call's numbered messages. Other spans list only the first of theirs."""
        entries = _inner(numbered(self, name), "message") if self.kind is MODEL else []
        return [message for fields in entries if "role" in fields for message in messages_from(_chat(fields))]

    def own_tools(self) -> Any:
        if self.kind is TOOL:
            schema = leniently(self.content("tool.parameters"))  # Some put the call's arguments here.
            is_schema = isinstance(schema, dict) and "properties" in schema
            described = {
                "description": self.content("tool.description"),
                "parameters": schema if is_schema else None,
            }
            return (
                {"name": self.tool_name()} | described
                if self.tool_name() and any(described.values())
                else None
            )
        tools = _inner(numbered(self, "llm.tools"), "tool")
        return list(map(_definition, tools)) or super().own_tools()

    def own_passages(self) -> list[str]:
        listed = numbered(self, "reranker.output_documents") or numbered(self, "retrieval.documents")
        return passages_in(listed) or super().own_passages()

    def definitions(self) -> list[dict[str, Any]]:
        """Where the conventions' attribute is there too, it may lack the parameters."""
        own = self.own_tools() if DEFINITIONS in self.names else None
        return [*super().definitions(), *definitions_from(own)]

    def tool_name(self) -> str:
        if "tool.name" not in self.names and self.is_event():
            return EVENT.sub("", self.view.name).rpartition(".")[2]
        return self.text("tool.name") or super().tool_name()

    def tool_execution(self) -> ToolExecution:
        ran = super().tool_execution()
        parameters = leniently(self.content("tool.parameters")) if ran.arguments is None else None
        return replace(ran, arguments=parameters) if _are_arguments(parameters) else ran

    def finish_reason(self) -> str:
        return self.text("llm.finish_reason")


def _are_arguments(parameters: Any) -> bool:
    """`tool.parameters` should be a schema or its properties, but some put the call's arguments there."""
    if not isinstance(parameters, dict) or not parameters or "properties" in parameters:
        return False
    return not all(isinstance(value, dict) and "type" in value for value in parameters.values())


def _chat(fields: dict[str, Any]) -> dict[str, Any]:
    """A message in the form of Chat Completions. A text may stand in both `content` and `contents`."""
    blocks = [b for b in _inner(fields.get("contents"), "message_content") if b.get("type") != "tool_use"]
    if "content" in fields and not any(block.get("type", "text") == "text" for block in blocks):
        blocks = [*blocks, {"type": "text", "text": fields["content"]}]
    calls = _inner(fields.get("tool_calls"), "tool_call")
    if "function_call_name" in fields and not calls:
        calls = [
            {"name": fields["function_call_name"], "arguments": fields.get("function_call_arguments_json")}
        ]
    # Anthropic has results under `user`, and Bedrock gives the assistant an empty ID.
    role = "tool" if "tool_call_id" in fields and fields["role"] != "assistant" else fields["role"]
    return fields | {"role": role, "content": blocks or None, "tool_calls": calls}


def _definition(tool: dict[str, Any]) -> Any:
    """A tool's `json_schema` is its whole definition, unless its name stands beside that."""
    return tool | {"parameters": tool.get("json_schema")} if "name" in tool else tool.get("json_schema")


def _inner(entries: Any, key: str) -> list[dict[str, Any]]:
    found = (
        (entry.get(key) for entry in entries if isinstance(entry, dict)) if isinstance(entries, list) else ()
    )
    return [fields for fields in found if isinstance(fields, dict)]


class BeeAiSpan(OpenInferenceSpan):
    """BeeAI: each event of an agent or a tool has a span."""

    SCOPE = "openinference.instrumentation.beeai"

    def is_step(self) -> bool:
        return self.is_event() or self.view.name.startswith("iteration-")


_PAUSED = "I have tools to execute, but "


class AgnoSpan(OpenInferenceSpan):
    """Agno: a paused turn gives a notice in place of its answer."""

    SCOPE = "openinference.instrumentation.agno"

    def returned(self) -> Any:
        return None if self.paused() else super().returned()

    def paused(self) -> bool:
        return self.text(self.RETURNED).startswith(_PAUSED)


class CrewAiSpan(OpenInferenceSpan):
    """CrewAI: a crew's span is above one span for each task, named for the agent's role."""

    SCOPE = "openinference.instrumentation.crewai"
    CONTENT = ("crew_inputs", "crew_tasks", "crew_agents", "flow_inputs", "task_name", "agent.backstory")

    def title(self) -> str:
        return self.text("graph.node.id") or super().title()

    def given(self) -> Any:
        """A task's span is given the agent and its tools, and the task itself shows only in its output."""
        if "task_id" not in self.names:
            return super().given()
        task = super().returned()
        return task.get("description") if isinstance(task, dict) else None

    def returned(self) -> Any:
        output = super().returned()
        return output.get("raw", output) if isinstance(output, dict) else output


_ENDINGS = ("finish", "submit")  # The tools with which ReAct leaves its loop.


class DspySpan(OpenInferenceSpan):
    """DSPy: a module takes and gives named fields, and its prompts are made from those."""

    SCOPE = "openinference.instrumentation.dspy"

    def is_step(self) -> bool:
        return self.function_name().endswith("Adapter")

    def given(self) -> Any:
        given = super().given()
        return given.get("input_args", given) if isinstance(given, dict) else given

    def own_inputs(self) -> list[Message]:
        return super().own_inputs() or request_in(self._last_text(self.given()))

    def own_outputs(self) -> list[Message]:
        return super().own_outputs() or response_in(self._last_text(self.returned()))

    def _last_text(self, fields: Any) -> str | None:
        """Fields have any names, but context goes before a request, and reasoning before an answer."""
        values = fields.values() if self.kind is WORKFLOW and isinstance(fields, dict) else ()
        return next((value for value in reversed(list(values)) if isinstance(value, str)), None)

    def tool_name(self) -> str:
        return "" if (name := super().tool_name()) in _ENDINGS else name


_LOOP = "automatic_function_calling_history"


class GoogleGenAiSpan(OpenInferenceSpan):
    """Google's GenAI client: it may run a whole tool loop within one call."""

    SCOPE = "openinference.instrumentation.google_genai"
    CONTENT = ("message.tool_calls.",)

    def own_outputs(self) -> list[Message]:
        returned = self.returned() if _LOOP in self.text(self.RETURNED) else None
        loop = returned.get(_LOOP) if isinstance(returned, dict) else None
        contents = [{"role": "user"} | c for c in loop if isinstance(c, dict)] if type(loop) is list else []
        return response_in(contents) + super().own_outputs()


_MESSAGE = re.compile(r"ChatMessage\(_role=<ChatRole\.(\w+): '\w+'>, _content=(\[.*\]), _name=", re.DOTALL)


class HaystackSpan(OpenInferenceSpan):
    """Haystack: an agent's model calls have no spans, and its messages are Python reprs."""

    SCOPE = "openinference.instrumentation.haystack"

    def classify(self) -> GenAiKind:
        return AGENT if self.function_name() == "Agent" else super().classify()

    def given(self) -> Any:
        return _decoded(super().given())

    def returned(self) -> Any:
        """A pipeline returns each of its last components' outputs, by name."""
        output = _decoded(super().returned())
        if "Pipeline" in self.view.name and isinstance(output, dict) and output:
            output = list(output.values())[-1]
        match output:
            case {"replies": [reply, *_]} | {"answers": [{"data": reply}, *_]}:
                return reply
        return output


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _decoded(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_decoded(inner) for inner in value]
    found = _MESSAGE.match(value) if isinstance(value, str) else None
    if found and isinstance(contents := from_repr(found[2]), list):
        return {"role": found[1], "parts": list(map(_block, contents))}
    return value


def _block(content: Any) -> Any:
    match content:
        case {"origin": {"id": call_id}, "result": result, "error": failed}:
            return {"type": "tool_result", "id": call_id, "result": result, "is_error": failed}
        case {"tool_name": _}:
            return content | {"type": "tool_call"}
        case {"base64_image": _}:
            return {"type": "image"}
    return content


_AGENT_NAME = re.compile(r"current_agent_name='([^'\\]+)'\)")


class LlamaIndexSpan(OpenInferenceSpan):
    """LlamaIndex: its steps hold reprs, cut short, so the model calls tell the turn."""

    SCOPE = "openinference.instrumentation.llama_index"

    def classify(self) -> GenAiKind:
        if self.view.name.endswith(".run_agent_step"):  # The step that calls the model names its agent.
            return AGENT
        return OTHER if "._prepare_" in self.view.name else super().classify()

    def is_step(self) -> bool:
        owner, _, method = self.view.name.partition(".")
        return owner.endswith(("Agent", "AgentWorkflow")) and method not in ("run", "chat", "achat", "")

    def title(self) -> str:
        if self.kind is not AGENT:
            return super().title()
        return next(reversed(_AGENT_NAME.findall(self.text(self.GIVEN))), "")

    def returned(self) -> Any:
        match output := super().returned():
            case {"tool_name": _, "blocks": [{"text": str(text)}]} | {"tool_name": _, "content": str(text)}:
                return text
            case str() if self.kind is MODEL:
                return output.removeprefix("assistant: ")
        return output

    @property
    def failed(self) -> bool:
        output = super().returned() if self.kind is TOOL else None
        return super().failed or (isinstance(output, dict) and output.get("is_error") is True)


class OpenAiAgentsSpan(OpenInferenceSpan):
    """OpenAI's Agents SDK: an empty workflow holds one span for each agent that took over."""

    SCOPE = "openinference.instrumentation.openai_agents"

    def classify(self) -> GenAiKind:
        kind = super().classify()
        return WORKFLOW if kind is AGENT and not self.title() else kind

    def is_step(self) -> bool:
        return self.text(self.TYPE) == "CHAIN"

    def title(self) -> str:
        return self.text("agent.name", "graph.node.id")

    def tool_name(self) -> str:
        """A handoff's span has no tool name, and the model's own call says more."""
        return self.text("tool.name")


_TASK, _CALLS, _RESULT = "New task:\n", "Calling tools:\n", "Observation:\n"
_ANSWER = "final_answer"


class SmolagentsSpan(OpenInferenceSpan):
    """smolagents: it answers through a tool, and records earlier calls as prose."""

    SCOPE = "openinference.instrumentation.smolagents"
    CONTENT = ("smolagents.task", "smolagents.additional_args")

    def listed(self, name: str) -> list[Message]:
        messages: list[Message] = []
        for message in super().listed(name):
            if message.role != "tool-response":
                role = "assistant" if message.role == "tool-call" else message.role
                messages.append(Message.of(role, [_plain(part) for part in _smolagents_parts(message)]))
            elif calls := calls_in(messages[-1:]):
                result = ToolResult(
                    calls[0].id, message.text.removeprefix(_RESULT), "Error:\n" in message.text
                )
                messages.append(Message.of("tool", [result]))
        return messages

    def given(self) -> Any:
        given = super().given()
        return given.get("task", given) if isinstance(given, dict) and "reset" in given else given

    def returned(self) -> Any:
        """A step's output is a tool's, and no answer."""
        return None if self.view.name.startswith("Step ") else super().returned()

    def tool_name(self) -> str:
        return "" if (name := super().tool_name()) == _ANSWER else name

    def definitions(self) -> list[dict[str, Any]]:
        return [tool for tool in super().definitions() if tool["name"] != _ANSWER]


def _smolagents_parts(message: Message) -> tuple[Part, ...]:
    calls = leniently(message.text.removeprefix(_CALLS)) if message.role == "tool-call" else None
    return tuple(map(tool_call, calls)) if isinstance(calls, list) else message.parts


def _plain(part: Part) -> Part:
    match part:
        case Text(content):
            return Text(content.removeprefix(_TASK))
        case ToolCall(name="final_answer", arguments={"answer": answer} | answer):
            return Text(as_text(answer))
    return part

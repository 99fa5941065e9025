"""The dialects of Langfuse, LangSmith, MLflow, OpenLLMetry, OpenLIT, Logfire and Monocle."""

import re
from typing import Any, ClassVar

from msgspec.structs import replace

from otel_eval_forwarder.turns.dialects import langchain
from otel_eval_forwarder.turns.dialects.chat_formats import messages_from, said
from otel_eval_forwarder.turns.dialects.conventions import (
    AGENT,
    AGENT_NAME,
    MODEL,
    OTHER,
    RERANKER,
    RETRIEVER,
    TOOL,
    WORKFLOW,
    GenAiKind,
)
from otel_eval_forwarder.turns.dialects.function_span import FunctionSpan
from otel_eval_forwarder.turns.dialects.older import COMPLETION, PROMPT
from otel_eval_forwarder.turns.dialects.span import Span, ToolExecution, tokens_in
from otel_eval_forwarder.turns.messages import WITHHELD, Message
from otel_eval_forwarder.turns.values import as_text, first_of, from_repr, leniently, plain

_OBSERVATION = "langfuse.observation."


class LangfuseSpan(FunctionSpan):
    """Langfuse's SDK: its decorator, its wrapper of OpenAI's client and its handler for LangChain."""

    TYPE, GIVEN, RETURNED = _OBSERVATION + "type", _OBSERVATION + "input", _OBSERVATION + "output"
    KINDS: ClassVar = {"agent": AGENT, "generation": MODEL, "tool": TOOL, "retriever": RETRIEVER}
    KINDS |= dict.fromkeys(("chain", "span"), WORKFLOW)
    MARKS = (TYPE,)
    CONTENT = (GIVEN, RETURNED, "langfuse.trace.input", "langfuse.trace.output")
    LIBRARY = "langfuse"
    MODELS = (_OBSERVATION + "model.name", *Span.MODELS)
    USAGE = _OBSERVATION + "usage_details"
    METADATA = _OBSERVATION + "metadata."
    SESSIONS = (*Span.SESSIONS, "langfuse.session.id")
    USERS = (*Span.USERS, "langfuse.user.id")

    def given(self) -> Any:
        """The handler for LangChain appends each tool's definition to the messages, as if it were one."""
        given = self._of_trace("input") if (given := super().given()) is None else given
        if self.kind is not MODEL or not isinstance(given, list):
            return given
        tools = [message["content"] for message in given if _is_definition(message)]
        return {"messages": [message for message in given if not _is_definition(message)], "tools": tools}

    def returned(self) -> Any:
        return self._of_trace("output") if (returned := super().returned()) is None else returned

    def _of_trace(self, side: str) -> Any:
        """An application may set its input and output on the trace, and none on the span."""
        return self.payload(f"langfuse.trace.{side}") if self.kind in (AGENT, WORKFLOW) else None

    @property
    def failed(self) -> bool:
        return super().failed or self.text(_OBSERVATION + "level") == "ERROR"

    def error_message(self) -> str:
        return super().error_message() or self.text(_OBSERVATION + "status_message")


def _is_definition(message: Any) -> bool:
    match message:
        case {"role": "tool", "content": dict()}:
            return "tool_call_id" not in message
    return False


class LangSmithSpan(FunctionSpan):
    """LangSmith's OTLP export. Every span has inputs and outputs, which are `{}` when hidden."""

    TYPE, GIVEN, RETURNED = "langsmith.span.kind", PROMPT, COMPLETION
    KINDS: ClassVar = {"chain": WORKFLOW, "llm": MODEL, "tool": TOOL, "retriever": RETRIEVER}
    KINDS |= dict.fromkeys(("prompt", "parser", "embedding"), OTHER)
    MARKS = (TYPE,)
    CONTENT = ()
    LIBRARY = "langsmith"
    METADATA = "langsmith.metadata."

    @property
    def failed(self) -> bool:
        """The status of a span that raised may still be OK."""
        raised = bool(self.exception("exception.type")) and not self.raised(langchain.CONTROL_FLOW)
        return raised or super().failed

    def error_type(self) -> str:
        """Every error is recorded as an `Exception`, whose message is the repr of the real one."""
        name = self.error_message().partition("(")[0]
        return name if name.isidentifier() and name.endswith("Error") else super().error_type()

    def is_recorded(self, key: str) -> bool:
        return super().is_recorded(key) and self.text(key) != "{}"

    def own_outputs(self) -> list[Message]:
        is_hidden = self.kind is MODEL and self.text(self.RETURNED) == "{}" and not self.failed
        return [Message.of("assistant", [WITHHELD])] if is_hidden else super().own_outputs()

    def returned(self) -> Any:
        returned = super().returned()
        return (
            returned["output"] if isinstance(returned, dict) and returned.keys() == {"output"} else returned
        )


class MlflowSpan(FunctionSpan):
    """MLflow's own tracing, in which every attribute is JSON."""

    TYPE, GIVEN, RETURNED = "mlflow.spanType", "mlflow.spanInputs", "mlflow.spanOutputs"
    KINDS: ClassVar = {"agent": AGENT, "chat_model": MODEL, "llm": MODEL, "tool": TOOL}
    KINDS |= dict.fromkeys(("chain", "workflow", "unknown"), WORKFLOW)
    KINDS |= {"retriever": RETRIEVER, "reranker": RERANKER}
    MARKS = (TYPE,)
    CONTENT = (
        GIVEN,
        RETURNED,
        "mlflow.chat.messages",
        "mlflow.chat.tools",
        "mlflow.chunk.",
        "invocation_params",
    )
    LIBRARY = "mlflow"
    MODELS = ("mlflow.llm.model", *Span.MODELS)
    USAGE = "mlflow.chat.tokenUsage"
    SESSIONS = (*Span.SESSIONS, "mlflow.trace.session")
    USERS = (*Span.USERS, "mlflow.trace.user")

    def own_tools(self) -> Any:
        return self.payload("mlflow.chat.tools") or super().own_tools()


_CREW_RESULT = "crewai.crew.result"


class OpenLlmetrySpan(FunctionSpan):
    """OpenLLMetry's decorators and spans for frameworks. Its model calls follow the conventions."""

    TYPE, GIVEN, RETURNED = "traceloop.span.kind", "traceloop.entity.input", "traceloop.entity.output"
    KINDS: ClassVar = {"agent": AGENT, "workflow": WORKFLOW, "tool": TOOL, "task": OTHER}
    MARKS = (TYPE, "gen_ai.workflow.nodes", _CREW_RESULT)
    CONTENT = (GIVEN, RETURNED, "gen_ai.task.input", "gen_ai.task.output", "crewai.", "traceloop.prompt.")
    LIBRARY = "traceloop"
    METADATA = "traceloop.association.properties."

    def classify(self) -> GenAiKind:
        """A retriever's span is a task like any other, known by its operation or its name."""
        kind = super().classify()
        retrieves = self.operation == "vector_db_retrieve" or self.view.name.endswith("Retriever.task")
        return RETRIEVER if kind is OTHER and retrieves else kind

    def title(self) -> str:
        return self.function_name() or self.text(AGENT_NAME, "crewai.agent.role")

    def function_name(self) -> str:
        return self.text("traceloop.entity.name").rpartition("<locals>.")[2]

    def agent_id(self) -> str:
        """OpenLLMetry writes an ID that is new for each turn."""
        return ""

    def given(self) -> Any:
        match given := super().given():
            case {"inputs": inputs, "tags": _} if self.kind is not TOOL:
                return inputs
        return given

    def returned(self) -> Any:
        match returned := super().returned():
            case {"outputs": output, "kwargs": _} | {"output": output, "kwargs": _}:
                return output
        return self.content(_CREW_RESULT) if returned is None else returned


_TOOL_MESSAGE = re.compile(r"content=(.*?) name='[^']*' (id='[^']*' )?tool_call_id=", re.DOTALL)


class OpenLitGraphSpan(Span):
    """OpenLIT for LangGraph. Each node has an `invoke_agent` span, but the agent is the graph."""

    SCOPE = "openlit.instrumentation.langgraph"

    def classify(self) -> GenAiKind:
        return AGENT if (kind := super().classify()) is WORKFLOW else kind

    def agent_name(self) -> str:
        name = self.text("gen_ai.workflow.name")
        return self.text("service.name") if name == "LangGraph" else name or super().agent_name()


class OpenLitChainSpan(Span):
    """OpenLIT for LangChain. A tool's result is a whole ToolMessage, as Python prints it."""

    SCOPE = "openlit.instrumentation.langchain"

    def tool_execution(self) -> ToolExecution:
        ran = super().tool_execution()
        message = _TOOL_MESSAGE.match(as_text(ran.result))
        return replace(ran, result=from_repr(message[1])) if message else ran


class LogfireAgentsSpan(FunctionSpan):
    """Logfire's spans for OpenAI's Agents SDK, which are known by the templates of their names."""

    TYPE, GIVEN, RETURNED = "logfire.msg_template", "input", "output"
    KINDS: ClassVar = {
        "agent run: {name!r}": AGENT,
        "function: {name}": TOOL,
        "responses api with {gen_ai.request.model!r}": MODEL,
        "chat completion with {gen_ai.request.model!r}": MODEL,
    }
    MARKS = ("handoffs", "mcp_data", "raw_input", "request_data")
    SCOPE = "logfire.openai_agents"
    CONTENT = (GIVEN, RETURNED, "raw_input", "request_data", "response")

    def function_name(self) -> str:
        return self.text("name")

    def given(self) -> Any:
        return self.payload("raw_input") or super().given()

    def returned(self) -> Any:
        return self._of_response("output") or super().returned()

    def instructions(self) -> str:
        return as_text(self._of_response("instructions"))

    def own_tools(self) -> Any:
        return self._of_response("tools")

    def _of_response(self, field: str) -> Any:
        response = self.payload("response")
        return response.get(field) if isinstance(response, dict) else None


_MONOCLE_ROLES = frozenset({"system", "user", "human", "assistant", "ai", "model", "tool"})


class MonocleSpan(FunctionSpan):
    """Monocle keeps a span's content in two events, and writes a message as `{"ROLE": CONTENT}`."""

    TYPE, GIVEN, RETURNED = "span.type", "data.input", "data.output"
    KINDS: ClassVar = {
        **dict.fromkeys(("workflow", "agentic.turn", "agentic.request"), WORKFLOW),
        **dict.fromkeys(("inference", "inference.framework"), MODEL),
        **dict.fromkeys(("agentic.tool.invocation", "agentic.mcp.invocation"), TOOL),
        "agentic.invocation": AGENT,
        "retrieval": RETRIEVER,
    }
    MARKS = ("monocle_apptrace.version",)
    CONTENT = (GIVEN, RETURNED)
    MODELS = ("entity.2.name",)
    SESSIONS = (*Span.SESSIONS, "scope.agentic.session")

    def function_name(self) -> str:
        return self.text("entity.1.name")

    def model(self) -> str:
        return super().model() if self.kind is MODEL else ""

    def tokens(self) -> tuple[int, int]:
        return tokens_in(self._event("metadata"))

    def recorded(self, key: str) -> Any:
        return first_of(self._event(key), "input", "response", "output", "question")

    def _event(self, name: str) -> dict[str, Any]:
        found = (event.attributes for event in self.view.events if event.name == name)
        return {key: plain(value) for attributes in found for key, value in attributes.items()}

    def own_inputs(self) -> list[Message]:
        return _monocle_messages(self.given(), "user") or super().own_inputs()

    def own_outputs(self) -> list[Message]:
        return [] if self.failed else _monocle_messages(self.returned(), "assistant") or super().own_outputs()

    def own_tools(self) -> Any:
        description = self.kind is TOOL and self.text("entity.1.description")
        return {"name": self.tool_name(), "description": description} if description else None


def _monocle_messages(payload: Any, role: str) -> list[Message]:
    messages = []
    for entry in map(leniently, payload if isinstance(payload, list) else [payload]):
        if isinstance(entry, str):
            messages += said(role, entry)
        elif isinstance(entry, dict) and len(entry) == 1 and entry.keys() <= _MONOCLE_ROLES:
            ((own_role, content),) = entry.items()
            is_text = isinstance(content, str) or own_role == "tool"
            messages += messages_from(
                {"role": own_role, "content": content if is_text else _monocle_blocks(content)}
            )
        else:
            return []
    return messages


def _monocle_blocks(content: Any) -> list[Any]:
    blocks = content if isinstance(content, list) else [content]
    return [
        block | {"type": "tool_call"}
        if isinstance(block, dict) and block.keys() & {"args", "arguments", "function"}
        else block
        for block in blocks
    ]

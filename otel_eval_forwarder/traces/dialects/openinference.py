"""OpenInference. A model call has its messages in numbered attributes, whichever API it went to."""

from typing import Any, ClassVar

from otel_eval_forwarder.traces.conversation import Message
from otel_eval_forwarder.traces.dialects.conventions import AGENT_NAME, DEFINITIONS
from otel_eval_forwarder.traces.dialects.definitions import definitions_from
from otel_eval_forwarder.traces.dialects.function_span import FunctionSpan
from otel_eval_forwarder.traces.dialects.messages import messages_from
from otel_eval_forwarder.traces.dialects.numbered import numbered
from otel_eval_forwarder.traces.kinds import AGENT, MODEL, TOOL, WORKFLOW, GenAiKind
from otel_eval_forwarder.traces.requests import request_index
from otel_eval_forwarder.traces.values import leniently


class OpenInferenceSpan(FunctionSpan):
    TYPE, GIVEN, RETURNED = "openinference.span.kind", "input.value", "output.value"
    KINDS: ClassVar = {"agent": AGENT, "chain": WORKFLOW, "llm": MODEL, "tool": TOOL}
    MARKS = (TYPE,)
    CONTENT: ClassVar[tuple[str, ...]] = (
        *(GIVEN, RETURNED, "llm.input_messages", "llm.output_messages", "llm.prompt", "llm.choices"),
        *("llm.function_call", "llm.invocation_parameters", "llm.tools", "tool.parameters"),
        *("retrieval.documents", "reranker.", "embedding.embeddings"),
    )
    LIBRARY = "openinference"

    def classify(self) -> GenAiKind:
        # For LangChain, any span with "agent" in its name has the type AGENT.
        if self.text(self.TYPE) == "AGENT" and "tool.name" in self.names:
            return TOOL
        return super().classify()

    def title(self) -> str:
        return self.text("agent.name", AGENT_NAME) or super().title()

    def own_inputs(self) -> list[Message]:
        messages = self.listed("llm.input_messages")
        return messages if request_index(messages) >= 0 else super().own_inputs() or messages

    def own_outputs(self) -> list[Message]:
        return self.listed("llm.output_messages") or super().own_outputs()

    def listed(self, name: str) -> list[Message]:
        """Other spans list only the first of their messages."""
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

    def definitions(self) -> list[dict[str, Any]]:
        """Where the conventions' attribute is there too, it may lack the parameters."""
        own = self.own_tools() if DEFINITIONS in self.names else None
        return [*super().definitions(), *definitions_from(own)]

    def tool_name(self) -> str:
        return self.text("tool.name") or super().tool_name()

    def finish_reason(self) -> str:
        return self.text("llm.finish_reason")


def _chat(fields: dict[str, Any]) -> dict[str, Any]:
    """As Chat Completions would have it. A text may stand in both `content` and `contents`."""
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
    """Its `json_schema` is the whole definition, unless its name stands beside that."""
    return tool | {"parameters": tool.get("json_schema")} if "name" in tool else tool.get("json_schema")


def _inner(entries: Any, key: str) -> list[dict[str, Any]]:
    found = (
        (entry.get(key) for entry in entries if isinstance(entry, dict)) if isinstance(entries, list) else ()
    )
    return [fields for fields in found if isinstance(fields, dict)]

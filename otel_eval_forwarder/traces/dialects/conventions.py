"""The message attributes of OpenTelemetry's GenAI conventions, as JSON or as structured values."""

from typing import Any

from otel_eval_forwarder.traces.conversation import Message
from otel_eval_forwarder.traces.dialects.messages import messages_in

OPERATION, INVOKE_AGENT = "gen_ai.operation.name", "invoke_agent"
AGENT_NAME, AGENT_ID, AGENT_VERSION = "gen_ai.agent.name", "gen_ai.agent.id", "gen_ai.agent.version"
CONVERSATION_ID = "gen_ai.conversation.id"
INPUT = "gen_ai.input.messages"
OUTPUT = "gen_ai.output.messages"
INSTRUCTIONS = "gen_ai.system_instructions"
DEFINITIONS = "gen_ai.tool.definitions"
ARGUMENTS = "gen_ai.tool.call.arguments"
RESULT = "gen_ai.tool.call.result"


def inputs(span: Any) -> list[Message]:
    return messages_in(span.attributes, INPUT, "user")


def outputs(span: Any) -> list[Message]:
    return messages_in(span.attributes, OUTPUT, "assistant")

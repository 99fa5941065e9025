"""Names from OpenTelemetry's GenAI conventions."""

from enum import Enum

OPERATION, INVOKE_AGENT = "gen_ai.operation.name", "invoke_agent"
AGENT_NAME, AGENT_ID, AGENT_VERSION = "gen_ai.agent.name", "gen_ai.agent.id", "gen_ai.agent.version"
CONVERSATION_ID = "gen_ai.conversation.id"
INPUT = "gen_ai.input.messages"
OUTPUT = "gen_ai.output.messages"
INSTRUCTIONS = "gen_ai.system_instructions"
DEFINITIONS = "gen_ai.tool.definitions"
TOOL_NAME, CALL_ID = "gen_ai.tool.name", "gen_ai.tool.call.id"
ARGUMENTS = "gen_ai.tool.call.arguments"
RESULT = "gen_ai.tool.call.result"
DOCUMENTS = "gen_ai.retrieval.documents"
WORKFLOW_NAME = "gen_ai.workflow.name"
ENVIRONMENTS = ("deployment.environment.name", "deployment.environment", "langfuse.environment")


class GenAiKind(Enum):
    """What a span is to a turn. OTLP's own `SpanKind` is another thing: client, server and so on."""

    AGENT = "agent"
    WORKFLOW = "workflow"
    """A chain, graph or crew. The outermost stands for a turn, and the others are its steps."""
    MODEL = "model call"
    TOOL = "tool"
    RETRIEVER = "retriever"
    RERANKER = "reranker"
    OTHER = "other"


# Short names for the members, which nearly every function of the reader tests.
AGENT, WORKFLOW = GenAiKind.AGENT, GenAiKind.WORKFLOW
MODEL, TOOL, OTHER = GenAiKind.MODEL, GenAiKind.TOOL, GenAiKind.OTHER
RETRIEVER, RERANKER = GenAiKind.RETRIEVER, GenAiKind.RERANKER

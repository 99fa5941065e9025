"""What a span is to an agent's run. OTLP's own `SpanKind` is another thing: client, server and so on."""

from enum import Enum


class GenAiKind(Enum):
    AGENT = "agent"
    WORKFLOW = "workflow"
    """A chain, graph or crew. The outermost stands for a turn, and the others are its steps."""
    MODEL = "model call"
    TOOL = "tool"
    OTHER = "other"


# By name, because looking a member up in its class is slow in Python 3.11.
AGENT, WORKFLOW = GenAiKind.AGENT, GenAiKind.WORKFLOW
MODEL, TOOL, OTHER = GenAiKind.MODEL, GenAiKind.TOOL, GenAiKind.OTHER

"""The message attributes of OpenTelemetry's GenAI conventions, as JSON or as structured values."""

from otel_eval_forwarder.traces.conversation import Message
from otel_eval_forwarder.traces.dialects.messages import messages_in
from otel_eval_forwarder.traces.trace import Span

INPUT = "gen_ai.input.messages"
OUTPUT = "gen_ai.output.messages"
INSTRUCTIONS = "gen_ai.system_instructions"
DEFINITIONS = "gen_ai.tool.definitions"
ARGUMENTS = "gen_ai.tool.call.arguments"
RESULT = "gen_ai.tool.call.result"


def inputs(span: Span) -> list[Message]:
    return messages_in(span.attributes, INPUT, "user")


def outputs(span: Span) -> list[Message]:
    return messages_in(span.attributes, OUTPUT, "assistant")

"""AutoGen's runtime. Its spans hold each message that passes between a team's agents."""

from otel_eval_forwarder.traces.dialects.span import Span


class AutoGenRuntimeSpan(Span):
    MARKS = ("recipient_agent_class", "sender_agent_class")
    SCOPE = "autogen SingleThreadedAgentRuntime"
    CONTENT = ("message",)

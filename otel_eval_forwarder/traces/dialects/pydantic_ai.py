"""Pydantic AI keeps the whole conversation in one attribute of its agent span, and the result in another."""

from otel_eval_forwarder.traces.conversation import Message
from otel_eval_forwarder.traces.requests import request_index
from otel_eval_forwarder.traces.dialects.messages import messages_from, messages_in
from otel_eval_forwarder.traces.dialects.span import Span
from otel_eval_forwarder.traces.values import text_of

MESSAGES = "pydantic_ai.all_messages"


def inputs(span: Span) -> list[Message]:
    return messages_in(span.attributes, MESSAGES, "user")


def outputs(span: Span) -> list[Message]:
    if MESSAGES not in span.attributes:
        return []
    # A structured result is a tool call among the messages, so only this attribute has it as an answer.
    if result := text_of(span.attributes, "final_result"):
        return messages_from({"role": "assistant", "content": result})
    messages = inputs(span)
    return messages[request_index(messages) + 1 :]


class PydanticAiSpan(Span):
    MARKS = (MESSAGES,)

    def own_inputs(self) -> list[Message]:
        return inputs(self)

    def own_outputs(self) -> list[Message]:
        return outputs(self)

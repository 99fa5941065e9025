"""Pydantic AI keeps the whole conversation in one attribute of its agent span, and the result in another."""

from otel_eval_forwarder.traces.conversation import Message
from otel_eval_forwarder.traces.dialects.messages import messages_in, said
from otel_eval_forwarder.traces.dialects.span import Span
from otel_eval_forwarder.traces.requests import request_index
from otel_eval_forwarder.traces.values import leniently, plain

_MESSAGES, _RESULT = "pydantic_ai.all_messages", "final_result"


class PydanticAiSpan(Span):
    MARKS = (_MESSAGES,)
    CONTENT = (_MESSAGES, _RESULT, "all_messages_events", "tool_arguments", "tool_response")

    def own_inputs(self) -> list[Message]:
        return messages_in(plain(self.attributes[_MESSAGES]), "user")[0]

    def own_outputs(self) -> list[Message]:
        # A structured result is a tool call among the messages, so only this attribute has it as an answer.
        if (result := self.text(_RESULT)) and not self.paused():
            return said("assistant", result)
        messages = self.own_inputs()
        return messages[request_index(messages) + 1 :]

    def paused(self) -> bool:
        """The result of a paused run is a list of the calls that wait."""
        match leniently(self.text(_RESULT)):
            case {"calls": list(), "approvals": list()}:
                return True
        return False

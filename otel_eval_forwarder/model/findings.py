"""What can explain a finding, and why one closes."""

from enum import StrEnum

from otel_eval_forwarder.model.labels import TOOL

Cause = tuple[str, str]
"""A name and a value that some turns share: one of their labels, or one of the three names below."""

TOOL_ERROR = "(tool error)"
"""Its value is the tool that failed, or empty for any tool."""
CUT_OFF = "(cut off)"
ANSWER = "(answer)"
"""Its value is a hash of the answer's words."""


def is_answer(cause: Cause | None) -> bool:
    """A shared answer is a symptom, so it never explains a kind of request away."""
    return cause is not None and cause[0] == ANSWER


def is_label(cause: Cause) -> bool:
    return cause[0] not in (TOOL_ERROR, CUT_OFF, ANSWER)


def cause_text(cause: Cause) -> str:
    name, value = cause
    texts = {
        TOOL: f"the tool {value} is called",
        TOOL_ERROR: f"the tool {value} fails" if value else "a tool fails",
        CUT_OFF: "the answer is cut off",
        ANSWER: "the same answer is given",
    }
    return texts.get(name, f"the {name} is {value}")


class Closing(StrEnum):
    FIXED = "fixed"
    GONE = "gone"
    WITHDRAWN = "withdrawn"
    NEW_CRITERIA = "new_criteria"

    @property
    def text(self) -> str:
        return _TEXTS[self]


_TEXTS = {
    Closing.FIXED: "Turns like it pass again.",
    Closing.GONE: "Its cause no longer occurs.",
    Closing.WITHDRAWN: "People overturned its failures, or another finding explains them better.",
    Closing.NEW_CRITERIA: "It was found under criteria that are no longer in use.",
}

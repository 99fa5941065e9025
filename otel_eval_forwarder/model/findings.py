"""What can explain a finding, and why one closes."""

from enum import StrEnum

Cause = tuple[str, str]
"""A name and a value that some turns share: one of their labels, or one of the three names below."""

TOOL_ERROR = "(tool error)"
"""Its value is the tool that failed, or empty for any tool."""
CUT_OFF = "(cut off)"
ANSWER = "(answer)"
"""Its value is a hash of the answer's words."""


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

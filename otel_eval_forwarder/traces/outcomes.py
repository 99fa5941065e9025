"""The closed list of outcomes that metrics, output and docs share."""

from enum import StrEnum


class Outcome(StrEnum):
    ELIGIBLE = "eligible"
    DUPLICATE = "duplicate"
    NO_AGENT_SPAN = "no_agent_span"
    FILTERED = "filtered"
    NO_CONTENT = "no_content"
    NO_RESPONSE = "no_response"
    BROKEN_SESSION = "broken_session"
    TRUNCATED = "truncated"
    TOO_LARGE = "too_large"
    MALFORMED_TOOL_CALL = "malformed_tool_call"
    CONTENT_ELSEWHERE = "content_elsewhere"


VALID = frozenset({Outcome.ELIGIBLE, Outcome.DUPLICATE})

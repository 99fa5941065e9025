"""The closed lists of outcomes and of hints, which metrics, output and docs share."""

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
    SET_ASIDE = "set_aside"

    @property
    def meaning(self) -> str:
        return _WORDS[self][0]

    @property
    def hint(self) -> str:
        """The general fix, empty for a valid turn. A `Summary` may carry a more exact one."""
        return _WORDS[self][1]


VALID = frozenset({Outcome.ELIGIBLE, Outcome.DUPLICATE})


class Hint(StrEnum):
    """The exact cause of a refusal. It is stored with a short detail, and `hint_text` words the two."""

    NONE = ""
    """The outcome's general fix applies."""
    TEXT = "text"
    """The detail is the whole hint, as formats 1 and 2 stored it."""
    READER_FAILED = "reader_failed"
    EXCLUDED = "excluded"
    """The detail is the setting."""
    REPLAY = "replay"
    OVERFLOWED = "overflowed"
    ONLY_LOGS = "only_logs"
    ONLY_MODEL_CALLS = "only_model_calls"
    STILL_RUNNING = "still_running"
    CALLER_MISSING = "caller_missing"
    SHARED_TRACE = "shared_trace"
    NO_ARRAY = "no_array"
    NO_TEXT = "no_text"
    NO_USER_MESSAGE = "no_user_message"
    MID_LOOP = "mid_loop"
    CONTENT_OFF = "content_off"
    """The detail is the library, if its switch is known."""
    FAILED_UNRECORDED = "failed_unrecorded"
    """The detail is the error's type, a slash and the library."""
    UPLOADED = "uploaded"
    UNRECOGNISED_INPUT = "unrecognised_input"
    UNKNOWN_ATTRIBUTES = "unknown_attributes"
    """The detail names attributes that hold text, and that no dialect reads."""
    PAUSED = "paused"
    """The turn has no answer but did not crash, so it is no part of the unanswered share."""
    CRASHED = "crashed"
    """The detail is the error's type, which groups unanswered turns."""
    LOST_TURN = "lost_turn"
    EXCLUDED_TURN = "excluded_turn"
    RESUMED = "resumed"
    """These three are about a whole conversation."""


_WORDS = {
    Outcome.ELIGIBLE: ("Valid: it can be chosen.", ""),
    Outcome.DUPLICATE: ("Valid, but it repeats another turn of its window.", ""),
    Outcome.NO_AGENT_SPAN: (
        "Not an agent's trace: no span is an agent's or a workflow's.",
        "If it is an agent's, turn on the framework's OpenTelemetry instrumentation, or wrap each of the "
        "agent's turns in a span with gen_ai.operation.name=invoke_agent.",
    ),
    Outcome.FILTERED: (
        "Excluded by a setting.",
        "Change EVAL_FORWARDER_ALLOW_AGENTS, EVAL_FORWARDER_DENY_AGENTS or "
        "EVAL_FORWARDER_EXCLUDE_ATTRIBUTES to sample it.",
    ),
    Outcome.NO_CONTENT: (
        "No readable user text: content is off or redacted.",
        "Turn on the framework's message content. For most, set "
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY (true in older versions).",
    ),
    Outcome.NO_RESPONSE: (
        "The turn has no answer.",
        "Look at how the turn ended. If it did answer, record that in gen_ai.output.messages.",
    ),
    Outcome.BROKEN_SESSION: (
        "The messages can't form a conversation.",
        "Write gen_ai.input.messages and gen_ai.output.messages as JSON arrays of messages, each with a "
        "role and parts.",
    ),
    Outcome.TRUNCATED: (
        "A length limit cut the content.",
        "Raise or unset OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT and OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT in the "
        "application, and any limit in a collector on the way.",
    ),
    Outcome.TOO_LARGE: (
        "Application Insights would cut the agent span's messages, or the trace passed its limit in spans or "
        "bytes.",
        "Set EVAL_FORWARDER_DELIVER=chosen, or EVAL_FORWARDER_JUDGE=inline or local, so that the sidecar "
        "writes a shortened copy.",
    ),
    Outcome.MALFORMED_TOOL_CALL: (
        "A call in this turn has no name, or JSON arguments that don't parse.",
        "Record each tool call with its name, and its arguments as JSON. If the model wrote them so, check "
        "the tool's schema and the model's output limit.",
    ),
    Outcome.CONTENT_ELSEWHERE: (
        "Readable, but a trace run can't score it as it was sent: its messages aren't on an invoke_agent "
        "span, or its trace holds other turns.",
        "Set EVAL_FORWARDER_DELIVER=chosen and APPLICATIONINSIGHTS_CONNECTION_STRING, so that the sidecar "
        "delivers a repaired copy. Or set EVAL_FORWARDER_JUDGE=inline or local.",
    ),
    Outcome.SET_ASIDE: (
        "The sidecar died twice while reading the trace, so its spans were dropped unread.",
        "Give the sidecar at least 512 MiB of memory. If it has that, please report the trace's shape.",
    ),
}

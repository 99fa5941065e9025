"""Why a valid turn was or was not picked: the stored codes, and the sentences that users read."""

from enum import StrEnum

from otel_eval_forwarder.records.v1.sampling_pb2 import Decision


class Feature(StrEnum):
    """What the learner weighs, and so the causes for which a turn can be suspected."""

    ANSWER_WORDS = "answer_words"
    REQUEST_WORDS = "request_words"
    TOOLS = "tools"
    TOOL_ERROR = "tool_error"
    LOOPS = "loops"
    CUT_OFF = "cut_off"
    REPEATED = "repeated"
    LATENCY = "latency"
    STEPS = "steps"
    REQUEST_LENGTH = "request_length"
    ANSWER_LENGTH = "answer_length"
    FIGURES = "figures"
    RARE_REQUEST = "rare_request"
    RARE_ANSWER = "rare_answer"  # No longer weighed, but stored decisions name it.
    ODD_ANSWER = "odd_answer"
    ECHO = "echo"
    RECHECK = "recheck"
    STALE = "stale"
    # The signs of a whole conversation, the strongest last.
    VERY_LONG = "very_long"
    FAILED_TURN = "failed_turn"
    THUMBS_DOWN = "thumbs_down"

    @property
    def text(self) -> str:
        return _FEATURE_TEXTS[self]


_FEATURE_TEXTS = {
    Feature.ANSWER_WORDS: "its answer is worded like answers that failed",
    Feature.REQUEST_WORDS: "its request is worded like requests that failed",
    Feature.TOOLS: "it called tools that failing turns called",
    Feature.TOOL_ERROR: "a tool failed",
    Feature.LOOPS: "it repeated a tool call",
    Feature.CUT_OFF: "its answer was cut off",
    Feature.REPEATED: "the user had to ask again",
    Feature.LATENCY: "turns that took about as long have failed",
    Feature.STEPS: "turns of about as many steps have failed",
    Feature.REQUEST_LENGTH: "requests of about its length have failed",
    Feature.ANSWER_LENGTH: "answers of about its length have failed",
    Feature.FIGURES: "answers with about as many figures have failed",
    Feature.RARE_REQUEST: "requests about as unusual as its own have failed",
    Feature.RARE_ANSWER: "answers about as unusual as its own have failed",
    Feature.ODD_ANSWER: "its answer is unlike the answers to similar requests",
    Feature.ECHO: "answers that repeat as much of their request have failed",
    Feature.RECHECK: "requests like it have failed, and it may show whether that is fixed",
    Feature.STALE: "many requests are like it, and few of them have been judged lately",
    Feature.THUMBS_DOWN: "its user gave a thumbs-down",
    Feature.FAILED_TURN: "one of its turns failed or went unanswered",
    Feature.VERY_LONG: "it is much longer than the agent's other conversations",
}


class Reason(StrEnum):
    # Picks.
    BASELINE = "baseline"
    SUSPECT = "suspect"
    FARTHEST = "farthest"
    NEW_PATH = "new_path"
    REPEAT_FILL = "repeat_fill"
    JUNK_FILL = "junk_fill"
    REQUESTED = "requested"
    # Candidates that were left.
    BUDGET_SPENT = "budget_spent"
    NO_BUDGET = "no_budget"
    DAILY_LIMIT = "daily_limit"
    ONE_OFF = "one_off"
    TOO_NEAR = "too_near"
    JUNK = "junk"
    ALREADY_PICKED = "already_picked"
    # Recorded by the caller of the sampler. A candidate can be a duplicate too.
    DUPLICATE = "duplicate"
    REDUNDANT = "redundant"
    NOT_SHORTLISTED = "not_shortlisted"
    PURGED = "purged"
    NO_LONGER_VALID = "no_longer_valid"

    @property
    def text(self) -> str:
        return _TEXTS[self]


_TEXTS = {
    Reason.BASELINE: "It was picked at random, to measure the pass rate.",
    Reason.SUSPECT: "It looked likely to fail.",
    Reason.FARTHEST: "It was unlike the requests that were judged lately.",
    Reason.NEW_PATH: "No other pick of its window used this tool, had this tool error or took as many steps.",
    Reason.REPEAT_FILL: "The same request was judged before, but there was budget left and nothing newer.",
    Reason.JUNK_FILL: "It does not look like a real request, but there was budget left and nothing else.",
    Reason.REQUESTED: "It was asked for, by a setting or by hand.",
    Reason.BUDGET_SPENT: "The window's budget went to requests that were more unusual or likelier to fail.",
    Reason.NO_BUDGET: "Its agent had no budget left in this window.",
    Reason.DAILY_LIMIT: "The daily limit left room for fewer picks in this window, and it was not one.",
    Reason.ONE_OFF: "Its agent is new and had only this turn. Such agents share one budget, which was spent.",
    Reason.TOO_NEAR: "It was too much like a request that was picked, by the MIN_DISTANCE setting.",
    Reason.JUNK: "It does not look like a real request, and the budget went to those that do.",
    Reason.ALREADY_PICKED: "It had already been picked or judged.",
    Reason.DUPLICATE: "Another turn of this window had the same request and used the same tools.",
    Reason.REDUNDANT: "It was like other requests of this window, and others were kept in its place.",
    Reason.NOT_SHORTLISTED: "It was like other requests of this window, and its replica put those forward.",
    Reason.PURGED: "Its content was purged before its window's picks were made.",
    Reason.NO_LONGER_VALID: "A setting changed before its window's picks were made, and now excludes it.",
}


def explanation(decision: Decision) -> str:
    """The reason as a sentence, with a suspect's causes."""
    text = Reason(decision.reason).text
    if Feature.STALE in decision.suspicion.causes:
        text = "It is a spot check."
    causes = "; ".join(Feature(cause).text for cause in decision.suspicion.causes)
    return f"{text.removesuffix('.')}: {causes}." if causes else text

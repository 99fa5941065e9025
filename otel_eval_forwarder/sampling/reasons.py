"""Why a valid turn was or was not chosen."""

from collections.abc import Sequence
from enum import StrEnum
from itertools import chain
from operator import attrgetter

import numpy as np

from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.sampling.hashes import Floats
from otel_eval_forwarder.turns.summary import Summary

# What a turn shows of how it went, apart from its words.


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
    RARE_ANSWER = "rare_answer"
    ODD_ANSWER = "odd_answer"
    ECHO = "echo"
    RECHECK = "recheck"
    STALE = "stale"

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
    Feature.ECHO: "turns whose answers take up as much of the request have failed",
    Feature.RECHECK: "requests like it have failed, and it may show whether that is mended",
    Feature.STALE: "many requests are like it, and few of them have been judged lately",
}

WARNINGS = (Feature.TOOL_ERROR, Feature.LOOPS, Feature.CUT_OFF, Feature.REPEATED)
"""From 0 to 1, and suspicious before any verdict."""
SIZES = (Feature.LATENCY, Feature.STEPS, Feature.REQUEST_LENGTH, Feature.ANSWER_LENGTH, Feature.FIGURES)
"""Logarithms. Only verdicts can say whether more or less is worse."""
SIGNALS = WARNINGS + SIZES
"""In the order in which a candidate stores them."""

_WARNINGS_OF = attrgetter("tool_error", "loops", "cut_off", "repeated")


def warnings_of(summaries: Sequence[Summary]) -> Floats:
    """A row for each turn."""
    values = np.fromiter(chain.from_iterable(map(_WARNINGS_OF, summaries)), np.float32)
    return values.reshape(-1, len(WARNINGS)).clip(max=1)


def signals_of(summaries: Sequence[Summary]) -> Floats:
    sizes = [(s.latency, s.steps, len(s.user_text), len(s.answer), _figures(s.answer)) for s in summaries]
    return np.hstack([warnings_of(summaries), np.log1p(sizes, dtype=np.float32)])


def _figures(text: str) -> float:
    """Digits in each hundred bytes."""
    encoded = text.encode("utf-8", "surrogatepass")
    return 100 * (len(encoded) - len(encoded.translate(None, b"0123456789"))) / (len(encoded) or 1)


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
    Reason.BASELINE: "It was drawn at random for the baseline, which gives the pass rate.",
    Reason.SUSPECT: "It was among the likeliest to fail.",
    Reason.FARTHEST: "It was the farthest from the picks so far, allowing for how rare its words are.",
    Reason.NEW_PATH: "No pick so far had its tool path, tool error or length of run.",
    Reason.REPEAT_FILL: "It repeats an earlier window's pick, but budget remained and nothing newer did.",
    Reason.JUNK_FILL: "It looks like junk, but budget remained and nothing else did.",
    Reason.REQUESTED: "It was asked for, by a setting or by hand.",
    Reason.BUDGET_SPENT: "The budget went to turns that differed more.",
    Reason.NO_BUDGET: "Its agent had no budget left in this window.",
    Reason.DAILY_LIMIT: "The daily limit cut this window's picks, and it was not among those that were left.",
    Reason.ONE_OFF: "Its agent key is new and had one turn. Such keys share one budget, which was spent.",
    Reason.TOO_NEAR: "It was nearer to a pick than the least distance allows.",
    Reason.JUNK: "It looks like junk, which goes last.",
    Reason.ALREADY_PICKED: "It had already been picked or judged.",
    Reason.DUPLICATE: "Another turn of this window had the same request and ran the same way.",
    Reason.REDUNDANT: "The pool was full of turns that added more.",
    Reason.NOT_SHORTLISTED: "Its replica offered the fleet other turns, which differed more.",
    Reason.PURGED: "Its content was purged before the choice.",
    Reason.NO_LONGER_VALID: "A setting that changed after it was pooled excludes it.",
}


def explanation(decision: Decision) -> str:
    """The reason as a sentence, with a suspect's causes."""
    text = Reason(decision.reason).text
    causes = "; ".join(Feature(cause).text for cause in decision.suspicion.causes)
    return f"{text.removesuffix('.')}: {causes}." if causes else text

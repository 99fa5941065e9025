"""Why a valid turn was or was not chosen."""

from enum import StrEnum

from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.sampling.signals import Feature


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

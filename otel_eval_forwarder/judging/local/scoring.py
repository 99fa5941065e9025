"""Has one evaluator judge one subject: the prompt for it, and the verdict that a reply gives.

The first line of an errored score's reason is the project's own. Only the rest may quote the turn.
"""

from functools import partial

from otel_eval_forwarder.judging import rubrics
from otel_eval_forwarder.judging.evaluators import BUILT_IN
from otel_eval_forwarder.judging.local import prompts
from otel_eval_forwarder.judging.local.chat import Completion
from otel_eval_forwarder.judging.local.prompts import NotApplicableError, Prompt, UnfitTurnError
from otel_eval_forwarder.judging.local.replies import read_answer
from otel_eval_forwarder.ledger.judgements import Judgement, Usage, VerdictName
from otel_eval_forwarder.model.criteria import Criteria
from otel_eval_forwarder.model.text import shortened
from otel_eval_forwarder.turns.row_formats import Row

_FREE = Usage()
_MAX_REASON = 4000
_QUOTED = 300
_NO_JSON = "The model's reply is not valid JSON, or only repeats the prompt."
_DISAGREES = "The model's reply holds verdicts that disagree, and nothing says which is final."
_STOPPED = {
    "length": "The model's reply was cut off at its limit of output tokens.",
    "content_filter": "The model's content filter withheld the reply.",
}


def prompt_for(criteria: Criteria, row: Row) -> Prompt | Judgement:
    """A judgement if no call is needed."""
    if criteria.rubric:
        return prompts.rubric_prompt(
            rubrics.Rubric(criteria.evaluator, criteria.rubric, level=criteria.level), row
        )
    if criteria.evaluator not in BUILT_IN:
        return errored(criteria, "The rubric was removed before this turn was judged.")
    try:
        return prompts.built_in_prompt(criteria.evaluator, row)
    except NotApplicableError as why:
        return _judgement(criteria, "skipped", None, f"Not applicable: {why}", _FREE)
    except UnfitTurnError as why:
        return errored(criteria, "Microsoft's evaluator refuses this turn.", str(why))


def read(criteria: Criteria, prompt: Prompt, reply: Completion) -> Judgement:
    """The same for every evaluator. Microsoft's own readers take a missing score for a failure."""
    scale = rubrics.SCALE if criteria.rubric else BUILT_IN[criteria.evaluator].scale
    answer = read_answer(reply.text, prompt.text, booleans=scale is None)

    def refused(cause: str) -> Judgement:
        return errored(criteria, cause, f"It said: {reply.text[:_QUOTED]}", reply.usage)

    verdict = partial(_verdict, criteria, scale)
    # In a reply that was stopped, a verdict with more text after it may be a draft.
    if reply.finish_reason in _STOPPED and (not answer.statements or answer.ending.strip(" \r\n\t`")):
        return refused(_STOPPED[reply.finish_reason])
    if not answer.statements:
        return refused(_NO_JSON)
    last, verdicts = answer.statements[-1], {verdict(score) for score in answer.loose_scores} - {"errored"}
    for one in answer.statements:
        verdicts |= {"skipped"} if one.skipped else set(map(verdict, one.scores)) or {"errored"}
    if len(verdicts) > 1:
        return refused(_DISAGREES)
    if (final := verdicts.pop()) == "errored":
        expected = f"from {scale[0]} to {scale[1]}" if scale else "of 0 or 1"
        return refused(f"The model's reply has no score {expected}.")
    if final == "skipped":
        return _judgement(criteria, final, None, f"Not applicable: {last.reason}", reply.usage)
    return _judgement(criteria, final, last.scores[-1], last.reason, reply.usage)


def _verdict(criteria: Criteria, scale: tuple[int, int] | None, score: float) -> VerdictName:
    if criteria.rubric and score == rubrics.NOT_APPLICABLE:
        return "skipped"
    if not (scale[0] <= score <= scale[1] if scale else score in (0, 1)):
        return "errored"
    return "pass" if score >= (criteria.threshold or 1) else "fail"


def tries_a_verdict(reply: Completion) -> bool:
    """Whether the reply is of the kind that was asked for, even if it cannot be counted."""
    return bool(read_answer(reply.text, "", booleans=True).statements)


def errored(criteria: Criteria, cause: str, quote: str = "", usage: Usage | None = _FREE) -> Judgement:
    return _judgement(criteria, "errored", None, f"{cause}\n{quote}".strip(), usage)


def cause_of(judgement: Judgement) -> str:
    """Why it errored, in words that are fit for a log."""
    return judgement.reason.partition("\n")[0]


def _judgement(
    criteria: Criteria, verdict: VerdictName, score: float | None, reason: str, usage: Usage | None
) -> Judgement:
    text = shortened(reason, _MAX_REASON).encode(errors="replace")
    return Judgement(criteria.evaluator, verdict, score, text.decode(), usage, criteria)

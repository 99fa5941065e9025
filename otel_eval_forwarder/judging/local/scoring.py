"""Has one evaluator judge one turn: the prompt, the call, and the reading of the reply.

The first line of an errored score's reason is the project's own. Only the rest may quote the turn.
"""

import json
import re
from contextlib import suppress
from typing import Any

from otel_eval_forwarder.judging import rubrics
from otel_eval_forwarder.judging.evaluators import BUILT_IN, EvaluatorCatalog
from otel_eval_forwarder.judging.local import prompts
from otel_eval_forwarder.judging.local.chat import ChatModel, Completion
from otel_eval_forwarder.judging.local.prompts import NotApplicableError, Prompt, UnfitTurnError
from otel_eval_forwarder.ledger.judgements import Judgement, Usage, VerdictName
from otel_eval_forwarder.settings import PREFIX
from otel_eval_forwarder.turns.row_formats import Row, agent_row
from otel_eval_forwarder.turns.stored import stored_turn

_THRESHOLD = 3  # Microsoft's default on a scale of 1 to 5.
_MAX_REASON = 4000
_QUOTED = 300
_FENCE = re.compile(r"```\w*\s*(?=\{)")
# Some servers drop the opening tag. Thoughts that never end may hold a draft, which is no verdict.
_THOUGHTS = re.compile(r"^(.*?</think>|\s*<think>.*)", re.DOTALL)
_STOPPED = {
    "length": "The model's reply was cut off at its limit of output tokens. "
    f"If it thinks first, set {PREFIX}JUDGE_REASONING.",
    "content_filter": "The model's content filter withheld the reply.",
}


def can_judge(catalog: EvaluatorCatalog, name: str) -> bool:
    """The others need a Foundry project."""
    return name in catalog.rubrics or (name not in catalog.customs and BUILT_IN[name].runs_locally)


def row_of(turn_id: str, packed: bytes | None) -> Row | None:
    turn = packed and stored_turn(bytes.fromhex(turn_id), packed)
    return agent_row(turn) if turn else None


class Scorer:
    def __init__(self, catalog: EvaluatorCatalog, model: ChatModel) -> None:
        self._catalog, self._model = catalog, model

    def load(self, evaluator: str) -> None:
        """Do the slow part of a first `prompt` now."""
        if evaluator in BUILT_IN:
            prompts.load_evaluator(evaluator)

    def prompt(self, evaluator: str, row: Row) -> Prompt | Judgement:
        """A judgement if no call is needed."""
        if rubric := self._catalog.rubrics.get(evaluator):
            return prompts.rubric_prompt(rubric, row)
        if evaluator not in BUILT_IN:
            return self.errored(evaluator, "The rubric was removed before this turn was judged.")
        try:
            return prompts.built_in_prompt(evaluator, row)
        except NotApplicableError as why:
            return self._judgement(evaluator, "skipped", None, f"Not applicable: {why}")
        except UnfitTurnError as why:
            return self.errored(evaluator, "Microsoft's evaluator refuses this turn.", str(why))

    def read(self, evaluator: str, reply: Completion) -> Judgement:
        """The same for every evaluator. Microsoft's own readers take a missing score for a failure."""
        scale = BUILT_IN[evaluator].scale if evaluator in BUILT_IN else rubrics.SCALE
        said, quote = _json_object(reply.text), f"It said: {reply.text[:_QUOTED]}"
        if said is None:
            cause = _STOPPED.get(reply.finish_reason, "The model's reply is not valid JSON.")
            return self.errored(evaluator, cause, quote, reply.usage)
        reason = str(said.get("reason") or "")
        score = _number(said.get("score", said.get("result")), truth=scale is None)
        if said.get("status") == "skipped" and evaluator in BUILT_IN:
            return self._judgement(evaluator, "skipped", None, f"Not applicable: {reason}", reply.usage)
        if score is None or not (scale[0] <= score <= scale[1] if scale else score in (0, 1)):
            expected = f"from {scale[0]} to {scale[1]}" if scale else "of 0 or 1"
            return self.errored(evaluator, f"The model's reply has no score {expected}.", quote, reply.usage)
        default = _THRESHOLD if evaluator in BUILT_IN else rubrics.THRESHOLD
        passed = score >= (self._catalog.thresholds.get(evaluator, default) if scale else 1)
        return self._judgement(evaluator, "pass" if passed else "fail", score, reason, reply.usage)

    def errored(self, evaluator: str, cause: str, quote: str = "", usage: Usage | None = None) -> Judgement:
        return self._judgement(evaluator, "errored", None, f"{cause}\n{quote}".strip(), usage)

    def _judgement(
        self,
        evaluator: str,
        verdict: VerdictName,
        score: float | None,
        reason: str,
        usage: Usage | None = None,
    ) -> Judgement:
        text = reason[:_MAX_REASON].encode(errors="replace").decode()
        known = evaluator in BUILT_IN or evaluator in self._catalog.rubrics
        criteria = self._catalog.criteria(evaluator, "local", self._model.name) if known else None
        return Judgement(evaluator, verdict, score, text, usage or Usage(), criteria)


def cause_of(errored: Judgement) -> str:
    """Fit for a log."""
    return errored.reason.partition("\n")[0]


def _json_object(text: str) -> dict[str, Any] | None:
    """Small models think aloud first, fence their JSON, and put real line breaks in its strings."""
    if not text.lstrip().startswith("{"):
        text = _THOUGHTS.sub("", text, count=1)
    start = text.find("{")
    if text[:start].strip() and (fence := _FENCE.search(text)):
        start = fence.end()
    with suppress(ValueError, RecursionError):
        return dict(json.JSONDecoder(strict=False).raw_decode(text, start)[0]) if start >= 0 else None
    return None


def _number(value: Any, *, truth: bool) -> float | None:
    """With `truth`, true and false count as 1 and 0."""
    try:
        return None if isinstance(value, bool) and not truth else float(value)
    except (TypeError, ValueError, OverflowError):
        return None

"""One verdict for each turn and evaluator, however many items Foundry made of its trace."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from otel_eval_forwarder.judging.foundry.replies import OutputItem
from otel_eval_forwarder.ledger.judgements import Criteria, Judgement

# The first that any item has is the turn's. An errored item might have failed, so it outranks a pass.
_PRECEDENCE = ("fail", "errored", "pass", "skipped")


def verdicts(
    items: Sequence[OutputItem],
    criteria: Criteria,
    lower_is_better: Collection[str],
    subject: Callable[[OutputItem], str],
) -> dict[str, list[Judgement]]:
    """By subject. The evaluators are those that the items name, or else those of the criteria."""
    named = (judgement.evaluator for item in items for judgement in item.judgements)
    evaluators = dict.fromkeys(filter(None, named)) or criteria.evaluators
    judging = [name for name in evaluators if name not in criteria.refused]
    refused = [Judgement(name, "errored", None, reason) for name, reason in criteria.refused.items()]
    grouped: defaultdict[str, list[OutputItem]] = defaultdict(list)
    for item in items:
        grouped[subject(item)].append(item)
    return {
        key: [_combine(_counted(group, name), name, name in lower_is_better) for name in judging] + refused
        for key, group in grouped.items()
    }


def _counted(items: Sequence[OutputItem], evaluator: str) -> Sequence[OutputItem]:
    """Each agent span is an item, but a step of a tool loop or a sub-agent is no whole turn.

    One with no request makes an evaluator raise, and one that stops at a tool call is no answer. If the
    request and the answer are in different items, the answer's error is the truth: nothing judged the turn.
    """
    if evaluator.startswith("tool_"):
        return [item for item in items if item.asked and item.response != "empty"] or items
    answers = [item for item in items if item.response == "answer"]
    return [item for item in answers if item.asked] or answers or items


def _combine(items: Iterable[OutputItem], evaluator: str, lower_is_better: bool) -> Judgement:
    judgements = []
    for item in items:
        absent = Judgement(evaluator, "errored", None, item.error or "Foundry gave no result.")
        judgements += [each for each in item.judgements if each.evaluator == evaluator] or [absent]
    sign = -1 if lower_is_better else 1
    return min(judgements, key=lambda each: (_PRECEDENCE.index(each.verdict), sign * (each.score or 0)))

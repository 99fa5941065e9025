"""One verdict for each trace and evaluator, however many items Foundry made of the trace."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from otel_eval_forwarder.judging.foundry.replies import OutputItem
from otel_eval_forwarder.ledger.judgements import Judgement

# The first that any item has is the trace's. An errored item might have failed, so it outranks a pass.
_PRECEDENCE = ("fail", "errored", "pass", "skipped")


def verdicts(
    items: Sequence[OutputItem],
    expected: Sequence[str],
    lower_is_better: Collection[str],
    subject: Callable[[OutputItem], str],
) -> dict[str, list[Judgement]]:
    """By subject. The evaluators are those that the items name, or else the `expected` ones."""
    named = (judgement.evaluator for item in items for judgement in item.judgements)
    evaluators = tuple(dict.fromkeys(filter(None, named))) or expected
    grouped: defaultdict[str, list[OutputItem]] = defaultdict(list)
    for item in items:
        grouped[subject(item)].append(item)
    return {
        key: [_combine(_counted(group), name, name in lower_is_better) for name in evaluators]
        for key, group in grouped.items()
    }


def _counted(items: Sequence[OutputItem]) -> Sequence[OutputItem]:
    """A step that only calls a tool has an empty response, which every judge fails."""
    return [item for item in items if not item.empty_response] or items


def _combine(items: Iterable[OutputItem], evaluator: str, lower_is_better: bool) -> Judgement:
    judgements = []
    for item in items:
        absent = Judgement(evaluator, "errored", None, item.error or "Foundry gave no result.")
        judgements += [each for each in item.judgements if each.evaluator == evaluator] or [absent]
    sign = -1 if lower_is_better else 1
    return min(judgements, key=lambda each: (_PRECEDENCE.index(each.verdict), sign * (each.score or 0)))

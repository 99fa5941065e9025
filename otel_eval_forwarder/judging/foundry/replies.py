"""Foundry's runs and output items as typed values, and the verdicts that they give.

Foundry's documents disagree on some fields, so a field of an unexpected type counts as absent.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from otel_eval_forwarder.judging.rubrics import NOT_APPLICABLE
from otel_eval_forwarder.ledger.judgements import CriteriaSet, Judgement, Usage, VerdictName
from otel_eval_forwarder.model.criteria import Criteria
from otel_eval_forwarder.model.text import shortened

BATCH_KEY = "batch_key"  # The metadata by which a run is found again.
FINGERPRINT = "fingerprint"  # The same, for an eval.
_TEXT_CHARACTERS = 4000  # Of a reason or an error. A judge writes a paragraph.

_TOTAL_ROW = "azure_ai_evaluation"  # Among the models' usage, it repeats their sum.
NO_REQUEST = "query list cannot be empty"
# The tool evaluators raise these for a turn without tools, to which they simply do not apply.
_COMPOSITES = ("output_quality", "tool_use_quality")
_UNSUPPORTED_TOOL = re.compile(r"\b(\w{1,40}) tool call is currently not supported")
_NO_TOOLS = re.compile(
    r"tool definitions (input is required|must be provided)|no tool calls found", re.IGNORECASE
)

_LABELS: Mapping[str, VerdictName] = {"pass": "pass", "passed": "pass", "fail": "fail", "failed": "fail"}


@dataclass(frozen=True)
class EvalRun:
    id: str
    status: str
    batch_key: str
    report_url: str
    error: str
    """In the server's words."""
    items: int
    usage: Usage

    @property
    def final(self) -> bool:
        return self.status in ("completed", "failed", "canceled")

    def judged_more_than(self, listed: int) -> bool:
        """Whether a listing of that many items leaves something out. Spent tokens show it without a count."""
        return listed < self.items or (not listed and self.usage.tokens > 0)


@dataclass(frozen=True)
class OutputItem:
    id: str
    turn_id: str
    trace_id: str
    conversation_id: str
    response_id: str
    asked: bool
    """Whether it holds a user's request."""
    response: Literal["empty", "tool_call", "answer"]
    """What its response ends with."""
    error: str
    judgements: tuple[Judgement, ...]


def read_run(reply: Mapping[str, Any]) -> EvalRun:
    url = _text(reply.get("report_url"))
    return EvalRun(
        id=_text(reply.get("id")),
        status=_text(reply.get("status")).lower().replace("cancelled", "canceled"),
        batch_key=_text(_object(reply.get("metadata")).get(BATCH_KEY)),
        report_url=url if url.startswith(("https://", "http://")) else "",
        error=error_text(reply.get("error")),
        items=_count(_object(reply.get("result_counts")).get("total")),
        usage=_run_usage(_objects(reply.get("per_model_usage"))),
    )


def _run_usage(rows: list[Mapping[str, Any]]) -> Usage:
    """The larger of the total row and the other rows' sum, since either may be absent or incomplete."""
    total = sum((_usage(row) for row in rows if row.get("model_name") == _TOTAL_ROW), Usage())
    parts = sum((_usage(row) for row in rows if row.get("model_name") != _TOTAL_ROW), Usage())
    return max(total, parts, key=lambda usage: usage.tokens)


def _usage(row: Mapping[str, Any]) -> Usage:
    names = ("prompt_tokens", "completion_tokens", "total_tokens", "cached_tokens")
    return Usage.reported(*(_count(row.get(name)) for name in names))


def read_item(reply: Mapping[str, Any]) -> OutputItem:
    source = _object(reply.get("datasource_item"))
    error = error_text(_object(reply.get("sample")).get("error"))
    results = _objects(reply.get("results"))
    # A composite evaluator has a result for each of its parts, and its verdict is the one under its own name.
    composites = {one["name"] for one in results if one.get("metric") == one.get("name") in _COMPOSITES}
    overall = (
        one for one in results if _text(one.get("name")) not in composites or one.get("metric") == one["name"]
    )
    judgements = tuple(_judgement(result, error) for result in overall)
    return OutputItem(
        id=_text(reply.get("id")),
        turn_id=_text(source.get("turn_id")),
        trace_id=_text(source.get("trace_id")).lower().replace("-", ""),
        conversation_id=_text(source.get("conversation_id")),
        response_id=_text(source.get("resp_id") or source.get("response_id")),
        asked=_asked(source.get("query", "not given"), judgements),
        response=_ending(_decoded(source.get("response", "not given"))),
        error=error,
        judgements=judgements,
    )


def _asked(query: Any, judgements: tuple[Judgement, ...]) -> bool:
    if any(each.verdict == "errored" and NO_REQUEST in each.reason.lower() for each in judgements):
        return False
    query = _decoded(query)
    return any(m.get("role") == "user" for m in _objects(query)) if isinstance(query, list) else bool(query)


def _ending(response: Any) -> Literal["empty", "tool_call", "answer"]:
    if not response:
        return "empty"
    last = (_objects(response) or [{}])[-1]
    kinds = [part.get("type") for part in _objects(last.get("parts") or last.get("content"))]
    return "tool_call" if "tool_call" in kinds or last.get("role") == "tool" else "answer"


def _decoded(messages: Any) -> Any:
    """An item may give its messages as an array, as that array's JSON, or as plain text."""
    if not isinstance(messages, str):
        return messages
    try:
        return json.loads(messages) if messages.lstrip().startswith("[") else messages.strip()
    except (ValueError, RecursionError):
        return messages


def error_text(error: Any, depth: int = 0) -> str:
    """An error may be null, text, or an object with text at several depths. An empty one is no error."""
    if depth > 8:
        return ""
    if isinstance(error, dict):
        error = [error.get(key) for key in ("code", "message", "error", "details", "innererror")]
    if isinstance(error, list):
        return _text(": ".join(filter(None, (error_text(part, depth + 1) for part in error))))
    return _text(error)


def _judgement(result: Mapping[str, Any], item_error: str) -> Judgement:
    """Error first, then skipped, then the verdict: a judge's failure arrives as `passed: false`."""
    name = _text(result.get("name") or result.get("metric")).removeprefix("builtin.")[:200]
    label, passed, score = (
        _text(result.get("label")).lower(),
        result.get("passed"),
        _number(result.get("score")),
    )
    words = {_text(result.get("status")).lower(), label}
    reason = _text(result.get("reason"))
    error = error_text(_object(result.get("sample")).get("error"))
    if error or words & {"errored", "error"}:
        cause = error or reason or item_error
        if _NO_TOOLS.search(cause):
            return Judgement(name, "skipped", None, "Not applicable: no tool was defined or called.")
        if refused := _UNSUPPORTED_TOOL.search(cause):
            return Judgement(
                name, "skipped", None, f"Not applicable: it cannot judge a call of {refused[1]}."
            )
        return Judgement(name, "errored", None, cause)
    if words & {"skipped", "not_applicable"}:
        return Judgement(name, "skipped", None, reason)
    verdict = ("pass" if passed else "fail") if isinstance(passed, bool) else _LABELS.get(label)
    if verdict is None or (item_error and verdict == "fail" and not score):
        return Judgement(name, "errored", None, item_error or reason or "Foundry gave no verdict.")
    return Judgement(name, "pass" if verdict == "pass" else "fail", score, reason)


def _object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[Mapping[str, Any]]:
    return [_object(entry) for entry in value] if isinstance(value, list) else []


def _text(value: Any) -> str:
    """Fit for any database: no NUL and no lone surrogate."""
    text = shortened(value.strip(), _TEXT_CHARACTERS) if isinstance(value, str) else ""
    return text.replace("\0", " ").encode(errors="replace").decode()


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _count(value: Any) -> int:
    return int(min(max(_number(value) or 0, 0), 2**40))


# One verdict for each turn and evaluator, however many items Foundry made of its trace.

# The first that any item has is the turn's. An errored item might have failed, so it outranks a pass.
_PRECEDENCE = ("fail", "errored", "pass", "skipped")


def verdicts(
    items: Sequence[OutputItem],
    criteria: CriteriaSet,
    subject: Callable[[OutputItem], str],
) -> dict[str, list[Judgement]]:
    """By subject. The evaluators are those that the items name, or else those of the criteria."""
    named = (judgement.evaluator for item in items for judgement in item.judgements)
    evaluators = dict.fromkeys(filter(None, named)) or criteria.by_evaluator
    unasked = criteria.unasked
    judging = [name for name in evaluators if name not in {one.evaluator for one in unasked}]
    grouped: defaultdict[str, list[OutputItem]] = defaultdict(list)
    for item in items:
        grouped[subject(item)].append(item)
    return {
        key: [_combine(_counted(group, name), name, criteria.by_evaluator.get(name)) for name in judging]
        + unasked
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


def _combine(items: Iterable[OutputItem], evaluator: str, criteria: Criteria | None) -> Judgement:
    judgements = []
    for item in items:
        absent = Judgement(evaluator, "errored", None, item.error or "Foundry gave no result.")
        judgements += [each for each in item.judgements if each.evaluator == evaluator] or [absent]
    if criteria and criteria.rubric:
        judgements = [_skipped(each) if each.score == NOT_APPLICABLE else each for each in judgements]
    sign = -1 if criteria and criteria.lower_is_better else 1
    return min(judgements, key=lambda each: (_PRECEDENCE.index(each.verdict), sign * (each.score or 0)))


def _skipped(judgement: Judgement) -> Judgement:
    return Judgement(judgement.evaluator, "skipped", None, f"Not applicable: {judgement.reason}")

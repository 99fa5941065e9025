"""The one way to read scores, which keeps their criteria apart.

Each view has a row for each score of a pick that it covers, with these columns:

- `turn_id`, `criteria_id`, `evaluator`, `level` and `rubric_version` say what was judged, and by what.
- `judge_verdict`, `score`, `reason` and `scored_at` are the judge's. Pass rates read these, since people
  choose what they review.
- `review_verdict`, `note`, `answer`, `drawn` and `reviewed_at` are a person's, and null without a review.
- `verdict` and `changed_at` are the person's if there is a review, and otherwise the judge's.
- `current` says whether the pick's agent is still judged by these criteria.
"""

from sqlalchemy import ColumnElement, FromClause, exists, func, select

from otel_eval_forwarder.ledger.tables import agent_criteria, criteria, picks, reviews, scores


def _is_current(score: FromClause) -> ColumnElement[bool]:
    in_use = (agent_criteria.c.agent == picks.c.agent, agent_criteria.c.criteria_id == score.c.criteria_id)
    return exists().where(*in_use).correlate_except(agent_criteria)


_ROWS = select(
    *scores.c["turn_id", "criteria_id", "evaluator", "score", "reason", "scored_at"],
    *criteria.c["level", "rubric_version"],
    *reviews.c["note", "answer", "drawn", "reviewed_at"],
    scores.c.verdict.label("judge_verdict"),
    reviews.c.verdict.label("review_verdict"),
    func.coalesce(reviews.c.verdict, scores.c.verdict).label("verdict"),
    func.coalesce(reviews.c.reviewed_at, scores.c.scored_at).label("changed_at"),
    _is_current(scores).label("current"),
).select_from(
    scores.join(picks, picks.c.turn_id == scores.c.turn_id)
    .join(criteria, criteria.c.id == scores.c.criteria_id)
    .outerjoin(
        reviews,
        (reviews.c.turn_id == scores.c.turn_id)
        & (reviews.c.evaluator == scores.c.evaluator)
        & (reviews.c.rubric_version == criteria.c.rubric_version),
    )
)
_other = scores.alias("other")
_REPLACED = exists().where(
    _other.c.turn_id == scores.c.turn_id,
    _other.c.evaluator == scores.c.evaluator,
    _is_current(_other)
    | (_other.c.scored_at > scores.c.scored_at)
    | (_other.c.scored_at == scores.c.scored_at) & (_other.c.criteria_id > scores.c.criteria_id),
)

verdicts = _ROWS.where(_is_current(scores)).subquery("verdicts")
"""Scores under the current criteria: one set of criteria for each evaluator, over all an agent's versions."""

all_verdicts = _ROWS.subquery("all_verdicts")
"""Scores under any criteria. Whatever counts them must group by `criteria_id`."""

latest_verdicts = _ROWS.where(_is_current(scores) | ~_REPLACED).subquery("latest_verdicts")
"""One score for each pick and evaluator: the current one, or else the latest. For listing, not counting."""

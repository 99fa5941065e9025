"""A turn's scores, each with any person's review of it."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

import msgspec
from sqlalchemy import Connection, select

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.ledger.criteria import stored_criteria
from otel_eval_forwarder.ledger.verdicts import all_verdicts, latest_verdicts
from otel_eval_forwarder.results.scope import moment
from otel_eval_forwarder.state import chunks


class Review(msgspec.Struct, frozen=True):
    judge_verdict: str
    note: str
    answer: str
    """What the agent should have said."""
    reviewed_at: datetime


class Score(msgspec.Struct, frozen=True, omit_defaults=True):
    evaluator: str
    verdict: str
    """The person's, if it has a review. The score and the reason stay the judge's."""
    score: float | None
    reason: str
    model: str = ""
    rubric_version: str = ""
    review: Review | None = None
    criteria_id: str = ""
    threshold: float | None = None
    current: bool = True
    """False if the agent is no longer judged by these criteria."""


def scores_of(
    db: Connection, turn_ids: Sequence[str], *, every: bool = False
) -> defaultdict[str, list[Score]]:
    """Each pick's latest score by each evaluator, or with `every` its scores under all criteria."""
    view = all_verdicts if every else latest_verdicts
    query = select(view).order_by(view.c.evaluator, view.c.scored_at.desc())
    rows = [row for some in chunks(turn_ids) for row in db.execute(query.where(view.c.turn_id.in_(some)))]
    known, found = stored_criteria(db), defaultdict(list)
    for row in rows:
        criteria = known[row.criteria_id].criteria
        review = None
        if row.review_verdict:
            review = Review(row.judge_verdict, row.note, row.answer, moment(row.reviewed_at))
        found[row.turn_id].append(
            Score(
                row.evaluator,
                row.verdict,
                row.score,
                row.reason,
                model=criteria.model,
                rubric_version=criteria.rubric_version,
                review=review,
                criteria_id=row.criteria_id,
                threshold=criteria.threshold,
                current=bool(row.current),
            )
        )
    return found


def stored_evaluator(db: Connection, given: str) -> str:
    name = given.strip().removeprefix("builtin.")
    known = sorted({each.criteria.evaluator for each in stored_criteria(db).values()})
    if known and name not in known:
        raise UsageError(f"No score by {given!r} is stored. There are scores by {', '.join(known)}.")
    return name

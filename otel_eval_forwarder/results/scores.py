"""A turn's scores, each with any person's review of it."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

import msgspec
from sqlalchemy import Connection, select

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.ledger.reviews import REVIEW_OF_SCORE
from otel_eval_forwarder.ledger.tables import scores
from otel_eval_forwarder.ledger.tables.findings import reviews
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


def scores_of(db: Connection, turn_ids: Sequence[str]) -> defaultdict[str, list[Score]]:
    query = (
        select(
            scores, reviews.c.verdict.label("given"), reviews.c.note, reviews.c.answer, reviews.c.reviewed_at
        )
        .outerjoin_from(scores, reviews, REVIEW_OF_SCORE)
        .order_by(scores.c.evaluator)
    )
    found = defaultdict(list)
    for some in chunks(turn_ids):
        for row in db.execute(query.where(scores.c.turn_id.in_(some))):
            review = Review(row.verdict, row.note, row.answer, moment(row.reviewed_at)) if row.given else None
            verdict = row.given or row.verdict
            found[row.turn_id].append(
                Score(row.evaluator, verdict, row.score, row.reason, row.model, row.rubric_version, review)
            )
    return found


def stored_evaluator(db: Connection, given: str) -> str:
    name = given.strip().removeprefix("builtin.")
    known = sorted(db.scalars(select(scores.c.evaluator).distinct()))
    if known and name not in known:
        raise UsageError(f"No score by {given!r} is stored. There are scores by {', '.join(known)}.")
    return name

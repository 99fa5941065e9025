"""People's verdicts, and the verdict that counts: a person's if there is one, and otherwise the judge's."""

from collections.abc import Mapping

from sqlalchemy import Connection, func, select

from otel_eval_forwarder.ledger.database import storable
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.ledger.tables import scores
from otel_eval_forwarder.ledger.tables.findings import reviews

REVIEW_OF_SCORE = (reviews.c.turn_id == scores.c.turn_id) & (reviews.c.evaluator == scores.c.evaluator)

# One row for each score. Pass rates read `scores` instead, since people choose what they review.
verdicts = (
    select(
        scores.c.turn_id,
        scores.c.evaluator,
        func.coalesce(reviews.c.verdict, scores.c.verdict).label("verdict"),
        func.coalesce(reviews.c.reviewed_at, scores.c.scored_at).label("changed_at"),
    )
    .outerjoin_from(scores, reviews, REVIEW_OF_SCORE)
    .subquery("verdicts")
)


def record_review(
    db: Connection,
    turn_id: str,
    given: Mapping[str, Verdict],
    note: str | None,
    answer: str | None,
    now: float,
) -> None:
    """`given` is by evaluator. A note or an answer of None keeps the earlier review's."""
    texts = {name: storable(text) for name, text in (("note", note), ("answer", answer)) if text is not None}
    for evaluator, verdict in given.items():
        values = {"verdict": verdict, "reviewed_at": now} | texts
        same = (reviews.c.turn_id == turn_id, reviews.c.evaluator == evaluator)
        if not db.execute(reviews.update().where(*same).values(values)).rowcount:
            blank = {"turn_id": turn_id, "evaluator": evaluator, "note": "", "answer": ""}
            db.execute(reviews.insert().values(blank | values))

"""The picks that a judge failed, with its reasons."""

from datetime import datetime

import msgspec
from sqlalchemy import Connection, func, select

from otel_eval_forwarder.ledger.tables import Verdict, batches, contents, picks, scores
from otel_eval_forwarder.results.rates import JUDGED
from otel_eval_forwarder.results.scope import Scope, moment

_LATEST_FIRST = (picks.c.ended_at.desc(), picks.c.turn_id, scores.c.evaluator)


class Failure(msgspec.Struct, frozen=True, kw_only=True):
    trace_id: str
    agent: str
    evaluator: str
    chosen: str
    ended_at: datetime
    score: float | None
    reason: str
    user_text: str | None
    """Its start. None once the content is erased."""
    report_url: str | None


def failures(db: Connection, scope: Scope, *, most: int, skip: int = 0, each: bool = False) -> list[Failure]:
    """The latest first: `most` in all, or with `each` for every agent and evaluator."""
    groups = (picks.c.agent, scores.c.evaluator) if each else None
    place = func.row_number().over(partition_by=groups, order_by=_LATEST_FIRST).label("place")
    ranked = (
        select(scores.c.turn_id, scores.c.evaluator, place)
        .select_from(JUDGED)
        .where(scores.c.verdict == Verdict.FAIL, *scope.conditions())
        .subquery()
    )
    same = (scores.c.turn_id == ranked.c.turn_id) & (scores.c.evaluator == ranked.c.evaluator)
    rows = db.execute(
        select(
            scores, picks.c.agent, picks.c.kind, picks.c.ended_at, contents.c.user_text, batches.c.report_url
        )
        .join_from(ranked, scores, same)
        .join(picks, picks.c.turn_id == ranked.c.turn_id)
        .outerjoin(contents, contents.c.turn_id == ranked.c.turn_id)
        .outerjoin(batches, batches.c.key == picks.c.batch_key)
        .where(ranked.c.place > skip, ranked.c.place <= skip + most)
        .order_by(*_LATEST_FIRST)
    )
    return [
        Failure(
            trace_id=row.turn_id,
            agent=row.agent,
            evaluator=row.evaluator,
            chosen=row.kind,
            ended_at=moment(row.ended_at),
            score=row.score,
            reason=row.reason,
            user_text=row.user_text,
            report_url=row.report_url,
        )
        for row in rows
    ]

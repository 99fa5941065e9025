"""The picks that failed, with the judge's reasons. A person's verdict stands in for the judge's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

import msgspec
from sqlalchemy import Connection, Select, exists, func, select

from otel_eval_forwarder.judging.evaluators import BUILT_IN
from otel_eval_forwarder.ledger.counts import has_label
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.ledger.tables import PICK_JOB, batches, contents, finding_turns, jobs, picks
from otel_eval_forwarder.ledger.verdicts import verdicts
from otel_eval_forwarder.model.labels import Label
from otel_eval_forwarder.model.text import shortened
from otel_eval_forwarder.results.excerpts import SearchTerms
from otel_eval_forwarder.results.scope import PICKED, Scope, moment
from otel_eval_forwarder.results.scores import Review, scores_of
from otel_eval_forwarder.results.search import matching
from otel_eval_forwarder.turns.stored import stored_turn

_ANSWER_CHARACTERS = 500  # As many as are kept of the request.
_FAILED = PICKED.join(
    verdicts, (verdicts.c.turn_id == picks.c.turn_id) & (verdicts.c.verdict == Verdict.FAIL)
)
_LATEST_FIRST = (picks.c.ended_at.desc(), picks.c.turn_id, verdicts.c.evaluator)


class Failure(msgspec.Struct, frozen=True, kw_only=True):
    """One evaluator's failing of one turn."""

    trace_id: str
    span_id: str
    turn_id: str
    agent: str
    evaluator: str
    chosen: str
    pick_reason: str
    ended_at: datetime
    score: float | None
    reason: str
    review: Review | None
    user_text: str | None
    """Its start, as is the answer's. Both are None once the content is erased."""
    answer: str | None
    report_url: str | None


class Failures(msgspec.Struct, frozen=True):
    total: int
    """The turns that match, on all pages."""
    rows: list[Failure]
    """The latest first, with each turn's together."""


def failures(
    db: Connection,
    scope: Scope,
    *,
    most: int,
    skip: int = 0,
    evaluator: str | None = None,
    search: str = "",
    finding: str | None = None,
    single: bool = False,
    label: Label | None = None,
) -> Failures:
    """`most` and `skip` count turns.

    `search` is words that the request, the answer and the reasons must hold between them.
    `finding` takes the examples of one finding, and `single` the failures that are in none.
    """
    conditions = scope.conditions()
    in_finding = exists().where(finding_turns.c.turn_id == picks.c.turn_id, finding_turns.c.counted)
    if evaluator:
        conditions.append(verdicts.c.evaluator == evaluator)
    if finding:
        conditions.append(in_finding.where(finding_turns.c.finding_id == finding, finding_turns.c.failed))
    if single:
        conditions.append(~in_finding.where(finding_turns.c.failed))
    if label:
        conditions.append(has_label(picks.c.turn_id, label))
    failed = defaultdict(list)
    query = select(picks.c.turn_id, verdicts.c.evaluator).select_from(_FAILED).where(*conditions)
    for turn_id, name in db.execute(query.order_by(*_LATEST_FIRST)):
        failed[turn_id].append(name)
    terms = SearchTerms(search)
    turn_ids = matching(db, list(failed), terms) if terms else list(failed)
    return Failures(len(turn_ids), [f for t in turn_ids[skip : skip + most] for f in _rows(db, t, failed[t])])


def safety_failures(scope: Scope) -> Select[str, str, int]:
    """Counts by agent and evaluator."""
    names = [name for name, evaluator in BUILT_IN.items() if not evaluator.needs_model]
    return (
        select(picks.c.agent, verdicts.c.evaluator, func.count())
        .select_from(_FAILED)
        .where(verdicts.c.evaluator.in_(names), *scope.conditions())
        .group_by(picks.c.agent, verdicts.c.evaluator)
    )


def _rows(db: Connection, turn_id: str, evaluators: Sequence[str]) -> Iterator[Failure]:
    row = db.execute(
        select(picks, contents.c.user_text, contents.c.content, batches.c.report_url)
        .outerjoin_from(picks, contents, contents.c.turn_id == picks.c.turn_id)
        .join(jobs, PICK_JOB)
        .outerjoin(batches, batches.c.key == jobs.c.batch_key)
        .where(picks.c.turn_id == turn_id)
    ).first()
    if not row:  # In PostgreSQL, retention can take it between two statements.
        return
    turn = stored_turn(bytes.fromhex(turn_id), row.content) if row.content else None
    for score in scores_of(db, [turn_id])[turn_id]:
        if score.evaluator in evaluators:
            yield Failure(
                trace_id=row.trace_id,
                span_id=row.agent_span_id,
                turn_id=turn_id,
                agent=row.agent,
                evaluator=score.evaluator,
                chosen=row.kind,
                pick_reason=row.reason,
                ended_at=moment(row.ended_at),
                score=score.score,
                reason=score.reason,
                review=score.review,
                user_text=row.user_text,
                answer=shortened(turn.answer, _ANSWER_CHARACTERS) if turn else None,
                report_url=row.report_url,
            )

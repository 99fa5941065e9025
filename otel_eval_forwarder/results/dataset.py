"""Chosen traces, as the rows of a data set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, exists, select

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.tables import Verdict, contents, picks, scores
from otel_eval_forwarder.results.purchases import Score, scores_of
from otel_eval_forwarder.results.scope import PICKED, Scope
from otel_eval_forwarder.state import chunks

_BATCH = 20  # Traces in memory at once, at up to 16 MiB each.


@dataclass(frozen=True)
class Example:
    trace_id: str
    agent: str
    chosen: str
    scores: list[Score]
    content: bytes


def matching(
    db: Connection, scope: Scope, *, verdict: str | None, evaluator: str | None, kind: str | None
) -> list[str]:
    """The picks' trace IDs, oldest first. With `evaluator`, the verdict is that one's alone."""

    if evaluator:
        evaluator = _stored_name(db, evaluator)

    def has(*verdicts: Verdict) -> ColumnElement[bool]:
        own = [scores.c.evaluator == evaluator] if evaluator else []
        return exists().where(scores.c.turn_id == picks.c.turn_id, scores.c.verdict.in_(verdicts), *own)

    failed = has(Verdict.FAIL)
    # A judge that errored might have failed it, and a trace that passed may be used for training.
    passed = has(Verdict.PASS) & ~has(Verdict.FAIL, Verdict.ERRORED)
    query = select(picks.c.turn_id).select_from(PICKED).where(*scope.conditions())
    if verdict:
        query = query.where({"pass": passed, "fail": failed, "none": ~passed & ~failed}[verdict])
    elif evaluator:
        query = query.where(has(*Verdict))
    if kind:
        query = query.where(picks.c.kind == kind)
    return list(db.scalars(query.order_by(picks.c.ended_at, picks.c.turn_id)))


def _stored_name(db: Connection, evaluator: str) -> str:
    name = evaluator.strip().removeprefix("builtin.")
    known = sorted(db.scalars(select(scores.c.evaluator).distinct()))
    if known and name not in known:
        raise UsageError(f"No score by {evaluator!r} is stored. There are scores by {', '.join(known)}.")
    return name


def examples(ledger: Ledger, turn_ids: Sequence[str]) -> Iterator[Example]:
    """Those that still have content. No transaction stays open while a slow reader takes the rows."""
    query = select(picks.c.turn_id, picks.c.agent, picks.c.kind, contents.c.content)
    query = query.join(contents, contents.c.turn_id == picks.c.turn_id)
    for some in chunks(turn_ids, _BATCH):
        with ledger.read() as db:
            rows = {row.turn_id: row for row in db.execute(query.where(picks.c.turn_id.in_(some)))}
            judged = scores_of(db, some)
        for turn_id in some:
            if row := rows.get(turn_id):
                yield Example(turn_id, row.agent, row.kind, judged[turn_id], row.content)

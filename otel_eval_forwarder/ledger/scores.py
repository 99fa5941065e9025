"""Stores scores, each under its criteria."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, Row, select, tuple_

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.criteria import adopt_incomplete, register_criteria
from otel_eval_forwarder.ledger.database import insert, storable
from otel_eval_forwarder.ledger.judgements import Judgement, Scored
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.ledger.tables import contents, picks, scores
from otel_eval_forwarder.model.criteria import Criteria
from otel_eval_forwarder.redaction import Redaction
from otel_eval_forwarder.state import chunks


def store_scores(db: Connection, given: Iterable[tuple[str, Criteria, Judgement]], now: float) -> None:
    """Store each judgement for a subject's ID and criteria. The caller has masked or erased its reason.

    A score replaces the subject's earlier one under the same criteria, but an error never replaces a verdict.
    """
    given = list(given)
    register_criteria(db, {criteria for _, criteria, _ in given}, now)
    rows = {
        (subject_id, criteria): {
            "turn_id": subject_id,
            "criteria_id": criteria.id,
            "evaluator": criteria.evaluator,
            "verdict": judgement.verdict,
            "score": judgement.score,
            "reason": storable(judgement.reason),
            "input_tokens": judgement.usage and judgement.usage.input_tokens,
            "output_tokens": judgement.usage and judgement.usage.output_tokens,
        }
        for subject_id, criteria, judgement in given
    }
    if rows:
        add = insert(db, scores).values(scored_at=now)
        upsert = add.on_conflict_do_update(
            index_elements=list(scores.primary_key),
            set_={column.key: add.excluded[column.key] for column in scores.c if not column.primary_key},
            where=(add.excluded.verdict != Verdict.ERRORED) | (scores.c.verdict == Verdict.ERRORED),
        )
        db.execute(upsert, list(rows.values()))
        adopt_incomplete(db)


def score_picks(
    db: Connection, scored: Mapping[str, Sequence[Scored]], redaction: Redaction, now: float
) -> None:
    """Store picks' scores with their reasons masked. A pick that was erased meanwhile keeps no reason."""
    trace_ids = quotable(db, list(scored))

    def kept(turn_id: str, judgement: Judgement) -> Judgement:
        if turn_id in trace_ids:
            return judgement.masked(redaction, trace_ids[turn_id])
        return replace(judgement, reason="")

    rows = ((id_, criteria, kept(id_, one)) for id_, some in scored.items() for criteria, one in some)
    store_scores(db, rows, now)


def quotable(db: Connection, turn_ids: Sequence[str]) -> dict[str, str]:
    """The trace IDs of the picks that still have their content, and so may be quoted."""
    query = select(picks.c.turn_id, picks.c.trace_id).where(contents.c.turn_id == picks.c.turn_id)
    return {
        t: trace
        for some in chunks(turn_ids)
        for t, trace in db.execute(query.where(picks.c.turn_id.in_(some)))
    }


def unannounced(db: Connection, most: int) -> Sequence[Row[Any]]:
    """Scores that have not been sent as events, each with what an event says of its pick."""
    about = picks.c["trace_id", "agent", "kind", "agent_span_id", "conversation_id"]
    query = select(scores, *about, tables.criteria.c.level).where(
        picks.c.turn_id == scores.c.turn_id, ~scores.c.announced, tables.criteria.c.id == scores.c.criteria_id
    )
    return db.execute(query.limit(most)).all()


def mark_announced(db: Connection, rows: Sequence[Row[Any]]) -> None:
    keys = tuple_(*scores.primary_key).in_([(row.turn_id, row.criteria_id) for row in rows])
    turns = scores.c.turn_id.in_({row.turn_id for row in rows})  # SQLite uses no index for pairs.
    db.execute(scores.update().where(turns, keys).values(announced=True))

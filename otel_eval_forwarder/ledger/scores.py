"""Stores scores, each under its criteria."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from sqlalchemy import Connection, select

from otel_eval_forwarder.ledger.batches import Batch, picks_of
from otel_eval_forwarder.ledger.criteria import register_criteria, use_criteria
from otel_eval_forwarder.ledger.database import insert
from otel_eval_forwarder.ledger.judgements import Judgement
from otel_eval_forwarder.ledger.picks import move
from otel_eval_forwarder.ledger.states import PickState, Verdict
from otel_eval_forwarder.ledger.tables import contents, picks, scores
from otel_eval_forwarder.model.criteria import Criteria
from otel_eval_forwarder.redaction import Redaction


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
            "reason": judgement.reason,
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


def store(
    db: Connection,
    batch: Batch,
    judged: Mapping[str, Sequence[Judgement]],
    notes: Mapping[str, str],
    redaction: Redaction,
    now: float,
) -> int:
    """Returns how many of the batch's picks are scored now. Both mappings are by turn ID."""
    # A reason may quote the conversation, so none is kept for a turn that was erased meanwhile.
    members = select(picks.c.turn_id, picks.c.trace_id, contents.c.turn_id).where(picks_of(batch))
    found = db.execute(members.outerjoin(contents, contents.c.turn_id == picks.c.turn_id)).all()
    scored = [row for row in found if judged.get(row[0])]
    rows = []
    for turn_id, trace_id, quotable in scored:
        move(db, picks.c.turn_id == turn_id, PickState.SCORED, notes.get(turn_id, ""), now)
        for each in judged[turn_id]:
            criteria = Criteria(
                evaluator=each.evaluator,
                judge=batch.judge,
                model=each.model or batch.criteria.model,
                rubric_version=each.rubric_version or batch.criteria.evaluators.get(each.evaluator, ""),
                complete=False,
            )
            kept = each.masked(redaction, trace_id) if quotable else replace(each, reason="")
            rows.append((turn_id, criteria, kept))
    if rows:
        use_criteria(db, batch.agent, {criteria for _, criteria, _ in rows}, now)
    store_scores(db, rows, now)
    return len(scored)

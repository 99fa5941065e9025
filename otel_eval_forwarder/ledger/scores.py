"""Stores a batch's scores, each with what judged it."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, select

from otel_eval_forwarder.ledger.batches import Batch, picks_of
from otel_eval_forwarder.ledger.database import insert
from otel_eval_forwarder.ledger.judgements import Judgement
from otel_eval_forwarder.ledger.picks import move
from otel_eval_forwarder.ledger.states import PickState
from otel_eval_forwarder.ledger.tables import contents, picks, scores
from otel_eval_forwarder.redaction import Redaction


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
        rows += [
            {
                "turn_id": turn_id,
                "evaluator": each.evaluator,
                "verdict": each.verdict,
                "score": each.score,
                "reason": each.masked(redaction, trace_id).reason if quotable else "",
                "model": each.model or batch.criteria.model,
                "rubric_version": each.rubric_version or batch.criteria.evaluators.get(each.evaluator, ""),
                "input_tokens": each.usage and each.usage.input_tokens,
                "output_tokens": each.usage and each.usage.output_tokens,
            }
            for each in judged[turn_id]
        ]
    if rows:
        db.execute(insert(db, scores).values(scored_at=now, judge=batch.judge).on_conflict_do_nothing(), rows)
    return len(scored)

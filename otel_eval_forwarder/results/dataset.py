"""Chosen turns, as the rows of a data set."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, Exists, exists, select

from otel_eval_forwarder.ledger.counts import has_label
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.ledger.tables import (
    PICK_JOB,
    batches,
    contents,
    finding_turns,
    findings,
    jobs,
    pick_labels,
    picks,
)
from otel_eval_forwarder.ledger.verdicts import latest_verdicts as verdicts
from otel_eval_forwarder.model.labels import TOOL, VERSION
from otel_eval_forwarder.redaction.placeholders import masked_in
from otel_eval_forwarder.results.scope import EVERYTHING, PICKED, Scope, moment
from otel_eval_forwarder.results.scores import Score, scores_of, stored_evaluator
from otel_eval_forwarder.results.weights import sampling_weights
from otel_eval_forwarder.sampling.choice import most_diverse
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.turns.messages import Message, Text, Turn
from otel_eval_forwarder.turns.row_formats import Row, agent_row, chat_row, evaluation_row
from otel_eval_forwarder.turns.stored import read_stored, stored_turn
from otel_eval_forwarder.turns.summary import Rules

_BATCH = 20  # Turns in memory at once, at up to 16 MiB each.


def matching(
    db: Connection,
    scope: Scope,
    *,
    verdict: str | None = None,
    evaluator: str | None = None,
    kind: str | None = None,
    finding: str | None = None,
    reviewed: bool = False,
    version: str | None = None,
) -> list[str]:
    """The picks' turn IDs, oldest first. With `evaluator`, the verdict is that one's alone."""
    own = [verdicts.c.evaluator == stored_evaluator(db, evaluator)] if evaluator else []

    def has(*any_of: Verdict) -> Exists:
        return exists().where(verdicts.c.turn_id == picks.c.turn_id, verdicts.c.verdict.in_(any_of), *own)

    failed = has(Verdict.FAIL)
    # A judge that errored might have failed it, and a turn that passed may be used for training.
    passed = has(Verdict.PASS) & ~has(Verdict.FAIL, Verdict.ERRORED)
    query = select(picks.c.turn_id).select_from(PICKED).where(*scope.conditions())
    if verdict:
        query = query.where({"pass": passed, "fail": failed, "none": ~passed & ~failed}[verdict])
    elif evaluator:
        query = query.where(has(*Verdict))
    if kind:
        query = query.where(picks.c.kind == kind)
    if version:
        query = query.where(has_label(picks.c.turn_id, (VERSION, version)))
    if reviewed:
        query = query.where(has(*Verdict).where(verdicts.c.review_verdict.is_not(None)))
    if finding:
        examples = select(finding_turns.c.turn_id).where(finding_turns.c.counted, finding_turns.c.failed)
        query = query.where(picks.c.turn_id.in_(examples.where(finding_turns.c.finding_id == finding)))
        # A review counts at once, and a finding's examples are only renewed later.
        failed_by = select(findings.c.evaluator).where(findings.c.id == finding).scalar_subquery()
        still_fails = (verdicts.c.evaluator == failed_by, verdicts.c.verdict == Verdict.FAIL)
        query = query.where(exists().where(verdicts.c.turn_id == picks.c.turn_id, *still_fails))
    return list(db.scalars(query.order_by(picks.c.ended_at, picks.c.turn_id)))


def most_diverse_picks(ledger: Ledger, turn_ids: Sequence[str], count: int) -> list[str]:
    """That many of the picks, as the sampler would spread them, in their given order."""
    summaries = []
    for some in chunks(turn_ids, _BATCH):
        with ledger.read() as db:
            stored: dict[str, bytes] = dict(
                db.execute(
                    select(*contents.c["turn_id", "content"]).where(contents.c.turn_id.in_(some))
                ).all()
            )
        summaries += [read_stored(bytes.fromhex(id_), stored[id_], Rules()) for id_ in some if id_ in stored]
    return [summaries[place].turn_id.hex() for place in sorted(most_diverse(summaries, count))]


def exported(
    ledger: Ledger, turn_ids: Sequence[str], row_format: str, scope: Scope = EVERYTHING
) -> Iterator[Row]:
    """The rows of the picks that still have content, with their weights in the scope's pass rates.

    No transaction stays open while a slow reader takes the rows.
    """
    query = (
        select(*picks.c["turn_id", "agent", "kind", "reason", "ended_at", "conversation_id"])
        .add_columns(contents.c.content, batches.c.judge)
        .join_from(picks, contents, contents.c.turn_id == picks.c.turn_id)
        .join(jobs, PICK_JOB)
        .outerjoin(batches, batches.c.key == jobs.c.batch_key)
    )
    with ledger.read() as db:
        weights = sampling_weights(db, scope) if row_format != "chat" else {}
    for some in chunks(turn_ids, _BATCH):
        with ledger.read() as db:
            found = {pick.turn_id: pick for pick in db.execute(query.where(picks.c.turn_id.in_(some)))}
            judged, labels = scores_of(db, some), _labels(db, some)
        for pick in (found[turn_id] for turn_id in some if turn_id in found):
            scores, weight = judged[pick.turn_id], weights.get(pick.turn_id, {})
            row = dataset_row(row_format, bytes.fromhex(pick.turn_id), pick.content, _right_answer(scores))
            if row and row_format != "chat":
                row |= {
                    "agent": pick.agent,
                    "level": scope.level,
                    "time": moment(pick.ended_at),
                    "conversation_id": pick.conversation_id or None,
                    "labels": labels[pick.turn_id],
                    "chosen": pick.kind,
                    "reason": pick.reason,
                    "weight": next(
                        (weight.get(s.criteria_id, 0) for s in scores if s.verdict != Verdict.ERRORED), 0
                    ),
                    "masked": masked_in(msgspec.json.encode(row)),
                    "judge": pick.judge if scores else None,
                    "scores": [
                        msgspec.to_builtins(s) | {"weight": weight.get(s.criteria_id, 0)} for s in scores
                    ],
                }
            if row:
                yield row


def _labels(db: Connection, turn_ids: Sequence[str]) -> defaultdict[str, dict[str, Any]]:
    """Each pick's labels by name. `tool` has a list, and any other label one value."""
    found = defaultdict[str, dict[str, Any]](dict)
    query = select(pick_labels).where(pick_labels.c.turn_id.in_(turn_ids), pick_labels.c.name != "")
    for turn_id, name, value in db.execute(query.order_by(pick_labels.c.name, pick_labels.c.value)):
        found[turn_id][name] = [*found[turn_id].get(name, ()), value] if name == TOOL else value
    return found


def dataset_row(row_format: str, turn_id: bytes, packed: bytes, right_answer: str = "") -> Row | None:
    """None if no turn can be read. A chat row holds only what fine-tuning accepts."""
    turn = stored_turn(turn_id, packed)
    if turn is None or not turn.user_text:
        return None
    if row_format == "chat":
        return chat_row(_answering(turn, right_answer) if right_answer else turn)
    summary = read_stored(turn_id, packed, Rules())
    ids = {"trace_id": summary.trace_id.hex(), "span_id": summary.agent_span_id.hex()}
    row = ids | (agent_row(turn) if row_format == "agent" else evaluation_row(turn))
    return row | {"ground_truth": right_answer} if right_answer else row


def _right_answer(scores: Sequence[Score]) -> str:
    given = [(s.review.reviewed_at, s.review.answer) for s in scores if s.review and s.review.answer]
    return max(given)[1] if given else ""


def _answering(turn: Turn, answer: str) -> Turn:
    reply = Message.of("assistant", [Text(answer)])
    return msgspec.structs.replace(turn, response=(*turn.steps, reply), reply=reply)

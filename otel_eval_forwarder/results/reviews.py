"""A person's check of the judge, and how often the two agree."""

import msgspec
from sqlalchemy import Connection, func, select

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.foundry import identifiers
from otel_eval_forwarder.ledger.reviews import record_review
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.ledger.tables import contents, picks, scores
from otel_eval_forwarder.ledger.verdicts import all_verdicts
from otel_eval_forwarder.redaction import NO_REDACTION, Redaction
from otel_eval_forwarder.results.scope import EVERYTHING, PICKED, NotFoundError, Scope
from otel_eval_forwarder.results.scores import Score, scores_of

MAX_CHARACTERS = 20_000  # Of a note or an answer. Several pages, and well within a form's size.


class Agreement(msgspec.Struct, frozen=True, kw_only=True):
    """Of the judge's passes and fails that a person reviewed. People choose those, so it is no sample."""

    evaluator: str
    criteria_id: str
    reviewed: int
    agreed: int
    share: float
    fails_reviewed: int
    fails_overturned: int
    passes_reviewed: int
    passes_overturned: int


def review(
    db: Connection,
    pasted: str,
    verdict: str,
    *,
    evaluator: str | None = None,
    span_id: str | None = None,
    note: str | None = None,
    answer: str | None = None,
    redaction: Redaction = NO_REDACTION,
    now: float,
) -> tuple[str, list[Score]]:
    """Takes a writing transaction. Returns the turn's ID, and its scores as they are now."""
    if verdict not in (Verdict.PASS, Verdict.FAIL):
        raise UsageError("A verdict is `pass` or `fail`.")
    if max(len(note or ""), len(answer or "")) > MAX_CHARACTERS:
        raise UsageError(f"A note or an answer takes at most {MAX_CHARACTERS:,} characters.")
    turn_id = _scored_turn(db, identifiers.trace_id(pasted), span_id)
    if (note or answer) and not db.scalar(select(contents.c.turn_id).where(contents.c.turn_id == turn_id)):
        raise UsageError("That turn's content was purged or has aged out, so it takes no note or answer.")
    names = _evaluators(scores_of(db, [turn_id])[turn_id], Verdict(verdict), evaluator)
    trace_id = bytes.fromhex(
        db.execute(select(picks.c.trace_id).where(picks.c.turn_id == turn_id)).scalar_one()
    )
    note, answer = (text and redaction.text(text, trace_id) for text in (note, answer))
    record_review(db, turn_id, dict.fromkeys(names, Verdict(verdict)), note, answer, now)
    return turn_id, scores_of(db, [turn_id])[turn_id]


def agreement(db: Connection, scope: Scope = EVERYTHING, *, every: bool = False) -> list[Agreement]:
    """For each evaluator's current criteria, or with `every` for all criteria."""
    view = all_verdicts.c
    failed, passed = view.judge_verdict == Verdict.FAIL, view.judge_verdict == Verdict.PASS
    differs = view.judge_verdict != view.review_verdict
    counts = (func.count().filter(test) for test in (failed, failed & differs, passed, passed & differs))
    query = (
        select(view.evaluator, view.criteria_id, *counts)
        .select_from(PICKED.join(all_verdicts, view.turn_id == picks.c.turn_id))
        .where(failed | passed, view.review_verdict.is_not(None), *scope.conditions())
        .group_by(view.evaluator, view.criteria_id)
        .order_by(view.evaluator, view.criteria_id)
    )
    rows = db.execute(query if every else query.where(view.current))
    return [
        Agreement(
            evaluator=evaluator,
            criteria_id=criteria_id,
            reviewed=fails + passes,
            agreed=fails + passes - wrong_fails - wrong_passes,
            share=1 - (wrong_fails + wrong_passes) / (fails + passes),
            fails_reviewed=fails,
            fails_overturned=wrong_fails,
            passes_reviewed=passes,
            passes_overturned=wrong_passes,
        )
        for evaluator, criteria_id, fails, wrong_fails, passes, wrong_passes in rows
    ]


def _scored_turn(db: Connection, given: str, span_id: str | None) -> str:
    query = select(picks.c.turn_id, picks.c.agent_span_id).join(scores, scores.c.turn_id == picks.c.turn_id)
    query = query.where((picks.c.trace_id == given) | (picks.c.turn_id == given))
    if span_id:
        query = query.where(picks.c.agent_span_id == span_id.strip().lower())
    found = dict(db.execute(query.order_by(picks.c.started_at)).all())
    if not found:
        turn = f"span {span_id[:40]!r} of " if span_id else ""
        raise NotFoundError(f"No score of {turn}trace {given} is stored. `explain` says what became of it.")
    if len(found) > 1:
        spans = ", ".join(list(found.values())[:10])
        raise UsageError(f"{len(found)} turns of that trace were judged. Name one with --span-id: {spans}.")
    return str(next(iter(found)))


def _evaluators(judged: list[Score], verdict: Verdict, named: str | None) -> list[str]:
    """Unless one is named, a pass is for all that applied, and a fail for those that the judge failed."""
    names = [score.evaluator for score in judged]
    if named:
        if (name := named.strip().removeprefix("builtin.")) not in names:
            raise UsageError(f"That turn has no score by {named!r}. It has scores by {', '.join(names)}.")
        return [name]
    by_judge = {s.evaluator: s.review.judge_verdict if s.review else s.verdict for s in judged}
    applied = [name for name in names if by_judge[name] != Verdict.SKIPPED] or names
    if verdict is Verdict.PASS or len(applied) == 1:
        return applied
    if failed := [s.evaluator for s in judged if Verdict.FAIL in (s.verdict, by_judge[s.evaluator])]:
        return failed
    raise UsageError(f"No evaluator failed that turn. Name the one that should have: {', '.join(applied)}.")

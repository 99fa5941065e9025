"""People's verdicts on judged turns: giving, importing and listing them, and how often the judge agrees."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import msgspec
from sqlalchemy import Connection, func, select

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.foundry import identifiers
from otel_eval_forwarder.ledger.reviews import record_review
from otel_eval_forwarder.ledger.states import Kind, Verdict
from otel_eval_forwarder.ledger.tables import contents, picks, scores
from otel_eval_forwarder.ledger.verdicts import all_verdicts
from otel_eval_forwarder.redaction import NO_REDACTION, Redaction
from otel_eval_forwarder.results.review_file import ReviewRow
from otel_eval_forwarder.results.scope import EVERYTHING, PICKED, NotFoundError, Scope, moment
from otel_eval_forwarder.results.scores import Review, Score, scores_of

MAX_CHARACTERS = 20_000  # Of a note or an answer. Several pages, and well within a form's size.
_LISTED_ERRORS = 10


class Agreement(msgspec.Struct, frozen=True, kw_only=True):
    """Counts the judge's passes and fails that a person reviewed, whether drawn at random or not."""

    evaluator: str
    criteria_id: str
    reviewed: int
    agreed: int
    share: float
    fails_reviewed: int
    fails_overturned: int
    passes_reviewed: int
    passes_overturned: int


class ListedReview(msgspec.Struct, frozen=True, kw_only=True):
    trace_id: str
    span_id: str
    turn_id: str
    agent: str
    evaluator: str
    verdict: str
    judge_verdict: str
    note: str
    answer: str
    random: bool
    """Whether the review queue drew the pick at random."""
    reviewed_at: datetime


@dataclass(frozen=True, kw_only=True)
class Remarks:
    """What a person writes beside a verdict. None keeps the stored text."""

    note: str | None = None
    answer: str | None = None
    note_shown: str | None = None
    """The `text_hash` of the note that a form showed. None replaces whatever note is stored."""
    answer_shown: str | None = None


_NO_REMARKS = Remarks()


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def review(
    db: Connection,
    pasted: str,
    verdict: str,
    *,
    evaluator: str | None = None,
    span_id: str | None = None,
    remarks: Remarks = _NO_REMARKS,
    redaction: Redaction = NO_REDACTION,
    now: float,
) -> tuple[str, list[Score]]:
    """Takes a writing transaction. Returns the turn's ID, and its scores as they are now."""
    turn_id, given = _verdicts_meant(db, pasted, verdict, evaluator, span_id)
    _record(db, turn_id, given, remarks, redaction, now)
    return turn_id, scores_of(db, [turn_id])[turn_id]


def review_blind(
    db: Connection,
    turn_id: str,
    asked: Collection[str],
    failed: Collection[str],
    *,
    at_random: bool,
    remarks: Remarks,
    redaction: Redaction,
    now: float,
) -> None:
    """Stores an answer to the review queue. The turn passes each `asked` evaluator that is not `failed`."""
    kind = db.scalar(select(picks.c.kind).where(picks.c.turn_id == turn_id))
    judged = {score.evaluator for score in scores_of(db, [turn_id])[turn_id]}
    if not asked or not set(failed) <= set(asked) <= judged:
        raise UsageError("That turn has no such scores any more, so nothing was changed.")
    drawn = at_random and kind == Kind.BASELINE
    passes = {name: Verdict.PASS for name in asked if name not in failed}
    _record(db, turn_id, dict.fromkeys(failed, Verdict.FAIL), remarks, redaction, now, drawn=drawn)
    _record(db, turn_id, passes, _NO_REMARKS if failed else remarks, redaction, now, drawn=drawn)


def import_reviews(
    db: Connection, name: str, rows: Sequence[ReviewRow], redaction: Redaction, now: float
) -> set[str]:
    """Stores a file's verdicts, and returns the turns' IDs. Any wrong row raises, to undo the transaction."""
    errors: list[str] = []
    earlier: dict[tuple[str, str], ReviewRow] = {}
    for row in rows:
        try:
            turn_id, given = _verdicts_meant(db, row.id or "", row.verdict or "", row.evaluator, row.span_id)
            for evaluator in given:
                if (other := earlier.setdefault((turn_id, evaluator), row)).verdict != row.verdict:
                    raise UsageError(
                        f"Line {other.line} gives that turn the opposite verdict for {evaluator}."
                    )
            _record(db, turn_id, given, Remarks(note=row.note, answer=row.answer), redaction, now)
        except (UsageError, NotFoundError) as error:
            errors.append(f"Line {row.line}: {error}")
    if errors:
        more = f" {len(errors) - _LISTED_ERRORS} more are wrong." if errors[_LISTED_ERRORS:] else ""
        raise UsageError(f"Nothing was imported from {name}. {' '.join(errors[:_LISTED_ERRORS])}{more}")
    return {turn_id for turn_id, _ in earlier}


def listed_reviews(db: Connection, scope: Scope) -> list[ListedReview]:
    """Those of both levels, the latest first, each beside the judge's latest verdict on its question."""
    view = all_verdicts.c
    rows = db.execute(
        select(*picks.c["trace_id", "agent_span_id", "agent"], all_verdicts)
        .select_from(PICKED.join(all_verdicts, view.turn_id == picks.c.turn_id))
        .where(view.review_verdict.is_not(None), *replace(scope, both_levels=True).conditions())
        .order_by(view.reviewed_at.desc(), view.turn_id, view.evaluator, view.scored_at)
    )
    return [
        ListedReview(
            trace_id=row.trace_id,
            span_id=row.agent_span_id,
            turn_id=row.turn_id,
            agent=row.agent,
            evaluator=row.evaluator,
            verdict=row.review_verdict,
            judge_verdict=row.judge_verdict,
            note=row.note,
            answer=row.answer,
            random=bool(row.drawn),
            reviewed_at=moment(row.reviewed_at),
        )
        for row in {(row.turn_id, row.evaluator, row.rubric_version): row for row in rows}.values()
    ]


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


def _verdicts_meant(
    db: Connection, pasted: str, verdict: str, evaluator: str | None, span_id: str | None
) -> tuple[str, dict[str, Verdict]]:
    """The turn that a person named, and their verdict for each evaluator that they mean."""
    if verdict not in (Verdict.PASS, Verdict.FAIL):
        raise UsageError(f"A verdict is `pass` or `fail`, not {verdict[:40]!r}.")
    turn_id = _scored_turn(db, identifiers.trace_id(pasted), span_id)
    names = _evaluators(scores_of(db, [turn_id])[turn_id], Verdict(verdict), evaluator)
    return turn_id, dict.fromkeys(names, Verdict(verdict))


def _record(
    db: Connection,
    turn_id: str,
    given: Mapping[str, Verdict],
    remarks: Remarks,
    redaction: Redaction,
    now: float,
    *,
    drawn: bool = False,
) -> None:
    stored = {score.evaluator: score.review for score in scores_of(db, [turn_id])[turn_id]}
    trace_id = db.execute(select(picks.c.trace_id).where(picks.c.turn_id == turn_id)).scalar_one()
    has_content = db.scalar(select(contents.c.turn_id).where(contents.c.turn_id == turn_id))
    for evaluator, verdict in given.items():
        texts = _merged(remarks, stored[evaluator])
        if any(texts) and not has_content:
            raise UsageError("That turn's content was purged or has aged out, so it takes no note or answer.")
        if any(len(text or "") > MAX_CHARACTERS for text in texts):
            raise UsageError(f"A note or an answer takes at most {MAX_CHARACTERS:,} characters.")
        note, answer = (text and redaction.text(text, bytes.fromhex(trace_id)) for text in texts)
        record_review(db, turn_id, {evaluator: verdict}, note, answer, now, drawn=drawn)


def _merged(remarks: Remarks, stored: Review | None) -> tuple[str | None, str | None]:
    """The note and the answer to store. A form replaces only a text that it showed, and adds to any other."""
    old_note, old_answer = (stored.note, stored.answer) if stored else ("", "")
    note, added_note = _edited(remarks.note, remarks.note_shown, old_note)
    answer, other_answer = _edited(remarks.answer, remarks.answer_shown, old_answer)
    if added_note or other_answer:
        parts = (
            old_note if note is None else note,
            added_note,
            other_answer and f"Another right answer: {other_answer}",
        )
        note = "\n\n".join(filter(None, parts))
    return note, answer


def _edited(text: str | None, shown: str | None, stored: str) -> tuple[str | None, str]:
    """Returns the text that replaces the stored one, if any, and the text that must be kept beside it."""
    if text is None or text_hash(text) == shown:
        return None, ""
    if not stored or shown in (None, text_hash(stored)):
        return text, ""
    return None, "" if text in stored else text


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
        raise UsageError(f"{len(found)} turns of that trace were judged. Name one by its span ID: {spans}.")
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

"""Why one turn was or was not chosen, and what became of it.

Two stores know of a turn. The intake of the replica that received it has its outcome. The ledger has the
rest, if it was still a candidate when its window closed.
"""

import time
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, select

from otel_eval_forwarder.intake.view import CANDIDATE, PUBLISHED, LocalDecision, find_decisions
from otel_eval_forwarder.judging.foundry import identifiers
from otel_eval_forwarder.ledger.conversations import State
from otel_eval_forwarder.ledger.overdue import oldest_shown
from otel_eval_forwarder.ledger.selections import SERVE
from otel_eval_forwarder.ledger.states import Note
from otel_eval_forwarder.ledger.tables import (
    PICK_JOB,
    batches,
    contents,
    conversation_turns,
    conversations,
    decisions,
    evaluated,
    jobs,
    picks,
    refusals,
    selections,
)
from otel_eval_forwarder.ledger.texts import redaction_of
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.outcomes import Hint, Outcome
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.results.scope import NotFoundError, moment
from otel_eval_forwarder.results.scores import Score, scores_of
from otel_eval_forwarder.results.traffic import REFUSED
from otel_eval_forwarder.sampling import reasons
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.agents import as_label
from otel_eval_forwarder.turns.conversations import refused, subject_id
from otel_eval_forwarder.turns.hints import hint_text
from otel_eval_forwarder.turns.messages import Turn
from otel_eval_forwarder.turns.stored import stored_turn
from otel_eval_forwarder.turns.summary import Summary

_EVALUATED, _OPEN, _IN_CONVERSATION = "evaluated", "open", "in_conversation"
_REASONS = {reason.value: reason.text for reason in Reason} | {
    CANDIDATE: "It is a candidate in the open window. Picks are made when that closes, or on `flush`.",
    PUBLISHED: "It was shortlisted, and the choice among the shortlisted is not recorded yet.",
    _IN_CONVERSATION: "It was not picked by itself. It is known here as a turn of its conversation.",
    _OPEN: "It can be picked once it has been quiet for long enough, and its window has closed.",
    _EVALUATED: "It was sent by `evaluate`, or as a pick that is now past retention. It is not picked again.",
}
_MEANINGS = {outcome.value: outcome.meaning for outcome in Outcome}
_PICKED_AS = {
    Reason.BASELINE.value: "Chosen for the random baseline",
    Reason.SUSPECT.value: "Chosen as a suspect",
    Reason.REQUESTED.value: "Chosen on request",
}
_MEMBER = conversation_turns.c
_WINDOW = (selections.c.agent, selections.c.window_start, selections.c.window_end)


class Explanation(msgspec.Struct, frozen=True, kw_only=True):
    """What is not known, or does not apply, is None."""

    trace_id: str
    span_id: str | None = None
    turn_id: str
    level: Level = Level.TURN
    """A conversation has its own ID, a hash, as its `trace_id` and its `turn_id`."""
    conversation_id: str | None = None
    conversation: str | None = None
    """For a turn: the ID of the conversation that it is in, if that is picked or still open."""
    turns: list[str] = msgspec.field(default_factory=list)
    """For a conversation: the IDs of its turns."""
    agent: str | None = None
    outcome: str | None = None
    hint: str | None = None
    hint_code: str | None = None
    settled_at: datetime | None = None
    window_start: datetime | None = None
    window_end: datetime | None = None
    user_text: str | None = None
    chosen: str | None = None
    reason: str | None = None
    why: str
    suspicion: float | None = None
    """For a suspect, from 0 to 1. Once there are verdicts, it is about its chance of failing."""
    like: str | None = None
    """The judged failure that a suspect is most like."""
    duplicate_of: str | None = None
    distance: float | None = None
    nearest: str | None = None
    nearest_user_text: str | None = None
    junk: bool | None = None
    stands_for: float | None = None
    state: str | None = None
    note: str | None = None
    judge: str | None = None
    run_id: str | None = None
    report_url: str | None = None
    scores: list[Score] = msgspec.field(default_factory=list)

    @property
    def summary(self) -> str:
        if self.chosen:
            reason = Reason.BASELINE if self.chosen == "baseline" else self.reason
            return _PICKED_AS.get(reason or "", "Chosen as a diverse pick")
        if self.reason in (CANDIDATE, PUBLISHED, _OPEN):
            return "Not decided yet"
        if self.reason == _EVALUATED:
            return "Already judged"
        if self.outcome == Outcome.NO_RESPONSE:
            return "Paused" if self.hint_code == Hint.PAUSED else "Unanswered"
        return "Not chosen" if self.reason else "Refused"


def turns_of(db: Connection, settings: Settings, pasted: str) -> list[str]:
    """The IDs of a trace's known turns, earliest first. The ID of a later turn gives that one alone."""
    given = _subject_named(db, pasted)
    local = [one.turn_id.hex() for one in find_decisions(settings.state_dir, bytes.fromhex(given))]
    return list(dict.fromkeys([*local, *picks_of(db, given)])) or [given]


def picks_of(db: Connection, trace_id: str) -> list[str]:
    query = select(picks.c.turn_id).where(picks.c.trace_id == trace_id)
    return list(db.scalars(query.order_by(picks.c.started_at)))


def explanation(db: Connection, settings: Settings, pasted: str) -> tuple[Explanation, Turn | None]:
    """Explain the turn with that ID, or a trace's first known one. Also gives its content, if stored."""
    turn_id = _subject_named(db, pasted)
    if turn_id not in (turn_ids := turns_of(db, settings, turn_id)):
        turn_id = turn_ids[0]
    decided = find_decisions(settings.state_dir, bytes.fromhex(turn_id))
    local = next((one for one in decided if one.turn_id.hex() == turn_id), None)
    known = (_from_intake(db, local) if local else {}) | (_as_pick(db, turn_id) or _as_candidate(db, turn_id))
    known = known or _as_evaluated(db, turn_id) or _as_example(db, turn_id)
    known = _as_conversation(db, turn_id, known) or known or _as_member(db, turn_id)
    if not known:
        raise NotFoundError(_unknown(settings, turn_id))
    code = known.get("reason") or known["outcome"]
    defaults: dict[str, Any] = {"trace_id": turn_id, "why": (_MEANINGS | _REASONS).get(code, code)}
    content = db.scalar(select(contents.c.content).where(contents.c.turn_id == turn_id))
    if (
        not content
        and local
        and local.content
        and local.decided_at >= oldest_shown(db, settings, time.time())
    ):
        content = redaction_of(db.dialect).stored(local.content)
    turn = stored_turn(bytes.fromhex(turn_id), content) if content else None
    defaults["conversation"] = db.scalar(select(_MEMBER.subject_id).where(_MEMBER.turn_id == turn_id))
    return Explanation(turn_id=turn_id, user_text=turn.asked if turn else None, **defaults | known), turn


def _subject_named(db: Connection, pasted: str) -> str:
    """The ID of a trace or a turn, or of the conversation that the application calls so."""
    hashed = subject_id(as_label(pasted.strip())).hex()
    return db.scalar(select(conversations.c.id).where(conversations.c.id == hashed)) or identifiers.trace_id(
        pasted
    )


def _as_conversation(db: Connection, id_: str, known: dict[str, Any]) -> dict[str, Any]:
    """What is `known` of it as a pick or a candidate, with what is known of it as a conversation."""
    row = db.execute(select(conversations).where(conversations.c.id == id_)).first()
    if not row and known.get("level") != Level.CONVERSATION:
        return {}
    if row and not known:
        why = refused(b"", row.agent, (), Hint(row.obstacle)) if row.obstacle else None
        reason = Reason.REDUNDANT if row.state == State.ENDED else _OPEN
        known = {"agent": row.agent} | (_outcome(why) if why else {"reason": reason})
    turns = select(_MEMBER.turn_id).where(_MEMBER.subject_id == id_).order_by(_MEMBER.started_at)
    return known | {"level": Level.CONVERSATION, "span_id": None, "turns": list(db.scalars(turns))}


def _as_member(db: Connection, turn_id: str) -> dict[str, Any]:
    """A conversation's page links to its turns, which another replica may have received."""
    row = db.execute(select(_MEMBER.trace_id, _MEMBER.agent).where(_MEMBER.turn_id == turn_id)).first()
    return {**row._asdict(), "reason": _IN_CONVERSATION} if row else {}


def _unknown(settings: Settings, trace_id: str) -> str:
    elsewhere = " In a fleet, only the replica that received a trace knows it, unless it was shortlisted."
    return (
        f"Nothing is stored about trace {trace_id}. It has not arrived, has not settled yet (that takes "
        f"{settings.settle_seconds:g} s, or {settings.trace_timeout_seconds:g} s without its root span), "
        f"or is past retention ({settings.retention_days:g} days or {settings.max_decisions:,} turns)."
        f"{elsewhere if settings.database_url else ''}"
    )


def _from_intake(db: Connection, local: LocalDecision) -> dict[str, Any]:
    at = local.decided_at
    during = (selections.c.window_end > at, selections.c.window_start <= at, selections.c.chosen_at >= at)
    query = select(*_WINDOW).where(
        selections.c.agent == local.agent,
        selections.c.source == SERVE,
        selections.c.level == Level.TURN,
        *during,
    )
    selection = db.execute(query.limit(1)).first()
    return {
        "trace_id": local.trace_id.hex(),
        "span_id": local.span_id.hex() or None,
        "agent": local.agent,
        **_outcome(local),
        "reason": local.reason or None,
        "settled_at": moment(at),
        **(_window(selection) if selection else {}),
        **(_as_copy(db, local.original.hex()) if local.original else {}),
    }


def _outcome(stored: LocalDecision | Summary | Row[*tuple[Any, ...]]) -> dict[str, Any]:
    hint = hint_text(stored.outcome, stored.hint_code, stored.hint_detail)
    return {"outcome": stored.outcome, "hint": hint or None, "hint_code": stored.hint_code or None}


def _as_copy(db: Connection, original: str) -> dict[str, Any]:
    """An exact copy is as near to a pick as the turn that it repeats."""
    if db.scalar(select(picks.c.turn_id).where(picks.c.turn_id == original)):
        return {"duplicate_of": original, "distance": 0.0} | _nearest(db, original)
    theirs = _as_candidate(db, original)
    return {"duplicate_of": original} | {
        k: theirs.get(k) for k in ("distance", "nearest", "nearest_user_text")
    }


def _as_pick(db: Connection, turn_id: str) -> dict[str, Any]:
    row = db.execute(
        select(picks, *jobs.c["state", "note_code", "note_detail"], selections.c.level, *_WINDOW[1:])
        .add_columns(batches.c.judge, batches.c.run_id, batches.c.report_url)
        .join_from(picks, selections, selections.c.id == picks.c.selection_id)
        .join(jobs, PICK_JOB)
        .outerjoin(batches, batches.c.key == jobs.c.batch_key)
        .where(picks.c.turn_id == turn_id)
    ).first()
    if not row:
        return {}
    scores = scores_of(db, [turn_id])[turn_id]
    return _decided(db, row.decision, row) | {
        "trace_id": row.trace_id,
        "span_id": row.agent_span_id or None,
        "level": Level(row.level),
        "conversation_id": row.conversation_id or None,
        "state": row.state,
        "note": Note(row.note_code, row.note_detail).text or None,
        "judge": row.judge if scores else None,
        "run_id": row.run_id,
        "report_url": row.report_url,
        "scores": scores,
    }


def _as_candidate(db: Connection, turn_id: str) -> dict[str, Any]:
    query = select(decisions.c.record, *_WINDOW).join_from(
        decisions, selections, selections.c.id == decisions.c.selection_id
    )
    row = db.execute(query.where(decisions.c.turn_id == turn_id)).first()
    return _decided(db, row.record, row) if row else {}


def _as_evaluated(db: Connection, turn_id: str) -> dict[str, Any]:
    found = db.scalar(select(evaluated.c.turn_id).where(evaluated.c.turn_id == turn_id))
    return {"reason": _EVALUATED} if found else {}


def _as_example(db: Connection, trace_id: str) -> dict[str, Any]:
    """The pages link to each refusal's example, which another replica may have received."""
    query = select(*refusals.c["outcome", "hint_code", "hint_detail"], *_WINDOW).select_from(REFUSED)
    row = db.execute(query.where(refusals.c.example == trace_id)).first()
    return _window(row) | _outcome(row) if row else {}


def _decided(db: Connection, record: bytes, selection: Row[*tuple[Any, ...]]) -> dict[str, Any]:
    decision = Decision.FromString(record)
    why = decision.reason
    with suppress(ValueError):  # A newer replica may know more codes.
        why = reasons.explanation(decision)
    if decision.reason == Reason.REQUESTED:
        why += " It is no part of the pass rate, unless the baseline draws it too."
    return {
        **_window(selection),
        **_nearest(db, decision.nearest.hex()),
        "chosen": decision.kind or None,
        "reason": decision.reason,
        "why": why,
        "suspicion": decision.suspicion.score if decision.HasField("suspicion") else None,
        "like": decision.suspicion.like.hex() or None,
        "distance": decision.distance if decision.HasField("distance") else None,
        "junk": decision.junk,
        "stands_for": decision.stands_for if decision.kind else None,
    }


def _nearest(db: Connection, turn_id: str) -> dict[str, Any]:
    text = db.scalar(select(contents.c.user_text).where(contents.c.turn_id == turn_id))
    return {"nearest": turn_id or None, "nearest_user_text": text}


def _window(selection: Row[*tuple[Any, ...]]) -> dict[str, Any]:
    start, end = moment(selection.window_start), moment(selection.window_end)
    return {"agent": selection.agent, "window_start": start, "window_end": end}

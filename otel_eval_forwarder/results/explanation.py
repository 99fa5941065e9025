"""Why one trace was or was not chosen, and what became of it.

Two stores know of a trace. The intake of the replica that received it has its outcome. The ledger has the
rest, if it was still a candidate when its window closed.
"""

from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, select

from otel_eval_forwarder.intake.view import CANDIDATE, PUBLISHED, LocalDecision, find_decisions
from otel_eval_forwarder.judging.foundry import identifiers
from otel_eval_forwarder.ledger.tables import (
    batches,
    contents,
    decisions,
    evaluated,
    picks,
    refusals,
    selections,
)
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.results.scope import NotFoundError, moment
from otel_eval_forwarder.results.scores import Score, scores_of
from otel_eval_forwarder.results.traffic import REFUSED
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.traces.conversation import Turn
from otel_eval_forwarder.traces.outcomes import Outcome
from otel_eval_forwarder.traces.stored import stored_turn

_EVALUATED = "evaluated"
_REASONS = {reason.value: reason.text for reason in Reason} | {
    CANDIDATE: "It is a candidate in the open window. Picks are made when that closes, or on `flush`.",
    PUBLISHED: "It was shortlisted, and the choice among the shortlisted is not recorded yet.",
    _EVALUATED: "It was sent by `evaluate`, or as a pick that is now past retention. It is not picked again.",
}
_MEANINGS = {outcome.value: outcome.meaning for outcome in Outcome}
_ROUND = (selections.c.agent, selections.c.window_start, selections.c.window_end)


class Explanation(msgspec.Struct, frozen=True, kw_only=True):
    """What is not known, or does not apply, is None."""

    trace_id: str
    agent: str | None = None
    outcome: str | None = None
    hint: str | None = None
    settled_at: datetime | None = None
    window_start: datetime | None = None
    window_end: datetime | None = None
    user_text: str | None = None
    chosen: str | None = None
    reason: str | None = None
    why: str
    distance: float | None = None
    nearest: str | None = None
    nearest_user_text: str | None = None
    junk: bool | None = None
    stands_for: float | None = None
    state: str | None = None
    note: str | None = None
    run_id: str | None = None
    report_url: str | None = None
    scores: list[Score] = msgspec.field(default_factory=list)

    @property
    def summary(self) -> str:
        if self.chosen:
            return (
                "Chosen for the random baseline" if self.chosen == "baseline" else "Chosen as a diverse pick"
            )
        if self.reason in (CANDIDATE, PUBLISHED):
            return "Not decided yet"
        if self.reason == _EVALUATED:
            return "Already judged"
        return "Not chosen" if self.reason else "Refused"


def explanation(db: Connection, settings: Settings, pasted: str) -> tuple[Explanation, Turn | None]:
    """With the trace's conversation, where that is still stored."""
    trace_id = identifiers.trace_id(pasted)
    local = next(iter(find_decisions(settings.state_dir, bytes.fromhex(trace_id))), None)
    known = (_from_intake(local) if local else {}) | (_as_pick(db, trace_id) or _as_candidate(db, trace_id))
    known = known or _as_evaluated(db, trace_id) or _as_example(db, trace_id)
    if not known:
        raise NotFoundError(_unknown(settings, trace_id))
    code = known.get("reason") or known["outcome"]
    known["why"] = (_MEANINGS | _REASONS).get(code, code)  # A newer replica may know more codes.
    content = db.scalar(select(contents.c.content).where(contents.c.turn_id == trace_id))
    content = content or (local.content if local else None)
    turn = stored_turn(bytes.fromhex(trace_id), content) if content else None
    return Explanation(trace_id=trace_id, user_text=turn.user_text if turn else None, **known), turn


def _unknown(settings: Settings, trace_id: str) -> str:
    elsewhere = " In a fleet, only the replica that received a trace knows it, unless it was shortlisted."
    return (
        f"Nothing is stored about trace {trace_id}. It has not arrived, has not settled yet (that takes "
        f"{settings.settle_seconds:g} s, or {settings.trace_timeout_seconds:g} s without its root span), "
        f"or is past retention ({settings.retention_days:g} days or {settings.max_decisions:,} traces)."
        f"{elsewhere if settings.database_url else ''}"
    )


def _from_intake(local: LocalDecision) -> dict[str, Any]:
    return {
        "agent": local.agent,
        "outcome": local.outcome,
        "hint": local.hint or None,
        "reason": local.reason or None,
        "settled_at": moment(local.decided_at),
    }


def _as_pick(db: Connection, trace_id: str) -> dict[str, Any]:
    row = db.execute(
        select(picks.c.decision, picks.c.state, picks.c.note, batches.c.run_id, batches.c.report_url, *_ROUND)
        .join_from(picks, selections, selections.c.id == picks.c.selection_id)
        .outerjoin(batches, batches.c.key == picks.c.batch_key)
        .where(picks.c.turn_id == trace_id)
    ).first()
    if not row:
        return {}
    return _decided(db, row.decision, row) | {
        "state": row.state,
        "note": row.note or None,
        "run_id": row.run_id,
        "report_url": row.report_url,
        "scores": scores_of(db, [trace_id])[trace_id],
    }


def _as_candidate(db: Connection, trace_id: str) -> dict[str, Any]:
    query = select(decisions.c.record, *_ROUND).join_from(
        decisions, selections, selections.c.id == decisions.c.selection_id
    )
    row = db.execute(query.where(decisions.c.turn_id == trace_id)).first()
    return _decided(db, row.record, row) if row else {}


def _as_evaluated(db: Connection, trace_id: str) -> dict[str, Any]:
    found = db.scalar(select(evaluated.c.turn_id).where(evaluated.c.turn_id == trace_id))
    return {"reason": _EVALUATED} if found else {}


def _as_example(db: Connection, trace_id: str) -> dict[str, Any]:
    """The pages link to each refusal's example, which another replica may have received."""
    query = select(refusals.c.outcome, refusals.c.hint, *_ROUND).select_from(REFUSED)
    row = db.execute(query.where(refusals.c.example == trace_id)).first()
    return _window(row) | {"outcome": row.outcome, "hint": row.hint} if row else {}


def _decided(db: Connection, record: bytes, selection: Row[*tuple[Any, ...]]) -> dict[str, Any]:
    decision = Decision.FromString(record)
    nearest = decision.nearest.hex()
    return _window(selection) | {
        "chosen": decision.kind or None,
        "reason": decision.reason,
        "distance": decision.distance if decision.HasField("distance") else None,
        "nearest": nearest or None,
        "nearest_user_text": db.scalar(select(contents.c.user_text).where(contents.c.turn_id == nearest)),
        "junk": decision.junk,
        "stands_for": decision.stands_for if decision.kind else None,
    }


def _window(selection: Row[*tuple[Any, ...]]) -> dict[str, Any]:
    start, end = moment(selection.window_start), moment(selection.window_end)
    return {"agent": selection.agent, "window_start": start, "window_end": end}

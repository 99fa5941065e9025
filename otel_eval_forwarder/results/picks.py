"""Each window's selections, and their picks."""

from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, Select, case, func, select

from otel_eval_forwarder.ledger.tables import contents, picks, selections
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.results.scope import PICKED, Scope, moment
from otel_eval_forwarder.sampling.reasons import Reason, explanation

_WINDOW = (selections.c.window_end, selections.c.window_start, selections.c.agent)


class WindowSummary(msgspec.Struct, frozen=True):
    agent: str
    start: datetime
    end: datetime
    received: int
    valid: int
    distinct: int
    chosen: int
    limited: int
    dry_run: int
    """Those of the chosen that a dry run picked, and that were never sent."""


class PickSummary(msgspec.Struct, frozen=True, kw_only=True):
    trace_id: str
    span_id: str
    turn_id: str
    chosen: str
    reason: str
    why: str
    state: str
    user_text: str | None
    stands_for: float
    distance: float | None
    junk: bool


def windows(db: Connection, scope: Scope, *, most: int, skip: int = 0) -> list[WindowSummary]:
    """The latest first. A window that was flushed has several selections, which are added up."""
    counts = selections.c["received", "valid", "eligible", "chosen", "limited"]
    dry_run = case((selections.c.dry_run, selections.c.chosen), else_=0)
    rows = db.execute(
        select(*_WINDOW, *(func.sum(count) for count in counts), func.sum(dry_run))
        .where(*scope.conditions())
        .group_by(*_WINDOW)
        .order_by(selections.c.window_end.desc(), selections.c.window_start.desc(), selections.c.agent)
        .offset(skip)
        .limit(most)
    )
    return [
        WindowSummary(agent, moment(start), moment(end), *map(int, row)) for end, start, agent, *row in rows
    ]


def earliest_and_latest(db: Connection, scope: Scope) -> list[int]:
    """The first window's start and the last one's end. Empty if there is none."""
    ends = select(func.min(selections.c.window_start), func.max(selections.c.window_end))
    return [end for end in db.execute(ends.where(*scope.conditions())).one() if end is not None]


def picks_in(db: Connection, scope: Scope) -> list[PickSummary]:
    """Requests, then suspects, then the others. Of each, those that stand for the most traffic first."""
    return sorted(
        map(_summary, db.execute(_picks(scope))),
        key=lambda pick: (
            pick.reason != Reason.REQUESTED,
            pick.reason != Reason.SUSPECT,
            -pick.stands_for,
            pick.turn_id,
        ),
    )


def picks_asking(db: Connection, scope: Scope, search: str) -> list[PickSummary]:
    """Those whose request has all these words near its start, in any case. The latest first."""
    words = search.casefold().split()
    rows = db.execute(_picks(scope).order_by(picks.c.ended_at.desc(), picks.c.turn_id))
    return [_summary(row) for row in rows if all(word in (row.user_text or "").casefold() for word in words)]


def _picks(scope: Scope) -> Select[Any]:
    own = picks.c["trace_id", "agent_span_id", "turn_id", "kind", "state", "decision"]
    return (
        select(*own, contents.c.user_text)
        .select_from(PICKED)
        .outerjoin(contents, contents.c.turn_id == picks.c.turn_id)
        .where(*scope.conditions())
    )


def _summary(row: Row[Any]) -> PickSummary:
    decision = Decision.FromString(row.decision)
    return PickSummary(
        trace_id=row.trace_id,
        span_id=row.agent_span_id,
        turn_id=row.turn_id,
        chosen=row.kind,
        reason=decision.reason,
        why=explanation(decision),
        state=row.state,
        user_text=row.user_text,
        stands_for=decision.stands_for,
        distance=decision.distance if decision.HasField("distance") else None,
        junk=decision.junk,
    )

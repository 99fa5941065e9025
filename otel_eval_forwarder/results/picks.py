"""Each window's selections, and their picks."""

from datetime import datetime

import msgspec
from sqlalchemy import Connection, func, select

from otel_eval_forwarder.ledger.tables import contents, picks, selections
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.results.scope import PICKED, Scope, moment


class WindowSummary(msgspec.Struct, frozen=True):
    agent: str
    start: datetime
    end: datetime
    received: int
    valid: int
    distinct: int
    chosen: int
    limited: int


class PickSummary(msgspec.Struct, frozen=True, kw_only=True):
    trace_id: str
    chosen: str
    reason: str
    state: str
    user_text: str | None
    stands_for: float
    distance: float | None
    junk: bool


def windows(db: Connection, scope: Scope, *, most: int, skip: int = 0) -> list[WindowSummary]:
    """The latest first. A window that was flushed has several selections, which are added up."""
    keys = (selections.c.window_end, selections.c.window_start, selections.c.agent)
    sums = (func.sum(selections.c[name]) for name in ("received", "valid", "eligible", "chosen", "limited"))
    rows = db.execute(
        select(*keys, *sums)
        .where(*scope.conditions())
        .group_by(*keys)
        .order_by(selections.c.window_end.desc(), selections.c.window_start.desc(), selections.c.agent)
        .offset(skip)
        .limit(most)
    )
    return [
        WindowSummary(agent, moment(start), moment(end), *map(int, row)) for end, start, agent, *row in rows
    ]


def picks_in(db: Connection, scope: Scope) -> list[PickSummary]:
    """Those that stand for the most traffic first."""
    rows = db.execute(
        select(picks.c.turn_id, picks.c.kind, picks.c.state, picks.c.decision, contents.c.user_text)
        .select_from(PICKED)
        .outerjoin(contents, contents.c.turn_id == picks.c.turn_id)
        .where(*scope.conditions())
    )
    found = [
        PickSummary(
            trace_id=row.turn_id,
            chosen=row.kind,
            reason=decision.reason,
            state=row.state,
            user_text=row.user_text,
            stands_for=decision.stands_for,
            distance=decision.distance if decision.HasField("distance") else None,
            junk=decision.junk,
        )
        for row in rows
        for decision in [Decision.FromString(row.decision)]
    ]
    return sorted(found, key=lambda pick: (-pick.stands_for, pick.trace_id))

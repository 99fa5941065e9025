"""What the budget bought: each day's spending, each window's selections, and their picks."""

from datetime import date, datetime

import msgspec
from sqlalchemy import Connection, func, select

from otel_eval_forwarder.intake.windows import DAY_SECONDS
from otel_eval_forwarder.ledger.tables import batches, contents, picks, selections, spending
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.results.scope import PICKED, Scope, moment


class Day(msgspec.Struct, frozen=True):
    day: date
    traces: int
    tokens: int


class AgentSpending(msgspec.Struct, frozen=True):
    agent: str
    picks: int
    limited: int
    tokens: int


class WindowSummary(msgspec.Struct, frozen=True):
    agent: str
    start: datetime
    end: datetime
    received: int
    valid: int
    distinct: int
    chosen: int
    limited: int


class Purchase(msgspec.Struct, frozen=True, kw_only=True):
    trace_id: str
    chosen: str
    reason: str
    state: str
    user_text: str | None
    stands_for: float
    distance: float | None
    junk: bool


def days(db: Connection, now: float, count: int, *, dry_run: bool) -> list[Day]:
    """The last `count` UTC days, ending with today."""
    today = int(now // DAY_SECONDS)
    query = select(spending.c.day, spending.c.traces, spending.c.tokens)
    rows = db.execute(query.where(spending.c.day > today - count, spending.c.dry_run == dry_run))
    spent = {day: (traces, tokens) for day, traces, tokens in rows}
    return [
        Day(moment(day * DAY_SECONDS).date(), *spent.get(day, (0, 0)))
        for day in range(today - count + 1, today + 1)
    ]


def spending_by_agent(db: Connection, scope: Scope) -> list[AgentSpending]:
    """The largest first."""
    used = (
        select(selections.c.agent, func.sum(batches.c.tokens))
        .outerjoin_from(selections, batches, batches.c.selection_id == selections.c.id)
        .where(selections.c.chosen > 0, *scope.conditions())
    )
    tokens = {agent: int(total or 0) for agent, total in db.execute(used.group_by(selections.c.agent))}
    query = select(selections.c.agent, func.sum(selections.c.chosen), func.sum(selections.c.limited))
    found = [
        AgentSpending(agent, int(chosen), int(limited), tokens.get(agent, 0))
        for agent, chosen, limited in db.execute(
            query.where(*scope.conditions()).group_by(selections.c.agent)
        )
        if chosen or limited
    ]
    return sorted(found, key=lambda spent: (-spent.tokens, -spent.picks, spent.agent))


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


def purchases(db: Connection, scope: Scope) -> list[Purchase]:
    """Those that stand for the most traffic first."""
    rows = db.execute(
        select(picks.c.turn_id, picks.c.kind, picks.c.state, picks.c.decision, contents.c.user_text)
        .select_from(PICKED)
        .outerjoin(contents, contents.c.turn_id == picks.c.turn_id)
        .where(*scope.conditions())
    )
    found = [
        Purchase(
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

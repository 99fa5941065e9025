"""Decides which waiting picks go now: whole selections where it can, within what is left of the day."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import ColumnElement, Connection, and_, func, select

from otel_eval_forwarder.intake.windows import DAY_SECONDS
from otel_eval_forwarder.ledger.spending import spent_on
from otel_eval_forwarder.ledger.tables import UNSENT, Kind, PickState, batches, picks
from otel_eval_forwarder.settings import PREFIX, Settings


@dataclass(frozen=True)
class Group:
    """Picks that share a run."""

    selection_id: str
    agent: str
    kind: str
    size: int
    due_at: float
    chosen_at: float


def is_due(now: float) -> ColumnElement[bool]:
    return and_(picks.c.state == PickState.WAITING, picks.c.due_at <= now)


def room(db: Connection, settings: Settings, now: float) -> tuple[int, str]:
    """How many more traces today's limits allow, and a note for the picks that they keep waiting."""
    spent, tokens = spent_on(db, now), settings.daily_token_limit
    out_of_tokens = tokens is not None and spent.tokens >= tokens
    note = (
        f"{PREFIX}DAILY_{'TOKEN_' if out_of_tokens else ''}LIMIT is reached. Picks wait for the next UTC day."
    )
    return 0 if out_of_tokens else max(0, settings.daily_limit - spent.traces), note


def ready(db: Connection, now: float, scope: ColumnElement[bool], patience: float) -> list[Group]:
    """A group waits up to `patience` seconds for its other picks, so that they make one run."""
    keys = (picks.c.selection_id, picks.c.agent, picks.c.kind)
    query = select(*keys, func.count(), func.min(picks.c.due_at), func.min(picks.c.chosen_at))
    groups = [Group(*row) for row in db.execute(query.where(is_due(now), scope).group_by(*keys))]
    later = select(*keys).where(picks.c.state.in_(UNSENT), picks.c.attempts == 0, ~is_due(now), scope)
    incomplete = {tuple(row) for row in db.execute(later.distinct())}
    return [
        g for g in groups if (g.selection_id, g.agent, g.kind) not in incomplete or g.due_at + patience <= now
    ]


def sent_today(db: Connection, now: float) -> Counter[tuple[str, str]]:
    """By agent and kind."""
    today = and_(batches.c.created_at >= now - now % DAY_SECONDS, batches.c.state != PickState.DRY_RUN)
    keys = (batches.c.agent, batches.c.kind)
    rows = db.execute(select(*keys, func.sum(batches.c.size)).where(today).group_by(*keys))
    return Counter({(agent, kind): int(size) for agent, kind, size in rows})


def ration(groups: Sequence[Group], sent: Mapping[tuple[str, str], int], supply: int) -> list[Group]:
    """The groups to send, cut to their shares, in the order to send them.

    Baselines are served before any diverse pick. Each trace goes to the agent that has had the fewest
    today, for its oldest round. A group that failed is due later, so it goes behind the others.
    """
    shares: Counter[Group] = Counter()
    for kind in (Kind.BASELINE, Kind.DIVERSE):
        queues: defaultdict[str, list[Group]] = defaultdict(list)
        for group in sorted(groups, key=lambda group: -group.chosen_at):
            if group.kind == kind:
                queues[group.agent].append(group)
        turns = sorted((sent.get((agent, kind), 0), agent) for agent in queues)
        while supply and turns:
            had, agent = heapq.heappop(turns)
            oldest = queues[agent][-1]
            shares[oldest] += 1
            supply -= 1
            if shares[oldest] == oldest.size:
                queues[agent].pop()
            if queues[agent]:
                heapq.heappush(turns, (had + 1, agent))
    return sorted(
        (replace(group, size=size) for group, size in shares.items()), key=lambda group: group.due_at
    )

"""Whether it is working: how far traces got, and why the others stopped."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import msgspec
from sqlalchemy import Connection, and_, func, or_, select

from otel_eval_forwarder.intake.view import Tally
from otel_eval_forwarder.ledger.tables import UNFINISHED, PickState, picks, refusals, selections
from otel_eval_forwarder.results.scope import PICKED, Scope
from otel_eval_forwarder.results.traffic import REFUSED, Traffic
from otel_eval_forwarder.traces.outcomes import VALID, Outcome

_LOST = (PickState.MISSING, PickState.FAILED, PickState.EXPIRED)
_SENT = or_(
    picks.c.state.in_((PickState.SUBMITTED, PickState.SCORED)),
    and_(picks.c.state.in_(_LOST), picks.c.attempts > 0),
)
_MAX_SETBACKS = 10  # Notes can name a run, so there may be one for each.


class Funnel(msgspec.Struct, frozen=True, kw_only=True):
    received: int
    valid: int
    distinct: int
    chosen: int
    submitted: int
    scored: int
    unanswered: int
    unanswered_share: float | None
    limited: int
    """Picks that the daily limit cut."""
    under_way: int
    dry_run: int


class Refusal(msgspec.Struct, frozen=True, kw_only=True):
    outcome: str
    traces: int
    example: str
    hint: str


class Setback(msgspec.Struct, frozen=True, kw_only=True):
    """Picks that have no score, or none yet, for one reason."""

    state: str
    picks: int
    example: str
    note: str


def progress(db: Connection, scope: Scope) -> defaultdict[str, Counter[str]]:
    """How far each agent's picks have got."""
    counts = {
        "submitted": _SENT,
        "scored": picks.c.state == PickState.SCORED,
        "under_way": picks.c.state.in_(UNFINISHED),
        "dry_run": picks.c.state == PickState.DRY_RUN,
    }
    rows = db.execute(
        select(selections.c.agent, *(func.count().filter(test) for test in counts.values()))
        # An outer join makes SQLite start from the range's selections, and not from every pick.
        .outerjoin_from(selections, picks, picks.c.selection_id == selections.c.id)
        .where(selections.c.chosen > 0, *scope.conditions())
        .group_by(selections.c.agent)
    )
    return defaultdict(Counter, {agent: Counter(dict(zip(counts, row, strict=True))) for agent, *row in rows})


def funnel(seen: Traffic, picked: Counter[str]) -> Funnel:
    return Funnel(
        received=seen.received,
        valid=seen.valid,
        distinct=seen.outcomes[Outcome.ELIGIBLE],
        chosen=seen.chosen,
        submitted=picked["submitted"],
        scored=picked["scored"],
        unanswered=seen.unanswered,
        unanswered_share=seen.unanswered_share,
        limited=seen.limited,
        under_way=picked["under_way"],
        dry_run=picked["dry_run"],
    )


def refused(db: Connection, scope: Scope, seen: Traffic, current: Iterable[Tally]) -> list[Refusal]:
    """The commonest first, each with its latest example. `current` are the open round's tallies."""
    examples = {t.outcome: (t.example, t.hint) for t in sorted(current, key=lambda tally: tally.traces)}
    latest = (
        select(refusals.c.example, refusals.c.hint)
        .select_from(REFUSED)
        .order_by(selections.c.window_end.desc())
        .limit(1)
    )
    found = []
    for outcome, traces in seen.outcomes.most_common():
        if outcome not in VALID:
            query = latest.where(refusals.c.outcome == outcome, *scope.conditions())
            example, hint = examples.get(outcome) or db.execute(query).first() or ("", "")
            found.append(Refusal(outcome=outcome, traces=traces, example=example, hint=hint))
    return found


def setbacks(db: Connection, scope: Scope) -> list[Setback]:
    """The commonest first."""
    troubled = or_(picks.c.state.in_(_LOST), and_(picks.c.state.in_(UNFINISHED), picks.c.note != ""))
    rows = db.execute(
        select(picks.c.state, func.count(), func.max(picks.c.turn_id), picks.c.note)
        .select_from(PICKED)
        .where(troubled, *scope.conditions())
        .group_by(picks.c.state, picks.c.note)
        .order_by(func.count().desc(), picks.c.state, picks.c.note)
        .limit(_MAX_SETBACKS)
    )
    return [Setback(state=state, picks=n, example=example, note=note) for state, n, example, note in rows]

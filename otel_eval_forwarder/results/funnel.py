"""Whether it is working: how far turns got, and why the others stopped."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, Select, Text, and_, case, cast, exists, func, or_, select

from otel_eval_forwarder.intake.view import OpenTally
from otel_eval_forwarder.ledger.jobs import OF_PICKS, UNCALLED
from otel_eval_forwarder.ledger.states import UNFINISHED, UNSENT, JobState, Note, Verdict
from otel_eval_forwarder.ledger.tables import PICK_JOB, contents, jobs, picks, refusals, scores, selections
from otel_eval_forwarder.model.outcomes import VALID, Outcome
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.results.scope import PICKED, Scope, moment
from otel_eval_forwarder.results.traffic import REFUSED, Traffic
from otel_eval_forwarder.sampling.reasons import Reason, explanation
from otel_eval_forwarder.turns.hints import hint_text

_LOST = (JobState.MISSING, JobState.FAILED, JobState.EXPIRED)
_SENT = or_(
    jobs.c.state.in_((JobState.SUBMITTED, JobState.SCORED)) & ~UNCALLED,
    and_(jobs.c.state.in_(_LOST), jobs.c.attempts > 0),
)
_RETURNED = jobs.c.state == JobState.SCORED
_HAS_SCORE = exists().where(scores.c.turn_id == jobs.c.turn_id)
_ONLY_ERRORED = and_(
    ~_HAS_SCORE.where(scores.c.verdict.in_((Verdict.PASS, Verdict.FAIL))),
    _HAS_SCORE.where(scores.c.verdict == Verdict.ERRORED),
)
# Past these many rows, the rest are added up by their cause.
_MAX_REFUSALS = 50  # A fix is counted for each agent, and there may be thousands.
_MAX_SETBACKS = 10  # Notes can name a run, so there may be one for each.


class Funnel(msgspec.Struct, frozen=True, kw_only=True):
    received: int
    valid: int
    distinct: int
    chosen: int
    submitted: int
    scored: int
    errored: int
    """Picks on which every evaluator that applied errored. They are not among the scored."""
    unanswered: int
    unanswered_share: float | None
    refused: int
    refused_share: float | None
    limited: int
    """Picks that the daily limit cut."""
    under_way: int
    dry_run: int


class RefusalCount(msgspec.Struct, frozen=True, kw_only=True):
    """The turns of one agent that need one fix."""

    agent: str
    outcome: str
    traces: int
    example: str
    hint: str
    other_agents: int = 0
    """Above 0 in a row that adds up the rarer refusals of one cause. Its other fields are the commonest's."""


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
        "scored": _RETURNED & ~_ONLY_ERRORED,
        "errored": _RETURNED & _ONLY_ERRORED,
        "under_way": jobs.c.state.in_(UNFINISHED),
        "dry_run": jobs.c.state == JobState.DRY_RUN,
    }
    rows = db.execute(
        select(selections.c.agent, *(func.count().filter(test) for test in counts.values()))
        # An outer join makes SQLite start from the range's selections, and not from every pick.
        .outerjoin_from(selections, jobs, jobs.c.selection_id == selections.c.id)
        .where(selections.c.chosen > 0, *scope.conditions())
        .group_by(selections.c.agent)
    )
    return defaultdict(Counter, {agent: Counter(dict(zip(counts, row, strict=True))) for agent, *row in rows})


def job_counts(db: Connection) -> tuple[Counter[str], float | None]:
    """The picks by state, and when the oldest unsent one was chosen."""
    counts = Counter(
        dict(db.execute(select(jobs.c.state, func.count()).where(OF_PICKS).group_by(jobs.c.state)).all())
    )
    # Adding 0 keeps the database on the index of states. By age, it would pass every finished pick first.
    return counts, db.scalar(
        select(func.min(jobs.c.created_at + 0)).where(OF_PICKS, jobs.c.state.in_(UNSENT))
    )


def funnel(seen: Traffic, picked: Counter[str]) -> Funnel:
    return Funnel(
        received=seen.received,
        valid=seen.valid,
        distinct=seen.outcomes[Outcome.ELIGIBLE],
        chosen=seen.chosen,
        submitted=picked["submitted"],
        scored=picked["scored"],
        errored=picked["errored"],
        unanswered=seen.unanswered,
        unanswered_share=seen.unanswered_share,
        refused=seen.refused,
        refused_share=seen.refused_share,
        limited=seen.limited,
        under_way=picked["under_way"],
        dry_run=picked["dry_run"],
    )


def refused(db: Connection, scope: Scope, current: Iterable[OpenTally] = ()) -> list[RefusalCount]:
    """The refusals, the commonest first, with recent examples. `current` are the open window's tallies."""
    fix = (selections.c.agent, *refusals.c["outcome", "hint_code", "hint_detail"])
    # Times have equally many digits, so the greatest of these texts ends in the latest window's example.
    latest = func.max(cast(selections.c.window_end, Text) + " " + refusals.c.example)
    query = select(*fix, func.sum(refusals.c.traces), latest).select_from(REFUSED).where(*scope.conditions())
    rows: list[tuple[Any, ...]] = [
        (*key, int(turns), dated.partition(" ")[2]) for *key, turns, dated in db.execute(query.group_by(*fix))
    ]
    rows += [
        (t.agent, t.outcome, t.hint_code, t.hint_detail, t.traces, t.example)
        for t in current
        if t.outcome not in VALID and (scope.agents is None or t.agent in scope.agents)
    ]
    counts, examples, codes = Counter[tuple[str, str, str]](), {}, {}
    for agent, outcome, code, detail, turns, example in rows:
        key = (agent, outcome, hint_text(outcome, code, detail))
        counts[key] += turns
        examples[key], codes[key] = example, code
    merged = defaultdict(list)
    for place, (key, _) in enumerate((+counts).most_common()):
        merged[key if place < _MAX_REFUSALS else (key[1], codes[key])].append(key)
    found = [
        RefusalCount(
            agent=keys[0][0],
            outcome=keys[0][1],
            hint=keys[0][2],
            traces=sum(counts[key] for key in keys),
            example=examples[keys[0]],
            other_agents=len({agent for agent, _, _ in keys}) - 1,
        )
        for keys in merged.values()
    ]
    return sorted(found, key=lambda refusal: -refusal.traces)


def setbacks(db: Connection, scope: Scope) -> list[Setback]:
    """Why picks of either level have no score, the commonest cause first."""
    scope = replace(scope, both_levels=True)
    troubled = or_(jobs.c.state.in_(_LOST), and_(jobs.c.state.in_(UNFINISHED), jobs.c.note_code != ""))
    why = jobs.c["note_code", "note_detail"]
    lost = db.execute(
        select(jobs.c.state, func.count(), func.max(picks.c.turn_id), *why)
        .select_from(PICKED.join(jobs, PICK_JOB))
        .where(troubled, *scope.conditions())
        .group_by(jobs.c.state, *why)
        .order_by(func.count().desc(), jobs.c.state, *why)
    )
    merged = defaultdict(list)
    for place, row in enumerate(lost):
        merged[place if place < _MAX_SETBACKS else (row.state, row.note_code)].append(row)
    found = []
    for rows in merged.values():
        state, _, example, *note = rows[0]
        text = Note(*note).text + (" The others differ in their details." if rows[1:] else "")
        found.append(Setback(state=state, picks=sum(row[1] for row in rows), example=example, note=text))
    errored = db.execute(
        select(scores.c.evaluator, func.count(), func.max(picks.c.turn_id))
        .select_from(PICKED.join(scores, scores.c.turn_id == picks.c.turn_id))
        .where(scores.c.verdict == Verdict.ERRORED, *scope.conditions())
        .group_by(scores.c.evaluator)
    )
    for evaluator, n, example in errored.all():
        same = (scores.c.turn_id == example, scores.c.evaluator == evaluator)
        cause = db.scalar(select(scores.c.reason).where(*same)) or "The judge gave no cause."
        found.append(Setback(state=Verdict.ERRORED, picks=n, example=example, note=f"{evaluator}: {cause}"))
    return sorted(found, key=lambda setback: -setback.picks)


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
    """The chosen turns that a dry run picked, and that were never sent."""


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
    """The windows, the latest first. A window that was flushed has several selections, which are added up."""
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
    """Requests, then suspects, then the others. Within each, the most traffic comes first."""
    return sorted(
        map(_summary, db.execute(_picks(scope))),
        key=lambda pick: (
            pick.reason != Reason.REQUESTED,
            pick.reason != Reason.SUSPECT,
            -pick.stands_for,
            pick.turn_id,
        ),
    )


def latest_picks(db: Connection, scope: Scope, most: int) -> list[PickSummary]:
    query = _picks(scope).order_by(picks.c.ended_at.desc(), picks.c.turn_id).limit(most)
    return list(map(_summary, db.execute(query)))


def _picks(scope: Scope) -> Select[Any]:
    own = picks.c["trace_id", "agent_span_id", "turn_id", "kind", "decision"]
    return (
        select(*own, jobs.c.state, contents.c.user_text)
        .select_from(PICKED.join(jobs, PICK_JOB))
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

"""One row of figures for each agent and evaluator."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Row, Select, and_, case, func, select

from otel_eval_forwarder.ledger.tables import Kind, Verdict, picks, scores, selections
from otel_eval_forwarder.results.estimate import estimate, weighted_sums
from otel_eval_forwarder.results.scope import EVERYTHING, PICKED, Scope, moment
from otel_eval_forwarder.results.traffic import Traffic, traffic

JUDGED = PICKED.join(scores, scores.c.turn_id == picks.c.turn_id)
_MAX_PERIODS = 33  # A month by the day, and still legible on a phone.
_ROUND_STEPS = (10, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 86_400, 7 * 86_400)


class Rate(msgspec.Struct, frozen=True, kw_only=True):
    """A figure that has nothing to rest on is None."""

    agent: str
    evaluator: str
    pass_rate: float | None
    low: float | None
    high: float | None
    n: int
    """The baseline's passes and fails."""
    effective_n: float
    coverage: float
    skipped: int
    errored: int
    mean_score: float | None
    valid: int
    unanswered: int
    unanswered_share: float | None
    diverse_pass_rate: float | None
    diverse_n: int
    diverse_mean_score: float | None


class Period(msgspec.Struct, frozen=True):
    start: datetime
    end: datetime
    valid: int
    unanswered_share: float | None
    rates: list[Rate]


def rates(db: Connection, scope: Scope = EVERYTHING, seen: Mapping[str, Traffic] | None = None) -> list[Rate]:
    """For the evaluators that have judged a pick. `seen` saves reading the scope's traffic again."""
    seen = traffic(db, scope) if seen is None else seen
    rows = db.execute(_sums(scope, selections.c.agent))
    found = [_rate(row.part, row, seen[row.part]) for row in rows if row.part in seen]
    return sorted(found, key=lambda rate: (rate.agent, rate.evaluator))


def history(db: Connection, agent: str, scope: Scope, window_seconds: int) -> list[Period]:
    """Equal periods from the agent's first window in the scope to its last, with none left out."""
    scope = Scope(scope.since, scope.until, (agent,))
    ends = select(func.min(selections.c.window_start), func.max(selections.c.window_start))
    first, last = db.execute(ends.where(*scope.conditions())).one()
    if first is None:
        return []
    least = (last - first) // (_MAX_PERIODS - 2) + 1
    steps = (window_seconds, *(step for step in _ROUND_STEPS if step > window_seconds))
    step = next((step for step in steps if step >= least), least)
    period = selections.c.window_start // step
    seen = defaultdict(Traffic, traffic(db, scope, period))
    found = defaultdict(list)
    for row in db.execute(_sums(scope, period)):
        found[row.part].append(_rate(agent, row, seen[row.part]))
    return [
        Period(moment(i * step), moment((i + 1) * step), seen[i].valid, seen[i].unanswered_share, found[i])
        for i in range(first // step, last // step + 1)
    ]


def _sums(scope: Scope, part: ColumnElement[Any]) -> Select[Any]:
    """By evaluator and `part`, which is an expression on selections."""
    baseline, diverse = picks.c.kind == Kind.BASELINE, picks.c.kind == Kind.DIVERSE
    verdict = scores.c.verdict
    scored = and_(verdict.in_((Verdict.PASS, Verdict.FAIL)), scores.c.score.is_not(None))
    counts = {
        "passed": func.count().filter(baseline, verdict == Verdict.PASS),
        "failed": func.count().filter(baseline, verdict == Verdict.FAIL),
        "skipped": func.count().filter(baseline, verdict == Verdict.SKIPPED),
        "errored": func.count().filter(baseline, verdict == Verdict.ERRORED),
        "numbers": func.count().filter(baseline, scored),
        "points": func.sum(scores.c.score).filter(baseline, scored),
        "diverse_passed": func.count().filter(diverse, verdict == Verdict.PASS),
        "diverse_failed": func.count().filter(diverse, verdict == Verdict.FAIL),
        "diverse_numbers": func.count().filter(diverse, scored),
        "diverse_points": func.sum(scores.c.score).filter(diverse, scored),
    }
    strata = (
        select(part.label("part"), scores.c.evaluator, selections.c.valid)
        .add_columns(*(count.label(name) for name, count in counts.items()))
        .select_from(JUDGED)
        .where(*scope.conditions())
        .group_by(selections.c.id, scores.c.evaluator)
        .subquery()
    )
    represented = strata.c.passed + strata.c.failed + strata.c.skipped > 0
    return select(
        strata.c.part,
        strata.c.evaluator,
        func.sum(case((represented, strata.c.valid), else_=0)).label("covered"),
        *weighted_sums(strata),
        *(func.sum(strata.c[name]).label(name) for name in counts),
    ).group_by(strata.c.part, strata.c.evaluator)


def _rate(agent: str, row: Row[Any], seen: Traffic) -> Rate:
    found = estimate(row.passing, row.failing, row.squares)
    diverse_n = int(row.diverse_passed + row.diverse_failed)
    return Rate(
        agent=agent,
        evaluator=row.evaluator,
        pass_rate=found.rate if found else None,
        low=found.low if found else None,
        high=found.high if found else None,
        n=int(row.passed + row.failed),
        effective_n=round(found.effective_n, 1) if found else 0,
        coverage=min(1, int(row.covered) / seen.valid) if found and seen.valid else 0,
        skipped=int(row.skipped),
        errored=int(row.errored),
        mean_score=_ratio(row.points, row.numbers),
        valid=seen.valid,
        unanswered=seen.unanswered,
        unanswered_share=seen.unanswered_share,
        diverse_pass_rate=_ratio(row.diverse_passed, diverse_n),
        diverse_n=diverse_n,
        diverse_mean_score=_ratio(row.diverse_points, row.diverse_numbers),
    )


def _ratio(part: float, whole: float) -> float | None:
    return float(part) / float(whole) if whole else None

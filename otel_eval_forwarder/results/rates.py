"""One row of figures for each agent and evaluator."""

from collections.abc import Mapping
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Row, Select, and_, case, func, select

from otel_eval_forwarder.results.estimate import estimate, weighted_sums
from otel_eval_forwarder.results.scope import EVERYTHING, Scope
from otel_eval_forwarder.results.traffic import Traffic, traffic
from otel_eval_forwarder.store.tables import Kind, Verdict, picks, rounds, scores

JUDGED = rounds.join(picks, picks.c.round_id == rounds.c.id).join(
    scores, scores.c.trace_id == picks.c.trace_id
)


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


def rates(db: Connection, scope: Scope = EVERYTHING, seen: Mapping[str, Traffic] | None = None) -> list[Rate]:
    """For the evaluators that have judged a pick. `seen` saves reading the scope's traffic again."""
    seen = traffic(db, scope) if seen is None else seen
    rows = db.execute(_sums(scope, rounds.c.agent))
    found = [_rate(row.part, row, seen[row.part]) for row in rows if row.part in seen]
    return sorted(found, key=lambda rate: (rate.agent, rate.evaluator))


def rates_over_time(db: Connection, agent: str, scope: Scope, step: int) -> dict[int, list[Rate]]:
    """By the start of each period of `step` seconds that had traffic."""
    scope = Scope(scope.since, scope.until, (agent,))
    period = rounds.c.window_start // step
    periods = traffic(db, scope, period)
    found: dict[int, list[Rate]] = {part * step: [] for part in sorted(periods)}
    for row in db.execute(_sums(scope, period)):
        if row.part in periods:
            found[row.part * step].append(_rate(agent, row, periods[row.part]))
    return found


def _sums(scope: Scope, part: ColumnElement[Any]) -> Select[Any]:
    """By evaluator and `part`, which is an expression on rounds."""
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
        select(part.label("part"), scores.c.evaluator, rounds.c.valid)
        .add_columns(*(count.label(name) for name, count in counts.items()))
        .select_from(JUDGED)
        .where(*scope.conditions())
        .group_by(rounds.c.id, scores.c.evaluator)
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

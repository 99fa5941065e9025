"""One row of figures for each agent, evaluator and judge.

Only the judge's verdicts count. People mostly review failures, so their corrections would flatter a rate.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Row, Select, and_, case, func, literal_column, select

from otel_eval_forwarder.ledger.states import Kind, Verdict
from otel_eval_forwarder.ledger.tables import criteria, picks, scores, selections
from otel_eval_forwarder.results.estimate import estimate, weighted_sums
from otel_eval_forwarder.results.scope import (
    EVERYTHING,
    PICKED,
    Scope,
    keys_called,
    moment,
    period_length,
    stored_agents,
)
from otel_eval_forwarder.results.traffic import Traffic, traffic

JUDGED = PICKED.join(scores, scores.c.turn_id == picks.c.turn_id).join(
    criteria, criteria.c.id == scores.c.criteria_id
)
JUDGE = (criteria.c.judge, criteria.c.model, criteria.c.rubric_version, scores.c.criteria_id)


class Rate(msgspec.Struct, frozen=True, kw_only=True):
    """A figure that has nothing to rest on is None."""

    agent: str
    evaluator: str
    judge: str | None
    """None, as are the next two, if judges were mixed on request."""
    model: str | None
    rubric_version: str | None
    current: bool
    """False if another judge, model or rubric version has scored for this agent and evaluator since."""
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
    refused: int
    refused_share: float | None
    diverse_pass_rate: float | None
    diverse_n: int
    diverse_mean_score: float | None
    diverse_errored: int

    @property
    def judged_by(self) -> str:
        rubric = self.rubric_version and f"rubric {self.rubric_version}"
        return ", ".join(filter(None, (self.judge, self.model, rubric)))


class Period(msgspec.Struct, frozen=True):
    start: datetime
    end: datetime
    valid: int
    unanswered_share: float | None
    rates: list[Rate]


def rates(
    db: Connection,
    scope: Scope = EVERYTHING,
    seen: Mapping[str, Traffic] | None = None,
    *,
    mixed: bool = False,
) -> list[Rate]:
    """For the evaluators that have judged a pick. `seen` saves reading the scope's traffic again."""
    seen = traffic(db, scope) if seen is None else seen
    rows = [row for row in db.execute(_sums(scope, selections.c.agent, mixed=mixed)) if row.part in seen]
    return [_rate(row.part, row, seen[row.part], current) for row, current in _in_order(rows)]


def joint_rates(db: Connection, name: str, scope: Scope) -> list[Rate]:
    """Of all the scope's agents together, such as the versions of one name."""
    seen = sum(traffic(db, scope).values(), Traffic())
    return [
        _rate(name, row, seen, current)
        for row, current in _in_order(db.execute(_sums(scope, literal_column("0"))))
    ]


def history(db: Connection, agent: str, scope: Scope, window_seconds: int) -> list[Period]:
    """Equal periods from the agent's first window in the scope to its last, with none left out.

    A name covers its versions. Each period has the rates of its latest judge.
    """
    scope = replace(scope, agents=tuple(keys_called(agent, stored_agents(db))))
    ends = select(func.min(selections.c.window_start), func.max(selections.c.window_start))
    first, last = db.execute(ends.where(*scope.conditions())).one()
    if first is None:
        return []
    step = period_length(last - first, window_seconds)
    period = selections.c.window_start // step
    seen = defaultdict(Traffic, traffic(db, scope, period))
    found = defaultdict(list)
    for row, current in _in_order(db.execute(_sums(scope, period))):
        if current:
            found[row.part].append(_rate(agent, row, seen[row.part], current))
    return [
        Period(moment(i * step), moment((i + 1) * step), seen[i].valid, seen[i].unanswered_share, found[i])
        for i in range(first // step, last // step + 1)
    ]


def _in_order(rows: Iterable[Row[Any]]) -> list[tuple[Row[Any], bool]]:
    """Each with whether its judge is the latest, which comes first."""
    ordered = sorted(rows, key=lambda row: (row.part, row.evaluator, -row.scored_at))
    keys = [(row.part, row.evaluator) for row in ordered]
    return [(row, key != before) for row, key, before in zip(ordered, keys, [None, *keys], strict=False)]


def _sums(scope: Scope, part: ColumnElement[Any], *, mixed: bool = False) -> Select[Any]:
    """By evaluator, judge and `part`, which is an expression on selections."""
    judge = () if mixed else JUDGE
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
        "diverse_errored": func.count().filter(diverse, verdict == Verdict.ERRORED),
        "diverse_numbers": func.count().filter(diverse, scored),
        "diverse_points": func.sum(scores.c.score).filter(diverse, scored),
    }
    strata = (
        select(part.label("part"), scores.c.evaluator, *judge, selections.c.valid)
        .add_columns(func.max(scores.c.scored_at).label("scored_at"))
        .add_columns(*(count.label(name) for name, count in counts.items()))
        .select_from(JUDGED)
        .where(*scope.conditions())
        .group_by(selections.c.id, scores.c.evaluator, *judge)
        .subquery()
    )
    represented = strata.c.passed + strata.c.failed + strata.c.skipped > 0
    keys = (strata.c.part, strata.c.evaluator, *(strata.c[column.name] for column in judge))
    return select(
        *keys,
        func.max(strata.c.scored_at).label("scored_at"),
        func.sum(case((represented, strata.c.valid), else_=0)).label("covered"),
        *weighted_sums(strata),
        *(func.sum(strata.c[name]).label(name) for name in counts),
    ).group_by(*keys)


def _rate(agent: str, row: Row[Any], seen: Traffic, current: bool) -> Rate:
    found = estimate(row.passing, row.failing, row.squares)
    diverse_n = int(row.diverse_passed + row.diverse_failed)
    return Rate(
        agent=agent,
        evaluator=row.evaluator,
        judge=getattr(row, "judge", None),
        model=getattr(row, "model", None),
        rubric_version=getattr(row, "rubric_version", None),
        current=current,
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
        refused=seen.refused,
        refused_share=seen.refused_share,
        diverse_pass_rate=_ratio(row.diverse_passed, diverse_n),
        diverse_n=diverse_n,
        diverse_mean_score=_ratio(row.diverse_points, row.diverse_numbers),
        diverse_errored=int(row.diverse_errored),
    )


def _ratio(part: float, whole: float) -> float | None:
    return float(part) / float(whole) if whole else None

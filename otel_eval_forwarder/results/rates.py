"""Pass rates: for each agent and set of criteria, by a label's values, over time, and over all evaluators."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, func, select

from otel_eval_forwarder.ledger.criteria import StoredCriteria, stored_criteria
from otel_eval_forwarder.ledger.tables import agent_criteria, selections
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.labels import TOOL
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.results.estimate import Estimate, join
from otel_eval_forwarder.results.scope import (
    EVERYTHING,
    Scope,
    keys_called,
    moment,
    period_length,
    stored_agents,
)
from otel_eval_forwarder.results.slices import Slice, TurnFigures, ratio, slices
from otel_eval_forwarder.results.weights import Sums, judged_by_all, judged_picks, sums

_WEEK_SECONDS = 7 * DAY_SECONDS


class Rate(msgspec.Struct, frozen=True, kw_only=True):
    """One evaluator's figures under one set of criteria. A figure that has nothing to rest on is None."""

    agent: str
    level: Level
    label: str | None
    value: str | None
    """The slice that the row is about, if any. The empty value stands for the turns that lack the label."""
    evaluator: str
    criteria_id: str | None = None
    """None, as are the other fields of the criteria, if criteria were mixed on request."""
    judge: str | None = None
    model: str | None = None
    rubric_version: str | None = None
    rubric: str | None = None
    threshold: float | None = None
    criteria: str | None = None
    """The criteria in a few words."""
    criteria_began_at: datetime | None = None
    current: bool = True
    """False if the agent is no longer judged by these criteria."""
    pass_rate: float | None
    low: float | None
    high: float | None
    exact: bool
    """Whether every valid turn was judged."""
    n: int
    """The passes and fails that the rate rests on."""
    effective_n: float
    coverage: float
    skipped: int
    errored: int
    mean_score: float | None
    valid: int
    stands_for: int | None
    """The valid turns before the application sampled its traces. None if it did not."""
    unanswered: int
    unanswered_share: float | None
    refused: int
    refused_share: float | None
    all_turns: TurnFigures
    diverse_pass_rate: float | None
    diverse_n: int
    diverse_mean_score: float | None
    diverse_errored: int


class Period(msgspec.Struct, frozen=True):
    start: datetime
    end: datetime
    valid: int
    unanswered_share: float | None
    rates: list[Rate]
    """A row for each set of criteria that scored in the period."""


class JointRate(msgspec.Struct, frozen=True, kw_only=True):
    """The share of valid turns that pass every current evaluator that applies to them."""

    evaluators: list[str]
    pass_rate: float
    low: float
    high: float
    exact: bool
    n: int
    coverage: float
    this_week: float | None
    week_before: float | None
    """The rates of the last seven days and the seven before, under the same criteria."""
    change: float | None
    change_low: float | None
    change_high: float | None


def rates(
    db: Connection,
    scope: Scope = EVERYTHING,
    *,
    name_of: Callable[[str], str] = str,
    label: str | None = None,
    mixed: bool = False,
) -> list[Rate]:
    """A row for each agent and set of criteria that has judged a pick, or with `label` one for each value.

    Keys to which `name_of` gives one name, such as an agent's versions, are added up under that name.
    """
    keys = defaultdict(list)
    for key in db.scalars(select(selections.c.agent).where(*scope.conditions()).distinct()):
        keys[name_of(key)].append(key)
    current = {name: set(ids) for name, ids in current_ids(db, keys, scope.level or Level.TURN).items()}
    found = _Table(db, scope, selections.c.agent, name_of, label, mixed).rows(str, current.get)
    return [rate for some in found.values() for rate in some]


def history(db: Connection, agent: str, scope: Scope, window_seconds: int) -> list[Period]:
    """Equal periods from the agent's first window in the scope to its last. A name covers its versions."""
    keys = keys_called(agent, stored_agents(db))
    scope = replace(scope, agents=tuple(keys))
    ends = select(func.min(selections.c.window_start), func.max(selections.c.window_start))
    first, last = db.execute(ends.where(*scope.conditions())).one()
    if first is None:
        return []
    step = period_length(last - first, window_seconds)
    period = selections.c.window_start // step
    seen = defaultdict(Slice, {i: one for (i, _), one in slices(db, scope, None, period).items()})
    current = current_ids(db, {agent: keys}, scope.level or Level.TURN)[agent]
    found = _Table(db, scope, period, int).rows(lambda _: agent, lambda _: current)
    return [
        Period(
            moment(i * step),
            moment((i + 1) * step),
            seen[i].counted.valid,
            seen[i].figures.unanswered_share,
            found[i],
        )
        for i in range(first // step, last // step + 1)
    ]


def joint_rate(db: Connection, scope: Scope, now: float) -> JointRate | None:
    """For the scope's agent keys together, which must be one agent's. None if no pick has all verdicts."""
    ids = current_ids(db, {"": scope.agents or ()}, scope.level or Level.TURN)[""]

    def over(times: Scope) -> tuple[Estimate | None, Sums, float]:
        total = Sums.total(sums(db, times, judged_by_all(times, ids)).values())
        turns = Slice.total(slices(db, times, None).values()).counted.valid_weight
        return total.estimate(turns), total, turns

    found, total, turns = over(scope)
    if not found:
        return None
    end = min(now, scope.until or now)
    this_week, week_before = (
        over(replace(scope, since=start, until=start + _WEEK_SECONDS, by_start=True))[0]
        for start in (end - _WEEK_SECONDS, end - 2 * _WEEK_SECONDS)
    )
    change_low, change_high = join(week_before, this_week) if this_week and week_before else (None, None)
    known = stored_criteria(db)
    return JointRate(
        evaluators=sorted(known[id_].criteria.evaluator for id_ in ids),
        pass_rate=found.rate,
        low=found.low,
        high=found.high,
        exact=found.low == found.high,
        n=_size(found, total),
        coverage=_coverage(found, total, turns),
        this_week=this_week.rate if this_week else None,
        week_before=week_before.rate if week_before else None,
        change=this_week.rate - week_before.rate if this_week and week_before else None,
        change_low=change_low,
        change_high=change_high,
    )


def current_ids(db: Connection, keys: Mapping[str, Collection[str]], level: Level) -> dict[str, list[str]]:
    """The IDs of the criteria that each group of agent keys is judged by now.

    A version that stopped more than a day before the others has no say: its evaluators may have been dropped.
    """
    wanted = {id_ for id_, each in stored_criteria(db).items() if each.criteria.level == level}
    last_ran = select(func.max(selections.c.window_end)).where(selections.c.agent == agent_criteria.c.agent)
    used, ends = defaultdict(set), {}
    for key, id_, end in db.execute(select(agent_criteria, last_ran.scalar_subquery())):
        if id_ in wanted:
            used[key].add(id_)
            ends[key] = end or 0
    found = {}
    for name, own in keys.items():
        judged = [key for key in own if key in ends]
        since = max((ends[key] for key in judged), default=0) - DAY_SECONDS
        found[name] = sorted({id_ for key in judged if ends[key] > since for id_ in used[key]})
    return found


@dataclass(frozen=True)
class _Table:
    """Rates by an expression on selections, whose values `group_of` may join, and by a label's values."""

    db: Connection
    scope: Scope
    part: ColumnElement[Any]
    group_of: Callable[[Any], Any]
    label: str | None = None
    mixed: bool = False

    def rows(
        self, agent_of: Callable[[Any], str], current_of: Callable[[Any], Collection[str] | None]
    ) -> defaultdict[Any, list[Rate]]:
        """By group. A slice has a row for each of its group's current criteria, even with no pick."""
        db, scope, group_of = self.db, self.scope, self.group_of
        judged = sums(db, scope, judged_picks(scope, mixed=self.mixed), self.part, self.label)
        totals = _grouped(((group_of(g.part), g.value, g.criteria_id), s) for g, s in judged.items())
        counted = slices(db, scope, self.label, self.part)
        turns = _grouped(((group_of(part), value), s) for (part, value), s in counted.items())
        values = _grouped(iter(turns))
        for group, id_ in {(group, id_) for group, _, id_ in totals}:
            if self.label and (self.mixed or id_ in (current_of(group) or ())):
                for value in values.get(group, ()):
                    totals.setdefault((group, value, id_), [])
        known, found = stored_criteria(db), defaultdict(list)
        for (group, value, id_), parts in sorted(totals.items()):
            if group not in values or (self.label == TOOL and not value):
                continue
            own = Slice.total(turns.get((group, value), ()))
            about: dict[str, Any] = {"agent": agent_of(group), "level": scope.level, "label": self.label}
            about |= {"value": value if self.label else None, "evaluator": id_}
            if not self.mixed:
                about |= _about(known[id_]) | {"current": id_ in (current_of(group) or ())}
            found[group].append(_rate(about, Sums.total(parts), own))
        for some in found.values():
            some.sort(key=_order)
        return found


def _grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    found: dict[Any, list[Any]] = {}
    for key, value in pairs:
        found.setdefault(key, []).append(value)
    return found


def _order(rate: Rate) -> tuple[object, ...]:
    """The commonest value first, and an evaluator's current criteria before its earlier ones."""
    began = rate.criteria_began_at.timestamp() if rate.criteria_began_at else 0
    return -rate.valid, rate.value, rate.evaluator, not rate.current, -began


def _about(stored: StoredCriteria) -> dict[str, Any]:
    criteria = stored.criteria
    return {
        "evaluator": criteria.evaluator,
        "criteria_id": criteria.id,
        "judge": criteria.judge,
        "model": criteria.model,
        "rubric_version": criteria.rubric_version,
        "rubric": criteria.rubric or None,
        "threshold": criteria.threshold,
        "criteria": criteria.description,
        "criteria_began_at": moment(stored.began_at),
    }


def _rate(about: Mapping[str, Any], total: Sums, own: Slice) -> Rate:
    found, figures = total.estimate(own.counted.valid_weight), own.figures
    diverse_n = int(total.diverse_passed + total.diverse_failed)
    return Rate(
        **about,
        pass_rate=found.rate if found else None,
        low=found.low if found else None,
        high=found.high if found else None,
        exact=bool(found and found.low == found.high),
        n=_size(found, total),
        effective_n=round(found.effective_n, 1) if found else 0,
        coverage=_coverage(found, total, own.counted.valid_weight),
        skipped=int(total.skipped),
        errored=int(total.errored),
        mean_score=ratio(total.points, total.numbers),
        valid=own.counted.valid,
        stands_for=own.stands_for,
        unanswered=own.counted.unanswered,
        unanswered_share=figures.unanswered_share,
        refused=own.refused,
        refused_share=own.refused_share,
        all_turns=figures,
        diverse_pass_rate=ratio(total.diverse_passed, diverse_n),
        diverse_n=diverse_n,
        diverse_mean_score=ratio(total.diverse_points, total.diverse_numbers),
        diverse_errored=int(total.diverse_errored),
    )


def _size(found: Estimate | None, total: Sums) -> int:
    return int(total.known_passed + total.known_failed if found and found.low == found.high else total.n)


def _coverage(found: Estimate | None, total: Sums, turns: float) -> float:
    if not found or not turns:
        return 0
    return 1 if found.low == found.high else min(1, round(total.covered / turns, 9))

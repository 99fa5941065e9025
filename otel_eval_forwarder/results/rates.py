"""Pass rates: for each agent and set of criteria, by a label's values, over time, and over all evaluators."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Select, exists, func, select

from otel_eval_forwarder.ledger.criteria import StoredCriteria, stored_criteria
from otel_eval_forwarder.ledger.tables import agent_criteria, picks, selections
from otel_eval_forwarder.model.criteria import Level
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
from otel_eval_forwarder.turns.agents import split_version

_WEEK_SECONDS = 7 * DAY_SECONDS

_Key = tuple[Any, str]
"""A group of selections, such as an agent's, and a label's value or the empty string."""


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


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """All the figures of one agent, or of its turns that have one value of a label."""

    agent: str
    level: Level
    label: str | None
    value: str | None
    all_turns: TurnFigures
    all_evaluators: JointRate | None
    rates: list[Rate]


def without_version(key: str) -> str:
    return split_version(key)[0]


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
    table = _Table(db, scope, selections.c.agent, name_of, label)
    found = table.rates(str, _current(db, scope, name_of).__getitem__, mixed=mixed)
    return [rate for some in found.values() for rate in some]


def reports(
    db: Connection,
    scope: Scope,
    now: float,
    *,
    name_of: Callable[[str], str] = str,
    label: str | None = None,
    mixed: bool = False,
) -> list[Report]:
    """The `rates` of each agent or slice with its other figures, also where nothing has been judged."""
    table, current = _Table(db, scope, selections.c.agent, name_of, label), _current(db, scope, name_of)
    own, joint = table.rates(str, current.__getitem__, mixed=mixed), table.joint(current)
    end = min(now, scope.until or now)
    this_week, week_before = (
        {} if label else replace(table, scope=_week(scope, end - back * _WEEK_SECONDS)).joint(current)
        for back in (1, 2)
    )
    known = stored_criteria(db)

    def joint_rate(key: _Key) -> JointRate | None:
        if key not in joint:
            return None
        (found, total), turns = joint[key], table.turns[key].counted.valid_weight
        new, old = (week[key][0] if key in week else None for week in (this_week, week_before))
        change_low, change_high = join(old, new) if old and new else (None, None)
        return JointRate(
            evaluators=sorted(known[id_].criteria.evaluator for id_ in current[key[0]]),
            **_figures(found, total, turns),
            this_week=new.rate if new else None,
            week_before=old.rate if old else None,
            change=new.rate - old.rate if old and new else None,
            change_low=change_low,
            change_high=change_high,
        )

    return [
        Report(
            agent=name,
            level=scope.level,
            label=label,
            value=value if label else None,
            all_turns=turns.figures,
            all_evaluators=joint_rate((name, value)),
            rates=own.get((name, value), []),
        )
        for (name, value), turns in table.turns.items()
    ]


def history(db: Connection, agent: str, scope: Scope, window_seconds: int) -> list[Period]:
    """Equal periods from the agent's first window in the scope to its last. A name covers its versions."""
    keys = keys_called(agent, stored_agents(db))
    scope = replace(scope, agents=tuple(keys))
    ends = select(func.min(selections.c.window_start), func.max(selections.c.window_start))
    first, last = db.execute(ends.where(*scope.conditions())).one()
    if first is None:
        return []
    step = period_length(last - first, window_seconds)
    table = _Table(db, scope, selections.c.window_start // step, int)
    current = current_ids(db, {agent: keys}, scope.level)[agent]
    found = table.rates(lambda _: agent, lambda _: current)

    def period(i: int) -> Period:
        turns, start, end = table.turns.get((i, ""), Slice()), moment(i * step), moment((i + 1) * step)
        return Period(start, end, turns.counted.valid, turns.figures.unanswered_share, found.get((i, ""), []))

    return [period(i) for i in range(first // step, last // step + 1)]


def has_conversation_ids(db: Connection, keys: Collection[str]) -> bool:
    """Whether the turns of these agent keys carry conversation IDs, going by their picks."""
    return bool(db.scalar(select(exists().where(picks.c.agent.in_(keys), picks.c.conversation_id != ""))))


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


def _current(db: Connection, scope: Scope, name_of: Callable[[str], str]) -> defaultdict[str, list[str]]:
    keys = defaultdict(list)
    for key in stored_agents(db) if scope.agents is None else scope.agents:
        keys[name_of(key)].append(key)
    return defaultdict(list, current_ids(db, keys, scope.level))


def _week(scope: Scope, start: float) -> Scope:
    return replace(scope, since=start, until=start + _WEEK_SECONDS, by_start=True)


@dataclass(frozen=True)
class _Table:
    """Figures by an expression on selections, whose values `group_of` may join, and by a label's values."""

    db: Connection
    scope: Scope
    part: ColumnElement[Any]
    group_of: Callable[[Any], Any]
    label: str | None = None

    @cached_property
    def turns(self) -> dict[_Key, Slice]:
        """In the order of the groups, and within each the commonest value first."""
        parts = defaultdict(list)
        for (part, value), one in slices(self.db, self.scope, self.label, self.part).items():
            parts[self.group_of(part), value].append(one)
        found = {key: Slice.total(some) for key, some in parts.items()}
        return {k: found[k] for k in sorted(found, key=lambda k: (k[0], -found[k].counted.weight, k[1]))}

    def rates(
        self,
        agent_of: Callable[[Any], str],
        current_of: Callable[[Any], Collection[str]],
        *,
        mixed: bool = False,
    ) -> dict[_Key, list[Rate]]:
        """A slice has a row for each of the current criteria that scored its group, even with no pick."""
        totals, known = (
            self._sums(self.scope, judged_picks(self.scope, mixed=mixed)),
            stored_criteria(self.db),
        )
        used = defaultdict[Any, set[str]](set)
        for (group, _), some in totals.items():
            used[group].update(id_ for id_ in some if mixed or id_ in current_of(group))
        found = {}
        for (group, value), turns in self.turns.items():
            about = {"agent": agent_of(group), "level": self.scope.level, "label": self.label}
            about["value"] = value if self.label else None
            rows = [
                _rate(
                    about | ({"evaluator": id_} if mixed else _about(known[id_], current_of(group))),
                    total,
                    turns,
                )
                for id_, total in (dict.fromkeys(used[group], Sums()) | totals[group, value]).items()
            ]
            found[group, value] = sorted(rows, key=_order)
        return found

    def joint(self, current: Mapping[Any, list[str]]) -> dict[_Key, tuple[Estimate, Sums]]:
        """The rate of passing all a group's current criteria. Groups with the same ones share a query."""
        keys = defaultdict(list)
        for agent in stored_agents(self.db) if self.scope.agents is None else self.scope.agents:
            keys[tuple(current[self.group_of(agent)])].append(agent)
        found = {}
        for ids, some in keys.items():
            scope = replace(self.scope, agents=tuple(some))
            for key, totals in self._sums(scope, judged_by_all(scope, ids)).items() if ids else ():
                if key in self.turns and (rate := totals[""].estimate(self.turns[key].counted.valid_weight)):
                    found[key] = rate, totals[""]
        return found

    def _sums(self, scope: Scope, judged: Select[Any]) -> defaultdict[_Key, dict[str, Sums]]:
        """By group and value, and then by criteria."""
        found = defaultdict[_Key, dict[str, Sums]](dict)
        for (part, value, id_), total in sums(self.db, scope, judged, self.part, self.label).items():
            own = found[self.group_of(part), value]
            own[id_] = Sums.total((own.get(id_, Sums()), total))
        return found


def _order(rate: Rate) -> tuple[object, ...]:
    """An evaluator's current criteria come before its earlier ones."""
    return rate.evaluator, not rate.current, -(rate.criteria_began_at or moment(0)).timestamp()


def _about(stored: StoredCriteria, current: Collection[str]) -> dict[str, Any]:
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
        "current": criteria.id in current,
    }


def _rate(about: Mapping[str, Any], total: Sums, own: Slice) -> Rate:
    found, figures = total.estimate(own.counted.valid_weight), own.figures
    diverse_n = int(total.diverse_passed + total.diverse_failed)
    return Rate(
        **about,
        **_figures(found, total, own.counted.valid_weight),
        effective_n=round(found.effective_n, 1) if found else 0,
        skipped=int(total.skipped),
        errored=int(total.errored),
        mean_score=ratio(total.points, total.numbers),
        valid=own.counted.valid,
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


def _figures(found: Estimate | None, total: Sums, turns: float) -> dict[str, Any]:
    """The fields that `Rate` and `JointRate` share."""
    if not found:
        return {"pass_rate": None, "low": None, "high": None, "exact": False, "n": 0, "coverage": 0}
    exact = found.low == found.high
    return {
        "pass_rate": found.rate,
        "low": found.low,
        "high": found.high,
        "exact": exact,
        "n": int(total.known_passed + total.known_failed if exact else total.n),
        "coverage": 1 if exact else min(1, round(total.covered / (turns or 1), 9)),
    }

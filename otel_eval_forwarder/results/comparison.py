"""Whether an agent is worse under one value of a label, such as its new version, than under another.

Only verdicts under the current criteria count. A conclusion must also hold for the turns that have none:

- `no_worse` must hold if the new side's all failed and the old side's all passed.
- `worse` must hold if those that one side has in excess of the other all went in the new side's favour.
- An unanswered turn counts as failed on either side.

The tests share a risk of 5% that equal sides are ever called different. Their levels are set by the
simulations in `benchmarks/comparisons.py`, which look after every window for a month.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import msgspec
from sqlalchemy import Connection, Select, exists, func, select

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.ledger.counts import has_label
from otel_eval_forwarder.ledger.criteria import stored_criteria
from otel_eval_forwarder.ledger.states import UNFINISHED, JobState, Kind, Verdict
from otel_eval_forwarder.ledger.tables import (
    PICK_JOB,
    assessments,
    contents,
    finding_turns,
    jobs,
    picks,
    selections,
)
from otel_eval_forwarder.ledger.tables import criteria as criteria_table
from otel_eval_forwarder.ledger.verdicts import all_verdicts
from otel_eval_forwarder.model.criteria import Criteria, Level
from otel_eval_forwarder.model.findings import Closing
from otel_eval_forwarder.model.labels import OTHER_VALUES, VERSION
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.results.estimate import Estimate, Observed, join, sequential, size_to_decide
from otel_eval_forwarder.results.findings import Finding, findings
from otel_eval_forwarder.results.formatting import counted, percent
from otel_eval_forwarder.results.rates import current_ids
from otel_eval_forwarder.results.scope import EVERYTHING, PICKED, NotFoundError, Scope, narrowed
from otel_eval_forwarder.results.slices import (
    Change,
    Slice,
    TurnFigures,
    by_value,
    changes,
    named_version,
    slices,
    stored_label,
)
from otel_eval_forwarder.results.weights import (
    Sums,
    due_picks,
    judged_picks,
    may_weigh,
    presumed,
    sums,
    with_label,
)
from otel_eval_forwarder.turns.agents import split_version

RATES_LEVEL = 0.035
BETTER_LEVEL = 0.001  # Nobody acts on `better`, so it gets little of the risk.
FISHER_LEVEL = 0.0185
MARGIN = 0.05  # A drop in a pass rate that must be ruled out before a version is called no worse.
_BASELINE_SECONDS = 7 * DAY_SECONDS  # How long an undecided version may take other picks' places.
_JUDGED_AGAIN = 500  # Picks of each side at a time, which is enough for most conclusions.
_FEW_VERDICTS = 200  # On fewer, it cannot yet be told that more would not help.

_OF_CONVERSATIONS = " on whole conversations"

Conclusion = Literal["worse", "better", "no_worse", "undecided"]


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    agent: str
    level: Level
    label: str
    old_version: str
    new_version: str
    """The two values of the label."""
    conclusion: Conclusion
    sentence: str
    alert_text: str
    """The sentence without a finding's label, which is made of users' words."""
    missing: list[str]
    """A sentence for each thing that the pass rates leave out."""
    pass_rates: list[Change]
    unanswered: Change | None
    changed: list[Change]
    """The figures of all turns that clearly differ."""
    old_turns: TurnFigures
    new_turns: TurnFigures
    only_new: list[Finding]
    only_old: list[Finding]
    more_verdicts: dict[str, int]
    """By value: about how many more its baseline needs, while it is undecided."""
    criteria_ids: list[str]
    can_judge_again: int
    """While it is undecided: how many picks `--judge-again` would give a verdict under these criteria."""


class Verdicts(NamedTuple):
    passed: int
    failed: int

    @property
    def total(self) -> int:
        return self.passed + self.failed


class _Kind(NamedTuple):
    """A kind of request that one side fails, with its own verdicts on that and the other side's."""

    finding: Finding
    own: Verdicts
    other: Verdicts


@dataclass(frozen=True)
class _Side:
    """One value's turns and picks, under one set of criteria."""

    name: str
    turns: Slice
    judged: Sums
    unjudged: int = 0
    """The baseline picks that have neither a verdict nor an error."""
    presumed: Sums | None = None
    """The sums if the baseline picks with no verdict all went against the new side."""
    other_criteria: bool = False
    """Whether only other criteria have judged its baseline."""
    level: Level = Level.TURN

    @property
    def answered(self) -> float:
        return 1 - (self.turns.figures.unanswered_share or 0)

    def valid_share(self, refused: int) -> float:
        """The valid turns' share among them and the refused, of those that the evaluator may apply to."""
        applies = min(1, (self.judged.passing + self.judged.failing) / (self.judged.covered or 1))
        valid = self.turns.counted.valid * applies
        return valid / (valid + refused) if valid else 1

    @property
    def accepted(self) -> float:
        """The share of turns that neither the judge nor the sidecar turned down for their content."""
        judged = self.judged.n / (self.judged.n + self.judged.errored)
        return judged * self.valid_share(self.turns.refused - self.turns.counted.unread)

    def gaps(self, evaluator: str) -> Iterator[str]:
        if self.judged.errored:
            drawn = self.judged.drawn
            yield (
                f"The judge errored or refused on {self.judged.errored:,.0f} of {counted(drawn, 'pick')} "
                f"of {self.name} for {evaluator}."
            )
        if self.unjudged:
            yield f"No verdict has come for {counted(self.unjudged, 'baseline pick')} of {self.name}."
        if self.turns.refused:
            yield (
                f"No judge could be given {percent(self.turns.refused_share)} of the {self.level}s of "
                f"{self.name}, which were refused."
            )
        if self.turns.counted.unanswered:
            yield f"{percent(1 - self.answered)} of the turns of {self.name} were unanswered."


@dataclass(frozen=True)
class _RateTest:
    """What one evaluator's pass rates show."""

    evaluator: str
    change: Change | None = None
    """None if a side has no rate."""
    worse: bool = False
    better: bool = False
    no_worse: bool = False
    gaps: Sequence[str] = ()
    obstacles: Sequence[str] = ()
    """The gaps that keep it from a conclusion."""
    more: tuple[float, float] = (0, 0)
    """How many more verdicts the old and the new side need."""


def compare(
    db: Connection,
    name: str,
    scope: Scope = EVERYTHING,
    *,
    label: str = VERSION,
    old: str | None = None,
    new: str | None = None,
    margin: float = MARGIN,
) -> Comparison:
    """`name` may carry the new version, as `support:2` does. Raises NotFoundError without two values."""
    agent, scope, named = agent_named(db, name, scope)
    label = label if label == VERSION else stored_label(db, scope, label)
    if label == VERSION:
        new = new or named
    elif named:
        raise UsageError(f"A comparison by {label} covers all versions, so name the agent as {agent!r}.")
    values = by_value(db, scope, label)
    old, new = _pair(agent, label, values, old, new)
    sides: dict[str, tuple[_Side, _Side]] = {}
    ids, only_old, only_new = list[str](), list[_Kind](), list[_Kind]()
    scopes, left_out = _levels(db, scope, label, values, (old, new))
    for own, counts in scopes.items():
        criteria = _criteria(db, agent, own, label, new)
        sides |= (pairs := _sides(db, own, label, {value: counts[value] for value in (old, new)}, criteria))
        judged = zip(criteria, pairs.values(), strict=True)
        shared = [each.id for each, pair in judged if not any(side.other_criteria for side in pair)]
        alone = _failed_alone(db, agent, own, label, (old, new), shared)
        only_old, only_new = only_old + alone[0], only_new + alone[1]
        ids = sorted([*ids, *(each.id for each in criteria)])
    tests = _rate_tests(sides, margin)
    figures = changes(values[old], values[new])
    unanswered = next((one for one in figures if one.figure == "unanswered_share"), None)
    broken = [kind for kind in only_new if fisher(kind.other, kind.own) <= FISHER_LEVEL / len(only_new)]
    fixed = [kind for kind in only_old if fisher(kind.other, kind.own) <= FISHER_LEVEL / len(only_old)]
    conclusion = _conclude(tests, unanswered, broken_kind=bool(broken))
    more = _more_verdicts(tests, old, new) if conclusion == "undecided" else {}
    again = to_judge_again(db, scope, label, (old, new), ids) if conclusion == "undecided" else {}
    wording = _Wording(
        agent, label, old, new, margin, conclusion, tests, unanswered, broken, fixed, only_new, more
    )
    return Comparison(
        agent=agent,
        level=scope.level,
        label=label,
        old_version=old,
        new_version=new,
        conclusion=conclusion,
        sentence=wording.text(quote=True),
        alert_text=wording.text(quote=False),
        missing=[*dict.fromkeys(gap for test in tests for gap in test.gaps), *left_out],
        pass_rates=[test.change for test in tests if test.change],
        unanswered=unanswered,
        changed=[one for one in figures if one.clear],
        old_turns=values[old].figures,
        new_turns=values[new].figures,
        only_new=[kind.finding for kind in only_new],
        only_old=[kind.finding for kind in only_old],
        more_verdicts=more,
        criteria_ids=ids,
        can_judge_again=len(again),
    )


def to_judge_again(
    db: Connection, scope: Scope, label: str, values: Sequence[str], ids: Collection[str]
) -> dict[str, list[str]]:
    """By stored baseline pick, the IDs of the criteria that it has no verdict under.

    Each value's latest windows are taken with their other values' picks, so that they stay a uniform draw.
    """
    has_verdict = exists().where(
        all_verdicts.c.turn_id == picks.c.turn_id,
        all_verdicts.c.criteria_id == criteria_table.c.id,
        all_verdicts.c.judge_verdict != Verdict.ERRORED,
    )
    stored = PICKED.join(jobs, PICK_JOB).join(contents, contents.c.turn_id == picks.c.turn_id)
    query = (
        select(picks.c.selection_id, picks.c.turn_id, criteria_table.c.id)
        .select_from(stored.join(criteria_table, criteria_table.c.id.in_(ids)))
        .where(criteria_table.c.level == selections.c.level)
        .where(picks.c.kind == Kind.BASELINE, jobs.c.state.not_in((*UNFINISHED, JobState.DRY_RUN)))
        .where(~has_verdict, *replace(scope, both_levels=True).conditions())
        .order_by(selections.c.chosen_at.desc(), picks.c.selection_id)
    )
    found: dict[str, list[str]] = {}
    for value in values:
        own = defaultdict[str, list[str]](list)
        drew_it = select(picks.c.selection_id).select_from(PICKED).where(*scope.conditions()).correlate(None)
        drew_it = drew_it.where(picks.c.kind == Kind.BASELINE, has_label(picks.c.turn_id, (label, value)))
        rows = db.execute(query.where(picks.c.selection_id.in_(drew_it))).all()
        for _, window in groupby(rows, lambda row: row.selection_id):
            for _, turn_id, criteria_id in window:
                own[turn_id].append(criteria_id)
            if len(own) >= _JUDGED_AGAIN:
                break
        found |= own
    return found


def standing(db: Connection, agent: str, keys: Sequence[str]) -> tuple[str | None, bool]:
    """The newest version if it is worse, and whether more baseline picks would help to decide on it.

    A version has no standing from a day after it was rolled back.
    """
    scope = Scope(agents=tuple(keys))
    try:
        found = compare(db, agent, scope)
    except NotFoundError:
        return None, False
    versions, new = by_value(db, scope, VERSION), found.new_version
    latest = max(one.last_seen for one in versions.values())
    running = {version for version, one in versions.items() if one.last_seen > latest - DAY_SECONDS}
    if new not in running:
        return None, False
    few = max((rate.new_n for rate in found.pass_rates), default=0) < _FEW_VERDICTS
    helps = few or not running.isdisjoint(found.more_verdicts)
    wants = (
        found.conclusion == "undecided" and helps and latest - versions[new].first_seen < _BASELINE_SECONDS
    )
    return new if found.conclusion == "worse" else None, wants


def worse_versions(db: Connection) -> dict[str, str]:
    """By agent: its newest version, where that still runs and the latest assessment called it worse."""
    query = select(assessments.c.agent, assessments.c.worse_version)
    return dict(db.execute(query.where(assessments.c.worse_version.is_not(None)).order_by("agent")).all())


def _called(label: str, value: str) -> str:
    return f"{label} {value}" if value else f"its unnamed {label}"


# The tests.


def _rate_tests(sides: Mapping[str, tuple[_Side, _Side]], margin: float) -> list[_RateTest]:
    """Test each evaluator. One that has failed no turn can raise no alarm, and takes none of the risk."""
    failing = sum(1 for old, new in sides.values() if old.judged.failing + new.judged.failing)
    return [_rate_test(name, old, new, max(1, failing), margin) for name, (old, new) in sides.items()]


def _conclude(tests: Sequence[_RateTest], unanswered: Change | None, *, broken_kind: bool) -> Conclusion:
    unanswered_by = unanswered.difference if unanswered and unanswered.clear else 0
    if broken_kind or unanswered_by > 0 or any(test.worse for test in tests):
        return "worse"
    if not any(test.change for test in tests) or not all(test.no_worse for test in tests):
        return "undecided"
    return "better" if unanswered_by < 0 or any(test.better for test in tests) else "no_worse"


def fails_alone(own: Verdicts, other: Verdicts) -> bool:
    """Whether one side fails a kind of request, and the other at most half as often."""
    return own.failed > max(1, own.passed / 2) and 2 * other.failed * own.total <= own.failed * other.total


def fisher(spared: Verdicts, failing: Verdicts) -> float:
    """The chance that so few of a kind's failures fall to one of two equal sides."""
    failures, passes, size = spared.failed + failing.failed, spared.passed + failing.passed, spared.total
    ways = sum(math.comb(failures, k) * math.comb(passes, size - k) for k in range(spared.failed + 1))
    return ways / math.comb(failures + passes, size)


def _rate_test(evaluator: str, old: _Side, new: _Side, tests: int, margin: float) -> _RateTest:
    before, after, level = old.judged.observed, new.judged.observed, RATES_LEVEL / tests
    gaps = [*new.gaps(evaluator), *old.gaps(evaluator)]
    if not before or not after:
        if all(_never_applies(side, margin) for side in (old, new)):
            return _RateTest(evaluator, no_worse=True)
        absent = [_why_no_rate(evaluator, side) for side in (old, new) if not side.judged.observed]
        return _RateTest(evaluator, gaps=[*absent, *gaps], obstacles=absent)

    plain = sequential(before, after, level)
    (low, high), drop = join(*plain), before.rate - after.rate
    worst_old, worst_new = _worst_case(old, new, level)
    worse = high < 0 and join(*_best_case(old, new, *plain))[1] < 0
    no_worse = min(low, join(worst_old, worst_new)[0]) > -margin
    better = no_worse and low > 0 and join(*_worst_case(old, new, BETTER_LEVEL / tests))[0] > 0
    hidden = max(0, worst_old.rate - worst_new.rate - drop)  # How far the gaps could add to the drop.
    hopeless = drop < margin <= drop + hidden
    size = 0 if worse or no_worse or hopeless else size_to_decide(before, after, level, margin - hidden)
    sizes = int(old.judged.n), int(new.judged.n)
    return _RateTest(
        evaluator,
        Change.of(
            "pass_rate",
            before.rate,
            after.rate,
            sizes,
            (low, high),
            worse or better,
            evaluator.removesuffix(_OF_CONVERSATIONS),
            new.level,
        ),
        worse,
        better,
        no_worse,
        gaps,
        obstacles=gaps if not (worse or no_worse) and (hopeless or high < 0 or low > -margin) else (),
        more=(size - before.size, size - after.size),
    )


def _worst_case(old: _Side, new: _Side, level: float) -> tuple[Estimate, Estimate]:
    """The rates of all turns, if those with no verdict passed on the old side and failed on the new."""
    rates = [rate for side in (old, new) if (rate := (side.presumed or side.judged).observed)]
    before, after = sequential(rates[0], rates[1], level)
    return (
        before.diluted(old.valid_share(old.turns.refused), 1).diluted(old.answered, 0),
        after.diluted(new.valid_share(new.turns.refused), 0).diluted(new.answered, 0),
    )


def _best_case(old: _Side, new: _Side, before: Estimate, after: Estimate) -> tuple[Estimate, Estimate]:
    """The rates if the old side failed, and the new side passed, its excess of turns with no verdict."""
    old_share = min(1, old.accepted / new.accepted) * min(1, old.answered / (new.answered or 1))
    return before.diluted(old_share, 0), after.diluted(min(1, new.accepted / old.accepted), 1)


def _never_applies(side: _Side, margin: float) -> bool:
    """Whether the evaluator skipped every pick, and so many that it can apply only to a few turns."""
    if side.judged.observed or side.judged.errored or not side.judged.skipped:
        return False
    return Observed(0, side.judged.skipped).estimate().high <= margin


def _why_no_rate(evaluator: str, side: _Side) -> str:
    if side.other_criteria:
        return f"The baseline of {side.name} was not judged by the current criteria of {evaluator}."
    if side.judged.errored:
        return f"The judge errored or refused on every pick of {side.name} that {evaluator} applies to."
    if side.judged.skipped:
        return f"No baseline pick of {side.name} so far is one that {evaluator} applies to."
    return f"No baseline pick of {side.name} has a verdict by {evaluator}."


def _more_verdicts(tests: Sequence[_RateTest], old: str, new: str) -> dict[str, int]:
    needs = {value: max((test.more[i] for test in tests), default=0) for i, value in enumerate((old, new))}
    return {value: math.ceil(float(f"{need:.2g}")) for value, need in needs.items() if need > 0}


# What is compared.


def agent_named(db: Connection, name: str, scope: Scope) -> tuple[str, Scope, str | None]:
    """The agent that a name means, the scope of all its versions, and the version if the name has one."""
    name, version = named_version(db, name)
    keys = narrowed(db, scope, [name]).agents or ()
    agents = sorted({split_version(key)[0] for key in keys})
    if not agents:
        raise NotFoundError("No window has closed yet, so there is nothing to compare.")
    if len(agents) > 1 and name not in agents:
        raise UsageError(f"{name!r} covers several agents. Name one: {', '.join(map(repr, agents[:10]))}.")
    agent = name if name in agents else agents[0]
    own = tuple(key for key in narrowed(db, scope, [agent]).agents or () if split_version(key)[0] == agent)
    if split_version(name)[1] and name != agent:
        version = split_version(keys[0])[1]
    return agent, replace(scope, agents=own), version


def _pair(
    agent: str, label: str, values: Mapping[str, Slice], old: str | None, new: str | None
) -> tuple[str, str]:
    """The old value is the earlier one that ran last, and so not a canary that was rolled back."""
    order = [value for value in values if value != OTHER_VALUES or value in (old, new)]
    named = ", ".join(filter(None, order[-10:])) or "none"
    known = f"Its {'versions' if label == VERSION else 'values'}: {named}."
    for value in (old, new):
        if value is not None and value not in order:
            raise NotFoundError(f"No window of {agent} with the {label} {value[:80]!r} is stored. {known}")
    if old is not None and old == new:
        raise UsageError(f"The old and the new {label} are the same.")
    new = next((value for value in reversed(order) if value and value != old), "") if new is None else new
    if old is None and new:
        earlier = order[: order.index(new)]
        others = earlier[::-1] if label == VERSION else [value for value in order if value != new]
        old = max(others, key=lambda value: (bool(value), values[value].last_seen), default=None)
    if old is None or not new:
        if label != VERSION:
            raise NotFoundError(f"{agent} has no two values of {label} to compare. {known}")
        if new and len(order) > 1:
            raise NotFoundError(f"No version of {agent} ran before {new}, so name one with --old. {known}")
        raise NotFoundError(
            f"{agent} has no two versions to compare. {known} A version comes from "
            "gen_ai.agent.version, or else from the resource's service.version."
        )
    return old, new


def _levels(
    db: Connection, scope: Scope, label: str, values: Mapping[str, Slice], pair: tuple[str, str]
) -> tuple[dict[Scope, Mapping[str, Slice]], list[str]]:
    """The scopes to test, each with its slices, and a sentence if conversations are left out.

    Whole conversations are tested beside the turns where both values have some. No test mixes the two.
    """
    whole = replace(scope, level=Level.CONVERSATION)
    counts = values if whole == scope else by_value(db, whole, label)
    lacking = [value for value in pair if value not in counts]
    if not lacking:
        return {scope: values, whole: counts}, []
    told = (
        f"Whole conversations are not compared, since none of {_called(label, lacking[0])} has been sampled."
    )
    return {scope: values}, [told] if len(lacking) == 1 else []


def _criteria(db: Connection, agent: str, scope: Scope, label: str, new: str) -> list[Criteria]:
    """The criteria that the new value is judged by, or else the agent."""
    keys, known = [key for key, value in slices(db, scope, label) if value == new], stored_criteria(db)
    ids = (
        current_ids(db, {agent: keys}, scope.level)[agent]
        or current_ids(db, {agent: scope.agents or ()}, scope.level)[agent]
    )
    return sorted((known[id_].criteria for id_ in ids), key=lambda each: each.evaluator)


def _sides(
    db: Connection, scope: Scope, label: str, values: Mapping[str, Slice], criteria: Sequence[Criteria]
) -> dict[str, tuple[_Side, _Side]]:
    """The old and the new side for each evaluator. `values` has the old value first."""
    old, new = values
    due = may_weigh(due_picks(scope, [each.id for each in criteria]), scope)

    def by_side(rows: Select[Any], *, coverage: bool = False) -> dict[tuple[str, str], Sums]:
        found = sums(db, scope, rows, selections.c.level, label, coverage=coverage)
        return {(group.value, group.criteria_id): total for group, total in found.items()}

    judged, lacking = by_side(may_weigh(judged_picks(scope), scope), coverage=True), by_side(due)
    worst = by_side(presumed(due, (label, new))) if any(one.errored for one in lacking.values()) else {}

    def side(value: str, id_: str) -> _Side:
        own, wanted = judged.get((value, id_), Sums()), lacking.get((value, id_), Sums())
        most = max((total.drawn for (other, _), total in judged.items() if other == value), default=0)
        return _Side(
            _called(label, value),
            values[value],
            own,
            unjudged=max(0, int(wanted.errored - own.errored)),
            presumed=worst.get((value, id_)) if wanted.errored else None,
            other_criteria=most > 0 and not own.drawn,
            level=scope.level,
        )

    of_level = "" if scope.level is Level.TURN else _OF_CONVERSATIONS
    return {each.evaluator + of_level: (side(old, each.id), side(new, each.id)) for each in criteria}


def _failed_alone(
    db: Connection, agent: str, scope: Scope, label: str, values: tuple[str, str], ids: Collection[str]
) -> tuple[list[_Kind], list[_Kind]]:
    """The kinds of request that only the old side fails under these criteria, and only the new one."""
    kinds = [
        one
        for one in findings(db, [agent], every=True)
        if one.evaluator and one.state != "dismissed" and one.why_closed is not Closing.WITHDRAWN
        if label not in one.labels
    ]
    members = PICKED.join(finding_turns, finding_turns.c.turn_id == picks.c.turn_id)
    source, value = with_label(
        members.join(all_verdicts, all_verdicts.c.turn_id == picks.c.turn_id), picks, label
    )
    keys = (
        finding_turns.c.finding_id,
        all_verdicts.c.evaluator,
        value.label("label_value"),
        all_verdicts.c.verdict,
    )
    query = select(*keys, func.count()).select_from(source).group_by(*keys)
    rows = db.execute(query.where(all_verdicts.c.criteria_id.in_(ids), *scope.conditions())) if kinds else ()
    counts = Counter({tuple(row[:-1]): row[-1] for row in rows})

    def counted_by(kind: Finding, evaluator: str | None, sides: tuple[str, str]) -> _Kind:
        """The finding takes this comparison's counts, so that the two never differ."""
        own, other = (
            Verdicts(*(counts[kind.id, evaluator, side, v] for v in (Verdict.PASS, Verdict.FAIL)))
            for side in sides
        )
        also = tuple(name for name in (kind.evaluator, *kind.also_fails) if name and name != evaluator)
        changes = {"evaluator": evaluator, "also_fails": also, "failed": own.failed, "judged": own.total}
        return _Kind(msgspec.structs.replace(kind, **changes), own, other)

    def alone(own: str, other: str) -> list[_Kind]:
        found: dict[str, _Kind] = {}
        for kind in kinds:
            for evaluator in (kind.evaluator, *kind.also_fails):
                one = counted_by(kind, evaluator, (own, other))
                if fails_alone(one.own, one.other):
                    found.setdefault(kind.id, one)
        return list(found.values())

    return alone(*values), alone(*reversed(values))


@dataclass(frozen=True)
class _Wording:
    """The answer in words. Its first sentence stands alone."""

    agent: str
    label: str
    old: str
    new: str
    margin: float
    conclusion: Conclusion
    tests: Sequence[_RateTest]
    unanswered: Change | None
    broken: Sequence[_Kind]
    fixed: Sequence[_Kind]
    only_new: Sequence[_Kind]
    more: Mapping[str, int]

    def text(self, *, quote: bool) -> str:
        word = "in" if self.label == VERSION else "with"
        sides = f"{word} {_called(self.label, self.new)} than {word} {_called(self.label, self.old)}"
        doubts = [f"It {_fails(kind, quote)}, which is too few to tell." for kind in self.only_new[:1]]
        fixes = [_fixed(kind, quote) for kind in self.fixed[:3]]
        if self.conclusion == "worse":
            causes = [_fails(kind, quote) for kind in self.broken[:1]] + self._causes(worse=True)
            return " ".join([f"{self.agent} is worse {sides}: it {'; it '.join(causes)}.", *fixes])
        if self.conclusion == "better":
            told = [f"{self.agent} is better {sides}: it {'; it '.join(self._causes(worse=False))}."]
        elif self.conclusion == "no_worse":
            drop = f"{100 * self.margin:g} point{'' if self.margin == 0.01 else 's'}"
            told = [f"{self.agent} is no worse {sides}: a drop of {drop} is ruled out for every evaluator."]
        else:
            obstacles = dict.fromkeys(gap for test in self.tests for gap in test.obstacles)
            opening = "Too much is missing" if obstacles else "It is too early"
            told = [f"{opening} to tell whether {self.agent} is worse {sides}.", *obstacles, *self._so_far()]
        return " ".join(told + doubts + fixes)

    def _causes(self, *, worse: bool) -> list[str]:
        causes = [_passes(t.change) for t in self.tests if t.change and (t.worse if worse else t.better)]
        if (lost := self.unanswered) and lost.clear and (lost.difference > 0) == worse:
            causes.append(f"leaves {percent(lost.new)} of turns unanswered, against {percent(lost.old)}")
        return causes

    def _so_far(self) -> Iterator[str]:
        rates = [test.change for test in self.tests if test.change and not test.no_worse]
        if not self.tests:
            yield "No pick has been judged."
        if weakest := min(rates, key=lambda rate: rate.difference, default=None):
            sizes = f"{weakest.new_n:,} and {counted(weakest.old_n, 'verdict')}"
            yield f"So far it {_passes(weakest)}, on {sizes}."
        needs = [
            f"{counted(n, 'more baseline verdict')} on {_called(self.label, v)}" for v, n in self.more.items()
        ]
        if needs:
            yield f"At these rates it needs about {' and '.join(reversed(needs))}."


def _passes(change: Change) -> str:
    new, old = percent(change.new), percent(change.old)
    return f"passes {change.evaluator} on {new} of {change.level}s, against {old}"


def _fixed(kind: _Kind, quote: bool) -> str:
    finding, old, new = kind
    name = f"the kind “{finding.label}”" if quote else "one kind of request"
    return (
        f"It fixed {name}: {new.failed:,} of {new.total:,} fail {finding.evaluator}, "
        f"against {old.failed:,} of {old.total:,}."
    )


def _fails(kind: _Kind, quote: bool) -> str:
    finding, new, old = kind
    name = f"the kind “{finding.label}”" if quote else "one kind"
    subjects = "requests" if finding.level is Level.TURN else "conversations"
    return (
        f"fails {finding.evaluator} on {new.failed:,} of {new.total:,} {subjects} of {name} "
        f"(about {percent(finding.traffic_share)} of traffic), against {old.failed:,} of {old.total:,}"
    )

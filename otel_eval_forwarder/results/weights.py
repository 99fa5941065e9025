"""The one estimator: how many turns each judged pick stands for, and the sums that every pass rate rests on.

Each selection is a stratum, weighed apart for each set of criteria:

- Its baseline is a uniform draw from its valid turns, and so from those of each label too. The baseline picks
  that were judged share the valid turns equally, and other picks weigh nothing.
- If all its valid turns were judged, each pick stands for itself, however it was picked.
- A pick that the application sampled also stands for the turns that were dropped there.
- A skipped pick keeps its weight out of the rate. An errored one leaves its weight to the others, and
  widens the interval to what the rate would be if such turns all passed or all failed.

The sums are taken in the database, so a month of picks never passes through the interpreter that the
receiver runs on. Only the judge's verdicts count: people mostly review failures, and would flatter a rate.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    FromClause,
    Select,
    Subquery,
    case,
    cast,
    func,
    literal,
    null,
    select,
    tuple_,
)

from otel_eval_forwarder.ledger.counts import has_label
from otel_eval_forwarder.ledger.states import Kind, Verdict
from otel_eval_forwarder.ledger.tables import criteria, pick_labels, picks, selections
from otel_eval_forwarder.ledger.verdicts import all_verdicts, latest_verdicts
from otel_eval_forwarder.model.labels import Label
from otel_eval_forwarder.results.estimate import Estimate, Observed, observed, within_known
from otel_eval_forwarder.results.scope import PICKED, Scope
from otel_eval_forwarder.results.slices import Slice, slice_counts, slices

_ABOUT_PICK = (
    picks.c.selection_id,
    selections.c.valid,
    picks.c.turn_id,
    picks.c.kind,
    picks.c.weight.label("upstream"),
)


class Sums(NamedTuple):
    """What some picks add up to under one set of criteria."""

    passing: float = 0
    failing: float = 0
    squares: float = 0
    """The weights of the picks that passed and failed, and the sum of their squares."""
    certain_passed: float = 0
    certain_failed: float = 0
    """Those among them that stand for themselves alone, and so add no doubt."""
    n: float = 0
    """The passes and fails that have a weight."""
    skipped: float = 0
    errored: float = 0
    errored_turns: float = 0
    decided_turns: float = 0
    """The turns that the errored picks were drawn for, and those that the passes and fails were."""
    numbers: float = 0
    points: float = 0
    """The baseline's scores: how many there are, and their sum."""
    diverse_passed: float = 0
    diverse_failed: float = 0
    diverse_errored: float = 0
    diverse_numbers: float = 0
    diverse_points: float = 0
    known_passed: float = 0
    known_failed: float = 0
    known_skipped: float = 0
    """The verdicts of all picks that are counted among the valid turns."""
    covered: float = 0
    """The valid turns of the selections in which some pick has a weight."""

    @classmethod
    def total(cls, parts: Iterable["Sums"]) -> "Sums":
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def observed(self) -> Observed | None:
        return observed(self.passing, self.failing, self.squares)

    @property
    def drawn(self) -> float:
        """The picks that the rate is taken from, with those that were skipped or errored."""
        return self.n + self.skipped + self.errored

    def estimate(self, turns: float) -> Estimate | None:
        """The pass rate of so many valid turns, never outside what the known verdicts allow."""
        found = self._from_weights(turns)
        unknown = round(turns - self.known_passed - self.known_failed - self.known_skipped, 6)
        if unknown < 0:  # A correction has taken back a turn that was judged.
            return found
        return within_known(found, int(self.known_passed), int(self.known_failed), unknown)

    def _from_weights(self, turns: float) -> Estimate | None:
        """The interval comes from the sampled picks, narrowed by the share of turns that is certain."""
        if not (whole := self.observed):
            return None
        passed, failed = self.certain_passed, self.certain_failed
        sampled = observed(self.passing - passed, self.failing - failed, self.squares - passed - failed)
        if not sampled or not passed + failed:
            return whole.between(self._errored_share(0))
        drawn_for = self.decided_turns + self.errored_turns
        doubtful = 1 - (passed + failed) / drawn_for * min(1, self.covered / (turns or 1))
        part = sampled.between(self._errored_share(passed + failed))
        low, high = (whole.rate + doubtful * (end - part.rate) for end in (part.low, part.high))
        return Estimate(whole.rate, max(0, low), min(1, high), whole.size)

    def _errored_share(self, certain: float) -> float:
        return self.errored_turns / (self.errored_turns + max(0, self.decided_turns - certain) or 1)


class Group(NamedTuple):
    """The picks that one `Sums` is about."""

    part: Any
    value: str
    """The label's value, or empty."""
    criteria_id: str


def judged_picks(scope: Scope, *, mixed: bool = False) -> Select[Any]:
    """A row for each score. With `mixed`, an evaluator's latest scores all go under the evaluator's name."""
    view = latest_verdicts if mixed else all_verdicts
    criteria_id = view.c.evaluator if mixed else view.c.criteria_id
    return (
        select(*_ABOUT_PICK, criteria_id.label("criteria_id"), view.c.judge_verdict.label("verdict"))
        .add_columns(view.c.score)
        .select_from(PICKED.join(view, view.c.turn_id == picks.c.turn_id))
        .where(*scope.conditions())
    )


def judged_by_all(scope: Scope, criteria_ids: Collection[str]) -> Select[Any]:
    """Like `judged_picks`, with one verdict for each pick: whether it passed all these criteria that applied.

    A pick that lacks a score is left out, and one with an error is errored, even if another score fails it.
    Keeping only the failures among such picks would lower the rate.
    """
    verdict = all_verdicts.c.judge_verdict
    joint = case(
        (func.count().filter(verdict == Verdict.ERRORED) > 0, Verdict.ERRORED.value),
        (func.count().filter(verdict == Verdict.FAIL) > 0, Verdict.FAIL.value),
        (func.count().filter(verdict == Verdict.PASS) > 0, Verdict.PASS.value),
        else_=Verdict.SKIPPED.value,
    )
    return (
        select(*_ABOUT_PICK, literal("").label("criteria_id"), joint.label("verdict"))
        .add_columns(cast(null(), Double).label("score"))
        .select_from(PICKED.join(all_verdicts, all_verdicts.c.turn_id == picks.c.turn_id))
        .where(all_verdicts.c.criteria_id.in_(criteria_ids), *scope.conditions())
        .group_by(picks.c.turn_id, selections.c.id)
        .having(func.count() == len(criteria_ids))
    )


def due_picks(scope: Scope, criteria_ids: Collection[str]) -> Select[Any]:
    """Like `judged_picks` for these criteria, where a pick that should have a score and has none is errored.

    A selection whose baseline was judged only under other criteria is left out.
    """
    scored = judged_picks(scope).where(picks.c.kind == Kind.BASELINE).subquery().c
    begun = tuple_(picks.c.selection_id, criteria.c.id).in_(select(scored.selection_id, scored.criteria_id))
    unscored = picks.c.selection_id.not_in(select(scored.selection_id))
    own = (all_verdicts.c.turn_id == picks.c.turn_id, all_verdicts.c.criteria_id == criteria.c.id)
    verdict = select(all_verdicts.c.judge_verdict).where(*own)
    return (
        select(*_ABOUT_PICK, criteria.c.id.label("criteria_id"), cast(null(), Double).label("score"))
        .add_columns(func.coalesce(verdict.scalar_subquery(), Verdict.ERRORED.value).label("verdict"))
        .select_from(PICKED.join(criteria, criteria.c.id.in_(criteria_ids)))
        .where(begun | unscored, ~selections.c.dry_run, *scope.conditions())
    )


def presumed(judged: Select[Any], failing: Label) -> Select[Any]:
    """The same rows, where an errored baseline pick has failed if it has this label, and else has passed."""
    rows = judged.subquery()
    labelled = has_label(rows.c.turn_id, failing)
    known = (rows.c.verdict != Verdict.ERRORED) | (rows.c.kind != Kind.BASELINE)
    verdict = case((known, rows.c.verdict), (labelled, Verdict.FAIL.value), else_=Verdict.PASS.value)
    return select(*(column for column in rows.c if column.name != "verdict"), verdict.label("verdict"))


def weighted(judged: Select[Any]) -> Subquery:
    """The rows of `judged_picks`, each with its `weight`, and in `drawn_for` its weight had none errored."""
    c = judged.subquery().c
    has_verdict, baseline = c.verdict != Verdict.ERRORED, c.kind == Kind.BASELINE
    known, drawn, decided = (
        func.count().filter(test).over(partition_by=(c.selection_id, c.criteria_id))
        for test in (has_verdict, baseline, has_verdict & baseline)
    )

    def weight(among: ColumnElement[int]) -> ColumnElement[float]:
        each = cast(c.valid, Double) / cast(among, Double)
        return c.upstream * case((c.valid <= 0, 0.0), (known >= c.valid, 1.0), (baseline, each), else_=0.0)

    own = case((has_verdict, weight(decided)), else_=0.0)
    return select(*c, own.label("weight"), weight(drawn).label("drawn_for")).subquery("weighted")


def may_weigh(judged: Select[Any], scope: Scope) -> Select[Any]:
    """Leave out the many picks that can have no weight, for a query that needs only weights."""
    all_picked = select(picks.c.selection_id).select_from(PICKED).where(*scope.conditions()).correlate(None)
    all_picked = all_picked.group_by(picks.c.selection_id).having(
        func.count() >= func.max(selections.c.valid)
    )
    return judged.where((picks.c.kind == Kind.BASELINE) | picks.c.selection_id.in_(all_picked))


def sums(
    db: Connection,
    scope: Scope,
    judged: Select[Any],
    part: ColumnElement[Any] = selections.c.agent,
    label: str | None = None,
    *,
    coverage: bool = True,
) -> dict[Group, Sums]:
    """Add up the `judged` picks by criteria, by an expression on selections, and by a label's value."""
    rows = weighted(judged)
    source, value = with_label(rows.join(selections, selections.c.id == rows.c.selection_id), rows, label)
    keys = (part.label("part"), value.label("label_value"), rows.c.criteria_id)
    query = select(*keys, *sum_columns(rows)).select_from(source).group_by(*keys)
    found = {Group(*row[:3]): Sums(*(float(each or 0) for each in row[3:])) for row in db.execute(query)}
    if coverage and found:
        for row in db.execute(_covered(scope, judged, part, label)):
            group = Group(*row[:3])
            found[group] = found.get(group, Sums())._replace(covered=float(row[3]))
    return found


def _covered(
    scope: Scope, judged: Select[Any], part: ColumnElement[Any], label: str | None
) -> Select[Any, str, str, float]:
    """The valid turns of each `Group`, in the selections where some pick has a weight."""
    c = may_weigh(judged, scope).subquery().c
    has_weight = (func.count().filter(c.kind == Kind.BASELINE) > 0) | (func.count() >= func.max(c.valid))
    stratum = (c.selection_id, c.criteria_id)
    strata = (
        select(*stratum).where(c.verdict != Verdict.ERRORED).group_by(*stratum).having(has_weight).subquery()
    )
    counts = slice_counts(replace(scope, picked=True), label)
    keys = (part.label("part"), counts.c.value, strata.c.criteria_id)
    return (
        select(*keys, func.sum(counts.c.valid_weight))
        .join_from(strata, selections, selections.c.id == strata.c.selection_id)
        .join(counts, counts.c.selection_id == strata.c.selection_id)
        .group_by(*keys)
    )


def with_label(
    source: FromClause, rows: FromClause, label: str | None
) -> tuple[FromClause, ColumnElement[str]]:
    """Join each of the picks in `rows` to its values of a label. The value is empty for a pick with none."""
    if label is None:
        return source, cast(literal(""), pick_labels.c.value.type)
    own = (pick_labels.c.turn_id == rows.c.turn_id) & (pick_labels.c.name == label)
    return source.outerjoin(pick_labels, own), func.coalesce(pick_labels.c.value, "")


def sampling_weights(db: Connection, scope: Scope) -> defaultdict[str, dict[str, float]]:
    """How many turns each of the scope's picks stands for, by its ID and then by each score's criteria ID.

    For an agent key, the weight of the passes over that of the passes and fails is the scope's pass rate.
    Where the known verdicts rule out the baseline's rate and so move it, the weights are moved with it.
    """
    rows = weighted(judged_picks(scope))
    query = select(selections.c.agent, *rows.c["criteria_id", "verdict", "turn_id", "weight"])
    query = query.join_from(rows, selections, selections.c.id == rows.c.selection_id).where(rows.c.valid > 0)
    groups = defaultdict[tuple[str, str, str], dict[str, float]](dict)
    for agent, criteria_id, verdict, turn_id, weight in db.execute(query):
        groups[agent, criteria_id, verdict][turn_id] = weight
    totals, seen = sums(db, scope, judged_picks(scope)), defaultdict(Slice, slices(db, scope, None))
    found = defaultdict[str, dict[str, float]](dict)
    for (agent, criteria_id, verdict), weights in groups.items():
        total = totals.get(Group(agent, "", criteria_id), Sums())
        rate, unmoved = total.estimate(seen[agent, ""].counted.valid_weight), total.observed
        if rate and verdict in (Verdict.PASS, Verdict.FAIL) and not (unmoved and unmoved.rate == rate.rate):
            share = rate.rate if verdict == Verdict.PASS else 1 - rate.rate
            wanted, drawn = share * (total.passing + total.failing or rate.effective_n), sum(weights.values())
            # The side that shrinks keeps its proportions, so that picks which were sought out stay out of it.
            for turn_id, weight in weights.items():
                weights[turn_id] = weight * wanted / drawn if wanted < drawn else wanted / len(weights)
        for turn_id, weight in weights.items():
            found[turn_id][criteria_id] = weight
    return found


def sum_columns(rows: Subquery) -> list[ColumnElement[Any]]:
    """The columns of `Sums`, up to `covered`."""
    c, count = rows.c, func.count()
    passed, failed = c.verdict == Verdict.PASS, c.verdict == Verdict.FAIL
    skipped, errored = c.verdict == Verdict.SKIPPED, c.verdict == Verdict.ERRORED
    decided, weighs, counted = passed | failed, c.weight > 0, c.valid > 0
    baseline, diverse = c.kind == Kind.BASELINE, c.kind == Kind.DIVERSE
    return [
        func.sum(c.weight).filter(passed),
        func.sum(c.weight).filter(failed),
        func.sum(c.weight * c.weight).filter(decided),
        count.filter(c.weight == 1, passed),
        count.filter(c.weight == 1, failed),
        count.filter(weighs, decided),
        count.filter(weighs, skipped),
        count.filter(baseline, errored),
        func.sum(c.drawn_for).filter(errored),
        func.sum(c.drawn_for).filter(decided),
        func.count(c.score).filter(baseline, decided),
        func.sum(c.score).filter(baseline, decided),
        count.filter(diverse, passed),
        count.filter(diverse, failed),
        count.filter(diverse, errored),
        func.count(c.score).filter(diverse, decided),
        func.sum(c.score).filter(diverse, decided),
        count.filter(counted, passed),
        count.filter(counted, failed),
        count.filter(counted, skipped),
    ]

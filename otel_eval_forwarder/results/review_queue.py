"""The picks that wait for a person's verdict, and the pass rate that random reviews give.

People who choose what to review mostly choose failures, so only the queue's own draw tells how often the
judge is wrong. The judge's verdicts split the baseline into two strata. Its pass rate is each stratum's
size, and the reviews in a stratum give the share of it that people pass.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import msgspec
from sqlalchemy import Connection, exists, func, select

from otel_eval_forwarder.ledger.states import Kind, Verdict
from otel_eval_forwarder.ledger.tables import contents, picks, selections
from otel_eval_forwarder.ledger.tables.findings import finding_turns
from otel_eval_forwarder.ledger.verdicts import verdicts
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.results.estimate import Estimate, estimate
from otel_eval_forwarder.results.scope import PICKED, Scope

MIN_REVIEWS = 20  # With fewer, the interval is too wide to say anything.

_JUDGED = PICKED.join(verdicts, verdicts.c.turn_id == picks.c.turn_id)
_DECIDED = verdicts.c.judge_verdict.in_((Verdict.PASS, Verdict.FAIL))
_READABLE = exists().where(contents.c.turn_id == picks.c.turn_id)
_BASELINE = picks.c.kind == Kind.BASELINE


class ReviewedRate(msgspec.Struct, frozen=True, kw_only=True):
    """The pass rate as people would give it. The rates are None until there are `MIN_REVIEWS` reviews."""

    evaluator: str
    criteria_id: str
    n: int
    """The random reviews."""
    pass_rate: float | None = None
    low: float | None = None
    high: float | None = None
    judge_pass_rate: float | None = None
    """The judge's rate for the same traffic."""
    coverage: float | None = None
    """The share of the judged traffic that the reviews were drawn from. The rate speaks for no other."""


@dataclass(frozen=True)
class BaselineVerdict:
    weight: float
    """How many turns the pick stands for."""
    scored_at: float
    judge_passed: bool
    person_passed: bool | None = None
    """None unless the pick was reviewed at random."""
    reviewed_at: float = 0


def place_in_queue(turn_id: str) -> str:
    """The queue's order, which is the same for all reviewers and unrelated to any verdict."""
    return hashlib.sha256(f"review {turn_id}".encode()).hexdigest()[:16]


def waiting_baseline(db: Connection, scope: Scope) -> dict[str, str]:
    """The agent of each baseline pick that awaits a random review, by turn ID, in the queue's order.

    A pick that somebody chose to review stays in the queue, since leaving it out would bias the draw.
    """
    undrawn = ~func.coalesce(verdicts.c.drawn, False)
    query = select(picks.c.turn_id, picks.c.agent).select_from(_JUDGED)
    rows = db.execute(query.where(_BASELINE, _DECIDED, _READABLE, undrawn, *scope.conditions()))
    return {row.turn_id: row.agent for row in sorted(rows, key=lambda row: place_in_queue(row.turn_id))}


def waiting_examples(db: Connection, finding_id: str) -> list[str]:
    """A finding's turns that await a review, in the queue's order. Those that passed are mixed in."""
    members = select(finding_turns.c.turn_id).where(
        finding_turns.c.finding_id == finding_id, finding_turns.c.counted
    )
    query = (
        select(picks.c.turn_id)
        .join_from(picks, verdicts, verdicts.c.turn_id == picks.c.turn_id)
        .where(picks.c.turn_id.in_(members), _DECIDED, _READABLE)
        .group_by(picks.c.turn_id)
        .having(func.count(verdicts.c.review_verdict) == 0)
    )
    return sorted(db.scalars(query), key=place_in_queue)


def reviewed_rates_by_agent(db: Connection, scope: Scope) -> dict[str, list[ReviewedRate]]:
    query = select(picks.c.agent).select_from(_JUDGED).where(verdicts.c.drawn, *scope.conditions())
    agents = db.scalars(query.distinct()).all()
    return {agent: reviewed_rates(db, replace(scope, agents=(agent,))) for agent in agents}


def reviewed_rates(db: Connection, scope: Scope) -> list[ReviewedRate]:
    """For all the scope's agents together, under each of the current criteria that has a random review."""
    drawn = func.count().over(partition_by=(selections.c.id, verdicts.c.criteria_id))
    rows = db.execute(
        select(*verdicts.c["evaluator", "criteria_id", "judge_verdict", "review_verdict", "drawn"])
        .add_columns(verdicts.c.scored_at, verdicts.c.reviewed_at)
        .add_columns((picks.c.weight * selections.c.valid / drawn).label("weight"))
        .select_from(_JUDGED)
        .where(_BASELINE, verdicts.c.judge_verdict != Verdict.ERRORED, *scope.conditions())
    )
    baselines = defaultdict(list)
    for row in rows:
        if row.judge_verdict != Verdict.SKIPPED:
            verdict = BaselineVerdict(float(row.weight), row.scored_at, row.judge_verdict == Verdict.PASS)
            if row.drawn:
                passed = row.review_verdict == Verdict.PASS
                verdict = replace(verdict, person_passed=passed, reviewed_at=row.reviewed_at)
            baselines[row.evaluator, row.criteria_id].append(verdict)
    found = (reviewed_rate(*key, baselines[key]) for key in sorted(baselines))
    return [rate for rate in found if rate.n]


def reviewed_rate(evaluator: str, criteria_id: str, baseline: Sequence[BaselineVerdict]) -> ReviewedRate:
    """People review in sittings, and an agent changes between them.

    So a day's reviews stand only for those of that day's picks that the queue could have offered.
    """
    reviewed = [each for each in baseline if each.person_passed is not None]
    too_few = ReviewedRate(evaluator=evaluator, criteria_id=criteria_id, n=len(reviewed))
    if len(reviewed) < MIN_REVIEWS:
        return too_few
    last_review: dict[int, float] = defaultdict(float)
    for each in reviewed:
        last_review[_day(each)] = max(last_review[_day(each)], each.reviewed_at, each.scored_at)
    offered = [each for each in baseline if each.scored_at <= last_review[_day(each)]]
    if not (judged := _estimate((each.weight, each.judge_passed) for each in offered)):
        return too_few
    picked, checked = Counter(map(_day, offered)), Counter(map(_day, reviewed))

    def stratum(judge_passed: bool) -> Estimate:
        """With no review in it, a stratum keeps the judge's verdict, and may have any rate."""
        found = _estimate(
            (each.weight * picked[_day(each)] / checked[_day(each)], bool(each.person_passed))
            for each in reviewed
            if each.judge_passed == judge_passed
        )
        return found or Estimate(float(judge_passed), 0, 1, 0)

    rate, low, high = _combined(judged, stratum(True), stratum(False))
    coverage = sum(each.weight for each in offered) / sum(each.weight for each in baseline)
    return msgspec.structs.replace(
        too_few, pass_rate=rate, low=low, high=high, judge_pass_rate=judged.rate, coverage=coverage
    )


def _day(verdict: BaselineVerdict) -> int:
    return int(verdict.scored_at // DAY_SECONDS)


def _estimate(weighted: Iterable[tuple[float, bool]]) -> Estimate | None:
    passing = failing = squares = 0.0
    for weight, passed in weighted:
        passing, failing, squares = (
            passing + weight * passed,
            failing + weight * (not passed),
            squares + weight**2,
        )
    return estimate(passing, failing, squares)


def _combined(judged: Estimate, of_passes: Estimate, of_fails: Estimate) -> tuple[float, float, float]:
    """The rate and its interval, by the method of variance estimates recovery (MOVER).

    Each of the three estimates moves the rate by some amount at either end of its own interval. The moves
    in one direction add up as independent errors do.
    """
    rate = judged.rate * of_passes.rate + (1 - judged.rate) * of_fails.rate
    slopes = ((judged, of_passes.rate - of_fails.rate), (of_passes, judged.rate), (of_fails, 1 - judged.rate))
    moves = [[slope * (end - each.rate) for end in (each.low, each.high)] for each, slope in slopes]
    return rate, max(0, rate - math.hypot(*map(min, moves))), min(1, rate + math.hypot(*map(max, moves)))

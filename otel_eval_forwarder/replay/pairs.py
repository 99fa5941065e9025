"""Pairs each case's verdicts before and after, and says what they show together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from scipy.special import bdtr

from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.model.criteria import Criteria
from otel_eval_forwarder.replay.cases import Case

FALSE_ALARMS = 0.05
"""How often, at most, a candidate that is as good as the recorded agent is called worse."""

DECIDED = (Verdict.PASS, Verdict.FAIL)


class Change(StrEnum):
    FIXED = "fixed"
    BROKEN = "broken"
    SAME = "same"
    UNKNOWN = "unknown"


class Status(StrEnum):
    """Under which heading a pair is reported, if any."""

    FIXED = "fixed"
    FAILING = "failing"
    NEW_FAILURE = "new_failure"
    BROKEN = "broken"
    DISPUTED = "disputed"


@dataclass(frozen=True)
class Opinion:
    """One verdict on one answer."""

    verdict: str | None = None
    reason: str = ""
    """The judge's reason, or why there is no verdict."""
    by_person: bool = False
    overruled: str | None = None
    """The judge's verdict on the recorded answer, where the person's differs from it."""


@dataclass(frozen=True)
class Pair:
    case: Case
    evaluator: str
    before: Opinion
    after: Opinion
    request: str
    recorded_answer: str
    answer: str
    """The three texts are masked."""

    @property
    def disputed(self) -> bool:
        """Whether the judge only repeats the verdict that a person overruled, which shows no change.

        A pass by a judge that now has the right answer is no repeat.
        """
        informed = bool(self.case.right_answer) and self.after.verdict == Verdict.PASS
        return (
            self.before.overruled in DECIDED and self.after.verdict == self.before.overruled and not informed
        )

    @property
    def change(self) -> Change:
        if self.disputed or self.before.verdict not in DECIDED or self.after.verdict not in DECIDED:
            return Change.UNKNOWN
        if self.before.verdict == self.after.verdict:
            return Change.SAME
        return Change.FIXED if self.after.verdict == Verdict.PASS else Change.BROKEN

    @property
    def status(self) -> Status | None:
        if self.disputed:
            return Status.DISPUTED
        if self.after.verdict != Verdict.FAIL:
            return Status.FIXED if self.change == Change.FIXED else None
        by_change = {Change.BROKEN: Status.BROKEN, Change.SAME: Status.FAILING}
        return by_change.get(self.change, Status.NEW_FAILURE)

    def row(self) -> dict[str, object]:
        """What --json prints."""
        return {
            "trace_id": self.case.trace_id,
            "span_id": self.case.span_id,
            "agent": self.case.agent,
            "evaluator": self.evaluator,
            "before": self.before.verdict,
            "after": self.after.verdict,
            "change": self.change,
            "before_by_person": self.before.by_person,
            "request": self.request,
            "recorded_answer": self.recorded_answer,
            "answer": self.answer,
            "reason": self.why,
            "masked": self.case.masked,
            "place": self.case.place,
        }

    @property
    def unjudged(self) -> bool:
        """Whether a verdict that was needed is missing: the new answer's, or that of a recorded answer."""
        return self.after.verdict in (None, Verdict.ERRORED) or self.before.verdict == Verdict.ERRORED

    @property
    def why(self) -> str:
        """The judge's reason for the new verdict, or why the pair is unjudged."""
        only_before = self.before.verdict == Verdict.ERRORED and self.after.verdict not in (
            None,
            Verdict.ERRORED,
        )
        return (
            f"The recorded answer was not judged. {self.before.reason}" if only_before else self.after.reason
        )


def standing_verdict(case: Case, criteria: Criteria) -> Opinion | None:
    """The recorded verdict, if it can be paired with one under these criteria.

    A judge that is given the right answer is another judge than production's, which never had it.
    """
    score = case.scores.get(criteria.evaluator)
    if score is None or score.criteria_id != criteria.id or score.verdict == Verdict.ERRORED:
        return None
    if score.review is None:
        return None if case.right_answer else Opinion(score.verdict, score.reason)
    by_judge = score.review.judge_verdict
    overruled = by_judge if by_judge != score.verdict else None
    return Opinion(score.verdict, score.reason, by_person=True, overruled=overruled)


def reference_verdict(case: Case, evaluator: str) -> Opinion:
    """What a new judge's verdict on the recorded answer is held against, whatever the old criteria were.

    An evaluator that has never scored the case is held against the person's verdict on the whole turn.
    """
    if score := case.scores.get(evaluator):
        verdict = None if score.verdict == Verdict.ERRORED else score.verdict
        return Opinion(verdict, score.reason, by_person=score.review is not None)
    if reviews := set(case.reviews.values()):
        return Opinion(Verdict.FAIL if Verdict.FAIL in reviews else Verdict.PASS, by_person=True)
    return Opinion()


@dataclass(frozen=True)
class Totals:
    """One evaluator's pairs, counted by their verdicts before and after."""

    evaluator: str
    pairs: Mapping[tuple[str | None, str | None], int]

    @classmethod
    def of(cls, pairs: Iterable[Pair]) -> list["Totals"]:
        counts = defaultdict[str, Counter[tuple[str | None, str | None]]](Counter)
        for pair in pairs:
            counts[pair.evaluator][None if pair.disputed else pair.before.verdict, pair.after.verdict] += 1
        return [cls(*each) for each in sorted(counts.items())]

    def count(self, before: str | None = None, after: str | None = None) -> int:
        """A side that is not given may be anything."""
        return sum(n for (b, a), n in self.pairs.items() if before in (None, b) and after in (None, a))

    @property
    def total(self) -> int:
        return sum(self.pairs.values())

    @property
    def fixed(self) -> int:
        return self.count(Verdict.FAIL, Verdict.PASS)

    @property
    def broken(self) -> int:
        return self.count(Verdict.PASS, Verdict.FAIL)

    @property
    def passed(self) -> int:
        return self.count(after=Verdict.PASS)

    @property
    def judged(self) -> int:
        return self.passed + self.count(after=Verdict.FAIL)

    @property
    def lost(self) -> bool:
        """Whether it had verdicts on the recorded answers, and has none on the new ones."""
        return not self.judged and any(self.count(before=verdict) for verdict in DECIDED)

    @property
    def chance(self) -> float:
        """The chance of this many broken cases if flips go either way alike: McNemar's exact test."""
        return float(bdtr(self.fixed, self.fixed + self.broken, 0.5)) if self.broken else 1.0


def worse(totals: Sequence[Totals]) -> list[Totals]:
    """The allowance for false alarms is split among the evaluators with enough flips to raise one."""
    able = [each for each in totals if 0.5 ** (each.fixed + each.broken) <= FALSE_ALARMS]
    return [each for each in able if each.chance <= FALSE_ALARMS / len(able)]


def under(totals: Sequence[Totals], least: float | None) -> list[Totals]:
    return [each for each in totals if least and each.judged and each.passed / each.judged < least]

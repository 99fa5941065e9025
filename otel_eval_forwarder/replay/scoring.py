"""Has a replay's answers judged, and gives a pair of verdicts for each case and evaluator.

Texts are masked here, so that neither the judge nor a report gets a value that redaction matches.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from otel_eval_forwarder.judging.judge import Subject
from otel_eval_forwarder.ledger.judgements import Scored
from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.model.criteria import Criteria
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.redaction import Redaction
from otel_eval_forwarder.replay.answers import Answer
from otel_eval_forwarder.replay.cases import Case
from otel_eval_forwarder.replay.pairs import DECIDED, Opinion, Pair, reference_verdict, standing_verdict
from otel_eval_forwarder.turns.messages import Turn
from otel_eval_forwarder.turns.stored import write_turn

Judged = Mapping[str, Sequence[Scored]]
"""The judgements of each subject, by its ID."""

_NOT_REACHED = "The judge did not get to it."
_NOT_SEEN = "It needs the candidate's tool calls or passages, and no span brought them."
_NOT_RECORDED = "It has no recorded answer to judge. Give --url or --command."


@dataclass(frozen=True)
class Trial:
    """One case with the subjects that must be judged for it."""

    case: Case
    criteria: Sequence[Criteria]
    answer: Answer | None
    """None if there is no candidate, and the recorded answer is what is tried."""
    before: Subject | None
    """The recorded answer, for the evaluators whose recorded verdict cannot be paired with a new one."""
    after: Subject | None
    redaction: Redaction

    @classmethod
    def of(
        cls, case: Case, criteria: Sequence[Criteria], answer: Answer | None, redaction: Redaction
    ) -> "Trial":
        def subject(turn: Turn | None, under: Sequence[Criteria]) -> Subject | None:
            if turn is None or not turn.response or not under:
                return None
            trace_id = secrets.token_bytes(16)
            packed = redaction.bundles({trace_id: pack(write_turn(turn, trace_id, case.agent))})[trace_id]
            # A judge is tried as production would use it, where no person gives it the right answer.
            right_answer = redaction.text(case.right_answer, trace_id) if answer else ""
            return Subject(
                id=trace_id.hex(),
                agent=case.agent,
                content=lambda: packed,
                trace_id=trace_id.hex(),
                level=case.level,
                evaluators=",".join(each.evaluator for each in under),
                right_answer=right_answer,
            )

        if answer is None:
            return cls(case, criteria, None, None, subject(case.turn, criteria), redaction)
        after = subject(answer.turn, criteria)
        outdated = [each for each in criteria if after and standing_verdict(case, each) is None]
        return cls(case, criteria, answer, subject(case.turn, outdated), after, redaction)

    @property
    def subjects(self) -> list[Subject]:
        return [subject for subject in (self.before, self.after) if subject]

    def pairs(self, judged: Judged) -> Iterator[Pair]:
        recorded = self.case.turn
        tried = self.answer.turn if self.answer else recorded
        request, old, new = map(
            self.redaction.text, (recorded.user_text, recorded.answer, tried.answer if tried else "")
        )
        for criteria in self.criteria:
            before, after = self._before(criteria, judged), self._after(criteria.evaluator, judged)
            # A person has already ruled on this very answer, and outranks the judge.
            if self.answer and before.by_person and tried and tried.response == recorded.response:
                after = before
            # A rubric is skipped where its criterion does not arise, and a built-in for lack of its inputs.
            lacks_inputs = after.verdict == Verdict.SKIPPED and not criteria.rubric_version
            if self.answer and self.answer.steps_unseen and lacks_inputs and before.verdict in DECIDED:
                after = Opinion(None, _NOT_SEEN)
            yield Pair(self.case, criteria.evaluator, before, after, request, old, new)

    def _before(self, criteria: Criteria, judged: Judged) -> Opinion:
        if self.answer is None:
            return reference_verdict(self.case, criteria.evaluator)
        if standing := standing_verdict(self.case, criteria):
            return standing
        return self._opinion(self.before, criteria.evaluator, judged) if self.before else Opinion()

    def _after(self, evaluator: str, judged: Judged) -> Opinion:
        if self.after:
            return self._opinion(self.after, evaluator, judged)
        return Opinion(None, self.redaction.text(self.answer.problem) if self.answer else _NOT_RECORDED)

    def _opinion(self, subject: Subject, evaluator: str, judged: Judged) -> Opinion:
        for _, judgement in judged.get(subject.id, ()):
            if judgement.evaluator == evaluator:
                return Opinion(judgement.verdict, self.redaction.text(judgement.reason))
        return Opinion(Verdict.ERRORED, _NOT_REACHED)

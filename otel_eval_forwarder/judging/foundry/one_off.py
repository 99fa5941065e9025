"""The judge behind `evaluate`: one run of what a user named, whose subjects Foundry finds itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from otel_eval_forwarder.judging.foundry import advice
from otel_eval_forwarder.judging.foundry.definitions import Material, Source
from otel_eval_forwarder.judging.foundry.replies import BATCH_KEY, EvalRun, OutputItem, verdicts
from otel_eval_forwarder.judging.foundry.runs import TraceJudge
from otel_eval_forwarder.judging.judge import Cause, Ending, JudgeError, Report, Started, Subject, Submission
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.ledger import picks
from otel_eval_forwarder.ledger.judgements import CriteriaSet
from otel_eval_forwarder.ledger.states import MANUAL

_ID_FIELDS = {
    Material.TRACES: "trace_id",
    Material.RESPONSES: "response_id",
    Material.CONVERSATIONS: "conversation_id",
}
_SHORT_LISTINGS = 4  # A run may end before its items are listed.


@dataclass(frozen=True)
class Shortfall:
    """What a run left unjudged."""

    missing: Sequence[str] = ()
    advice: Sequence[str] = ()


class OneOffJudge(TraceJudge):
    """Its one job stands for the whole source. If the command stops waiting, `serve` follows the run."""

    def __init__(self, judges: Judges, source: Source, name: str, evaluators: str | None = None) -> None:
        self.material = source.material
        super().__init__(judges)
        self._ledger, self._wanted, self._name = judges.ledger, source, name
        self.subject = Subject(name, source.agent, lambda: None, evaluators=evaluators, turns=source.size)
        self.id_field = _ID_FIELDS[source.material]
        """What the IDs of its scores are."""
        self.eval_id = ""
        self.run: EvalRun | None = None
        """As last seen."""
        self.still_running = False
        """Whether the last poll found it unfinished."""
        self.shortfall = Shortfall()
        self._marked: list[str] = []
        self._listings = 0

    def submit(self, submission: Submission) -> Started:
        source, self.eval_id = self._wanted, submission.criteria.eval_id
        agent = {"agent": source.agent} if source.agent else {}
        request = source.request(self._name, {BATCH_KEY: submission.key, "kind": MANUAL, **agent})
        with self._ledger.write() as db:  # First, so that the sidecar does not judge them too.
            named = source.ids if source.material is Material.TRACES else ()
            self._marked = picks.mark_evaluated(db, named, submission.created_at)
        try:
            self.run = self._evals.create_run(submission.criteria, request)
        except JudgeError as error:
            if error.cause is not Cause.UNCLEAR:
                with self._ledger.write() as db:
                    picks.unmark_evaluated(db, self._marked)
            raise
        return Started(submission.key, self.run.id, self.run.report_url)

    def find(self, eval_id: str, keys: Sequence[str]) -> Iterator[list[Started]]:
        self.run = next((run for run in next(self._foundry.runs(eval_id)) if run.batch_key in keys), None)
        yield [Started(self.run.batch_key, self.run.id, self.run.report_url)] if self.run else []

    def poll(self, submission: Submission, run_id: str) -> Report:
        run = self.run = self._foundry.run(self.eval_id, run_id)
        self.still_running = not run.final
        if run.final:
            items = self._foundry.items(self.eval_id, run)
            self._listings += 1
            if self._listings == _SHORT_LISTINGS or not run.judged_more_than(len(items)):
                return Report(run.usage, self._outcome(submission.criteria, run, items))
        return Report(run.usage)

    def _outcome(self, criteria: CriteriaSet, run: EvalRun, items: Sequence[OutputItem]) -> Ending:
        source, identity = self._wanted, attrgetter(self.id_field)
        judged = verdicts(items, criteria, lambda item: identity(item) or f"item {item.id}")
        short = run.judged_more_than(len(items))
        accounted = judged.keys() <= set(source.ids) and not short
        missing = [id_ for id_ in source.ids if id_ not in judged] if accounted else []
        with self._ledger.write() as db:
            picks.mark_evaluated(db, (item.trace_id for item in items if item.trace_id), self._clock())
            picks.unmark_evaluated(db, sorted(set(self._marked) & set(missing)))
        fixes = [advice.why_errored(judgements) for judgements in judged.values()]
        if run.status != "completed":
            fixes.append(advice.why_not_completed(run.status, run.error))
        elif short:
            fixes.append(advice.UNLISTED)
        elif missing or not items:
            fixes.append(
                advice.NO_RESPONSES if source.material is Material.RESPONSES else advice.NO_TRACE_DATA
            )
        if source.agent and advice.NO_TRACE_DATA in fixes:
            fixes.insert(0, advice.NO_AGENT_DATA)
        self.shortfall = Shortfall(missing, list(dict.fromkeys(filter(None, fixes))))
        return Ending(judged, turns=source.size if short else min(source.size, len(judged)))

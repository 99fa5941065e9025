"""What Foundry's two judges share: a job is one run, which is found again by the key in its metadata."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar, Literal

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.foundry import failures
from otel_eval_forwarder.judging.foundry.client import Foundry
from otel_eval_forwarder.judging.foundry.definitions import Definitions, Material
from otel_eval_forwarder.judging.foundry.evals import REFUSED, Evals
from otel_eval_forwarder.judging.foundry.replies import BATCH_KEY, EvalRun, OutputItem
from otel_eval_forwarder.judging.foundry.sources import Source
from otel_eval_forwarder.judging.foundry.verdicts import verdicts
from otel_eval_forwarder.judging.judge import Capacity, Case, Cause, Ending, Job, JudgeError, Report, Started
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import Criteria
from otel_eval_forwarder.settings import PREFIX, Settings


class FoundryJudge(ABC):
    name: str
    reads_insights: bool
    material: ClassVar[Material]
    not_judged_note: ClassVar[str]
    """Why a run that completed may have no item for a turn."""

    def __init__(
        self, settings: Settings, ledger: Ledger, foundry: Foundry, clock: Callable[[], float]
    ) -> None:
        self._settings, self._foundry, self._clock = settings, foundry, clock
        self._evals = Evals(ledger, foundry, Definitions(settings, self.material), clock)
        self.poll_seconds = settings.poll_seconds

    @property
    @abstractmethod
    def capacity(self) -> Capacity: ...

    @abstractmethod
    def weigh(self, case: Case) -> int: ...

    @abstractmethod
    def _source(self, cases: Sequence[Case]) -> Source: ...

    @abstractmethod
    def _subject(self, item: OutputItem) -> str:
        """The ID by which an item names its turn."""

    @abstractmethod
    def _id(self, case: Case) -> str:
        """The same ID, of a turn that was sent."""

    def prepare(self, agent: str) -> Criteria:
        criteria = self._evals.criteria(agent)
        self._foundry.authenticate()
        return criteria

    def submit(self, job: Job) -> Started:
        name = " ".join([job.agent[:150], *job.labels.values()])
        request = self._source(job.cases).request(
            name, {BATCH_KEY: job.key, "agent": job.agent, **job.labels}
        )
        run = self._evals.create_run(job.criteria, request)
        return Started(job.key, run.id, run.report_url)

    def find(self, eval_id: str, keys: Sequence[str]) -> Iterator[list[Started]]:
        with self._true_cause():
            for page in self._foundry.runs(eval_id):
                yield [Started(r.batch_key, r.id, r.report_url) for r in page if r.batch_key in keys and r.id]

    def poll(self, job: Job, run_id: str) -> Report:
        ending = None
        with self._true_cause():
            run = self._foundry.run(job.criteria.eval_id, run_id)
            if run.final and not job.cases:  # It is followed only for its tokens.
                ending = Ending({})
            elif run.final:
                ending = self._ending(job, run, self._foundry.items(job.criteria.eval_id, run))
            elif self._clock() >= job.created_at + self._settings.run_timeout_seconds:
                note = f"It did not end within {PREFIX}RUN_TIMEOUT_SECONDS. {failures.STUCK}"
                ending = Ending({}, "expired", note)
        return Report(run.usage, ending, run.report_url)

    def close(self) -> None:
        self._foundry.close()

    def _ending(self, job: Job, run: EvalRun, items: Sequence[OutputItem]) -> Ending:
        catalog, turn_ids = self._evals.catalog, {self._id(case): case.turn_id for case in job.cases}
        criteria = job.criteria
        if not criteria.evaluators:  # The run is from before the ledger kept them.
            criteria = replace(criteria, evaluators=dict.fromkeys(catalog.names(job.agent), ""))
        if not (items or run.items or run.usage.tokens) and self._evals.blame(criteria, run.error):
            return Ending({}, "missing", REFUSED)
        found = verdicts(items, criteria, catalog.lower_is_better, self._subject)
        judged = {turn_ids[id_]: judgements for id_, judgements in found.items() if id_ in turn_ids}
        short = run.judged_more_than(len(items))
        return Ending(
            judged,
            *self._fate_of_the_rest(run, items, accounted=len(judged) == len(found) and not short),
            advice={turn_id: failures.why_errored(judgements) for turn_id, judgements in judged.items()},
            provisional=short and len(found) < len(job.cases) and not failures.found_no_data(run.error),
        )

    def _fate_of_the_rest(
        self, run: EvalRun, items: Sequence[OutputItem], *, accounted: bool
    ) -> tuple[Literal["missing", "failed"], str]:
        if not items and failures.found_no_data(run.error):
            return "missing", self.not_judged_note
        if run.status == "canceled" or (run.status == "failed" and not items):
            return "failed", failures.why_not_completed(run.status, run.error)
        if not accounted:
            return "failed", failures.UNMATCHED
        if run.status == "failed":
            return "missing", failures.why_not_completed(run.status, run.error)
        return "missing", self.not_judged_note

    @contextmanager
    def _true_cause(self) -> Iterator[None]:
        """A mistyped endpoint gives 404 as well. A run is gone only if its project still answers."""
        try:
            yield
        except JudgeError as error:
            if error.cause is Cause.NOT_FOUND:
                try:
                    self._foundry.probe()
                except ForwarderError as failure:
                    raise ForwarderError(str(failure)) from None
            raise

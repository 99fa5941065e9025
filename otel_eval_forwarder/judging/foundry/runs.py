"""Foundry's two judges. A batch is one run, which is found again by the key in its metadata."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import ClassVar, Literal

import msgspec

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.foundry import advice, definitions
from otel_eval_forwarder.judging.foundry.client import Foundry
from otel_eval_forwarder.judging.foundry.definitions import Definitions, Material, Source
from otel_eval_forwarder.judging.foundry.evals import REFUSED, Evals
from otel_eval_forwarder.judging.foundry.replies import BATCH_KEY, EvalRun, OutputItem, verdicts
from otel_eval_forwarder.judging.judge import (
    REMOVED,
    Capacity,
    Case,
    Cause,
    Ending,
    Job,
    JudgeError,
    Report,
    Started,
)
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import Criteria
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.turns.row_formats import agent_row
from otel_eval_forwarder.turns.stored import stored_turn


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
                note = f"It did not end within {PREFIX}RUN_TIMEOUT_SECONDS. {advice.STUCK}"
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
            advice={turn_id: advice.why_errored(judgements) for turn_id, judgements in judged.items()},
            provisional=short and len(found) < len(job.cases) and not advice.found_no_data(run.error),
        )

    def _fate_of_the_rest(
        self, run: EvalRun, items: Sequence[OutputItem], *, accounted: bool
    ) -> tuple[Literal["missing", "failed"], str]:
        if not items and advice.found_no_data(run.error):
            return "missing", self.not_judged_note
        if run.status == "canceled" or (run.status == "failed" and not items):
            return "failed", advice.why_not_completed(run.status, run.error)
        if not accounted:
            return "failed", advice.UNMATCHED
        if run.status == "failed":
            return "missing", advice.why_not_completed(run.status, run.error)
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


# JUDGE=inline: a run carries the turns as rows, so Application Insights plays no part.

MAX_ROW_BYTES = 2_000_000  # Foundry's limit.
REQUEST_BYTES = 4_000_000  # Foundry states none. This much is sent well within a request's time-out.
_MOST_ROWS = 1000  # Far under Foundry's limit, so that a poll can read all the items.


class InlineJudge(FoundryJudge):
    name = "inline"
    reads_insights = False
    material = Material.ROWS
    not_judged_note = "Foundry's run has no item for this turn. Its report may say why."

    @property
    def capacity(self) -> Capacity:
        return Capacity(_MOST_ROWS, REQUEST_BYTES, request_seconds=self._foundry.request_seconds)

    def weigh(self, case: Case) -> int:
        return len(_row(case))

    def _source(self, cases: Sequence[Case]) -> definitions.Source:
        rows = []
        for case in cases:
            with suppress(JudgeError):  # It was erased after it was weighed.
                rows.append(msgspec.json.decode(_row(case)))
        return definitions.rows(rows)

    def _subject(self, item: OutputItem) -> str:
        return item.turn_id

    def _id(self, case: Case) -> str:
        return case.turn_id


def _row(case: Case) -> bytes:
    """As JSON, which also turns a tool's NaN into the null that a request can carry."""
    packed = case.content()
    if not (turn := packed and stored_turn(bytes.fromhex(case.turn_id), packed)):
        raise JudgeError(Cause.REJECTED, REMOVED)
    row = msgspec.json.encode({"turn_id": case.turn_id, "trace_id": case.trace_id, **agent_row(turn)})
    if len(row) > MAX_ROW_BYTES:
        raise JudgeError(Cause.REJECTED, "Even shortened, it is over Foundry's limit of 2 MB for a row.")
    return row


# JUDGE=traces: a run names the turns by trace ID, and Foundry reads them from Application Insights.


class TraceJudge(FoundryJudge):
    name = "traces"
    reads_insights = True
    material = Material.TRACES
    not_judged_note = advice.NO_TRACE_DATA

    @property
    def capacity(self) -> Capacity:
        return Capacity(definitions.MAX_IDS, request_seconds=self._foundry.request_seconds)

    def weigh(self, case: Case) -> int:
        return 0

    def _source(self, cases: Sequence[Case]) -> definitions.Source:
        ages = [self._clock() - case.started_at for case in cases]
        hours = min(self._settings.max_lookback_hours, definitions.lookback_hours(max(ages)))
        return definitions.traces(self._settings, list(map(self._id, cases)), hours, min(ages))

    def _subject(self, item: OutputItem) -> str:
        return item.trace_id

    def _id(self, case: Case) -> str:
        return case.delivered_id

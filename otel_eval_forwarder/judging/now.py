"""Has some turns judged while the user waits, for `sample --judge` and `check --end-to-end`.

No turn and no score is stored.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial

from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.judging.evaluators import EvaluatorCatalog
from otel_eval_forwarder.judging.judge import Case, Cause, Ending, Job, JudgeError, Started
from otel_eval_forwarder.judging.judges import Judges, check_settings
from otel_eval_forwarder.judging.local.judge import LocalJudge
from otel_eval_forwarder.judging.manual import SEARCH_SECONDS, Bill, Waiter
from otel_eval_forwarder.judging.watched import MemoryJournal, WatchedRun
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import Judgement, Usage
from otel_eval_forwarder.ledger.states import MANUAL
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.turns.summary import Summary

Cases = Mapping[str, Sequence[Case]]
"""By agent."""

_NO_TRACE_RUN = (
    "A trace run reads Application Insights, not a file. For scores now, set "
    f"{PREFIX}JUDGE=local with {PREFIX}JUDGE_URL and {PREFIX}JUDGE_MODEL, or {PREFIX}JUDGE=inline with "
    "FOUNDRY_PROJECT_ENDPOINT. For traces in Application Insights, give their IDs to `evaluate traces`."
)


def case_of(summary: Summary, packed: bytes) -> Case:
    turn_id = summary.turn_id.hex()
    return Case(turn_id, summary.trace_id.hex(), turn_id, summary.started_at, lambda: packed)


@contextmanager
def judge_now(settings: Settings, tell: Callable[[str], None]) -> Iterator["ImmediateJudging"]:
    """A failure of the judge is raised only on leaving, so that the scores that were paid for get printed."""
    if settings.judge == "traces":
        raise UsageError(_NO_TRACE_RUN)
    if settings.dry_run:
        raise UsageError(f"{PREFIX}DRY_RUN is set, so nothing is judged. Unset it, or leave --judge out.")
    check_settings(settings)
    with closing(Ledger(settings)) as ledger, closing(Judges(settings, ledger, time.time)) as judges:
        yield (judging := ImmediateJudging(settings, ledger, judges, tell))
    if judging.failure:
        raise judging.failure


class ImmediateJudging:
    def __init__(
        self, settings: Settings, ledger: Ledger, judges: Judges, tell: Callable[[str], None]
    ) -> None:
        self._settings, self._ledger, self._judge, self._tell = settings, ledger, judges.current, tell
        self._redaction = judges.redaction
        self._waiter = Waiter(self._judge.poll_seconds, judges.redaction, tell)
        self.usage = Usage()
        self.failure: BaseException | None = None
        """What ended the judging early. Nothing more is sent after it."""

    def ceiling(self, cases: Cases) -> tuple[int, Usage | None]:
        """The most judgements that these need, and the most tokens. Foundry's cannot be known."""
        turns = [(agent, case) for agent, some in cases.items() for case in some]
        if isinstance(self._judge, LocalJudge):
            calls = [bound for agent, case in turns for bound in self._judge.most_tokens(agent, case)]
            return len(calls), sum(calls, Usage())
        catalog = EvaluatorCatalog(self._settings)
        return sum(len(catalog.names(agent)) for agent, _ in turns), None

    def judge(
        self, cases: Cases, advance: Callable[[int], None] = lambda _: None
    ) -> dict[str, Sequence[Judgement]]:
        """By turn ID. `advance` is told how many more turns are done. Why one has no scores is told."""
        runs: list[WatchedRun] = []
        try:
            for agent, some in () if self.failure else cases.items():
                for batch in self._batches(some):
                    runs.append(self._start(agent, batch))  # noqa: PERF401 (A failure keeps the earlier ones.)
            self._watch(runs, advance)
        except (ForwarderError, KeyboardInterrupt) as error:
            self.failure = error
            self._judge.close()
            for run in runs:
                self._abandon(run)
        return {
            case.turn_id: [each.masked(self._redaction, case.trace_id) for each in judged[case.turn_id]]
            for run in runs
            for judged in [run.judged]
            for case in run.job.cases
            if case.turn_id in judged
        }

    def _batches(self, cases: Sequence[Case]) -> Iterator[list[Case]]:
        capacity, batch, size = self._judge.capacity, list[Case](), 0
        for case in cases:
            try:
                weight = self._judge.weigh(case)
            except JudgeError as error:
                self._tell(f"Trace {case.trace_id} is not judged. {error}")
                continue
            if batch and (len(batch) == capacity.turns or size + weight > capacity.request_bytes):
                yield batch
                batch, size = [], 0
            batch.append(case)
            size += weight
        if batch:
            yield batch

    def _start(self, agent: str, cases: Sequence[Case]) -> WatchedRun:
        judge, waiter = self._judge, self._waiter

        def attempt() -> WatchedRun:
            bill, journal = Bill(self._ledger, judge.prepare(agent), len(cases)), MemoryJournal(self._ledger)
            job = Job(bill.key, agent, bill.criteria, cases, bill.at, journal, {"kind": MANUAL})
            with self._ledger.write() as db:
                bill.charge(db)
            try:
                started = judge.submit(job)
            except JudgeError as error:
                if error.cause is not Cause.UNCLEAR:
                    bill.refund(bill.turns)
                    raise
                started = waiter.search(
                    partial(self._find, job), bill, error, self._settings.reconcile_seconds
                )
            return WatchedRun(job, started.run_id, bill)

        run = waiter.patiently(attempt)
        waiter.progressed()
        return run

    def _find(self, job: Job) -> Started | None:
        newest = next(self._judge.find(job.criteria.eval_id, [job.key]), ())
        return newest[0] if newest else None

    def _watch(self, runs: list[WatchedRun], advance: Callable[[int], None]) -> None:
        """Adds the runs that try missing turns again."""
        shown, first, left = 0, runs.copy(), runs.copy()
        for _ in self._waiter.ticks(float("inf")):
            for run in left.copy():
                if ending := self._poll(run):
                    left.remove(run)
                    if again := self._conclude(run, ending):
                        runs.append(self._start(run.job.agent, again))
                        runs[-1].retries = run.retries + 1
                        left.append(runs[-1])
            done = sum(run.turns_done for run in first)
            advance(done - shown)
            shown = done
            if not left:
                return

    def _poll(self, run: WatchedRun) -> Ending | None:
        report = self._waiter.patiently(partial(self._judge.poll, run.job, run.run_id))
        self._book(run, report.usage)
        run.ending = report.ending
        if run.ending and run.ending.provisional:
            run.listed_by = min(run.listed_by, time.monotonic() + SEARCH_SECONDS)
            if time.monotonic() < run.listed_by:
                return None
        return run.ending

    def _conclude(self, run: WatchedRun, ending: Ending) -> list[Case]:
        """Returns the turns to try again, which were certainly not billed."""
        for advice in ending.advice.values():
            self._waiter.tell_once(advice)
        unjudged = [case for case in run.job.cases if case.turn_id not in ending.judged]
        if ending.rest == "missing":
            run.bill.refund(len(unjudged))
            if run.retries < self._settings.missing_retries:
                return unjudged
        if unjudged:
            self._tell(f"{len(unjudged)} of the picks got no scores. {ending.note}")
        return []

    def _abandon(self, run: WatchedRun) -> None:
        if run.ending:
            return
        if isinstance(self._judge, LocalJudge):
            calls = run.job.journal.read()
            self._book(run, sum((each.usage for each in calls.values() if each and each.usage), Usage()))
            run.bill.refund(run.bill.turns - len({turn_id for turn_id, _ in calls}))
        else:
            self._tell(f"Run {run.run_id} goes on in Foundry.")
            run.bill.hand_over(self._judge.name, run.run_id)

    def _book(self, run: WatchedRun, usage: Usage) -> None:
        if (new := run.bill.book(usage)).tokens:
            self.usage += new
            self._waiter.progressed()

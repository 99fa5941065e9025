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
from otel_eval_forwarder.traces.summary import Summary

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

    def ceiling(self, cases: Cases) -> str:
        """The most that judging these can spend, as a sentence."""
        settings, judge = self._settings, self._judge
        turns = [(agent, case) for agent, some in cases.items() for case in some]
        if not isinstance(judge, LocalJudge):
            catalog = EvaluatorCatalog(settings)
            most = sum(len(catalog.names(agent)) for agent, _ in turns)
            return f"Judging {len(turns):,} turns: at most {most:,} judgements. Foundry decides their tokens."
        calls = [bound for agent, case in turns for bound in judge.most_tokens(agent, case)]
        most_used = self.amount(sum(calls, Usage()))
        return f"Judging {len(turns):,} turns: at most {len(calls):,} model calls and {most_used}."

    def amount(self, usage: Usage) -> str:
        cost = self._settings.cost(usage.tokens, usage.output_tokens)
        return f"{usage.tokens:,} tokens" + ("" if cost is None else f" ({self._settings.money(cost)})")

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

    def _watch(self, runs: Sequence[WatchedRun], advance: Callable[[int], None]) -> None:
        shown, left = 0, list(runs)
        give_up: dict[str, float] = {}
        for _ in self._waiter.ticks(float("inf")):
            for run in left.copy():
                report = self._waiter.patiently(partial(self._judge.poll, run.job, run.run_id))
                self._book(run, report.usage)
                run.ending = report.ending
                if report.ending and report.ending.provisional:
                    now = time.monotonic()
                    if now < give_up.setdefault(run.job.key, now + SEARCH_SECONDS):
                        continue
                if report.ending:
                    left.remove(run)
                    self._conclude(run, report.ending)
            done = sum(run.turns_done for run in runs)
            advance(done - shown)
            shown = done
            if not left:
                return

    def _conclude(self, run: WatchedRun, ending: Ending) -> None:
        if unjudged := run.bill.turns - len(ending.judged):
            self._tell(f"{unjudged} of the picks got no scores. {ending.note}")
            run.bill.refund(unjudged if ending.rest == "missing" else 0)
        for advice in ending.advice.values():
            self._waiter.tell_once(advice)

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

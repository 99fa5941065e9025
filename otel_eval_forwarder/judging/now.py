"""Has some turns judged while the user waits, for `sample --judge` and `check --end-to-end`.

It is outside the budget and the daily limit, but counts in the day's figures, and a pause stops it.
No turn and no score is stored.
"""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import TypeVar

from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.judging.evaluators import EvaluatorCatalog
from otel_eval_forwarder.judging.judge import Case, Cause, Ending, Job, JudgeError
from otel_eval_forwarder.judging.judges import Judges, check_settings
from otel_eval_forwarder.judging.local.judge import LocalJudge
from otel_eval_forwarder.judging.watched import MemoryJournal, WatchedRun
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import Judgement, Usage
from otel_eval_forwarder.ledger.spending import spend
from otel_eval_forwarder.selection.budget.day import refuse_if_paused
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.traces.summary import Summary

T = TypeVar("T")
Cases = Mapping[str, Sequence[Case]]
"""By agent."""

_LONGEST_POLL_SECONDS = 10  # Someone is watching.
_LONGEST_WAIT_SECONDS = 300
_SEARCH_SECONDS = 30  # How long they wait for a run whose reply was lost.
_TRIES = {Cause.THROTTLED: 10, Cause.UNCLEAR: 5}  # With no new score between them. Any other cause gets two.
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
        self._told: set[str] = set()
        self._failures: Counter[Cause] = Counter()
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
        def attempt() -> WatchedRun:
            criteria, journal = self._judge.prepare(agent), MemoryJournal(self._ledger)
            job = Job(uuid.uuid4().hex, agent, criteria, cases, time.time(), journal, {"kind": "manual"})
            with self._ledger.write() as db:  # First, so that they count if this process dies.
                refuse_if_paused(db)
                spend(db, job.created_at, manual=len(cases))
            try:
                return WatchedRun(job, self._judge.submit(job).run_id)
            except JudgeError as error:
                if error.cause is Cause.UNCLEAR:
                    return WatchedRun(job, self._search(job, error))
                self._refund(job, len(cases))
                raise

        run = self._patiently(attempt)
        self._failures.clear()
        return run

    def _search(self, job: Job, cause: JudgeError) -> str:
        self._tell(f"{cause} Looking for the run, in case it was created.")
        for _ in self._ticks(min(self._settings.reconcile_seconds, _SEARCH_SECONDS)):
            newest = self._patiently(lambda: next(self._judge.find(job.criteria.eval_id, [job.key]), ()))
            if newest:
                return newest[0].run_id
        raise ForwarderError(
            f"{cause} The run is not listed, but may yet be. Before trying again, look in the portal under "
            f"eval {job.criteria.eval_id} for a run with the key {job.key}."
        )

    def _watch(self, runs: Sequence[WatchedRun], advance: Callable[[int], None]) -> None:
        shown, left = 0, list(runs)
        give_up: dict[str, float] = {}
        for _ in self._ticks(float("inf")):
            for run in left.copy():
                report = self._patiently(partial(self._judge.poll, run.job, run.run_id))
                self._book(run, report.usage)
                run.ending = report.ending
                if report.ending and report.ending.provisional:
                    now = time.monotonic()
                    if now < give_up.setdefault(run.job.key, now + _SEARCH_SECONDS):
                        continue
                if report.ending:
                    left.remove(run)
                    self._conclude(run.job, report.ending)
            done = sum(run.turns_done for run in runs)
            advance(done - shown)
            shown = done
            if not left:
                return

    def _conclude(self, job: Job, ending: Ending) -> None:
        if unjudged := len(job.cases) - len(ending.judged):
            self._tell(f"{unjudged} of the picks got no scores. {ending.note}")
            self._refund(job, unjudged if ending.rest == "missing" else 0)
        for advice in ending.advice.values():
            self._tell_once(advice)

    def _abandon(self, run: WatchedRun) -> None:
        if not isinstance(self._judge, LocalJudge):
            self._tell_once("" if run.ending else f"Run {run.run_id} goes on in Foundry.")
        elif not run.ending:
            calls = run.job.journal.read()
            self._book(run, sum((each.usage for each in calls.values() if each and each.usage), Usage()))
            self._refund(run.job, len(run.job.cases) - len({turn_id for turn_id, _ in calls}))

    def _patiently(self, request: Callable[[], T]) -> T:
        while True:
            try:
                return request()
            except JudgeError as error:
                self._failures[error.cause] += 1
                if self._failures[error.cause] >= _TRIES.get(error.cause, 2):
                    raise ForwarderError(self._redaction.text(error.in_full)) from None
                if error.cause in _TRIES:
                    self._tell_once(f"{error} Waiting to go on.")
                time.sleep(
                    min(error.retry_after, _LONGEST_WAIT_SECONDS)
                    or min(self._judge.poll_seconds, _LONGEST_POLL_SECONDS)
                )

    def _ticks(self, seconds: float) -> Iterator[None]:
        """At once, and then ever less often."""
        deadline, pause = time.monotonic() + seconds, 0.02
        yield
        while time.monotonic() < deadline:
            time.sleep(pause := min(1.5 * pause, self._judge.poll_seconds, _LONGEST_POLL_SECONDS))
            yield

    def _book(self, run: WatchedRun, usage: Usage) -> None:
        if (new := usage.beyond(run.booked)).tokens:
            with self._ledger.write() as db:
                spend(db, time.time(), tokens=new.tokens, output_tokens=new.output_tokens)
            run.booked, self.usage = run.booked + new, self.usage + new
            self._failures.clear()

    def _refund(self, job: Job, turns: int) -> None:
        with self._ledger.write() as db:
            spend(db, job.created_at, manual=-turns)

    def _tell_once(self, line: str) -> None:
        if line and line not in self._told:
            self._told.add(line)
            self._tell(line)

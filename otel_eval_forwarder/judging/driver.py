"""The one driver, which takes every job to its scores: the sidecar's picks, and the jobs of commands.

`send` is the one place that begins a run, and so the one that enforces the daily limits. `follow` finds the
runs whose replies were lost, and polls the others to their end. Any number of drivers may work on one ledger,
and any may be killed at any point.

While a judge is at fault, jobs wait and nothing unbilled is charged. A refusal is a subject's own fault only
if that subject is refused alone, after the judge has taken others.
"""

import logging
import random
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal, Protocol

from sqlalchemy import Connection

from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError, UsageError
from otel_eval_forwarder.judging.judge import (
    Cause,
    Ending,
    Judge,
    JudgeError,
    Report,
    Size,
    Started,
    Subject,
    Submission,
)
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.judging.settlement import settle
from otel_eval_forwarder.ledger import batches, jobs, spending
from otel_eval_forwarder.ledger.batches import Batch, Caller, CallJournal
from otel_eval_forwarder.ledger.jobs import JobFilter, JobGroup
from otel_eval_forwarder.ledger.judgements import CriteriaSet, Judgement, Usage
from otel_eval_forwarder.ledger.judges import FAILURES_IN_A_ROW, Stage
from otel_eval_forwarder.ledger.states import JobState, Note, NoteCode, in_words
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.retry import RetryGate
from otel_eval_forwarder.selection.budget import ration
from otel_eval_forwarder.selection.limits import Account

HOUR_SECONDS = 3600
_BATCHES_A_STEP = 50  # Lets sending and following alternate in a backlog.
_REDATED_SECONDS = 48 * HOUR_SECONDS  # Application Insights dates anything older by its arrival.
_STOPPED_SECONDS = 2  # How often a stopped driver looks for room, and so how soon `resume` works.
_GROWTH = (
    4  # After a refusal a run holds one job, and each accepted run lets the next hold this many times more.
)
_REMEMBERED_SIZES = 10_000
_EVERY_JOB = 2**31

_NOT_AGAIN = "The turns may have been billed, so they are not sent again."
_NO_EVALUATOR = "No evaluator applies to this agent, since each rubric in its list names other `agents`."
_GONE = f"The eval or its run was deleted before its results were read. {_NOT_AGAIN}"
_REPLACED = "Another judge has replaced the one that began its run."
_SILENT = f"The judge never said what became of the run. {_NOT_AGAIN}"


class JobOwner(Protocol):
    """Whoever has jobs driven: the sidecar for its picks, or a command."""

    command: str
    """Empty for the sidecar. A command's jobs are outside the daily limits, though a pause stops them."""

    def subjects(self, ids: Sequence[str]) -> list[Subject]: ...

    def unfit(self, subject_id: str) -> str:
        """Why this subject must not be sent after all, if so."""

    def poll_after(self, age: float, seconds: float) -> float:
        """When to poll a run of that age, given the judge's usual pause."""

    def say(self, level: int, message: str) -> None: ...

    def worked(self, db: Connection, judge: str, *stages: Stage) -> None: ...

    def failed(self, db: Connection, judge: str, stage: Stage, error: JudgeError, times: int) -> None: ...

    def finished(self, db: Connection, batch: Batch, ending: Ending, now: float) -> None:
        """Take a run's scores, in the transaction that ends it."""


class Driver:
    def __init__(
        self,
        judges: Judges,
        owner: JobOwner,
        metrics: Metrics,
        *,
        replica: str,
        rng: random.Random,
        stopping: threading.Event,
    ) -> None:
        self._judges, self._owner, self._metrics, self._stopping = judges, owner, metrics, stopping
        self._settings, self._ledger = judges.settings, judges.ledger
        self._clock: Callable[[], float] = judges.clock
        self._caller = Caller(replica)
        longest = 10 * self._settings.poll_seconds
        self._gates: defaultdict[tuple[str, Stage], RetryGate] = defaultdict(
            lambda: RetryGate(self._clock, rng, longest)
        )
        self._sizes: dict[tuple[str, str], Size] = {}
        self._most = _EVERY_JOB
        """The most jobs in the next run."""
        self._unscored = 0
        """How many runs or turns in a row got no verdict."""

    def step(self, selection_ids: Sequence[str] | None = None) -> None:
        """Do what is due. A judge's failures are stored and backed off from; only the ledger's are raised."""
        self.follow(selection_ids)  # First, so that the limits see the latest use.
        self.send(selection_ids)

    def _fail(self, db: Connection, judge: str, stage: Stage, error: JudgeError, times: int = 1) -> float:
        """Back off from a stage. Returns when to try again."""
        gate = self._gates[judge, stage]
        gate.failed(error.retry_after)
        self._metrics.errors.labels(stage).inc()
        self._owner.failed(db, judge, stage, error, times)
        return gate.opens_at

    def _succeed(self, db: Connection, judge: str, *stages: Stage) -> None:
        for stage in stages:
            self._gates[judge, stage].succeeded()
        self._owner.worked(db, judge, *stages)

    def _submission(self, batch: Batch, ids: Sequence[str]) -> Submission:
        limited = not batch.command and bool(
            self._settings.daily_token_limit or self._settings.daily_cost_limit
        )
        journal = CallJournal(self._ledger, batch, self._caller, self._clock, self._judges.redaction, limited)
        subjects = self._owner.subjects(ids)
        return Submission(batch.key, batch.agent, batch.criteria, subjects, batch.created_at, journal)

    def _next_poll(self, judge: Judge, batch: Batch, now: float) -> float:
        return now + self._owner.poll_after(now - batch.created_at, judge.poll_seconds)

    # Sending.

    def send(self, selection_ids: Sequence[str] | None = None) -> None:
        only, arriving = (
            JobFilter(self._owner.command, selection_ids),
            self._settings.judge_kind.reads_insights,
        )
        with self._ledger.read() as db:
            misplaced = jobs.any_misplaced(db, self._clock(), only, arriving=arriving)
        if misplaced:
            with self._ledger.write() as db:
                jobs.put_in_place(db, self._clock(), only, arriving=arriving)
        with self._ledger.read() as db:
            if not jobs.any_due(db, self._clock(), only) or not self._may_send(db):
                return
        for group in self._plan(only)[:_BATCHES_A_STEP]:
            self._send(group)

    def _may_send(self, db: Connection, level: Level = Level.TURN) -> bool:
        judge = self._judges.for_level(level)
        if self._stopping.is_set() or any(
            self._gates[judge.name, s].closed for s in (Stage.SEND, Stage.SCORE)
        ):
            return False
        most = 1 if self._gives_no_verdicts else judge.capacity.open_runs
        return most is None or batches.count_open(db, judge.name, self._owner.command) < most

    @property
    def _gives_no_verdicts(self) -> bool:
        """Such a judge gets one job at a time, so that the others are kept for when it is mended."""
        return self._unscored >= FAILURES_IN_A_ROW

    def _hold(self) -> None:
        self._gates[self._judges.current.name, Stage.SEND].hold(
            min(self._settings.poll_seconds, _STOPPED_SECONDS)
        )

    def _turns_to_send(self, account: Account) -> tuple[int, Note]:
        turns, note = account.turns_to_send()
        return (_EVERY_JOB if self._owner.command and note.code is not NoteCode.PAUSE else turns), note

    def _plan(self, only: JobFilter) -> list[JobGroup]:
        with self._ledger.write() as db:
            now = self._clock()
            self._expire(db, only, now)
            turns, note = self._turns_to_send(Account(db, self._settings, now))
            if turns:
                groups = jobs.ready(db, now, only, self._settings.poll_seconds)
                return groups if only.command else ration(groups, batches.sent_today(db, now), turns)
            if jobs.explain_wait(db, only, note, now):
                self._owner.say(logging.WARNING, note.text)
        self._hold()
        return []

    def _expire(self, db: Connection, only: JobFilter, now: float) -> None:
        settings = self._settings
        oldest = now - (settings.max_lookback_hours - 1) * HOUR_SECONDS
        # A judge that is handed the turn does not mind its age, so only the wait counts.
        redated_after: float | None = 0
        if settings.judge_kind.reads_insights:
            redated_after = None if settings.deliver == "off" else _REDATED_SECONDS
        note = Note(NoteCode.TOO_OLD, str(settings.max_lookback_hours))
        if expired := jobs.expire_old(db, only, oldest, redated_after, note, now):
            self._owner.say(logging.WARNING, f"{expired} picks expired unsent. {note.text}")
        jobs.expire_evaluated(db, only, Note(NoteCode.EVALUATED), now)

    def _send(self, group: JobGroup) -> None:
        judge = self._judges.current
        with self._ledger.read() as db:
            most = min(group.size, judge.capacity.turns, 1 if self._gives_no_verdicts else self._most)
            ids = jobs.members(db, group, self._clock(), most) if self._may_send(db) else []
        if not (subjects := self._owner.subjects(ids)):
            return
        level, evaluators = subjects[0].level, subjects[0].evaluators
        judge = self._judges.for_level(level)
        with self._ledger.read() as db:
            if not self._may_send(db, level):
                return
        if not judge.criteria(group.agent, level, evaluators):
            with self._ledger.write() as db:
                now = self._clock()
                jobs.move(db, jobs.in_group(group, now), JobState.EXPIRED, in_words(_NO_EVALUATOR), now)
            return
        try:
            criteria = judge.prepare(group.agent, level, evaluators)
            sized = self._fitting(group, subjects, criteria)
            alike: defaultdict[tuple[tuple[str, str], ...], dict[Subject, Size]] = defaultdict(dict)
            for subject, size in sized.items():
                alike[tuple(size.skipped.items())][subject] = size
            runs = [
                (judge.without(criteria, dict(key)) if key else criteria, some) for key, some in alike.items()
            ]
        except StoreUnavailableError:
            raise
        except ForwarderError as failure:
            with self._ledger.write() as db:
                now, error = self._clock(), JudgeError.of(failure)
                due_at = self._fail(db, judge.name, Stage.SEND, error)
                jobs.move(
                    db, jobs.in_group(group, now), JobState.WAITING, self._why(error), now, due_at=due_at
                )
            return
        for own_criteria, some in runs:
            self._begin(group, some, own_criteria, len(sized))

    def _begin(
        self, group: JobGroup, sized: Mapping[Subject, Size], criteria: CriteriaSet, planned: int
    ) -> None:
        """Begin one run, for some of the group's first `planned` jobs."""
        with self._ledger.write() as db:
            batch = (
                self._claim(db, group, sized, criteria, planned)
                if self._may_send(db, criteria.level)
                else None
            )
            if batch and criteria.skipped and not criteria.asked:
                ending = Ending(dict.fromkeys(batch.estimates, criteria.unasked), turns=0)
                self._record(db, batch, Report(Usage(), ending), self._clock())
                return
            start = jobs.window_start(db, group)
        if batch:
            window = {} if start is None else {"window": f"{datetime.fromtimestamp(start, UTC):%FT%TZ}"}
            submission = self._submission(batch, list(batch.estimates))
            self._submit(batch, replace(submission, tags={"kind": group.kind, **window}))

    def _fitting(
        self, group: JobGroup, subjects: Sequence[Subject], criteria: CriteriaSet
    ) -> dict[Subject, Size]:
        """As many subjects as one request holds. The job of one that can never be sent ends here."""
        fitting: dict[Subject, Size] = {}
        left = self._judges.for_level(criteria.level).capacity.request_bytes
        for subject in subjects:
            if size := self._size(group, subject, criteria):
                if fitting and size.request_bytes > left:
                    break
                fitting[subject], left = size, left - size.request_bytes
        return fitting

    def _size(self, group: JobGroup, subject: Subject, criteria: CriteriaSet) -> Size | None:
        """Sizes are remembered, since a job that waits for room is looked at again and again."""
        if known := self._sizes.get((subject.id, criteria.id)):
            return known
        state, why = JobState.EXPIRED, self._owner.unfit(subject.id)
        if not why:
            if len(self._sizes) >= _REMEMBERED_SIZES:
                self._sizes.clear()
            try:
                size = self._sizes[subject.id, criteria.id] = self._judges.for_level(subject.level).size(
                    subject, criteria
                )
                return size
            except JudgeError as error:
                state, why = JobState.FAILED, str(error)
        self._owner.say(logging.WARNING, f"{subject.level.capitalize()} {subject.id} is not judged. {why}")
        with self._ledger.write() as db:
            now = self._clock()
            jobs.move(db, jobs.in_group(group, now, [subject.id]), state, in_words(why), now)
        return None

    def _claim(
        self,
        db: Connection,
        group: JobGroup,
        sized: Mapping[Subject, Size],
        criteria: CriteriaSet,
        planned: int,
    ) -> Batch | None:
        """Whatever was planned, the limits and the jobs are read again under the lock."""
        judge, now = self._judges.for_level(criteria.level), self._clock()
        account, measured = Account(db, self._settings, now), spending.measured(db, criteria.id)
        due = set(jobs.members(db, group, now, min(planned, self._turns_to_send(account)[0])))
        taken: dict[Subject, Usage] = {}
        for subject in (subject for subject in sized if subject.id in due):
            estimate = sum(sized[subject].usage.values(), Usage())
            obstacle = None if group.command else account.reserve(estimate, measured)
            if obstacle is None:
                taken[subject] = measured.scale(estimate)
            elif obstacle.code:
                later = now + self._settings.poll_seconds
                jobs.move(
                    db, jobs.in_group(group, now, [subject.id]), JobState.WAITING, obstacle, now, due_at=later
                )
            else:
                self._hold()
                break
        if not taken:
            return None
        batch = Batch(
            key=uuid.uuid4().hex,
            command=group.command,
            selection_id=group.selection_id,
            agent=group.agent,
            kind=group.kind,
            replica=self._caller.replica,
            size=sum(subject.turns for subject in taken),
            created_at=now,
            criteria=criteria,
            by_call=judge.capacity.by_call,
            estimates={subject.id: sized[subject].usage for subject in taken},
            unclear_until=now + judge.capacity.request_seconds + self._settings.reconcile_seconds,
        )
        due_at = min(now + judge.poll_seconds, batch.unclear_until)
        batches.claim(db, batch, sum(taken.values(), Usage()), due_at)
        return batch

    def _submit(self, batch: Batch, submission: Submission) -> None:
        judge = self._judges.for_level(batch.criteria.level)
        if self._clock() > (batch.created_at + batch.unclear_until) / 2:
            return  # This process stalled. Another may take the batch over before a request would land.
        try:
            run = judge.submit(submission)
        except JudgeError as error:
            self._metrics.runs.labels("unclear" if error.cause is Cause.UNCLEAR else "refused").inc()
            with self._ledger.write() as db:
                self._not_started(db, judge, batch, error)
            return
        self._most = min(_EVERY_JOB, _GROWTH * self._most)
        self._metrics.runs.labels("created").inc()
        created = f"created run {run.run_id!r} for {batch.size} {batch.kind} {batch.criteria.level}s"
        self._owner.say(logging.INFO, f"Agent {batch.agent!r}: {created}.")
        with self._ledger.write() as db:
            now = self._clock()
            batches.adopt(db, batch, run.run_id, run.report_url, now, self._next_poll(judge, batch, now))
            self._succeed(db, judge.name, Stage.SEND)

    def _not_started(self, db: Connection, judge: Judge, batch: Batch, error: JudgeError) -> None:
        now, note = self._clock(), self._why(error)
        if error.cause is Cause.REJECTED and batches.is_refused_alone(db, batch):
            self._owner.say(logging.ERROR, f"Agent {batch.agent!r}: one turn is not judged. {error}")
            batches.release(db, batch, JobState.FAILED, note, now, now)
            return
        error.held_subjects = True
        due_at = self._fail(db, judge.name, Stage.SEND, error)
        if error.cause is Cause.UNCLEAR:
            until = now + self._settings.reconcile_seconds
            held = Note(NoteCode.HELD, str(error))
            batches.hold(db, batch, held, until, min(self._next_poll(judge, batch, now), until))
        elif error.cause is Cause.REJECTED:
            self._most = 1
            batches.mark_refused(db, batch)
            batches.release(db, batch, JobState.WAITING, note, now, due_at)
        else:
            batches.release(db, batch, JobState.WAITING, note, now, due_at)

    def _why(self, error: JudgeError) -> Note:
        return Note(NoteCode.REFUSED, self._judges.redaction.text(error.in_full))

    # Following. A run on a judge's server is followed by the judge that began it, whichever is in use now.

    def follow(self, selection_ids: Sequence[str] | None = None) -> None:
        held_off = [
            name for (name, stage), gate in self._gates.items() if stage is Stage.POLL and gate.closed
        ]
        only = JobFilter(self._owner.command, selection_ids)
        with self._ledger.read() as db:
            due = batches.due(db, self._clock(), only, held_off, _BATCHES_A_STEP)
        groups: defaultdict[tuple[str, ...], list[Batch]] = defaultdict(list)
        for batch in due:  # One listing serves every unclear batch of an eval.
            unclear = batch.state == JobState.SUBMITTING
            groups[(batch.criteria.judge, batch.criteria.eval_id) if unclear else (batch.key,)].append(batch)
        for group in groups.values():
            if not self._stopping.is_set() and not self._gates[group[0].criteria.judge, Stage.POLL].closed:
                self._follow(group)

    def give_up(self, batch: Batch, rest: Literal["waiting", "failed", "expired"], note: str) -> None:
        """End a batch without its judge. What the journal holds was paid for, so it is kept."""
        judged: defaultdict[str, list[Judgement]] = defaultdict(list)
        usage = Usage()
        for (subject_id, _), judgement in self._submission(batch, ()).journal.read().items():
            if judgement:
                judged[subject_id].append(judgement)
                usage += judgement.usage or Usage()
        with self._ledger.write() as db:
            self._record(db, batch, Report(usage, Ending(judged, rest, note)), self._clock())

    def _follow(self, group: Sequence[Batch]) -> None:
        first = group[0]
        if first.by_call and first.criteria.judge != self._judges.current.name:
            for batch in group:
                self.give_up(batch, "waiting", _REPLACED)
            return
        try:
            judge = self._judges.named(first.criteria.judge, first.criteria.level)
        except UsageError as error:
            note = f"The `{first.criteria.judge}` judge began this run, and can no longer follow it. {error}"
            for batch in group:
                self.give_up(batch, "failed", f"{note} {_NOT_AGAIN}")
            return
        try:
            if first.state == JobState.SUBMITTING:
                self._reconcile(judge, group)
            else:
                self._poll(judge, first)
        except StoreUnavailableError:
            raise
        except ForwarderError as error:
            self._unanswered(judge, group, JudgeError.of(error))

    def _reconcile(self, judge: Judge, group: Sequence[Batch]) -> None:
        """A run is adopted as soon as it is listed. Its absence counts only in a late, complete listing."""
        began = self._clock()
        found: dict[str, Started] = {}
        overdue = {batch.key for batch in group if batch.unclear_until <= began}
        for page in judge.find(group[0].criteria.eval_id, [batch.key for batch in group]):
            found |= {run.key: run for run in page}
            if overdue <= found.keys():
                break
            if self._stopping.is_set():
                return
        with self._ledger.write() as db:
            now = self._clock()
            self._succeed(db, judge.name, Stage.POLL)
            for batch in group:
                if run := found.get(batch.key):
                    if batches.adopt(db, batch, run.run_id, run.report_url, now, now):
                        self._owner.say(logging.INFO, f"Found run {run.run_id!r} by its batch key.")
                elif batch.key not in overdue:
                    batches.update(
                        db, batch, due_at=min(self._next_poll(judge, batch, now), batch.unclear_until)
                    )
                elif batches.release(db, batch, JobState.WAITING, Note(NoteCode.NO_RUN), now, now):
                    self._owner.say(logging.INFO, f"Batch {batch.key} has no run, so it is sent again.")

    def _poll(self, judge: Judge, batch: Batch) -> None:
        with self._ledger.read() as db:
            ids = batches.members(db, batch)
        report = judge.poll(self._submission(batch, ids), batch.run_id)
        with self._ledger.write() as db:
            self._succeed(db, judge.name, Stage.POLL)
            self._record(db, batch, report, self._next_poll(judge, batch, self._clock()))

    def _unanswered(self, judge: Judge, group: Sequence[Batch], error: JudgeError) -> None:
        """Silence ends a batch only after the longest lookback, so that an outage loses no scores."""
        settings, now = self._settings, self._clock()
        with self._ledger.write() as db:
            if error.cause in (Cause.NOT_FOUND, Cause.REJECTED):  # These concern one run, and not the judge.
                self._owner.say(logging.WARNING, f"Agent {group[0].agent!r}: {error}")
                due_at = now + settings.poll_seconds
            else:
                due_at = self._fail(db, judge.name, Stage.POLL, error)
            for batch in group:
                batches.update(db, batch, due_at=due_at)
        patience = max(settings.run_timeout_seconds, settings.max_lookback_hours * HOUR_SECONDS)
        for batch in group:
            if error.cause is Cause.NOT_FOUND and now >= batch.unclear_until:
                self.give_up(batch, "failed", _GONE)
            elif now >= batch.created_at + patience:
                self.give_up(batch, "expired", f"{_SILENT} {error}")

    def _record(self, db: Connection, batch: Batch, report: Report, due_at: float) -> None:
        now, ending = self._clock(), report.ending
        link = {"report_url": report.report_url} if report.report_url else {}
        if not batches.update(db, batch, due_at=due_at, **link):
            return
        used = batches.book(db, batch, report.usage, now)
        if ending and ending.provisional and (not batch.unlisted or now < batch.unclear_until):
            batches.update(db, batch, unlisted=True)
        elif ending and ending.refusal and not batches.is_refused_alone(db, batch):
            self._most, self._unscored = 1, self._unscored + 1
            ending.refusal.held_subjects = True
            due_at = self._fail(db, batch.criteria.judge, Stage.SCORE, ending.refusal)
            batches.mark_refused(db, batch)
            batches.hand_back(db, batch, JobState.WAITING, self._why(ending.refusal), now, due_at)
            batches.end(db, batch, JobState.FAILED, 0, now)
        elif ending:
            used += self._finish(db, batch, report.usage, ending, now)
        if used.tokens:
            self._metrics.tokens.labels(batch.agent).inc(used.tokens)

    def _finish(self, db: Connection, batch: Batch, usage: Usage, ending: Ending, now: float) -> Usage:
        """Returns the tokens that were charged by estimate."""
        settings, rest, note = self._settings, JobState(ending.rest), in_words(ending.note)
        self._owner.finished(db, batch, ending, now)
        batches.mark_scored(
            db, batch, {id_: in_words(ending.advice.get(id_, "")) for id_ in ending.judged}, now
        )
        if rest is JobState.WAITING:
            batches.hand_back(db, batch, rest, Note(NoteCode.RETRY, ending.note), now, now)
        elif rest is JobState.MISSING:
            seconds = max(settings.ingestion_delay_seconds, settings.poll_seconds)
            batches.retry(
                db, batch, settings.missing_retries, seconds, Note(NoteCode.RETRY, ending.note), now
            )
        rest = JobState.FAILED if rest is JobState.WAITING else rest
        batches.end_jobs(db, batch, rest, note, now)
        turns, estimated = settle(db, batch, usage, ending, now)
        verdicts = {one.verdict for some in ending.judged.values() for one in some}
        if verdicts & {"pass", "fail"}:
            self._unscored = 0
            self._succeed(db, batch.criteria.judge, *Stage)
        elif "errored" in verdicts and not ending.refusal:
            self._unscored += len(ending.judged)
            advice = " ".join(sorted(set(ending.advice.values()))).strip() or "`explain` shows why."
            error = JudgeError(Cause.REJECTED, f"Its latest scores all errored. {advice}")
            self._fail(db, batch.criteria.judge, Stage.SCORE, error, len(ending.judged))
        batches.end(db, batch, JobState.SCORED if ending.judged else rest, turns, now)
        return estimated

"""The one driver, which takes every job to its scores."""

import logging
import random
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from sqlalchemy import Connection

from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError, UsageError
from otel_eval_forwarder.judging.judge import Case, Cause, Ending, Job, Judge, JudgeError, Report, Started
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.ledger import batches, scores, waiting
from otel_eval_forwarder.ledger.batches import Batch, Caller, CallJournal
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judgements import Criteria, Judgement, Usage
from otel_eval_forwarder.ledger.states import MANUAL, PickState
from otel_eval_forwarder.ledger.waiting import Only, PickedTurn, PickGroup
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.otlp.backoff import Backoff
from otel_eval_forwarder.relay.delivery import EXCLUDED, is_excluded
from otel_eval_forwarder.selection.budget import ration, room
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.turns.summary import rules_from

# What sending runs and following them have in common.

log = logging.getLogger(__name__)

BATCHES_A_STEP = 50  # Lets sending and following alternate in a backlog.
HOUR_SECONDS = 3600


@dataclass(frozen=True)
class Outbox:
    settings: Settings
    ledger: Ledger
    metrics: Metrics
    judges: Judges
    caller: Caller
    clock: Callable[[], float]
    rng: random.Random
    stopping: threading.Event

    def case(self, pick: PickedTurn) -> Case:
        content = partial(self._content, pick.turn_id)
        return Case(pick.turn_id, pick.trace_id, pick.delivered_id, pick.started_at, content)

    def job(self, batch: Batch, picks: Iterable[PickedTurn], labels: Mapping[str, str] | None = None) -> Job:
        journal = CallJournal(
            self.ledger, batch.key, batch.criteria.model, self.caller, self.clock, self.judges.redaction
        )
        cases = [self.case(pick) for pick in picks]
        return Job(batch.key, batch.agent, batch.criteria, cases, batch.created_at, journal, labels or {})

    def is_excluded(self, turn_id: str) -> bool:
        packed = self._stored(turn_id)
        return packed is not None and is_excluded(bytes.fromhex(turn_id), packed, rules_from(self.settings))

    def _content(self, turn_id: str) -> bytes | None:
        return None if self.is_excluded(turn_id) else self._stored(turn_id)

    def _stored(self, turn_id: str) -> bytes | None:
        with self.ledger.read() as db:
            return waiting.content(db, turn_id)


class Holdoff:
    """Back-off with jitter: from a second, doubling up to ten polls, and never under `Retry-After`."""

    def __init__(self, outbox: Outbox, step: str) -> None:
        self._outbox, self._step = outbox, step
        self._backoff = Backoff(outbox.rng, longest=max(1, 10 * outbox.settings.poll_seconds))
        self._since = self._until = 0.0

    @property
    def active(self) -> bool:
        """A clock that steps back ends it."""
        return self._since <= self._outbox.clock() < self._until

    def start(self, seconds: float) -> None:
        self._since = self._outbox.clock()
        self._until = self._since + seconds

    def failed(self, error: ForwarderError) -> float:
        """Returns when it ends."""
        seconds = self._backoff.failed(error.retry_after if isinstance(error, JudgeError) else 0)
        self.start(seconds)
        self._outbox.metrics.errors.labels(self._step).inc()
        log.warning("%s Next %s in %.0f s.", error, self._step, seconds)
        return self._until

    def succeeded(self) -> None:
        self._backoff.reset()


# The one place that begins the sidecar's runs, and so the one that enforces the daily limits.

_REDATED_SECONDS = 48 * HOUR_SECONDS  # Application Insights dates anything older by its arrival.
_STOPPED_SECONDS = 2  # How often a stopped sender looks for room, and so how soon `resume` works.
_JUDGED_NOTE = "Not sent, because `evaluate` has already had it judged."
_HELD_NOTE = "The run may exist, so the turns are held until a listing of runs shows whether it does."


class RunSender:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._holdoff = Holdoff(outbox, "send")

    @property
    def _judge(self) -> Judge:
        return self._outbox.judges.current

    def step(self, only: Only) -> None:
        outbox = self._outbox
        self._put_in_place(only)
        with outbox.ledger.read() as db:
            if self._holdoff.active or not waiting.any_due(db, outbox.clock(), only) or self._is_busy(db):
                return
        for group in self._plan(only)[:BATCHES_A_STEP]:
            if outbox.stopping.is_set() or self._holdoff.active:
                return
            self._send(group)

    def _put_in_place(self, only: Only) -> None:
        outbox, arriving = self._outbox, self._judge.reads_insights
        with outbox.ledger.read() as db:
            if not waiting.any_misplaced(db, outbox.clock(), only, arriving=arriving):
                return
        with outbox.ledger.write() as db:
            waiting.put_in_place(db, outbox.clock(), only, arriving=arriving)

    def _is_busy(self, db: Connection) -> bool:
        most = self._judge.capacity.open_runs
        return most is not None and batches.count_open(db, self._judge.name) >= most

    def _plan(self, only: Only) -> list[PickGroup]:
        outbox, settings = self._outbox, self._outbox.settings
        with outbox.ledger.write() as db:
            now = outbox.clock()
            self._expire(db, only, now)
            supply, note = room(db, settings, now)
            if supply:
                groups = waiting.ready(db, now, only, settings.poll_seconds)
                return ration(groups, waiting.sent_today(db, now), supply)
            stopped = waiting.explain_wait(db, only, note, now)
        if stopped:
            log.warning("%s", note)
        self._holdoff.start(min(settings.poll_seconds, _STOPPED_SECONDS))
        return []

    def _expire(self, db: Connection, only: Only, now: float) -> None:
        settings = self._outbox.settings
        oldest = now - (settings.max_lookback_hours - 1) * HOUR_SECONDS
        # A judge that is handed the turn does not mind its age, so only the wait counts.
        redated_after: float | None = 0
        if self._judge.reads_insights:
            redated_after = None if settings.deliver == "off" else _REDATED_SECONDS
        note = f"Too old to be sent ({PREFIX}MAX_LOOKBACK_HOURS={settings.max_lookback_hours})."
        if expired := waiting.expire_old(db, only, oldest, redated_after, note, now):
            log.warning("%d picks expired unsent. %s", expired, note)
        waiting.expire_evaluated(db, only, _JUDGED_NOTE, now)

    def _send(self, group: PickGroup) -> None:
        outbox = self._outbox
        with outbox.ledger.read() as db:
            if self._is_busy(db):
                return
            picks = waiting.members(db, group, outbox.clock(), min(group.size, self._judge.capacity.turns))
        try:
            criteria = self._judge.prepare(group.agent)
        except StoreUnavailableError:
            raise
        except ForwarderError as error:
            state, note, due_at = self._setback(group.agent, error)
            with outbox.ledger.write() as db:
                waiting.set_back(db, group, state, note, outbox.clock(), due_at)
            return
        picks = self._fitting(picks)
        if picks and not outbox.stopping.is_set():
            with outbox.ledger.write() as db:
                claimed = self._claim(db, group, picks, criteria)
            if claimed:
                self._submit(*claimed)

    def _fitting(self, picks: Sequence[PickedTurn]) -> list[PickedTurn]:
        """As many as one request holds. A pick that can never be sent ends here, alone."""
        outbox = self._outbox
        fitting: list[PickedTurn] = []
        left = self._judge.capacity.request_bytes
        for pick in picks:
            if outbox.is_excluded(pick.turn_id):
                self._give_up(pick, PickState.EXPIRED, EXCLUDED)
                continue
            try:
                left -= self._judge.weigh(outbox.case(pick))
            except JudgeError as error:
                self._give_up(pick, PickState.FAILED, str(error))
                continue
            if fitting and left < 0:
                break
            fitting.append(pick)
        return fitting

    def _give_up(self, pick: PickedTurn, state: PickState, note: str) -> None:
        log.warning("Turn %s is %s. %s", pick.turn_id, state, note)
        with self._outbox.ledger.write() as db:
            waiting.give_up(db, pick.turn_id, state, note, self._outbox.clock())

    def _claim(
        self, db: Connection, group: PickGroup, planned: Sequence[PickedTurn], criteria: Criteria
    ) -> tuple[Batch, Job] | None:
        """Whatever was planned, the limits and the picks are read again under the lock."""
        outbox, settings, now = self._outbox, self._outbox.settings, self._outbox.clock()
        allowed = set(waiting.members(db, group, now, min(len(planned), room(db, settings, now)[0])))
        if not (picks := [pick for pick in planned if pick in allowed]):
            return None
        batch = Batch(
            key=uuid.uuid4().hex,
            selection_id=group.selection_id,
            agent=group.agent,
            kind=group.kind,
            replica=outbox.caller.replica,
            size=len(picks),
            created_at=now,
            judge=self._judge.name,
            criteria=criteria,
            unclear_until=now + self._judge.capacity.request_seconds + settings.reconcile_seconds,
        )
        due_at = min(now + self._judge.poll_seconds, batch.unclear_until)
        batches.claim(db, batch, [pick.turn_id for pick in picks], due_at)
        window = f"{datetime.fromtimestamp(waiting.window_start(db, group), UTC):%Y-%m-%dT%H:%M:%SZ}"
        return batch, outbox.job(batch, picks, {"kind": group.kind, "window": window})

    def _submit(self, batch: Batch, job: Job) -> None:
        outbox = self._outbox
        if outbox.clock() > (batch.created_at + batch.unclear_until) / 2:
            return  # This process stalled. Another may take the batch over before a request would land.
        try:
            run = self._judge.submit(job)
        except JudgeError as error:
            self._not_started(batch, error)
            return
        self._holdoff.succeeded()
        outbox.metrics.runs.labels("created").inc()
        log.info("Agent %r: created run %r for %d %s turns.", batch.agent, run.run_id, batch.size, batch.kind)
        with outbox.ledger.write() as db:
            now = outbox.clock()
            batches.adopt(db, batch, run.run_id, run.report_url, now, now + self._judge.poll_seconds)

    def _not_started(self, batch: Batch, error: JudgeError) -> None:
        outbox = self._outbox
        state, note, due_at = self._setback(batch.agent, error)
        outbox.metrics.runs.labels("unclear" if error.cause is Cause.UNCLEAR else "refused").inc()
        with outbox.ledger.write() as db:
            now = outbox.clock()
            if error.cause is Cause.UNCLEAR:
                until = now + outbox.settings.reconcile_seconds
                due_at = min(now + self._judge.poll_seconds, until)
                batches.hold(db, batch, f"{note} {_HELD_NOTE}", until, due_at)
            else:
                batches.release(db, batch, state, note, now, due_at)

    def _setback(self, agent: str, error: ForwarderError) -> tuple[PickState, str, float]:
        """The state, note and due time of picks that got no run. A rejection holds nobody else up."""
        if isinstance(error, JudgeError) and error.cause is Cause.REJECTED:
            log.error("Agent %r: %s `explain` shows the judge's own words for its picks.", agent, error)
            return PickState.FAILED, self._outbox.judges.redaction.text(error.in_full), self._outbox.clock()
        return PickState.WAITING, str(error), self._holdoff.failed(error)


# Follows open batches: finds the runs whose replies were lost, and polls the others to their end.
#
# A batch is followed by the judge that began it, whichever is in use now.

_NO_RUN_NOTE = "An earlier request created no run, so it is sent again."
_PROVISIONAL_NOTE = "The run has ended, but not all of its items are listed yet."
_NOT_AGAIN = "The turns may have been billed, so they are not sent again."
_GONE_NOTE = f"The eval or its run was deleted before its results were read. {_NOT_AGAIN}"
_SILENT_NOTE = f"The judge never said what became of the run. {_NOT_AGAIN}"


class Follower:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._holdoffs: defaultdict[str, Holdoff] = defaultdict(lambda: Holdoff(outbox, "poll"))

    def step(self, only: Only) -> None:
        outbox = self._outbox
        held_off = [name for name, holdoff in self._holdoffs.items() if holdoff.active]
        with outbox.ledger.read() as db:
            due = batches.due(db, outbox.clock(), only, held_off, BATCHES_A_STEP)
        groups: defaultdict[tuple[str, ...], list[Batch]] = defaultdict(list)
        for batch in due:  # One listing serves every unclear batch of an eval.
            unclear = batch.state == PickState.SUBMITTING
            groups[(batch.judge, batch.criteria.eval_id) if unclear else (batch.key,)].append(batch)
        for group in groups.values():
            if not outbox.stopping.is_set() and not self._holdoffs[group[0].judge].active:
                self._follow(group)

    def _follow(self, group: Sequence[Batch]) -> None:
        first = group[0]
        try:
            judge = self._outbox.judges.named(first.judge)
        except UsageError as error:
            note = f"The `{first.judge}` judge began this run, and can no longer follow it. {error}"
            for batch in group:
                self._give_up(batch, "failed", f"{note} {_NOT_AGAIN}")
            return
        try:
            if first.state == PickState.SUBMITTING:
                self._reconcile(judge, group)
            else:
                self._record(first, judge.poll(self._job(first), first.run_id), judge.poll_seconds)
            self._holdoffs[judge.name].succeeded()
        except StoreUnavailableError:
            raise
        except ForwarderError as error:
            self._unanswered(judge, group, error)

    def _job(self, batch: Batch) -> Job:
        with self._outbox.ledger.read() as db:
            return self._outbox.job(batch, batches.members(db, batch))

    def _reconcile(self, judge: Judge, group: Sequence[Batch]) -> None:
        """A run is adopted as soon as it is listed. Its absence counts only in a late, complete listing."""
        outbox, began = self._outbox, self._outbox.clock()
        found: dict[str, Started] = {}
        overdue = {batch.key for batch in group if batch.unclear_until <= began}
        for page in judge.find(group[0].criteria.eval_id, [batch.key for batch in group]):
            found |= {run.key: run for run in page}
            if overdue <= found.keys():
                break
            if outbox.stopping.is_set():
                return
        with outbox.ledger.write() as db:
            now = outbox.clock()
            for batch in group:
                if run := found.get(batch.key):
                    if batches.adopt(db, batch, run.run_id, run.report_url, now, now):
                        log.info("Agent %r: found run %r by its batch key.", batch.agent, run.run_id)
                elif batch.key not in overdue:
                    batches.update(db, batch, due_at=min(now + judge.poll_seconds, batch.unclear_until))
                elif batches.release(db, batch, PickState.WAITING, _NO_RUN_NOTE, now, now):
                    log.info("Agent %r: batch %s has no run, so it is sent again.", batch.agent, batch.key)

    def _unanswered(self, judge: Judge, group: Sequence[Batch], error: ForwarderError) -> None:
        """Silence ends a batch only after the longest lookback, so that an outage loses no scores."""
        outbox, settings, now = self._outbox, self._outbox.settings, self._outbox.clock()
        cause = error.cause if isinstance(error, JudgeError) else None
        if cause in (Cause.NOT_FOUND, Cause.REJECTED):  # About these batches alone.
            log.warning("Agent %r: %s", group[0].agent, error)
            due_at = now + settings.poll_seconds
        else:
            due_at = self._holdoffs[judge.name].failed(error)
        patience = max(settings.run_timeout_seconds, settings.max_lookback_hours * HOUR_SECONDS)
        for batch in group:
            if cause is Cause.NOT_FOUND and now >= batch.unclear_until:
                self._give_up(batch, "failed", _GONE_NOTE)
            elif now >= batch.created_at + patience:
                self._give_up(batch, "expired", f"{_SILENT_NOTE} {error}")
            else:
                with outbox.ledger.write() as db:
                    batches.update(db, batch, due_at=due_at)

    def _give_up(self, batch: Batch, rest: Literal["failed", "expired"], note: str) -> None:
        """What the journal holds was paid for, so it is kept."""
        judged: defaultdict[str, list[Judgement]] = defaultdict(list)
        usage = Usage()
        for (turn_id, _), judgement in self._job(batch).journal.read().items():
            if judgement:
                judged[turn_id].append(judgement)
                usage += judgement.usage or Usage()
        self._record(batch, Report(usage, Ending(judged, rest, note)), poll_seconds=0)

    def _record(self, batch: Batch, report: Report, poll_seconds: float) -> None:
        outbox, ending = self._outbox, report.ending
        link = {"report_url": report.report_url} if report.report_url else {}
        with outbox.ledger.write() as db:
            now = outbox.clock()
            if not batches.update(db, batch, due_at=now + poll_seconds, **link):
                return
            used = batches.book(db, batch, report.usage, now)
            if (
                ending
                and ending.provisional
                and (batch.note != _PROVISIONAL_NOTE or now < batch.unclear_until)
            ):
                batches.update(db, batch, note=_PROVISIONAL_NOTE)
            elif ending and batch.kind == MANUAL:
                batches.forget(db, batch)
            elif ending:
                batches.refund_uncalled(db, batch)
                self._finish(db, batch, ending, now)
        if used.tokens:
            outbox.metrics.tokens.labels(batch.agent).inc(used.tokens)

    def _finish(self, db: Connection, batch: Batch, ending: Ending, now: float) -> None:
        settings, rest = self._outbox.settings, PickState(ending.rest)
        scored = scores.store(db, batch, ending.judged, ending.advice, self._outbox.judges.redaction, now)
        if rest is PickState.MISSING:
            seconds = max(settings.ingestion_delay_seconds, settings.poll_seconds)
            note = f"It will be tried again. {ending.note}"
            batches.retry(db, batch, settings.missing_retries, seconds, note, now)
        batches.end_picks(db, batch, rest, ending.note, now)
        advice = sorted(set(filter(None, ending.advice.values())))
        problem = " ".join([ending.note, *advice] if scored < batch.size else advice)
        batches.end(db, batch, PickState.SCORED if scored else rest, problem, now)
        level, name = logging.WARNING if problem else logging.INFO, batch.run_id or batch.key
        log.log(
            level,
            "Agent %r: run %r scored %d of %d turns. %s",
            batch.agent,
            name,
            scored,
            batch.size,
            problem,
        )


class Dispatcher:
    """Any number may run on one ledger, and any may be killed at any point."""

    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        metrics: Metrics,
        judges: Judges,
        *,
        replica: str,
        clock: Callable[[], float],
        rng: random.Random,
        stopping: threading.Event,
    ) -> None:
        self._outbox = Outbox(settings, ledger, metrics, judges, Caller(replica), clock, rng, stopping)
        self._follower, self._sender = Follower(self._outbox), RunSender(self._outbox)

    def step(self, only_selections: Only = None) -> None:
        """Do what is due. A judge's failures are stored and backed off from; only the ledger's are raised."""
        if self._outbox.settings.sending:
            self._follower.step(only_selections)  # First, so that the token limit sees the latest use.
            self._sender.step(only_selections)

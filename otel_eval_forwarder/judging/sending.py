"""The one place that begins the sidecar's runs, and so the one that enforces the daily limits."""

import logging
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime

from sqlalchemy import Connection

from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError
from otel_eval_forwarder.judging.judge import Cause, Job, Judge, JudgeError
from otel_eval_forwarder.judging.outbox import BATCHES_A_STEP, HOUR_SECONDS, Holdoff, Outbox
from otel_eval_forwarder.ledger import batches, waiting
from otel_eval_forwarder.ledger.batches import Batch
from otel_eval_forwarder.ledger.judgements import Criteria
from otel_eval_forwarder.ledger.states import PickState
from otel_eval_forwarder.ledger.waiting import Only, PickedTurn, PickGroup
from otel_eval_forwarder.relay.exclusion import EXCLUDED
from otel_eval_forwarder.selection.budget.day import room
from otel_eval_forwarder.selection.budget.shares import ration
from otel_eval_forwarder.settings import PREFIX

log = logging.getLogger(__name__)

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

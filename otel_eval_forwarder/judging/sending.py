"""The one place that creates the sidecar's runs, and so the one that enforces the daily limit."""

import logging
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, exists, or_, select

from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError
from otel_eval_forwarder.intake.windows import DAY_SECONDS
from otel_eval_forwarder.judging.evals import eval_id_for, forget_eval
from otel_eval_forwarder.judging.forwarding import BATCHES_A_STEP, Context, Pause
from otel_eval_forwarder.judging.foundry import sources
from otel_eval_forwarder.judging.foundry.evaluators import define
from otel_eval_forwarder.judging.foundry.failures import Cause, FoundryError
from otel_eval_forwarder.judging.foundry.replies import BATCH_KEY
from otel_eval_forwarder.ledger import batches
from otel_eval_forwarder.ledger.batches import Batch
from otel_eval_forwarder.ledger.picks import move
from otel_eval_forwarder.ledger.tables import PickState, evaluated, picks, selections
from otel_eval_forwarder.ledger.waiting import Group, is_due, ready, sent_today
from otel_eval_forwarder.selection.budget.day import room
from otel_eval_forwarder.selection.budget.shares import ration
from otel_eval_forwarder.settings import PREFIX

log = logging.getLogger(__name__)

_RESTAMP_SECONDS = 2 * DAY_SECONDS  # Application Insights dates anything older by its arrival.
_JUDGED = exists().where(evaluated.c.turn_id == picks.c.turn_id)
_JUDGED_NOTE = "Not sent, because `evaluate` has already had it judged."
_HELD_NOTE = "The run may exist, so the traces are held until a listing of runs shows whether it does."


class Sender:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.pause = Pause(context, "send")

    def step(self, scope: ColumnElement[bool]) -> None:
        for group in self._plan(scope)[:BATCHES_A_STEP]:
            if self._context.stopping.is_set() or self.pause.active:
                return
            self._send(group)

    def _plan(self, scope: ColumnElement[bool]) -> list[Group]:
        context, settings = self._context, self._context.settings
        with context.ledger.write() as db:
            now = context.clock()
            due = and_(is_due(now), scope)
            self._expire(db, due, now)
            supply, note = room(db, settings, now)
            if supply:
                return ration(ready(db, now, scope, settings.poll_seconds), sent_today(db, now), supply)
            stopped = db.execute(picks.update().where(due, picks.c.note != note).values(note=note)).rowcount
        if stopped:
            log.warning("%s", note)
        self.pause.start(settings.poll_seconds)
        return []

    def _expire(self, db: Connection, due: ColumnElement[bool], now: float) -> None:
        settings = self._context.settings
        oldest = now - (settings.max_lookback_hours - 1) * sources.HOUR_SECONDS
        too_old = picks.c.started_at < oldest
        if settings.deliver != "off":
            restamped = picks.c.started_at < picks.c.chosen_at - _RESTAMP_SECONDS
            too_old = and_(too_old, or_(~restamped, picks.c.chosen_at < oldest))
        note = f"Older than a run can look back ({PREFIX}MAX_LOOKBACK_HOURS={settings.max_lookback_hours})."
        if expired := move(db, and_(due, too_old), PickState.EXPIRED, note, now):
            log.warning("%d picks expired unsent. %s", expired, note)
        move(db, and_(due, _JUDGED), PickState.EXPIRED, _JUDGED_NOTE, now)

    def _send(self, group: Group) -> None:
        context = self._context
        try:
            eval_id = eval_id_for(
                context.ledger, context.foundry, define(context.settings, agent=group.agent)
            )
            context.foundry.authenticate()
        except StoreUnavailableError:
            raise
        except ForwarderError as error:
            state, note, due_at = self._setback(group.agent, error)
            with context.ledger.write() as db:
                now = context.clock()
                move(db, _members(group, now), state, note, now, due_at=due_at)
            return
        if context.stopping.is_set():
            return
        with context.ledger.write() as db:
            claimed = self._claim(db, group, eval_id)
        if claimed:
            self._create(*claimed)

    def _claim(self, db: Connection, group: Group, eval_id: str) -> tuple[Batch, dict[str, Any]] | None:
        """Whatever was planned, the limit and the picks are read again under the lock."""
        context, settings, now = self._context, self._context.settings, self._context.clock()
        most = min(group.size, sources.MAX_IDS, room(db, settings, now)[0])
        # Trace IDs say nothing of content, so a baseline that is cut in this order stays uniform.
        query = select(picks.c.turn_id, picks.c.started_at).where(_members(group, now), ~_JUDGED)
        members = {
            row.turn_id: row.started_at for row in db.execute(query.order_by(picks.c.turn_id).limit(most))
        }
        if not members:
            return None
        batch = Batch(
            key=uuid.uuid4().hex,
            selection_id=group.selection_id,
            agent=group.agent,
            kind=group.kind,
            replica=context.replica,
            size=len(members),
            created_at=now,
            eval_id=eval_id,
            unclear_until=now + context.foundry.request_seconds + settings.reconcile_seconds,
        )
        start = db.scalar(select(selections.c.window_start).where(selections.c.id == group.selection_id))
        window = (
            f"{datetime.fromtimestamp(group.chosen_at if start is None else start, UTC):%Y-%m-%dT%H:%M:%SZ}"
        )
        hours = min(settings.max_lookback_hours, sources.lookback_hours(now - min(members.values())))
        request = sources.traces(settings, list(members), hours, now - max(members.values())).request(
            f"{group.agent[:150]} {group.kind} {window}",
            {BATCH_KEY: batch.key, "agent": group.agent, "window": window, "kind": group.kind},
        )
        batches.claim(db, batch, list(members), min(now + settings.poll_seconds, batch.unclear_until))
        return batch, request

    def _create(self, batch: Batch, request: Mapping[str, Any]) -> None:
        context = self._context
        if context.clock() > (batch.created_at + batch.unclear_until) / 2:
            return  # This process stalled. Another may take the batch over before a request would land.
        try:
            run = context.foundry.create_run(batch.eval_id, request)
        except FoundryError as error:
            self._not_created(batch, error)
            return
        self.pause.succeeded()
        context.metrics.runs.labels("created").inc()
        log.info("Agent %r: created run %r for %d %s traces.", batch.agent, run.id, batch.size, batch.kind)
        with context.ledger.write() as db:
            now = context.clock()
            batches.adopt(db, batch, run.id, run.report_url, now, now + context.settings.poll_seconds)

    def _not_created(self, batch: Batch, error: FoundryError) -> None:
        context, settings = self._context, self._context.settings
        state, note, due_at = self._setback(batch.agent, error)
        context.metrics.runs.labels("unclear" if error.cause is Cause.UNCLEAR else "refused").inc()
        if error.cause is Cause.NOT_FOUND:
            forget_eval(context.ledger, batch.eval_id)
        with context.ledger.write() as db:
            now = context.clock()
            if error.cause is Cause.UNCLEAR:
                until = now + settings.reconcile_seconds
                batches.hold(
                    db, batch, f"{note} {_HELD_NOTE}", until, min(now + settings.poll_seconds, until)
                )
            else:
                batches.release(db, batch, state, note, now, due_at)

    def _setback(self, agent: str, error: ForwarderError) -> tuple[PickState, str, float]:
        """The state, note and due time of picks that got no run. A rejection holds nobody else up."""
        if isinstance(error, FoundryError) and error.cause is Cause.REJECTED:
            log.error("Agent %r: %s `explain` shows Foundry's own words for its picks.", agent, error)
            return PickState.FAILED, error.in_full, self._context.clock()
        return PickState.WAITING, str(error), self.pause.failed(error)


def _members(group: Group, now: float) -> ColumnElement[bool]:
    return and_(is_due(now), picks.c.selection_id == group.selection_id, picks.c.kind == group.kind)

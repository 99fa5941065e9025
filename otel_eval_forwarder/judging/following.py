"""Follows open batches: finds the runs whose replies were lost, and polls the others to their end."""

import logging
from collections.abc import Iterator, Sequence
from typing import TypeVar

from sqlalchemy import ColumnElement

from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError
from otel_eval_forwarder.judging.forwarding import BATCHES_A_STEP, Context, Pause
from otel_eval_forwarder.judging.foundry import failures
from otel_eval_forwarder.judging.foundry.failures import Cause, FoundryError
from otel_eval_forwarder.judging.foundry.replies import Run
from otel_eval_forwarder.judging.foundry.sources import HOUR_SECONDS
from otel_eval_forwarder.judging.scoring import record
from otel_eval_forwarder.ledger import batches
from otel_eval_forwarder.ledger.batches import Batch
from otel_eval_forwarder.ledger.tables import PickState

log = logging.getLogger(__name__)

T = TypeVar("T")

_NO_RUN_NOTE = "An earlier request created no run, so it is sent again."
_GONE_NOTE = (
    "The eval or its run was deleted before its results were read. The traces may have been billed, "
    "so they are not sent again."
)


class _StoppingError(Exception):
    pass


class Follower:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.pause = Pause(context, "poll")

    def step(self, scope: ColumnElement[bool]) -> None:
        context = self._context
        with context.ledger.read() as db:
            due = batches.due(db, context.clock(), scope, BATCHES_A_STEP)
        while due and not context.stopping.is_set() and not self.pause.active:
            first = due[0]
            unclear = first.state == PickState.SUBMITTING
            # One listing serves every unclear batch of an eval.
            group = (
                [b for b in due if (b.state, b.eval_id) == (first.state, first.eval_id)]
                if unclear
                else [first]
            )
            due = [batch for batch in due if batch not in group]
            try:
                self._reconcile(group) if unclear else self._poll(first)
                self.pause.succeeded()
            except _StoppingError:
                return
            except StoreUnavailableError:
                raise
            except ForwarderError as error:
                self._unanswered(group, self._true_cause(error))

    def _reconcile(self, group: Sequence[Batch]) -> None:
        """A run is adopted as soon as it is listed. Its absence counts only in a late, complete listing."""
        context, began = self._context, self._context.clock()
        found: dict[str, Run] = {}
        keys, overdue = {b.key for b in group}, {b.key for b in group if b.unclear_until <= began}
        for page in self._until_stopped(context.foundry.runs(group[0].eval_id)):
            found |= {run.batch_key: run for run in page if run.batch_key in keys and run.id}
            if overdue <= found.keys():
                break
        with context.ledger.write() as db:
            now = context.clock()
            for batch in group:
                if run := found.get(batch.key):
                    if batches.adopt(db, batch, run.id, run.report_url, now, now):
                        log.info("Agent %r: found run %r by its batch key.", batch.agent, run.id)
                elif batch.key not in overdue:
                    batches.update(
                        db, batch, due_at=min(now + context.settings.poll_seconds, batch.unclear_until)
                    )
                elif batches.release(db, batch, PickState.WAITING, _NO_RUN_NOTE, now, now):
                    log.info("Agent %r: batch %s has no run, so it is sent again.", batch.agent, batch.key)

    def _poll(self, batch: Batch) -> None:
        context = self._context
        run = context.foundry.run(batch.eval_id, batch.run_id)
        pages = self._until_stopped(context.foundry.items(batch.eval_id, run)) if run.final else ()
        record(context, batch, run, [item for page in pages for item in page])

    def _true_cause(self, error: ForwarderError) -> ForwarderError:
        """A mistyped endpoint gives 404 as well. A run is gone only if its project still answers."""
        if isinstance(error, FoundryError) and error.cause is Cause.NOT_FOUND:
            try:
                self._context.foundry.probe()
            except ForwarderError as failure:
                return ForwarderError(str(failure))
        return error

    def _unanswered(self, group: Sequence[Batch], error: ForwarderError) -> None:
        """Silence ends a batch only after the longest lookback, so that an outage loses no scores."""
        context, settings = self._context, self._context.settings
        cause = error.cause if isinstance(error, FoundryError) else None
        if cause in (Cause.NOT_FOUND, Cause.REJECTED):  # About these batches alone.
            log.warning("Agent %r: %s", group[0].agent, error)
            due_at = context.clock() + settings.poll_seconds
        else:
            due_at = self.pause.failed(error)
        patience = max(settings.run_timeout_seconds, settings.max_lookback_hours * HOUR_SECONDS)
        with context.ledger.write() as db:
            now = context.clock()
            for batch in group:
                if cause is Cause.NOT_FOUND and now >= batch.unclear_until:
                    batches.end(db, batch, PickState.FAILED, _GONE_NOTE, now)
                elif now >= batch.created_at + patience:
                    batches.end(db, batch, PickState.EXPIRED, f"{failures.NO_ANSWER} {error}", now)
                else:
                    batches.update(db, batch, due_at=due_at)

    def _until_stopped(self, pages: Iterator[T]) -> Iterator[T]:
        if self._context.stopping.is_set():
            raise _StoppingError
        for page in pages:
            yield page
            if self._context.stopping.is_set():
                raise _StoppingError

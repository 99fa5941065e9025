"""Follows open batches: finds the runs whose replies were lost, and polls the others to their end.

A batch is followed by the judge that began it, whichever is in use now.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from sqlalchemy import Connection

from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError, UsageError
from otel_eval_forwarder.judging.judge import Cause, Ending, Job, Judge, JudgeError, Report, Started
from otel_eval_forwarder.judging.outbox import BATCHES_A_STEP, HOUR_SECONDS, Holdoff, Outbox
from otel_eval_forwarder.ledger import batches, scores
from otel_eval_forwarder.ledger.batches import Batch
from otel_eval_forwarder.ledger.judgements import Judgement, Usage
from otel_eval_forwarder.ledger.states import MANUAL, PickState
from otel_eval_forwarder.ledger.waiting import Only

log = logging.getLogger(__name__)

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

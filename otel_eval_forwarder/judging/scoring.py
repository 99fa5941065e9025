"""Stores what a poll has shown of a run: its tokens, its scores, and the fate of traces without any."""

import logging
from collections.abc import Mapping, Sequence
from operator import attrgetter

from sqlalchemy import Connection, and_, select

from otel_eval_forwarder.judging.forwarding import Context
from otel_eval_forwarder.judging.foundry import failures
from otel_eval_forwarder.judging.foundry.evaluators import define
from otel_eval_forwarder.judging.foundry.replies import Item, Judgement, Run
from otel_eval_forwarder.judging.foundry.verdicts import verdicts
from otel_eval_forwarder.ledger import batches, tables
from otel_eval_forwarder.ledger.batches import Batch
from otel_eval_forwarder.ledger.database import insert
from otel_eval_forwarder.ledger.picks import move
from otel_eval_forwarder.ledger.spending import spend
from otel_eval_forwarder.ledger.tables import PickState, contents, picks, scores
from otel_eval_forwarder.settings import PREFIX

log = logging.getLogger(__name__)

_STUCK_NOTE = f"It did not end within {PREFIX}RUN_TIMEOUT_SECONDS. {failures.STUCK}"
_ITEMS_LAG_NOTE = "The run has ended, but not all of its items are listed yet."
_UNMATCHED_NOTE = (
    "The run's items do not account for this trace. It may have been billed, so it is not sent again; "
    "see the run's report."
)


def record(context: Context, batch: Batch, run: Run, items: Sequence[Item]) -> None:
    """`items` is the complete listing of a final run."""
    settings = context.settings
    judged = verdicts(items, define(settings, agent=batch.agent), attrgetter("trace_id"))
    with context.ledger.write() as db:
        now = context.clock()
        if not batches.update(db, batch, due_at=now + settings.poll_seconds):
            return
        tokens = _record_usage(db, batch, run, now)
        if not run.final:
            if now >= batch.created_at + settings.run_timeout_seconds:
                batches.end(db, batch, PickState.EXPIRED, _STUCK_NOTE, now)
                log.warning("Agent %r: run %r expired. %s", batch.agent, run.id, _STUCK_NOTE)
        elif _items_lag(batch, run, items, judged, now):
            batches.update(db, batch, note=_ITEMS_LAG_NOTE)
        else:
            _finish(db, context, batch, run, items, judged)
    if tokens:
        context.metrics.tokens.labels(batch.agent).inc(tokens)


def _record_usage(db: Connection, batch: Batch, run: Run, now: float) -> int:
    """Returns the tokens that are new."""
    known = db.scalar(select(tables.batches.c.tokens).where(tables.batches.c.key == batch.key)) or 0
    if tokens := max(0, run.tokens - int(known)):
        batches.update(db, batch, tokens=run.tokens)
        spend(db, now, tokens=tokens)
    if run.report_url:
        batches.update(db, batch, report_url=run.report_url)
    return tokens


def _items_lag(
    batch: Batch, run: Run, items: Sequence[Item], judged: Mapping[str, object], now: float
) -> bool:
    short = (
        run.judged_more_than(len(items))
        and len(judged) < batch.size
        and not failures.found_no_data(run.error)
    )
    return short and (batch.note != _ITEMS_LAG_NOTE or now < batch.unclear_until)


def _finish(
    db: Connection,
    context: Context,
    batch: Batch,
    run: Run,
    items: Sequence[Item],
    judged: Mapping[str, Sequence[Judgement]],
) -> None:
    settings, now = context.settings, context.clock()
    members = set(db.scalars(select(picks.c.turn_id).where(batches.picks_of(batch))))
    scored = {turn_id: judged[turn_id] for turn_id in members & judged.keys()}
    advice = _store_scores(db, batch, scored, now)
    state, note = _fate_of_the_rest(run, items, accounted=judged.keys() <= members)
    if state is PickState.MISSING:
        retried = and_(batches.picks_of(batch), picks.c.attempts <= settings.missing_retries)
        due_at = now + max(settings.ingestion_delay_seconds, settings.poll_seconds) * picks.c.attempts
        move(db, retried, PickState.WAITING, f"It will be tried again. {note}", now, due_at=due_at)
    move(db, batches.picks_of(batch), state, note, now)
    problem = " ".join([note, *advice] if len(scored) < len(members) else advice)
    batches.end(db, batch, PickState.SCORED if scored else state, problem, now)
    level = logging.WARNING if problem else logging.INFO
    log.log(
        level,
        "Agent %r: run %r scored %d of %d traces. %s",
        batch.agent,
        run.id,
        len(scored),
        batch.size,
        problem,
    )


def _fate_of_the_rest(run: Run, items: Sequence[Item], *, accounted: bool) -> tuple[PickState, str]:
    """Only a trace that was certainly not judged is missing, and only a missing one is tried again."""
    if not items and failures.found_no_data(run.error):
        return PickState.MISSING, failures.NO_TRACE_DATA
    if run.status == "canceled" or (run.status == "failed" and not items):
        return PickState.FAILED, failures.why_not_completed(run.status, run.error)
    if not accounted or run.judged_more_than(len(items)):
        return PickState.FAILED, _UNMATCHED_NOTE
    if run.status == "failed":
        return PickState.MISSING, failures.why_not_completed(run.status, run.error)
    return PickState.MISSING, failures.NO_TRACE_DATA


def _store_scores(
    db: Connection, batch: Batch, scored: Mapping[str, Sequence[Judgement]], now: float
) -> list[str]:
    """Returns the advice that the judges' errors call for."""
    # A reason may quote the conversation, so none is kept for a trace that was purged meanwhile.
    with_content = select(picks.c.turn_id).join(contents, contents.c.turn_id == picks.c.turn_id)
    quotable = set(db.scalars(with_content.where(batches.picks_of(batch))))
    rows, advice = [], set()
    for turn_id, judgements in scored.items():
        note = failures.why_errored(judgements)
        advice.add(note)
        move(db, picks.c.turn_id == turn_id, PickState.SCORED, note, now)
        rows += [
            {
                "turn_id": turn_id,
                "evaluator": judgement.evaluator,
                "verdict": judgement.verdict,
                "score": judgement.score,
                "reason": judgement.reason if turn_id in quotable else "",
            }
            for judgement in judgements
        ]
    if rows:
        db.execute(insert(db, scores).values(scored_at=now).on_conflict_do_nothing(), rows)
    return sorted(filter(None, advice))

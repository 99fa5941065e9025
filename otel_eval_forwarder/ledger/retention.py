"""Deletes what is past its retention or a size limit from the ledger, a slice at a time."""

from sqlalchemy import ColumnElement, Connection, Table, exists, func, literal, or_, select

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.conversations import prune_conversations
from otel_eval_forwarder.ledger.database import Ledger, insert
from otel_eval_forwarder.ledger.erasures import KEPT_DAYS, erase_text, prune_erasures
from otel_eval_forwarder.ledger.findings import prune_findings
from otel_eval_forwarder.ledger.jobs import OF_PICKS, end_command
from otel_eval_forwarder.ledger.picks import REAL
from otel_eval_forwarder.ledger.shortlists import drop_merged_offers
from otel_eval_forwarder.ledger.states import IN_A_RUN, MANUAL, UNFINISHED
from otel_eval_forwarder.ledger.tables import (
    PICK_JOB,
    batches,
    contents,
    decisions,
    evaluated,
    examples,
    feedback,
    jobs,
    label_counts,
    offers,
    pick_labels,
    picks,
    reference_samples,
    reviews,
    selections,
    shortlists,
    unmet_requests,
)
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.state import chunks

_SLICE = 5_000  # Rows in one transaction, so that the sender never waits long.
# However short the retention, a billed trace's ID outlasts Foundry's 7 days of lookback, or a longer one
# that is set, and a window's account outlasts the longest window.
_BILLED_DAYS = 8
_ACCOUNT_DAYS = 2
_SPENDING_DAYS = 31  # For the month's cost.
_DEAD_COMMAND_SECONDS = 600  # A command whose run is this overdue for a poll has died.
_FINISHED = exists().where(PICK_JOB, jobs.c.state.not_in(UNFINISHED)).correlate_except(jobs)


def prune(ledger: Ledger, settings: Settings, now: float) -> bool:
    """Returns whether there may be more to do."""
    before = now - settings.retention_days * DAY_SECONDS
    content_before = now - settings.content_days * DAY_SECONDS
    accounts_before = min(before, now - _ACCOUNT_DAYS * DAY_SECONDS)
    billed_days = max(_BILLED_DAYS, settings.max_lookback_hours / 24 + 1)
    with ledger.read() as db:
        extra_decisions = (
            db.scalar(select(func.count()).select_from(decisions)) or 0
        ) - settings.max_decisions
        extra_bytes = (db.scalar(select(func.sum(contents.c.size))) or 0) - settings.max_content_bytes
    drop_merged_offers(ledger)
    with ledger.write() as db:
        deleted = [
            _picks(db, before, now),
            _old_texts(db, content_before),
            _oldest_decisions(db, min(extra_decisions, _SLICE)),
            _delete(db, decisions, decisions.c.decided_at < before),
            _oldest_contents(db, extra_bytes),
            _selections(db, accounts_before),
            _delete(db, shortlists, shortlists.c.merged & (shortlists.c.published_at < accounts_before)),
            _delete(db, evaluated, evaluated.c.at < min(before, now - billed_days * DAY_SECONDS)),
            _delete(db, feedback, feedback.c.at < before),
            _delete(db, unmet_requests, unmet_requests.c.at < before),
            _delete(db, examples, examples.c.chosen_at < content_before),
            _delete(db, reference_samples, reference_samples.c.chosen_at < content_before),
            _delete(db, tables.memories, tables.memories.c.updated_at < content_before),
        ]
        # A replica that was lost halfway through publishing left these.
        unpublished = ~exists().where(shortlists.c.id == offers.c.shortlist_id)
        db.execute(offers.delete().where(offers.c.offered_at < content_before, unpublished))
        first_day = min(before, now - _SPENDING_DAYS * DAY_SECONDS) // DAY_SECONDS
        db.execute(tables.spending.delete().where(tables.spending.c.day < first_day))
        _commands(db, now, accounts_before)
        prune_conversations(db, settings, now)
        prune_findings(db, before)
        prune_erasures(db, min(before, now - KEPT_DAYS * DAY_SECONDS))
    if any(deleted):
        ledger.scrub()
    return max(deleted) >= _SLICE


def _delete(db: Connection, table: Table, condition: ColumnElement[bool]) -> int:
    (key,) = table.primary_key
    return db.execute(table.delete().where(key.in_(select(key).where(condition).limit(_SLICE)))).rowcount


def _picks(db: Connection, before: float, now: float) -> int:
    old = select(picks.c.turn_id).where(picks.c.chosen_at < before, _FINISHED)
    turn_ids = db.scalars(old.limit(_SLICE)).all()
    for some in chunks(turn_ids):
        db.execute(tables.conversation_turns.delete().where(tables.conversation_turns.c.subject_id.in_(some)))
        sent = select(picks.c.turn_id, literal(now)).where(picks.c.turn_id.in_(some), REAL)
        db.execute(insert(db, evaluated).from_select(["turn_id", "at"], sent).on_conflict_do_nothing())
        db.execute(jobs.delete().where(OF_PICKS, jobs.c.turn_id.in_(some)))
        for table in (reviews, tables.scores, contents, pick_labels, picks):
            db.execute(table.delete().where(table.c.turn_id.in_(some)))
    return len(turn_ids)


def _commands(db: Connection, now: float, before: float) -> None:
    """Take over from commands that were killed, and delete commands' old runs."""
    is_open = batches.c.state.in_(IN_A_RUN)
    overdue = select(batches.c.command).where(is_open, batches.c.due_at < now - _DEAD_COMMAND_SECONDS)
    forgotten = select(jobs.c.command).where(~OF_PICKS, jobs.c.created_at < before)
    for command in set(db.scalars(overdue.union(forgotten))) - {""}:
        end_command(db, command)
    db.execute(batches.delete().where(batches.c.kind == MANUAL, ~is_open, batches.c.created_at < before))


def _old_texts(db: Connection, before: float) -> int:
    has_text = or_(
        exists().where(contents.c.turn_id == picks.c.turn_id),
        exists().where(tables.scores.c.turn_id == picks.c.turn_id, tables.scores.c.reason != ""),
        exists().where(reviews.c.turn_id == picks.c.turn_id, reviews.c.note + reviews.c.answer != ""),
    )
    old = select(picks.c.turn_id).where(picks.c.chosen_at < before, _FINISHED, has_text)
    turn_ids = db.scalars(old.limit(_SLICE)).all()
    for some in chunks(turn_ids):
        erase_text(db, some)
    return len(turn_ids)


def _selections(db: Connection, before: float) -> int:
    has_picks = exists().where(picks.c.selection_id == selections.c.id)
    selection_ids = db.scalars(
        select(selections.c.id).where(selections.c.chosen_at < before, ~has_picks).limit(_SLICE)
    ).all()
    for some in chunks(selection_ids):
        db.execute(batches.delete().where(batches.c.selection_id.in_(some)))
        for table in (tables.refusals, label_counts):
            db.execute(table.delete().where(table.c.selection_id.in_(some)))
        db.execute(selections.delete().where(selections.c.id.in_(some)))
    return len(selection_ids)


def _oldest_decisions(db: Connection, count: int) -> int:
    if count <= 0:
        return 0
    oldest = select(decisions.c.turn_id).order_by(decisions.c.decided_at).limit(count)
    return db.execute(decisions.delete().where(decisions.c.turn_id.in_(oldest))).rowcount


def _oldest_contents(db: Connection, size: int) -> int:
    if size <= 0:
        return 0
    finished = select(contents.c.turn_id, contents.c.size).join(picks, picks.c.turn_id == contents.c.turn_id)
    oldest = finished.where(_FINISHED).order_by(picks.c.chosen_at).limit(_SLICE)
    turn_ids = []
    for turn_id, freed in db.execute(oldest).all():
        turn_ids.append(turn_id)
        if (size := size - freed) <= 0:
            break
    for some in chunks(turn_ids):
        db.execute(contents.delete().where(contents.c.turn_id.in_(some)))
    return len(turn_ids)

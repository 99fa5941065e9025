"""Erases turns' text from the ledger, and records each erasure with the replicas that have carried it out."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Row, exists, func, select

from otel_eval_forwarder.intake.pools import Owner
from otel_eval_forwarder.ledger.conversations import erase_conversations
from otel_eval_forwarder.ledger.database import Ledger, insert
from otel_eval_forwarder.ledger.findings import erase_labels
from otel_eval_forwarder.ledger.jobs import move, noted
from otel_eval_forwarder.ledger.states import UNSENT, JobState, Note, NoteCode
from otel_eval_forwarder.ledger.tables import (
    PICK_JOB,
    batches,
    calls,
    contents,
    conversation_turns,
    erasure_reports,
    erasures,
    jobs,
    new_replicas,
    offers,
    picks,
    reviews,
    scores,
    selections,
    shortlists,
)
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.settings import JUDGE_KINDS
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.turns.stored import trace_id_of
from otel_eval_forwarder.turns.summary import own_trace_id

LEDGER = ""
"""Stands for the ledger among the replicas that report."""
CLOCK_SKEW_SECONDS = 60
KEPT_DAYS = 366  # Longer than any replica's disk should lie unused.


class Erasure(msgspec.Struct, frozen=True, kw_only=True):
    """A row of `erasures`."""

    id: str
    at: float
    kind: str
    salt: str
    digest: str
    masked: list[str]
    short_hash: int


class JudgedRun(msgspec.Struct, frozen=True, order=True):
    """A run that was given an erased turn."""

    judge: str
    eval_id: str
    run_id: str
    report_url: str
    trace_id: str


class Erased(msgspec.Struct, kw_only=True):
    """The IDs of the traces that an erasure found, and where copies of them had gone."""

    with_content: set[str] = set()
    picked: set[str] = set()
    """Every picked trace, including those whose content had already expired."""
    delivered: set[str] = set()
    """The trace IDs under which Application Insights has them."""
    runs: set[JudgedRun] = set()

    def __or__(self, other: "Erased") -> "Erased":
        return Erased(**{name: getattr(self, name) | getattr(other, name) for name in self.__struct_fields__})


class ErasureReport(msgspec.Struct, frozen=True):
    replica: str
    at: float
    found: Erased


def record(db: Connection, erasure: Erasure) -> None:
    db.execute(erasures.insert().values(msgspec.to_builtins(erasure)))


def report(db: Connection, erasure: Erasure, replica: str, found: Erased, now: float) -> None:
    values = {"erasure_id": erasure.id, "replica": replica, "at": now, "found": msgspec.to_builtins(found)}
    db.execute(insert(db, erasure_reports).values(values).on_conflict_do_nothing())


def reports_of(db: Connection, erasure: Erasure) -> list[ErasureReport]:
    query = select(erasure_reports).where(erasure_reports.c.erasure_id == erasure.id)
    rows = db.execute(query.order_by(erasure_reports.c.at))
    return [msgspec.convert(row, ErasureReport, from_attributes=True) for row in rows]


def recorded(db: Connection, *conditions: ColumnElement[bool]) -> list[Erasure]:
    """The erasures that meet the conditions, oldest first."""
    rows = db.execute(select(erasures).where(*conditions).order_by(erasures.c.at))
    return [msgspec.convert(row, Erasure, from_attributes=True) for row in rows]


def resembling(db: Connection, erasure: Erasure) -> list[Erasure]:
    """The erasures that may have had the same target as this one."""
    return recorded(db, erasures.c.kind == erasure.kind, erasures.c.short_hash == erasure.short_hash)


def pending(db: Connection, replica: str) -> list[Erasure]:
    started_at = select(new_replicas.c.started_at).where(new_replicas.c.replica == replica).scalar_subquery()
    done = exists().where(erasure_reports.c.erasure_id == erasures.c.id, erasure_reports.c.replica == replica)
    return recorded(db, erasures.c.at >= func.coalesce(started_at, 0) - CLOCK_SKEW_SECONDS, ~done)


def register_new(db: Connection, replica: str, started_at: float) -> None:
    db.execute(
        insert(db, new_replicas).values(replica=replica, started_at=started_at).on_conflict_do_nothing()
    )


def prune_erasures(db: Connection, before: float) -> None:
    old = select(erasures.c.id).where(erasures.c.at < before)
    db.execute(erasure_reports.delete().where(erasure_reports.c.erasure_id.in_(old)))
    db.execute(erasures.delete().where(erasures.c.at < before))
    db.execute(new_replicas.delete().where(new_replicas.c.started_at < before))


_SLICE = 8  # Turns in memory at once.


def stored_turns(ledger: Ledger, since: float = 0, until: float = math.inf) -> Iterator[tuple[Owner, bytes]]:
    """Each offer, conversation's turn and pick of that time, with its bundle if it has one.

    No transaction stays open. Picks come last, so that a turn that is picked meanwhile is still seen.
    """
    offered = (
        select(*offers.c["turn_id", "conversation_id", "user_id", "content"], shortlists.c.agent)
        .outerjoin_from(offers, shortlists, shortlists.c.id == offers.c.shortlist_id)
        .where(offers.c.offered_at.between(since, until))
    )
    picked = (
        select(
            *picks.c["turn_id", "conversation_id", "user_id"],
            contents.c.content,
            *picks.c["agent", "trace_id"],
        )
        .outerjoin_from(picks, contents, contents.c.turn_id == picks.c.turn_id)
        .where(picks.c.chosen_at.between(since, until))
    )
    turn = conversation_turns.c
    drawn = select(*turn["turn_id", "conversation_id", "user_id", "content", "agent", "trace_id"])
    drawn = drawn.where(turn.settled_at.between(since, until))
    for query, key in ((offered, offers.c.turn_id), (drawn, turn.turn_id), (picked, picks.c.turn_id)):
        with ledger.read(overdue=True) as db:
            turn_ids = db.scalars(query.with_only_columns(key)).all()
        for some in chunks(turn_ids, _SLICE):
            with ledger.read(overdue=True) as db:
                rows = db.execute(query.where(key.in_(some))).all()
            for hex_id, conversation_id, user_id, content, agent, *trace in rows:
                turn_id, bundle = bytes.fromhex(hex_id), unpack(content) if content else b""
                trace_id = bytes.fromhex(trace[0]) if trace else trace_id_of(turn_id, bundle)
                yield Owner(turn_id, trace_id, agent or "", conversation_id, user_id), bundle


def erase_turns(db: Connection, owners: Collection[Owner], now: float, *, delivering: bool) -> Erased:
    """`delivering` says whether picks go to Application Insights before they are judged."""
    erased, trace_ids = Erased(), {owner.turn_id.hex(): owner.trace_id.hex() for owner in owners}
    for some in chunks(list(trace_ids)):
        for table in (offers, contents):
            held = db.scalars(select(table.c.turn_id).where(table.c.turn_id.in_(some)))
            erased.with_content.update(trace_ids[turn_id] for turn_id in held)
        drawn = (conversation_turns.c.turn_id.in_(some), conversation_turns.c.content.is_not(None))
        erased.with_content.update(db.scalars(select(conversation_turns.c.trace_id).where(*drawn)))
        theirs = picks.c.turn_id.in_(some)
        query = select(
            picks, selections.c.level, jobs.c.state, *batches.c["judge", "criteria", "run_id", "report_url"]
        )
        runs = picks.join(jobs, PICK_JOB).outerjoin(batches, batches.c.key == jobs.c.batch_key)
        for pick in db.execute(
            query.select_from(runs).where(theirs, selections.c.id == picks.c.selection_id)
        ):
            _note_copies(erased, pick, delivering=delivering)
        db.execute(offers.delete().where(offers.c.turn_id.in_(some)))
        erase_text(db, some)
        unsent = jobs.c.turn_id.in_(some) & jobs.c.state.in_(UNSENT)
        move(db, unsent, JobState.EXPIRED, Note(NoteCode.PURGED), now)
        db.execute(picks.update().where(theirs).values(conversation_id="", user_id=""))
    for some in chunks(list(trace_ids)):
        erase_conversations(db, some)
    erase_labels(db)
    return erased


def erase_text(db: Connection, turn_ids: Sequence[str]) -> None:
    """Erase these picks' content and every text that may quote it, except findings' labels."""
    db.execute(contents.delete().where(contents.c.turn_id.in_(turn_ids)))
    for table in (scores, calls):
        db.execute(table.update().where(table.c.turn_id.in_(turn_ids)).values(reason=""))
    db.execute(reviews.update().where(reviews.c.turn_id.in_(turn_ids)).values(note="", answer=""))
    # A refusal may quote any turn that could have shared a run with the refused one.
    shared = jobs.c.selection_id.in_(select(picks.c.selection_id).where(picks.c.turn_id.in_(turn_ids)))
    refused = jobs.update().where(shared, jobs.c.note_code == NoteCode.REFUSED)
    db.execute(refused.values(noted(Note(NoteCode.REFUSAL_ERASED))))


def _note_copies(erased: Erased, pick: Row[*tuple[Any, ...]], *, delivering: bool) -> None:
    erased.picked.add(pick.trace_id)
    if pick.state == JobState.DRY_RUN:
        return
    if pick.judge:
        run = (pick.criteria.get("eval_id", ""), pick.run_id or "", pick.report_url or "")
        erased.runs.add(JudgedRun(pick.judge, *run, pick.trace_id))
    is_turn = pick.level == Level.TURN
    if (
        JUDGE_KINDS[pick.judge].reads_insights
        if pick.judge
        else delivering and is_turn and pick.state != JobState.CHOSEN
    ):
        ids = bytes.fromhex(pick.trace_id), bytes.fromhex(pick.agent_span_id)
        erased.delivered.add(own_trace_id(*ids).hex() if pick.many_turns else pick.trace_id)

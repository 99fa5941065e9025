"""Finds whose turns the ledger holds, and erases their text. Counts and verdicts stay."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Row, select

from otel_eval_forwarder.intake.candidates import Owner
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.erasures import Erased, JudgedRun
from otel_eval_forwarder.ledger.findings import erase_labels
from otel_eval_forwarder.ledger.picks import move
from otel_eval_forwarder.ledger.states import UNSENT, PickState
from otel_eval_forwarder.ledger.tables import (
    batches,
    contents,
    offers,
    picks,
    scores,
    shortlists,
)
from otel_eval_forwarder.ledger.tables.findings import reviews
from otel_eval_forwarder.ledger.tables.judging import calls
from otel_eval_forwarder.otlp.packing import unpack
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.traces.stored import trace_id_of
from otel_eval_forwarder.traces.summary import own_trace_id

_SLICE = 50  # Turns in memory at once.
_ERASED_NOTE = "The cause was erased with a turn's content, since it may have quoted it."
_UNSENT_NOTE = "It was purged before it was sent."


def stored_turns(ledger: Ledger, since: float = 0, until: float = math.inf) -> Iterator[tuple[Owner, bytes]]:
    """Each offer and pick of that time, with its bundle if it has one. No transaction stays open.

    Offers come first, so that one that is picked meanwhile is still seen.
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
    for query, key in ((offered, offers.c.turn_id), (picked, picks.c.turn_id)):
        with ledger.read() as db:
            turn_ids = db.scalars(query.with_only_columns(key)).all()
        for some in chunks(turn_ids, _SLICE):
            with ledger.read() as db:
                rows = db.execute(query.where(key.in_(some))).all()
            for turn, conversation_id, user_id, content, agent, *trace in rows:
                turn_id, bundle = bytes.fromhex(turn), unpack(content) if content else b""
                trace_id = bytes.fromhex(trace[0]) if trace else trace_id_of(turn_id, bundle)
                yield Owner(turn_id, trace_id, agent or "", conversation_id, user_id), bundle


def erase_turns(db: Connection, owners: Collection[Owner], now: float, *, delivering: bool) -> Erased:
    """`delivering` says whether picks go to Application Insights before they are judged."""
    erased, trace_ids = Erased(), {owner.turn_id.hex(): owner.trace_id.hex() for owner in owners}
    for some in chunks(list(trace_ids)):
        for table in (offers, contents):
            held = db.scalars(select(table.c.turn_id).where(table.c.turn_id.in_(some)))
            erased.with_content.update(trace_ids[turn_id] for turn_id in held)
        theirs = picks.c.turn_id.in_(some)
        query = select(picks, *batches.c["judge", "eval_id", "run_id", "report_url"]).where(theirs)
        for pick in db.execute(query.outerjoin_from(picks, batches, batches.c.key == picks.c.batch_key)):
            _note_copies(erased, pick, delivering=delivering)
        db.execute(offers.delete().where(offers.c.turn_id.in_(some)))
        erase_text(db, some)
        move(db, theirs & picks.c.state.in_(UNSENT), PickState.EXPIRED, _UNSENT_NOTE, now)
        db.execute(picks.update().where(theirs).values(conversation_id="", user_id=""))
    erase_labels(db)
    return erased


def erase_text(db: Connection, turn_ids: Sequence[str]) -> None:
    """These picks' content, and all that may quote it but findings' labels."""
    db.execute(contents.delete().where(contents.c.turn_id.in_(turn_ids)))
    for table in (scores, calls):
        db.execute(table.update().where(table.c.turn_id.in_(turn_ids)).values(reason=""))
    db.execute(reviews.update().where(reviews.c.turn_id.in_(turn_ids)).values(note="", answer=""))
    # A refusal may quote any turn of its batch.
    refused = picks.c.turn_id.in_(turn_ids) & (picks.c.state == PickState.FAILED) & (picks.c.note != "")
    notes = db.scalars(select(picks.c.note).where(refused).distinct()).all()
    for table in (picks, batches):
        db.execute(table.update().where(table.c.note.in_(notes)).values(note=_ERASED_NOTE))


def _note_copies(erased: Erased, pick: Row[*tuple[Any, ...]], *, delivering: bool) -> None:
    erased.picked.add(pick.trace_id)
    if pick.state == PickState.DRY_RUN:
        return
    if pick.judge:
        run = (pick.eval_id or "", pick.run_id or "", pick.report_url or "")
        erased.runs.add(JudgedRun(pick.judge, *run, pick.trace_id))
    if pick.judge == "traces" or (delivering and not pick.judge and pick.state != PickState.CHOSEN):
        ids = bytes.fromhex(pick.trace_id), bytes.fromhex(pick.agent_span_id)
        erased.delivered.add(own_trace_id(*ids).hex() if pick.many_turns else pick.trace_id)

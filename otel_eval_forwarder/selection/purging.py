"""Erases the stored content of a trace, a conversation or an agent. Counts and verdicts stay."""

from dataclasses import dataclass

from sqlalchemy import Connection, select

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.intake.candidates import Owner
from otel_eval_forwarder.intake.intake import Intake
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.tables import (
    PickState,
    batches,
    contents,
    memories,
    offers,
    picks,
    scores,
    shortlists,
)
from otel_eval_forwarder.settings import agent_names
from otel_eval_forwarder.state import chunks

KINDS = ("trace", "conversation", "agent")
_PURGED_NOTE = "The cause was erased by a purge, since it may have quoted a trace."


@dataclass(frozen=True)
class Subject:
    kind: str
    value: str

    def __post_init__(self) -> None:
        if self.kind not in KINDS or not self.value:
            raise UsageError(f"A purge takes a kind ({', '.join(KINDS)}) and a value.")

    def covers(self, trace_id: str, agent: str, conversation_id: str) -> bool:
        if self.kind == "agent":
            return self.value in agent_names(agent)
        return (
            self.value == conversation_id if self.kind == "conversation" else self.value.lower() == trace_id
        )


def purge(intake: Intake, ledger: Ledger, subject: Subject) -> int:
    """Returns how many traces had content. Nothing may be published meanwhile."""

    def covers(owner: Owner) -> bool:
        ids = {owner.trace_id.hex(), owner.turn_id.hex()}
        return any(subject.covers(one, owner.agent, owner.conversation_id) for one in ids)

    erased = {one.hex() for one in intake.erase(covers, lambda agent: subject.covers("", agent, ""))}
    with ledger.write() as db:
        erased |= _purge_ledger(db, subject)
    ledger.scrub()
    return len(erased)


def _purge_ledger(db: Connection, subject: Subject) -> set[str]:
    offered = select(offers.c.turn_id, shortlists.c.agent, offers.c.conversation_id).join(
        shortlists, shortlists.c.id == offers.c.shortlist_id
    )
    picked = select(picks.c.turn_id, picks.c.agent, picks.c.conversation_id)
    found = [row[0] for query in (offered, picked) for row in db.execute(query) if subject.covers(*row)]
    erased: set[str] = set()
    for some in chunks(found):
        for table in (offers, contents):
            erased.update(db.scalars(select(table.c.turn_id).where(table.c.turn_id.in_(some))))
            db.execute(table.delete().where(table.c.turn_id.in_(some)))
        db.execute(scores.update().where(scores.c.turn_id.in_(some)).values(reason=""))
        # A refusal may quote any trace of its batch.
        lost = picks.c.turn_id.in_(some) & (picks.c.state == PickState.FAILED) & (picks.c.note != "")
        notes = db.scalars(select(picks.c.note).where(lost).distinct()).all()
        for table in (picks, batches):
            db.execute(table.update().where(table.c.note.in_(notes)).values(note=_PURGED_NOTE))
    agents = [agent for agent in db.scalars(select(memories.c.agent)) if subject.covers("", agent, "")]
    db.execute(memories.delete().where(memories.c.agent.in_(agents)))
    return erased

"""Erases the stored content of a trace, a conversation or an agent. Counts and verdicts stay."""

from dataclasses import dataclass

from sqlalchemy import Connection, select

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.intake.closing import follow_clock
from otel_eval_forwarder.intake.local import Local
from otel_eval_forwarder.intake.settling import settle_early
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
from otel_eval_forwarder.sampling.reasons import Reason
from otel_eval_forwarder.settings import agent_names
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.traces.agents import label
from otel_eval_forwarder.traces.rules import rules_from
from otel_eval_forwarder.traces.trace import CONVERSATION_ID, load
from otel_eval_forwarder.traces.validation import read
from otel_eval_forwarder.traces.values import text_of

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


def purge(local: Local, ledger: Ledger, subject: Subject) -> int:
    """Returns how many traces had content. Nothing may be published meanwhile."""
    rules, erased = rules_from(local.settings), set[str]()

    def covered(trace_id: bytes, bundle: bytes) -> bool:
        summary = read(trace := load(trace_id, bundle), rules)
        # The agent span may be still to come, while its children name the conversation.
        named = {label(text_of(span.attributes, CONVERSATION_ID)) for span in trace.spans.values()}
        if found := any(subject.covers(trace_id.hex(), summary.agent, one) for one in named | {""}):
            erased.add(summary.turn_id.hex())
        return found

    # An open trace is decided first, so that it is counted, and spans that come late are not stored.
    follow_clock(local)
    only = subject.value.lower() if subject.kind == "trace" else None
    for _ in settle_early(
        local, lambda t: only in (None, t.trace_id.hex()), lambda t, bundle, _: covered(t.trace_id, bundle)
    ):
        pass
    erased |= _purge_candidates(local, subject)
    local.queue.erase(covered)
    with local.changing() as intake:
        intake.file.scrub()
    with ledger.write() as db:
        erased |= _purge_ledger(db, subject)
    ledger.scrub()
    return len(erased)


def _purge_candidates(local: Local, subject: Subject) -> set[str]:
    with local.changing() as intake:
        found = {t: agent for t, agent, c in intake.candidates.owners() if subject.covers(t.hex(), agent, c)}
        intake.candidates.delete(list(found))
        intake.decisions.set_reason(list(found), Reason.PURGED)
        whole = {
            agent for agent in {*intake.round.learned(), *found.values()} if subject.covers("", agent, "")
        }
        intake.round.delete_learned(list(whole))
        for agent in whole.union(found.values()):
            local.restore_pool(agent, b"" if agent in whole else local.pools.sampler.learned(agent))
    return {trace_id.hex() for trace_id in found}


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

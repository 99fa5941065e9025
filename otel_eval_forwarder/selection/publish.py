"""Hands one replica's shortlist to the ledger."""

from collections.abc import Iterable, Sequence

from sqlalchemy import select

from otel_eval_forwarder.intake.store import Held
from otel_eval_forwarder.intake.tallies import count
from otel_eval_forwarder.ledger.database import Ledger, storable
from otel_eval_forwarder.ledger.tables import offers, shortlists
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist
from otel_eval_forwarder.traces.outcomes import VALID


def publish(ledger: Ledger, shortlist: Shortlist, slices: Iterable[Sequence[Held]], now: float) -> None:
    """Publishing the same one again, as after a crash, changes nothing."""
    with ledger.write() as db:
        if db.scalar(select(shortlists.c.id).where(shortlists.c.id == shortlist.id)):
            return
        candidates = 0
        for spans in slices:
            rows = [
                {
                    "turn_id": held.trace_id.hex(),
                    "conversation_id": storable(held.conversation_id),
                    "delivered": held.delivered,
                    "content": held.content,
                }
                for held in spans
            ]
            db.execute(offers.insert().values(shortlist_id=shortlist.id), rows)
            candidates += len(rows)
        db.execute(
            shortlists.insert().values(
                id=shortlist.id,
                agent=shortlist.agent,
                window_start=shortlist.window_start,
                window_end=shortlist.window_end,
                published_at=now,
                flushed=shortlist.flushed,
                valid=count(shortlist.tallies, VALID),
                candidates=candidates,
                record=shortlist.SerializeToString(),
            )
        )

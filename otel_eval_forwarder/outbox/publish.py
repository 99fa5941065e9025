"""Hands one replica's shortlist to the ledger."""

from collections.abc import Iterable, Sequence

from sqlalchemy import select

from otel_eval_forwarder.pipeline.tallies import count
from otel_eval_forwarder.records.v1.publication_pb2 import Publication
from otel_eval_forwarder.store.intake import Held
from otel_eval_forwarder.store.ledger import Ledger, storable
from otel_eval_forwarder.store.tables import offers, publications
from otel_eval_forwarder.traces.outcomes import VALID


def publish(ledger: Ledger, publication: Publication, slices: Iterable[Sequence[Held]], now: float) -> None:
    """Publishing the same one again, as after a crash, changes nothing."""
    with ledger.write() as db:
        if db.scalar(select(publications.c.id).where(publications.c.id == publication.id)):
            return
        candidates = 0
        for spans in slices:
            rows = [
                {
                    "trace_id": held.trace_id.hex(),
                    "conversation_id": storable(held.conversation_id),
                    "delivered": held.delivered,
                    "content": held.content,
                }
                for held in spans
            ]
            db.execute(offers.insert().values(publication_id=publication.id), rows)
            candidates += len(rows)
        db.execute(
            publications.insert().values(
                id=publication.id,
                agent=publication.agent,
                window_start=publication.window_start,
                window_end=publication.window_end,
                published_at=now,
                flushed=publication.flushed,
                valid=count(publication.tallies, VALID),
                candidates=candidates,
                record=publication.SerializeToString(),
            )
        )

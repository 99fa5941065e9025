"""Remembers each eval, so that it is created once and reused while its evaluators are unchanged."""

from sqlalchemy import select

from otel_eval_forwarder.judging.foundry.client import Foundry
from otel_eval_forwarder.judging.foundry.evaluators import Eval
from otel_eval_forwarder.ledger.database import Ledger, insert
from otel_eval_forwarder.ledger.tables import evals


def eval_id_for(ledger: Ledger, foundry: Foundry, definition: Eval) -> str:
    """The project is asked too, since a release pipeline starts each job with no state."""
    known = select(evals.c.eval_id).where(evals.c.fingerprint == definition.fingerprint)
    with ledger.read() as db:
        if eval_id := db.scalar(known):
            return str(eval_id)
    found = foundry.find_eval(definition) or foundry.create_eval(definition)
    with ledger.write() as db:
        row = insert(db, evals).values(fingerprint=definition.fingerprint, eval_id=found)
        db.execute(row.on_conflict_do_nothing())
        return str(db.scalar(known))


def forget_eval(ledger: Ledger, eval_id: str) -> None:
    with ledger.write() as db:
        db.execute(evals.delete().where(evals.c.eval_id == eval_id))

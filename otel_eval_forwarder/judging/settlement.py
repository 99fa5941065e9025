"""Settles a run's reservation when it ends. What may have been billed counts, reported or not."""

from collections.abc import Iterable

import msgspec
from sqlalchemy import Connection

from otel_eval_forwarder.judging.judge import Ending
from otel_eval_forwarder.ledger import batches, spending
from otel_eval_forwarder.ledger.batches import Batch, CallKey
from otel_eval_forwarder.ledger.judgements import Usage
from otel_eval_forwarder.ledger.spending import Measured


def settle(db: Connection, batch: Batch, usage: Usage, ending: Ending, now: float) -> tuple[int, Usage]:
    """Takes the reported `usage`. Returns the turns to charge, and the tokens added by estimate."""
    if batch.by_call:
        calls = batches.call_usage(db, batch)
        turns = len({subject_id for subject_id, _ in calls})
        reported = [key for key, used in calls.items() if used and used.tokens]
        unreported = [key for key, used in calls.items() if used is None]
    else:
        unbilled = bool(ending.refusal) or ending.rest in ("waiting", "missing")
        billed = batch.estimates.keys() & ending.judged if unbilled else batch.estimates
        keys = [
            (id_, evaluator) for id_ in billed for evaluator in batch.estimates[id_] if not ending.refusal
        ]
        reported, unreported = (keys, []) if usage.tokens else ([], keys)
        turns = 0 if ending.refusal else len(billed) if ending.rest == "waiting" else batch.size
    if (estimated := _estimate(batch, reported)).tokens:
        batches.update(db, batch, measured=msgspec.to_builtins(Measured(usage, estimated)))
    added = spending.measured(db, batch.criteria.id).scale(_estimate(batch, unreported))
    if added.tokens:
        batches.book(db, batch, usage + added, now)
        spending.spend(db, now, unreported=len({subject_id for subject_id, _ in unreported}))
    return turns if ending.turns is None else ending.turns, added


def _estimate(batch: Batch, keys: Iterable[CallKey]) -> Usage:
    return sum((batch.estimates.get(id_, {}).get(evaluator, Usage()) for id_, evaluator in keys), Usage())

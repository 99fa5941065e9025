"""A pick's states. Every change of one goes through `move`.

- A pick is in a run at most once at a time, and goes back to `waiting` only when it is known that the
  judge did not judge it.
- It goes back to `chosen` when Application Insights turns out to lack the copy that a trace run needs.
- `move` changes only picks whose state allows it. Under the ledger's write lock, that makes each step
  happen once, however many replicas try.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, exists, func, select, true, union

from otel_eval_forwarder.ledger.states import IN_A_RUN, UNFINISHED, UNSENT, PickState
from otel_eval_forwarder.ledger.tables import batches, calls, evaluated, picks
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.turns.summary import Summary

REQUESTED = "requested"

UNCALLED = and_(
    picks.c.state.in_(IN_A_RUN),
    exists().where(batches.c.key == picks.c.batch_key, batches.c.judge == "local"),
    ~exists().where(calls.c.turn_id == picks.c.turn_id),
)
"""The picks in a run of the local judge that the model has not been asked about."""

_S = PickState
_UNJUDGED = {_S.MISSING, _S.FAILED, _S.EXPIRED}

TRANSITIONS: dict[PickState, set[PickState]] = {
    _S.CHOSEN: {_S.CHOSEN, _S.DELIVERED, _S.WAITING, *_UNJUDGED},
    _S.DELIVERED: {_S.CHOSEN, _S.WAITING, *_UNJUDGED},
    _S.WAITING: {_S.CHOSEN, _S.WAITING, _S.SUBMITTING, _S.FAILED, _S.EXPIRED},
    _S.SUBMITTING: {_S.SUBMITTED, _S.WAITING, _S.FAILED, _S.EXPIRED},
    _S.SUBMITTED: {_S.SCORED, _S.WAITING, *_UNJUDGED},
    _S.SCORED: set(),
    _S.MISSING: set(),
    _S.FAILED: set(),
    _S.EXPIRED: set(),
    _S.DRY_RUN: set(),
}


def move(
    db: Connection, which: ColumnElement[bool], state: PickState, note: str, now: float, **more: Any
) -> int:
    """Returns how many picks moved."""
    sources = [source for source, targets in TRANSITIONS.items() if state in targets]
    change = picks.update().where(which, picks.c.state.in_(sources))
    return db.execute(change.values(state=state, note=note, changed_at=now, **more)).rowcount


def taken(db: Connection, turn_ids: Sequence[bytes], *, dry_run: bool) -> set[bytes]:
    """Those that must not be picked. A dry run's pick does not stand in the way of a real one."""
    found: set[bytes] = set()
    for some in chunks([turn_id.hex() for turn_id in turn_ids]):
        picked = select(picks.c.turn_id).where(picks.c.turn_id.in_(some), _counts(dry_run))
        judged = select(evaluated.c.turn_id).where(evaluated.c.turn_id.in_(some))
        found.update(map(bytes.fromhex, db.scalars(union(picked, judged))))
    return found


def requested(db: Connection, turn_ids: Sequence[bytes], *, dry_run: bool) -> set[bytes]:
    """Those among the `taken` that were picked only on request, and that the baseline may yet draw."""
    query = select(picks.c.turn_id).where(picks.c.reason == REQUESTED, _counts(dry_run))
    hexes = [turn_id.hex() for turn_id in turn_ids]
    return {
        bytes.fromhex(t) for some in chunks(hexes) for t in db.scalars(query.where(picks.c.turn_id.in_(some)))
    }


def picked_as_another(db: Connection, summaries: Sequence[Summary], *, dry_run: bool) -> set[bytes]:
    """Those already picked under another ID. Replicas that saw different parts of a trace can differ on
    which of its turns is the first."""
    query = select(*picks.c["trace_id", "agent_span_id", "turn_id"]).where(_counts(dry_run))
    known = {
        (trace_id, span_id): turn_id
        for some in chunks([summary.trace_id.hex() for summary in summaries])
        for trace_id, span_id, turn_id in db.execute(query.where(picks.c.trace_id.in_(some)))
    }
    return {
        s.turn_id
        for s in summaries
        if known.get((s.trace_id.hex(), s.agent_span_id.hex())) not in (None, s.turn_id.hex())
    }


def _counts(dry_run: bool) -> ColumnElement[bool]:
    return true() if dry_run else picks.c.state != PickState.DRY_RUN


def unfinished(db: Connection) -> int:
    return db.scalar(select(func.count()).where(picks.c.state.in_(UNFINISHED))) or 0


def unsent(db: Connection) -> int:
    return db.scalar(select(func.count()).where(picks.c.state.in_(UNSENT))) or 0

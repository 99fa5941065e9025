"""Which turns are picked or judged already, and what a judge needs of a pick."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec
from sqlalchemy import ColumnElement, Connection, and_, exists, func, select, true, union

from otel_eval_forwarder.ledger.database import insert
from otel_eval_forwarder.ledger.states import JobState
from otel_eval_forwarder.ledger.tables import PICK_JOB, contents, evaluated, jobs, picks, selections
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.turns.summary import Summary, own_trace_id

REQUESTED = "requested"

REAL = exists().where(PICK_JOB, jobs.c.state != JobState.DRY_RUN).correlate_except(jobs)
"""The picks that are not a dry run's."""


@dataclass(frozen=True)
class PickedTurn:
    turn_id: str
    trace_id: str
    agent: str
    many_turns: bool
    agent_span_id: str
    started_at: float
    level: Level

    @property
    def delivered_id(self) -> str:
        """The trace ID under which it is delivered, and by which a trace run names it."""
        if not self.many_turns:
            return self.trace_id
        return own_trace_id(bytes.fromhex(self.trace_id), bytes.fromhex(self.agent_span_id)).hex()


PICKED_TURN = (
    *picks.c["turn_id", "trace_id", "agent", "many_turns", "agent_span_id", "started_at"],
    selections.c.level,
)
"""The columns of a `PickedTurn`."""


def picked_turns(db: Connection, turn_ids: Sequence[str]) -> list[PickedTurn]:
    """In the order of the IDs."""
    found = {pick.turn_id: pick for some in chunks(turn_ids) for pick in _read(db, picks.c.turn_id.in_(some))}
    return [found[turn_id] for turn_id in turn_ids if turn_id in found]


def content(db: Connection, turn_id: str) -> bytes | None:
    packed: bytes | None = db.scalar(select(contents.c.content).where(contents.c.turn_id == turn_id))
    return packed


def taken(db: Connection, turn_ids: Sequence[bytes], *, dry_run: bool) -> set[bytes]:
    """The turns that must not be picked. A dry run's pick does not stand in the way of a real one."""
    found: set[bytes] = set()
    for some in chunks([turn_id.hex() for turn_id in turn_ids]):
        picked = select(picks.c.turn_id).where(picks.c.turn_id.in_(some), _counts(dry_run))
        judged = select(evaluated.c.turn_id).where(evaluated.c.turn_id.in_(some))
        found.update(map(bytes.fromhex, db.scalars(union(picked, judged))))
    return found


def requested(db: Connection, turn_ids: Sequence[bytes], *, dry_run: bool) -> set[bytes]:
    """The `taken` turns that were picked only on request, and that the baseline may yet draw."""
    query = select(picks.c.turn_id).where(picks.c.reason == REQUESTED, _counts(dry_run))
    hexes = [turn_id.hex() for turn_id in turn_ids]
    return {
        bytes.fromhex(t) for some in chunks(hexes) for t in db.scalars(query.where(picks.c.turn_id.in_(some)))
    }


def picked_as_another(db: Connection, summaries: Sequence[Summary], *, dry_run: bool) -> set[bytes]:
    """The turns that are already picked under another ID.

    Replicas that saw different parts of a trace can differ on which of its turns is the first.
    """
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
    return true() if dry_run else REAL


def _read(db: Connection, which: ColumnElement[bool]) -> list[PickedTurn]:
    query = select(*PICKED_TURN).join_from(picks, selections, selections.c.id == picks.c.selection_id)
    return [msgspec.convert(row, PickedTurn, from_attributes=True) for row in db.execute(query.where(which))]


# What `backfill` asks.


def worth_reading(db: Connection, trace_ids: Sequence[str]) -> list[str]:
    """Leaves out the traces whose only turn is taken, and the copies that were delivered of single turns."""
    among_many = _read(db, picks.c.many_turns)
    known = {turn_id.hex() for turn_id in taken(db, list(map(bytes.fromhex, trace_ids)), dry_run=False)}
    known = known - {pick.trace_id for pick in among_many} | {pick.delivered_id for pick in among_many}
    return [trace_id for trace_id in trace_ids if trace_id not in known]


def windows_with_picks(db: Connection, agent: str) -> list[tuple[int, int]]:
    """The windows that have real picks for this agent."""
    real = exists().where(picks.c.selection_id == selections.c.id, REAL)
    query = select(*selections.c["window_start", "window_end"]).where(
        selections.c.agent == agent, selections.c.level == Level.TURN, real
    )
    return [(start, end) for start, end in db.execute(query.distinct())]


# What `evaluate` asks and records of the turns that it names.


def mark_evaluated(db: Connection, turn_ids: Iterable[str], now: float) -> list[str]:
    """Keep the sidecar from picking these turns. Returns those that were not marked before."""
    marked: list[str] = []
    for some in chunks(sorted(set(turn_ids))):
        rows = insert(db, evaluated).values([{"turn_id": turn_id, "at": now} for turn_id in some])
        marked += db.scalars(rows.on_conflict_do_nothing().returning(evaluated.c.turn_id))
    return marked


def unmark_evaluated(db: Connection, turn_ids: Sequence[str]) -> None:
    for some in chunks(turn_ids):
        db.execute(evaluated.delete().where(evaluated.c.turn_id.in_(some)))


def has_sampled(db: Connection) -> bool:
    """Whether this is a sidecar's ledger, and not the blank one of a release pipeline."""
    return db.scalar(select(selections.c.id).limit(1)) is not None


def separate_turns(db: Connection, trace_ids: Sequence[str]) -> list[PickedTurn]:
    """The picks of these traces that a run must name by trace IDs of their own."""
    groups = (and_(REAL, picks.c.many_turns, picks.c.trace_id.in_(some)) for some in chunks(trace_ids))
    return [turn for which in groups for turn in _read(db, which)]


def picks_in_conversations(db: Connection, conversation_ids: Sequence[str]) -> int:
    counts = (
        db.scalar(select(func.count()).where(picks.c.conversation_id.in_(some), REAL))
        for some in chunks(conversation_ids)
    )
    return sum(count or 0 for count in counts)

"""What `backfill` asks of the ledger."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, exists, func, select

from otel_eval_forwarder.ledger.picks import taken
from otel_eval_forwarder.ledger.states import UNFINISHED, PickState
from otel_eval_forwarder.ledger.tables import picks, selections
from otel_eval_forwarder.turns.summary import own_trace_id

BACKFILL = "backfill"
"""The source of a selection whose traces were read from Application Insights."""


@dataclass(frozen=True)
class BackfillProgress:
    states: Counter[str]
    notes: Counter[tuple[str, str]]
    """By state and note."""
    retrying: bool
    """Whether a turn that a run did not find is waiting for its next."""

    def count(self, *states: PickState) -> int:
        return sum(self.states[state] for state in states)


def worth_reading(db: Connection, trace_ids: Sequence[str]) -> list[str]:
    """Leaves out the traces whose only turn is taken, and the copies that were delivered of single turns."""
    among_many = db.execute(select(picks.c.trace_id, picks.c.agent_span_id).where(picks.c.many_turns))
    turns = [(bytes.fromhex(trace_id), bytes.fromhex(span_id)) for trace_id, span_id in among_many]
    known = taken(db, list(map(bytes.fromhex, trace_ids)), dry_run=False) - {
        trace_id for trace_id, _ in turns
    }
    known |= {own_trace_id(*turn) for turn in turns}
    return [trace_id for trace_id in trace_ids if bytes.fromhex(trace_id) not in known]


def windows_with_picks(db: Connection, agent: str) -> list[tuple[int, int]]:
    """A dry run's aside."""
    real = exists().where(picks.c.selection_id == selections.c.id, picks.c.state != PickState.DRY_RUN)
    query = select(selections.c.window_start, selections.c.window_end).where(
        selections.c.agent == agent, real
    )
    return [(start, end) for start, end in db.execute(query.distinct())]


def open_selections(db: Connection, since: float) -> list[str]:
    """The backfill selections made since then, and those that an earlier command left unfinished."""
    unfinished = select(picks.c.selection_id).where(picks.c.state.in_(UNFINISHED))
    wanted = (selections.c.chosen_at >= since) | selections.c.id.in_(unfinished)
    return list(db.scalars(select(selections.c.id).where(selections.c.source == BACKFILL, wanted)))


def progress_of(db: Connection, selection_ids: Sequence[str], now: float) -> BackfillProgress:
    theirs, keys = picks.c.selection_id.in_(selection_ids), (picks.c.state, picks.c.note)
    later = (picks.c.state == PickState.WAITING, picks.c.attempts > 0, picks.c.due_at > now)
    progress = BackfillProgress(Counter(), Counter(), bool(db.scalar(select(exists().where(theirs, *later)))))
    for state, note, count in db.execute(select(*keys, func.count()).where(theirs).group_by(*keys)):
        progress.states[state] += count
        if note:
            progress.notes[state, note] = count
    return progress

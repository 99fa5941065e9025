"""A selection is one act of choosing for one agent. Recording it makes a job for each of its picks."""

import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlalchemy import ColumnElement, Connection, exists, func, select, true

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.counts import record_counts, record_pick_labels, totals
from otel_eval_forwarder.ledger.database import insert, storable
from otel_eval_forwarder.ledger.feedback import count_feedback
from otel_eval_forwarder.ledger.jobs import OF_PICKS, noted
from otel_eval_forwarder.ledger.picks import REAL, REQUESTED, requested
from otel_eval_forwarder.ledger.spending import spend
from otel_eval_forwarder.ledger.states import NO_NOTE, JobState, Note, NoteCode
from otel_eval_forwarder.ledger.tables import batches, contents, jobs, picks, selections
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.windows import DAY_SECONDS, Window
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision
from otel_eval_forwarder.records.v1.shortlist_pb2 import LabelCount, Tally
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.turns.summary import Summary

SERVE = "serve"
"""The source of a selection that was made from a window's shortlists."""
REQUEST = "request"
"""The source of one that holds requested turns, and counts no traffic."""
BACKFILL = "backfill"
"""The source of one whose traces were read from Application Insights."""

_PREVIEW_CHARACTERS = 500
_DRY_RUN_NOTE = Note(NoteCode.DRY_RUN)


@dataclass(frozen=True)
class Pick:
    decision: Decision
    summary: Summary
    content: bytes
    """Its packed bundle."""
    delivered: bool = False


@dataclass(frozen=True)
class Selection:
    agent: str
    source: str
    window: Window
    tallies: Sequence[Tally]
    decisions: Sequence[Decision]
    picks: Sequence[Pick]
    closes_window: bool = False
    limited: int = 0
    labels: Sequence[LabelCount] = ()
    level: Level = Level.TURN


def chosen_in(
    db: Connection,
    window: Window,
    agent: str | None = None,
    *,
    source: str = SERVE,
    dry_run: bool,
    level: Level = Level.TURN,
) -> Counter[str]:
    """Each agent's picks in the window so far. A dry run's cost a real run nothing.

    Picks that were made during the window for one of another length count too, so that changing the length
    renews no budget.
    """
    query = select(selections.c.agent, func.sum(selections.c.chosen)).where(
        selections.c.window_end.between(window.start + 1, window.end + DAY_SECONDS),
        selections.c.window_start < window.end,
        _of(window) | (selections.c.chosen_at >= window.start),
        selections.c.source == source,
        selections.c.level == level,
        true() if agent is None else selections.c.agent == agent,
        true() if dry_run else ~selections.c.dry_run,
    )
    return Counter({name: int(chosen) for name, chosen in db.execute(query.group_by(selections.c.agent))})


def chosen_since(db: Connection, since: float) -> tuple[int, int]:
    """The picks that were made since then, and those that the daily limit cut."""
    sums = (func.coalesce(func.sum(column), 0) for column in (selections.c.chosen, selections.c.limited))
    chosen, limited = db.execute(select(*sums).where(selections.c.chosen_at >= since)).one()
    return int(chosen), int(limited)


def valid_in(db: Connection, window: Window, level: Level) -> Counter[str]:
    """Each agent's valid turns in the window's selections so far."""
    query = select(selections.c.agent, func.sum(selections.c.valid)).where(
        _of(window), selections.c.level == level
    )
    return Counter({agent: int(valid) for agent, valid in db.execute(query.group_by(selections.c.agent))})


def seen_before(db: Connection, window: Window, agents: Sequence[str]) -> set[str]:
    query = select(selections.c.agent).where(selections.c.window_start < window.start).distinct()
    return {
        agent for some in chunks(agents) for agent in db.scalars(query.where(selections.c.agent.in_(some)))
    }


def is_closed(db: Connection, window: Window, agent: str) -> bool:
    closed = exists().where(selections.c.agent == agent, _of(window), selections.c.closes_window)
    return bool(db.scalar(select(closed)))


def record_selection(db: Connection, selection: Selection, *, now: float, dry_run: bool, replica: str) -> str:
    """Returns the selection's ID. Leave out the picks that are `taken`, within the same transaction.

    Only a `requested` one may be among them, if the baseline drew it. It is not bought again.
    """
    selection_id, tallies = uuid.uuid4().hex, selection.tallies
    db.execute(
        selections.insert().values(
            id=selection_id,
            agent=selection.agent,
            level=selection.level,
            source=selection.source,
            dry_run=dry_run,
            window_start=selection.window.start,
            window_end=selection.window.end,
            chosen_at=now,
            closes_window=selection.closes_window,
            **totals(tallies),
            chosen=len(selection.picks),
            limited=selection.limited,
        )
    )
    record_counts(db, selection_id, tallies, selection.labels)
    count_feedback(db, selection.agent)
    record_pick_labels(db, selection_id, [pick.summary for pick in selection.picks])
    if selection.decisions:
        db.execute(
            insert(db, tables.decisions)
            .values(selection_id=selection_id, decided_at=now)
            .on_conflict_do_nothing(),
            [{"turn_id": d.turn_id.hex(), "record": d.SerializeToString()} for d in selection.decisions],
        )
    if new := _without_requested(db, selection.picks, selection_id, dry_run=dry_run):
        selection = replace(selection, picks=new)
        keys = _record_dry_runs(db, selection, selection_id, now, replica) if dry_run else {}
        _record_picks(db, selection, selection_id, now, keys)
    _move_requested(db, selection)
    return selection_id


def _move_requested(db: Connection, selection: Selection) -> None:
    """Put each requested pick into the selection that counted its turn, once a decision says which that is.

    Its verdict is then known to the pass rate, which is exact if the selection's other turns have one too.
    """
    counted_in = select(tables.decisions.c.selection_id).where(
        tables.decisions.c.turn_id == picks.c.turn_id,
        tables.decisions.c.selection_id == selections.c.id,
        selections.c.chosen > 0,
    )
    turn_ids = [one.turn_id.hex() for one in (*selection.decisions, *(p.decision for p in selection.picks))]
    for some in chunks(turn_ids):
        own = picks.update().where(
            picks.c.turn_id.in_(some), picks.c.reason == REQUESTED, counted_in.exists()
        )
        db.execute(own.values(selection_id=counted_in.scalar_subquery()))


def _without_requested(
    db: Connection, some: Sequence[Pick], selection_id: str, *, dry_run: bool
) -> list[Pick]:
    """A requested turn that the baseline has drawn joins the selection, and so the pass rate."""
    bought = requested(db, [pick.summary.turn_id for pick in some], dry_run=dry_run)
    for decision in (pick.decision for pick in some if pick.summary.turn_id in bought):
        before = select(picks.c.selection_id).where(picks.c.turn_id == decision.turn_id.hex())
        db.execute(
            selections.update().where(selections.c.id.in_(before)).values(chosen=selections.c.chosen - 1)
        )
        db.execute(
            picks.update()
            .where(picks.c.turn_id == decision.turn_id.hex())
            .values(selection_id=selection_id, **_decided(decision))
        )
        its_job = jobs.update().where(OF_PICKS, jobs.c.turn_id == decision.turn_id.hex())
        db.execute(its_job.values(selection_id=selection_id, kind=decision.kind))
    return [pick for pick in some if pick.summary.turn_id not in bought]


def _of(window: Window) -> ColumnElement[bool]:
    return (selections.c.window_start == window.start) & (selections.c.window_end == window.end)


def _decided(decision: Decision) -> dict[str, object]:
    return {"kind": decision.kind, "reason": decision.reason, "decision": decision.SerializeToString()}


def _record_dry_runs(
    db: Connection, selection: Selection, selection_id: str, now: float, replica: str
) -> dict[str, str]:
    """The runs that would be created: their batch keys, by kind."""
    spend(db, now, traces=len(selection.picks), dry_run=True)
    sizes = Counter(pick.decision.kind for pick in selection.picks)
    keys = {kind: uuid.uuid4().hex for kind in sizes}
    shared = {
        "selection_id": selection_id,
        "agent": selection.agent,
        "replica": replica,
        "created_at": now,
        "due_at": now,
    }
    db.execute(
        batches.insert().values(state=JobState.DRY_RUN, **shared),
        [{"key": keys[kind], "kind": kind, "size": size} for kind, size in sizes.items()],
    )
    return keys


def _record_picks(
    db: Connection, selection: Selection, selection_id: str, now: float, dry_keys: dict[str, str]
) -> None:
    for some in chunks([pick.summary.turn_id.hex() for pick in selection.picks]):
        db.execute(picks.delete().where(picks.c.turn_id.in_(some), ~REAL))
        db.execute(jobs.delete().where(jobs.c.turn_id.in_(some), jobs.c.state == JobState.DRY_RUN))
    shared = {"selection_id": selection_id, "agent": selection.agent}
    rows, texts, work = [], [], []
    for pick in selection.picks:
        summary, kind = pick.summary, pick.decision.kind
        real_state = JobState.DELIVERED if pick.delivered and not summary.many_turns else JobState.CHOSEN
        if selection.level is Level.CONVERSATION:  # Every judge is handed it, so it is never delivered.
            real_state = JobState.WAITING
        rows.append(
            {
                "turn_id": summary.turn_id.hex(),
                "trace_id": summary.trace_id.hex(),
                "many_turns": summary.many_turns,
                "weight": summary.weight,
                "user_id": storable(summary.user_id),
                "started_at": summary.started_at,
                "ended_at": summary.ended_at,
                "conversation_id": storable(summary.conversation_id),
                "agent_span_id": summary.agent_span_id.hex(),
                **_decided(pick.decision),
            }
        )
        work.append(
            {
                "turn_id": summary.turn_id.hex(),
                "kind": kind,
                "state": JobState.DRY_RUN if dry_keys else real_state,
                "batch_key": dry_keys.get(kind),
                **noted(_DRY_RUN_NOTE if dry_keys else NO_NOTE),
            }
        )
        texts.append(
            {
                "turn_id": summary.turn_id.hex(),
                "size": len(pick.content),
                "user_text": storable(summary.user_text[:_PREVIEW_CHARACTERS]),
                "content": pick.content,
            }
        )
    db.execute(picks.insert().values(chosen_at=now, **shared), rows)
    db.execute(jobs.insert().values(created_at=now, changed_at=now, due_at=now, **shared), work)
    db.execute(insert(db, contents).on_conflict_do_nothing(), texts)

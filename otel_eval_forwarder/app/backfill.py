"""Chooses among past traces, and sees the picks through the same outbox as `serve`'s."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from sqlalchemy import Connection, exists, func, select

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.arrival import BACKFILL, Arrivals
from otel_eval_forwarder.judging.dispatch import Dispatcher
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.picks import taken
from otel_eval_forwarder.ledger.selections import Pick, Selection, record_selection
from otel_eval_forwarder.ledger.tables import UNFINISHED, UNSENT, Kind, PickState, picks, selections
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.sampling.choice import Quota
from otel_eval_forwarder.selection import offline
from otel_eval_forwarder.selection.budget.day import committed, room
from otel_eval_forwarder.selection.budget.shares import apportion
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.traces.outcomes import VALID
from otel_eval_forwarder.traces.rules import rules_from
from otel_eval_forwarder.traces.stored import read_stored

_STEP_SECONDS = 0.25
_PATIENT_POLLS = 4
_LEAST_PATIENCE = 5


@dataclass(frozen=True)
class Standing:
    """Where the picks of some selections are."""

    states: Counter[str]
    notes: Counter[tuple[str, str]]
    """By state and note."""

    def count(self, *states: PickState) -> int:
        return sum(self.states[state] for state in states)


def left_today(db: Connection, settings: Settings, now: float) -> int:
    """What the daily limits leave, once the picks that are waiting have gone."""
    owed_too = settings.daily_limit - committed(db, now, dry_run=False)
    return max(0, min(room(db, settings, now)[0], owed_too))


def not_taken(db: Connection, trace_ids: Sequence[str]) -> list[str]:
    known = taken(db, [bytes.fromhex(trace_id) for trace_id in trace_ids], dry_run=False)
    return [trace_id for trace_id in trace_ids if bytes.fromhex(trace_id) not in known]


def choose_among(
    ledger: Ledger,
    bundles: Mapping[bytes, bytes],
    settings: Settings,
    total: int,
    advance: Callable[[int], None],
) -> list[offline.SampledWindow]:
    """The agent keys that the traces turn out to have, such as an agent's versions, share the total.

    Where an earlier round has picked, what is left is no longer a fair sample of the traffic. Those traces
    get a round of their own, which has no baseline and counts no traffic.
    """
    # Foundry will read these traces as they stand, so they get no repair.
    settings = settings.model_copy(update={"deliver": "off"})
    rules, picked_from = rules_from(settings), cache(partial(_picked_from, ledger))
    parts: dict[bool, dict[bytes, bytes]] = {False: {}, True: {}}
    valid: Counter[tuple[bool, str]] = Counter()
    for trace_id, packed in bundles.items():
        summary = read_stored(trace_id, packed, rules)
        again = any(start <= summary.ended_at < end for start, end in picked_from(summary.agent))
        parts[again][trace_id] = packed
        valid[again, summary.agent] += summary.outcome in VALID
    wanted = {str(key): Quota(0, count) for key, count in valid.items()}
    shares = apportion(wanted, total, random.Random(settings.seed))
    sampled: list[offline.SampledWindow] = []
    for again, some in parts.items():
        budgets = {key[1]: shares[str(key)].diverse for key in valid if key[0] == again}
        own = {
            "budget": 0,
            "agent_budgets": budgets,
            "baseline_share": 0 if again else settings.baseline_share,
        }
        found = offline.sample(some, settings.model_copy(update=own), advance=advance)
        sampled.extend(map(_uncounted, found) if again else found)
    return sampled


def _picked_from(ledger: Ledger, agent: str) -> list[tuple[int, int]]:
    """The windows in which the agent has picks, a dry run's aside."""
    real = exists().where(picks.c.selection_id == selections.c.id, picks.c.state != PickState.DRY_RUN)
    query = select(selections.c.window_start, selections.c.window_end).where(
        selections.c.agent == agent, real
    )
    with ledger.read() as db:
        return [(start, end) for start, end in db.execute(query.distinct())]


def _uncounted(selection: offline.SampledWindow) -> offline.SampledWindow:
    for trace in selection.traces:
        if trace.decision:
            trace.decision.stands_for = 0
    return replace(selection, tallies=[])


def record(
    ledger: Ledger,
    settings: Settings,
    sampled: Sequence[offline.SampledWindow],
    bundles: Mapping[bytes, bytes],
) -> int:
    """Returns how many picks entered the outbox. A sidecar may have taken some, or the limit, meanwhile."""
    recorded = 0
    with ledger.write() as db:
        now = time.time()
        left = left_today(db, settings, now)
        for selection in sampled:
            wanted = [
                Pick(trace.decision, trace.summary, bundles[trace.summary.trace_id], delivered=True)
                for trace in selection.traces
                if trace.decision and trace.chosen
            ]
            known = taken(db, [pick.summary.trace_id for pick in wanted], dry_run=False)
            free = [pick for pick in wanted if pick.summary.trace_id not in known]
            kept = sorted(free, key=lambda pick: pick.decision.kind != Kind.BASELINE)[: left - recorded]
            if not kept:
                continue
            passed_over = [
                trace.decision for trace in selection.traces if trace.decision and not trace.chosen
            ]
            decisions = [pick.decision for pick in kept] + passed_over
            merged = Selection(
                selection.agent,
                BACKFILL,
                selection.window,
                selection.tallies,
                decisions,
                kept,
                limited=len(free) - len(kept),
            )
            record_selection(db, merged, now=now, dry_run=False, replica=BACKFILL)
            recorded += len(kept)
    return recorded


def open_rounds(ledger: Ledger, since: float) -> list[str]:
    """The backfill selections made since then, and those that an earlier command left unfinished."""
    unfinished = select(picks.c.selection_id).where(picks.c.state.in_(UNFINISHED))
    mine = (selections.c.source == BACKFILL) & (
        (selections.c.chosen_at >= since) | selections.c.id.in_(unfinished)
    )
    with ledger.read() as db:
        return list(db.scalars(select(selections.c.id).where(mine)))


def forward(
    ledger: Ledger, settings: Settings, judges: Judges, selection_ids: Sequence[str], *, wait: bool
) -> Iterator[Standing]:
    """Runs until each pick is in a run or, with `wait`, has its end. A sidecar may do some of the steps."""
    metrics, rng, stopping = Metrics(), random.Random(), threading.Event()
    arrivals = Arrivals(settings, ledger, metrics, None, None, clock=time.time, rng=rng)
    dispatcher = Dispatcher(
        settings, ledger, metrics, judges, replica=BACKFILL, clock=time.time, rng=rng, stopping=stopping
    )
    patience = max(_LEAST_PATIENCE, _PATIENT_POLLS * settings.poll_seconds)
    moved_at = time.monotonic()
    while True:
        arrivals.step(selection_ids)
        dispatcher.step(selection_ids)
        with ledger.read() as db:
            standing, retrying = _standing(db, selection_ids), _retry_is_planned(db, selection_ids)
        yield standing
        if not standing.count(*(UNFINISHED if wait else (*UNSENT, PickState.SUBMITTING))):
            return
        if retrying or standing.count(PickState.SUBMITTING, PickState.SUBMITTED):
            moved_at = time.monotonic()
        elif time.monotonic() - moved_at > patience:
            causes = " ".join(note for state, note in standing.notes if state in UNSENT)
            raise ForwarderError(
                f"{standing.count(*UNSENT)} pick(s) could not be sent. {causes} They stay in the outbox, "
                "where `serve` or the next `backfill` takes them up."
            )
        time.sleep(_STEP_SECONDS)


def _standing(db: Connection, selection_ids: Sequence[str]) -> Standing:
    standing, keys = Standing(Counter(), Counter()), (picks.c.state, picks.c.note)
    query = select(*keys, func.count()).where(picks.c.selection_id.in_(selection_ids)).group_by(*keys)
    for state, note, count in db.execute(query):
        standing.states[state] += count
        if note:
            standing.notes[state, note] = count
    return standing


def _retry_is_planned(db: Connection, selection_ids: Sequence[str]) -> bool:
    """Whether a trace that a run did not find is waiting for its next."""
    later = (picks.c.state == PickState.WAITING, picks.c.attempts > 0, picks.c.due_at > time.time())
    return bool(db.scalar(select(func.count()).where(picks.c.selection_id.in_(selection_ids), *later)))

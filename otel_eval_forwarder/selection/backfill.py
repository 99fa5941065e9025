"""Chooses among past turns, and records the picks."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.picks import taken, windows_with_picks
from otel_eval_forwarder.ledger.selections import BACKFILL, Pick, Selection, record_selection
from otel_eval_forwarder.ledger.states import Kind
from otel_eval_forwarder.model.outcomes import VALID
from otel_eval_forwarder.sampling.choice import Quota
from otel_eval_forwarder.selection import offline
from otel_eval_forwarder.selection.budget import apportion
from otel_eval_forwarder.selection.limits import Account
from otel_eval_forwarder.selection.offline import Turns
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.summary import rules_from


def new_turns(
    ledger: Ledger, bundles: Mapping[bytes, bytes], settings: Settings, advance: Callable[[int], None]
) -> Turns:
    """The traces' turns, less those that were already picked or judged."""
    turns = offline.read(bundles, rules_from(_as_they_stand(settings)), advance)
    with ledger.read() as db:
        known = taken(db, list(turns), dry_run=False)
    return {turn_id: turn for turn_id, turn in turns.items() if turn_id not in known}


def _as_they_stand(settings: Settings) -> Settings:
    """A trace run reads what is already in Application Insights, so nothing is delivered or repaired."""
    return settings.model_copy(update={"deliver": "off"})


def choose_among(ledger: Ledger, turns: Turns, settings: Settings, total: int) -> list[offline.SampledWindow]:
    """The agent keys that the traces turn out to have, such as an agent's versions, share the total.

    Where an earlier selection has picked, what is left is no longer a fair sample of the traffic. Those
    turns get a selection of their own, which has no baseline and counts no traffic.
    """

    @cache
    def picked_from(agent: str) -> list[tuple[int, int]]:
        with ledger.read() as db:
            return windows_with_picks(db, agent)

    parts: dict[bool, Turns] = {False: {}, True: {}}
    valid: Counter[tuple[bool, str]] = Counter()
    for turn_id, (summary, packed) in turns.items():
        again = any(start <= summary.ended_at < end for start, end in picked_from(summary.agent))
        parts[again][turn_id] = summary, packed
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
        for found in offline.OfflineSampler(some, settings.model_copy(update=own)).windows():
            sampled.extend(map(_uncounted, found) if again else found)
    return sampled


def _uncounted(selection: offline.SampledWindow) -> offline.SampledWindow:
    for turn in selection.turns:
        if turn.decision:
            turn.decision.stands_for = 0
    return replace(selection, tallies=[], labels=[])


def record(
    ledger: Ledger,
    settings: Settings,
    sampled: Sequence[offline.SampledWindow],
    turns: Turns,
) -> int:
    """Returns how many picks were recorded. A sidecar may have taken some, or the limit, meanwhile."""
    recorded = 0
    with ledger.write() as db:
        now = ledger.now()
        left = Account(db, settings, now).left
        for selection in sampled:
            wanted = [
                Pick(turn.decision, *turns[turn.summary.turn_id])
                for turn in selection.turns
                if turn.decision and turn.chosen
            ]
            known = taken(db, [pick.summary.turn_id for pick in wanted], dry_run=False)
            free = [pick for pick in wanted if pick.summary.turn_id not in known]
            kept = sorted(free, key=lambda pick: pick.decision.kind != Kind.BASELINE)[: left - recorded]
            if not kept:
                continue
            passed_over = [turn.decision for turn in selection.turns if turn.decision and not turn.chosen]
            decisions = [pick.decision for pick in kept] + passed_over
            merged = Selection(
                selection.agent,
                BACKFILL,
                selection.window,
                selection.tallies,
                decisions,
                kept,
                limited=len(free) - len(kept),
                labels=selection.labels,
            )
            record_selection(db, merged, now=now, dry_run=False, replica=BACKFILL)
            recorded += len(kept)
    return recorded

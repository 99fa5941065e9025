"""A selection's counts of turns: in all, by refusal, and by version."""

from collections import Counter
from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, select

from otel_eval_forwarder.intake.tallies import combine
from otel_eval_forwarder.ledger.database import storable
from otel_eval_forwarder.ledger.tables import refusals, selections, versions
from otel_eval_forwarder.model.outcomes import PAUSED, VALID, Outcome
from otel_eval_forwarder.records.v1.shortlist_pb2 import Tally

_MOST_VERSIONS = 8  # Of one selection. A version that never repeats would otherwise take a row for each turn.
_ANSWER_UNKNOWN = {Outcome.NO_AGENT_SPAN, Outcome.FILTERED, Outcome.NO_CONTENT, Outcome.BROKEN_SESSION}


def totals(tallies: Sequence[Tally]) -> dict[str, int]:
    """The values of a selection's own columns."""
    return {
        "received": sum(t.traces for t in tallies),
        "valid": sum(t.traces for t in tallies if t.outcome in VALID),
        "eligible": sum(t.traces for t in tallies if t.outcome == Outcome.ELIGIBLE),
        "unanswered": sum(t.traces for t in tallies if t.outcome == Outcome.NO_RESPONSE and t.hint != PAUSED),
    }


def record_counts(db: Connection, selection_id: str, tallies: Sequence[Tally]) -> None:
    refused = combine(
        Tally(outcome=t.outcome, hint=storable(t.hint), traces=t.traces, example=t.example)
        for t in tallies
        if t.outcome not in VALID
    )
    if refused:
        rows = [
            {"outcome": t.outcome, "traces": t.traces, "example": t.example.hex(), "hint": t.hint}
            for t in refused
        ]
        db.execute(refusals.insert().values(selection_id=selection_id), rows)
    turns, unanswered = _by_version(tallies)
    if turns:
        rows = [
            {"version": v, "turns": n, "unanswered": unanswered[v]}
            for v, n in turns.most_common(_MOST_VERSIONS)
        ]
        db.execute(versions.insert().values(selection_id=selection_id), rows)


def take_back(db: Connection, agent: str, since: int, corrections: Iterable[Tally]) -> None:
    """Subtract each from the agent's first selections after `since` that counted such turns."""
    for wrong in corrections:
        same = (refusals.c.outcome == wrong.outcome, refusals.c.hint == storable(wrong.hint))
        if wrong.outcome in VALID:
            counted = select(selections.c.id, selections.c.valid).where(selections.c.valid > 0)
        else:
            counted = select(selections.c.id, refusals.c.traces).where(
                refusals.c.selection_id == selections.c.id, *same
            )
        counted = counted.where(selections.c.agent == agent, selections.c.window_end > since)
        left = wrong.traces
        for selection_id, most in db.execute(counted.order_by(selections.c.chosen_at).limit(left)).all():
            part = Tally(
                outcome=wrong.outcome, hint=wrong.hint, version=wrong.version, traces=min(left, most)
            )
            less = {name: selections.c[name] - amount for name, amount in totals([part]).items()}
            db.execute(selections.update().where(selections.c.id == selection_id).values(less))
            its = (refusals.c.selection_id == selection_id, *same)
            db.execute(refusals.update().where(*its).values(traces=refusals.c.traces - part.traces))
            db.execute(refusals.delete().where(*its, refusals.c.traces == 0))
            turns, unanswered = _by_version([part])
            for version, count in turns.items():
                row = versions.update().where(
                    versions.c.selection_id == selection_id, versions.c.version == version
                )
                db.execute(
                    row.values(
                        turns=versions.c.turns - count, unanswered=versions.c.unanswered - unanswered[version]
                    )
                )
            if not (left := left - part.traces):
                break


def _by_version(tallies: Sequence[Tally]) -> tuple[Counter[str], Counter[str]]:
    turns, unanswered = Counter[str](), Counter[str]()
    for tally in tallies:
        if tally.version and tally.outcome not in _ANSWER_UNKNOWN:
            turns[storable(tally.version)] += tally.traces
            unanswered[storable(tally.version)] += totals([tally])["unanswered"]
    return turns, unanswered

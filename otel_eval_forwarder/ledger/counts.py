"""A selection's counts of turns: in all, by refusal and by label. Also each pick's labels."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sqlalchemy import ColumnElement, Connection, and_, exists, select

from otel_eval_forwarder.intake.tallies import combine, count, figures_in
from otel_eval_forwarder.ledger.database import insert
from otel_eval_forwarder.ledger.tables import label_counts, pick_labels, refusals, selections
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.labels import MAX_VALUES, OTHER_VALUES, Figures, Label
from otel_eval_forwarder.model.outcomes import VALID, Hint, Outcome
from otel_eval_forwarder.records.v1.shortlist_pb2 import LabelCount, Shortlist, Tally
from otel_eval_forwarder.state import chunks
from otel_eval_forwarder.turns.summary import Summary


def totals(tallies: Sequence[Tally]) -> dict[str, int]:
    """The values of a selection's own columns."""
    return {
        "received": sum(t.traces for t in tallies),
        "valid": count(tallies, VALID),
        "eligible": count(tallies, [Outcome.ELIGIBLE]),
        "unanswered": count((t for t in tallies if t.hint_code != Hint.PAUSED), [Outcome.NO_RESPONSE]),
    }


def record_counts(
    db: Connection, selection_id: str, tallies: Sequence[Tally], labels: Iterable[LabelCount]
) -> None:
    refused = [
        {
            "outcome": t.outcome,
            "hint_code": t.hint_code,
            "hint_detail": t.hint_detail,
            "traces": t.traces,
            "example": t.example.hex(),
        }
        for t in combine(tallies)
        if t.outcome not in VALID
    ]
    counted = [
        {"name": name, "value": value, **figures._asdict()}
        for name, values in _bounded(labels).items()
        for value, figures in values.items()
    ]
    for table, rows in ((refusals, refused), (label_counts, counted)):
        if rows:
            db.execute(table.insert().values(selection_id=selection_id), rows)


def record_pick_labels(db: Connection, selection_id: str, picked: Sequence[Summary]) -> None:
    """Give each pick the labels that its selection counted it under, in place of any that it had."""
    query = select(*label_counts.c["name", "value"]).where(label_counts.c.selection_id == selection_id)
    counted = {(name, value) for name, value in db.execute(query)}
    rows = [
        {
            "turn_id": turn.turn_id.hex(),
            "name": name,
            "value": OTHER_VALUES
            if (name, value) not in counted and (name, OTHER_VALUES) in counted
            else value,
        }
        for turn in picked
        for name, value in turn.labels
    ]
    for some in chunks([turn.turn_id.hex() for turn in picked]):
        db.execute(pick_labels.delete().where(pick_labels.c.turn_id.in_(some)))
    if rows:
        db.execute(insert(db, pick_labels).on_conflict_do_nothing(), rows)


def has_label(turn_id: ColumnElement[str], label: Label) -> ColumnElement[bool]:
    """Whether a pick has a label's value. The empty value stands for having none."""
    name, value = label
    named = exists().where(pick_labels.c.turn_id == turn_id, pick_labels.c.name == name)
    return named.where(pick_labels.c.value == value) if value else ~named


def take_back(db: Connection, shortlist: Shortlist) -> None:
    """Subtract a shortlist's corrections from the first selections since its window that counted them."""
    for tally in shortlist.corrections:
        _take_back_tally(db, shortlist, tally)
    for counted in shortlist.label_corrections:
        _take_back_label(db, shortlist, counted)


def _bounded(labels: Iterable[LabelCount]) -> dict[str, dict[str, Figures]]:
    """The sums over all replicas, by name and value. Only each name's commonest values stay apart."""
    parts: defaultdict[str, defaultdict[str, list[Figures]]] = defaultdict(lambda: defaultdict(list))
    for one in labels:
        parts[one.name][one.value].append(figures_in(one))
    for values in parts.values():
        by_turns = sorted(
            (-sum(f.turns + f.unread for f in some), v) for v, some in values.items() if v != OTHER_VALUES
        )
        for _, rare in by_turns[MAX_VALUES:]:
            values[OTHER_VALUES] += values.pop(rare)
    return {name: {v: Figures.total(some) for v, some in values.items()} for name, values in parts.items()}


def _since(shortlist: Shortlist) -> ColumnElement[bool]:
    return and_(
        selections.c.agent == shortlist.agent,
        selections.c.level == Level.TURN,
        selections.c.window_end > shortlist.window_start,
    )


def _take_back_tally(db: Connection, shortlist: Shortlist, wrong: Tally) -> None:
    same = and_(
        refusals.c.outcome == wrong.outcome,
        refusals.c.hint_code == wrong.hint_code,
        refusals.c.hint_detail == wrong.hint_detail,
    )
    if wrong.outcome in VALID:
        counted = select(selections.c.id, selections.c.valid).where(selections.c.valid > 0)
    else:
        counted = select(selections.c.id, refusals.c.traces).where(
            refusals.c.selection_id == selections.c.id, same
        )
    left = wrong.traces
    for selection_id, most in db.execute(
        counted.where(_since(shortlist)).order_by(selections.c.chosen_at).limit(left)
    ).all():
        part = Tally(outcome=wrong.outcome, hint_code=wrong.hint_code, traces=min(left, most))
        less = {name: selections.c[name] - amount for name, amount in totals([part]).items()}
        db.execute(selections.update().where(selections.c.id == selection_id).values(less))
        row = same & (refusals.c.selection_id == selection_id)
        db.execute(refusals.update().where(row).values(traces=refusals.c.traces - part.traces))
        db.execute(refusals.delete().where(row, refusals.c.traces == 0))
        if not (left := left - part.traces):
            break


def _take_back_label(db: Connection, shortlist: Shortlist, wrong: LabelCount) -> None:
    """Nothing is subtracted unless one row has counted as much, so no count goes below zero."""
    less, c = figures_in(wrong)._asdict(), label_counts.c
    has_enough = (c[name] >= amount for name, amount in less.items() if isinstance(amount, int))
    found = db.execute(
        select(c.selection_id, c.value)
        .join_from(selections, label_counts, c.selection_id == selections.c.id)
        .where(_since(shortlist), c.name == wrong.name, c.value.in_((wrong.value, OTHER_VALUES)), *has_enough)
        .order_by(selections.c.window_end, c.value != wrong.value, selections.c.chosen_at)
        .limit(1)
    ).first()
    if found:
        row = and_(c.selection_id == found.selection_id, c.name == wrong.name, c.value == found.value)
        db.execute(label_counts.update().where(row).values({n: c[n] - amount for n, amount in less.items()}))
        db.execute(label_counts.delete().where(row, c.turns == 0, c.unread == 0))

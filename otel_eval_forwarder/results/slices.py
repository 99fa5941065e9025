"""An agent's turns by the values of a label, with what is known of all of them without a judge."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, Double, Subquery, case, cast, func, select, union_all

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.ledger.tables import label_counts, selections
from otel_eval_forwarder.model.labels import ENVIRONMENT, EVERY_TURN, MODEL, TOOL, VERSION, Figures
from otel_eval_forwarder.results.scope import Scope
from otel_eval_forwarder.settings import PREFIX

_STANDARD_LABELS = (VERSION, MODEL, ENVIRONMENT, TOOL)
_COUNTED = selections.join(label_counts, label_counts.c.selection_id == selections.c.id)


class TurnFigures(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of all of some turns, and not only of the judged ones. What is unknown is None."""

    turns: int
    unanswered_share: float | None
    tool_error_share: float | None
    cut_off_share: float | None
    mean_seconds: float | None
    mean_tokens: float | None
    thumbs_down_share: float | None


class Slice(NamedTuple):
    """The turns that share a label's value."""

    counted: Figures = Figures()
    scaled: Figures = Figures()
    """The same, scaled up in each selection to the traffic that the application sampled them from."""
    squares: float = 0
    """The sum of the squares of the turns' scales."""
    first_seen: float = 0
    last_seen: float = 0

    @classmethod
    def total(cls, parts: Iterable["Slice"]) -> "Slice":
        parts = list(parts)
        return cls(
            Figures.total(part.counted for part in parts),
            Figures.total(part.scaled for part in parts),
            sum(part.squares for part in parts),
            min((part.first_seen for part in parts), default=0),
            max((part.last_seen for part in parts), default=0),
        )

    @property
    def refused(self) -> int:
        """The turns that no judge could be given, though they were not left unanswered."""
        return max(0, self.counted.turns - self.counted.valid - self.counted.unanswered) + self.counted.unread

    @property
    def refused_share(self) -> float | None:
        return ratio(self.refused, self.counted.turns + self.counted.unread)

    @property
    def stands_for(self) -> int | None:
        """How many valid turns there were before the application sampled them. None if it did not."""
        before = round(self.counted.valid_weight)
        return before if before > self.counted.valid else None

    @property
    def efficiency(self) -> float:
        """The effective sample size of one turn. Unequal scales bring it below 1."""
        return self.scaled.turns**2 / self.squares / self.counted.turns if self.squares else 1

    @property
    def figures(self) -> TurnFigures:
        sums = self.scaled
        return TurnFigures(
            turns=self.counted.turns,
            unanswered_share=ratio(sums.unanswered, sums.turns),
            tool_error_share=ratio(sums.tool_errors, sums.with_figures),
            cut_off_share=ratio(sums.cut_off, sums.with_figures),
            mean_seconds=ratio(sums.seconds, sums.with_figures),
            mean_tokens=ratio(sums.tokens, sums.with_tokens),
            thumbs_down_share=ratio(sums.thumbs_down, sums.turns) if sums.rated else None,
        )


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def slice_counts(scope: Scope, label: str | None) -> Subquery:
    """A row of `Figures` for each of the scope's selections and each `value` of a label.

    The empty value has the turns that lack the label, or without a label all turns. A turn can call several
    tools, so the turns that call none cannot be worked out.
    """
    c, (every, _) = label_counts.c, EVERY_TURN
    named = select(c.selection_id, c.value, *c[Figures._fields]).select_from(_COUNTED)
    named = named.where(c.name == (label or every), *scope.conditions())
    if label in (None, TOOL):
        return named.subquery("counts")
    sign = case((c.name == every, 1), else_=-1)
    rest = (
        select(c.selection_id, func.min(c.value), *(func.sum(sign * c[name]) for name in Figures._fields))
        .select_from(_COUNTED)
        .where(c.name.in_((every, label)), *scope.conditions())
        .group_by(c.selection_id)
        .having(func.sum(sign * (c.turns + c.unread)) > 0)
    )
    return union_all(named, rest).subquery("counts")


def slices(
    db: Connection, scope: Scope, label: str | None, part: ColumnElement[Any] = selections.c.agent
) -> dict[tuple[Any, str], Slice]:
    """The scope's turns, by an expression on selections and by the label's value."""
    counts = slice_counts(scope, label)
    scale = case((counts.c.turns > 0, counts.c.weight / cast(counts.c.turns, Double)), else_=1.0)
    keys, at = (part.label("part"), counts.c.value), selections.c.chosen_at
    query = (
        select(*keys, func.sum(scale * counts.c.weight), func.min(at), func.max(at))
        .add_columns(*(func.sum(counts.c[name]) for name in Figures._fields))
        .add_columns(*(func.sum(scale * counts.c[name]) for name in Figures._fields))
        .join_from(counts, selections, selections.c.id == counts.c.selection_id)
        .group_by(*keys)
    )
    found, types = {}, Figures.__annotations__.values()
    for key, value, squares, first, last, *totals in db.execute(query):
        counted = Figures._make(kind(total) for kind, total in zip(types, totals, strict=False))
        found[key, value] = Slice(
            counted, Figures._make(map(float, totals[len(types) :])), squares, first, last
        )
    return found


def by_value(db: Connection, scope: Scope, label: str) -> dict[str, Slice]:
    """The slices of all the scope's agents together, in the order in which their values appeared.

    Where two appeared together, the higher version or the rarer value counts as the newer.
    """
    found = {value: one for (_, value), one in slices(db, scope, label, selections.c.level).items()}

    def order(value: str) -> tuple[float, int, str]:
        turns = 0 if label == VERSION else found[value].counted.turns
        return found[value].first_seen, -turns, re.sub(r"\d+", lambda digits: digits[0].zfill(20), value)

    return {value: found[value] for value in sorted(found, key=order)}


def versions_in_order(db: Connection, scope: Scope) -> Mapping[str, float]:
    """Each version with when it last ran, oldest first. The empty one stands for turns that name none."""
    return {version: one.last_seen for version, one in by_value(db, scope, VERSION).items()}


def label_sizes(db: Connection, scope: Scope) -> dict[str, int]:
    """The names of the scope's labels, the standard ones first, each with how many values it has."""
    c = label_counts.c
    query = select(c.name, func.count(c.value.distinct())).select_from(_COUNTED)
    found = dict(db.execute(query.where(c.name != EVERY_TURN[0], *scope.conditions()).group_by(c.name)).all())
    return {name: found[name] for name in (*_STANDARD_LABELS, *sorted(found)) if name in found}


def stored_label(db: Connection, scope: Scope, typed: str) -> str:
    """The label that a user means. Raises UsageError if none of the scope's turns has it."""
    known = label_sizes(db, scope)
    name = typed.strip()
    name = name if name in known else next((k for k in known if name.lower() in (k.lower(), f"{k}s")), name)
    if name in known or (name in _STANDARD_LABELS and not known):
        return name
    nearest = get_close_matches(name, known, n=1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Its labels: {', '.join(known) or 'none'}."
    setting = f" To count turns by an attribute, add it to {PREFIX}LABEL_ATTRIBUTES."
    raise UsageError(
        f"No stored turn has the label {name[:80]!r}. {advice}{'' if name in _STANDARD_LABELS else setting}"
    )

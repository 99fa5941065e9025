"""An agent's turns by the values of a label, with what is known of all of them without a judge."""

import math
import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, Double, Subquery, case, cast, func, select, union_all

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.ledger.tables import label_counts, selections
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.model.labels import ENVIRONMENT, EVERY_TURN, MODEL, TOOL, VERSION, Figures
from otel_eval_forwarder.results.estimate import Observed, difference, standard_errors
from otel_eval_forwarder.results.scope import Scope, keys_called, stored_agents
from otel_eval_forwarder.settings import PREFIX

_STANDARD_LABELS = (VERSION, MODEL, ENVIRONMENT, TOOL)
_COUNTED = selections.join(label_counts, label_counts.c.selection_id == selections.c.id)
# For each of `TurnFigures`, the fields of `Figures` that hold its sum and its number of turns.
_SHARES = {
    "unanswered_share": ("unanswered", "turns"),
    "tool_error_share": ("tool_errors", "with_figures"),
    "cut_off_share": ("cut_off", "with_figures"),
    "thumbs_down_share": ("thumbs_down", "turns"),
}
_MEANS = {"mean_seconds": ("seconds", "with_figures"), "mean_tokens": ("tokens", "with_tokens")}
_CHANGE_RISK = 0.002
# These figures come in bursts and are counted by the thousand, so a smaller change is noise.
_LEAST_POINTS, _LEAST_RATIO = 0.01, 0.1
_FEWEST_FOR_A_MEAN = 30


class TurnFigures(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of all of some turns, and not only of the judged ones. What is unknown is None."""

    turns: int
    stands_for: int | None
    """How many turns there were before the application sampled its traces. None if it did not."""
    valid: int
    refused: int
    refused_share: float | None
    unanswered_share: float | None
    tool_error_share: float | None
    cut_off_share: float | None
    mean_seconds: float | None
    mean_tokens: float | None
    rated: int
    thumbs_down: int
    thumbs_down_share: float | None
    """The share of all turns, since many applications record only a thumbs-down."""


class Change(msgspec.Struct, frozen=True, kw_only=True):
    """How a figure differs between two slices. Its interval holds however often it is looked at."""

    figure: str
    """`pass_rate`, or a field of `TurnFigures`."""
    evaluator: str | None
    old: float
    new: float
    old_n: int
    new_n: int
    difference: float
    low: float
    high: float
    clear: bool
    """Whether it is beyond doubt, and large enough to matter."""
    level: Level = Level.TURN

    @classmethod
    def of(
        cls,
        figure: str,
        old: float,
        new: float,
        sizes: tuple[int, int],
        limits: tuple[float, float],
        clear: bool,
        evaluator: str | None = None,
        level: Level = Level.TURN,
    ) -> "Change":
        (old_n, new_n), (low, high) = sizes, limits
        ends = {"old": old, "new": new, "difference": new - old, "low": low, "high": high}
        return cls(
            figure=figure, evaluator=evaluator, old_n=old_n, new_n=new_n, clear=clear, level=level, **ends
        )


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
    def efficiency(self) -> float:
        """The effective sample size of one turn. Unequal scales bring it below 1."""
        return self.scaled.turns**2 / self.squares / self.counted.turns if self.squares else 1

    @property
    def figures(self) -> TurnFigures:
        sums = self.scaled
        return TurnFigures(
            turns=self.counted.turns,
            stands_for=round(self.counted.weight) if self.counted.weight > self.counted.turns + 0.5 else None,
            valid=self.counted.valid,
            refused=self.refused,
            refused_share=self.refused_share,
            unanswered_share=ratio(sums.unanswered, sums.turns),
            tool_error_share=ratio(sums.tool_errors, sums.with_figures),
            cut_off_share=ratio(sums.cut_off, sums.with_figures),
            mean_seconds=ratio(sums.seconds, sums.with_figures),
            mean_tokens=ratio(sums.tokens, sums.with_tokens),
            rated=self.counted.rated,
            thumbs_down=self.counted.thumbs_down,
            thumbs_down_share=ratio(sums.thumbs_down, sums.turns) if sums.rated else None,
        )


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def changes(old: Slice, new: Slice) -> list[Change]:
    """How each figure that both slices have differs between them."""
    found = []
    for figure, (total, turns) in (_SHARES | _MEANS).items():
        counts = getattr(old.counted, turns), getattr(new.counted, turns)
        if min(counts) < (_FEWEST_FOR_A_MEAN if figure in _MEANS else 1):
            continue
        before, after = (
            Observed(getattr(one.scaled, total) / getattr(one.scaled, turns), count * one.efficiency)
            for one, count in zip((old, new), counts, strict=True)
        )
        if figure in _MEANS:
            variance = sum(
                max(0, getattr(one.scaled, f"{total}_squared") / getattr(one.scaled, turns) - mean.rate**2)
                / mean.size
                for one, mean in ((old, before), (new, after))
            )
            reach = standard_errors(before.size, after.size, _CHANGE_RISK) * math.sqrt(variance)
            low, high = after.rate - before.rate - reach, after.rate - before.rate + reach
        else:
            low, high = difference(before, after, _CHANGE_RISK)
        least = _LEAST_RATIO * before.rate if figure in _MEANS else _LEAST_POINTS
        found.append(Change.of(figure, before.rate, after.rate, counts, (low, high), max(low, -high) > least))
    return found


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


def named_version(db: Connection, name: str) -> tuple[str, str | None]:
    """Split `support:2` where the version is only a label. A name that agent keys have stays whole."""
    name, keys = name.strip(), stored_agents(db)
    agent, _, version = name.rpartition(":")
    if not keys_called(name, keys) and (own := keys_called(agent, keys)):
        versions = by_value(db, Scope(agents=tuple(own)), VERSION)
        if version and version in versions:
            return agent, version
    return name, None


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

"""Counts by label in place of counts by version, hints as codes, and a level for each selection."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations

from otel_eval_forwarder.intake.migrations import coded_hint, figures_by_label, version_of
from otel_eval_forwarder.model.labels import EVERY_TURN, Figures

_COUNTS = (
    *("turns", "valid", "unanswered", "with_figures", "tool_errors", "cut_off", "with_tokens"),
    *("rated", "thumbs_down", "unread"),
)
_SUMS = ("weight", "valid_weight", "seconds", "seconds_squared", "tokens", "tokens_squared")


def upgrade(op: Operations) -> None:
    op.add_column("selections", sa.Column("level", sa.Text, nullable=False, server_default="turn"))
    op.add_column("picks", sa.Column("weight", sa.Double, nullable=False, server_default="1"))
    _count_by_label(op)
    _label_picks(op)
    _code_hints(op)


def _keys(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text, primary_key=True) for name in names]


def _count_by_label(op: Operations) -> None:
    """Format 2 did not count a version's valid turns, so its answered turns share the selection's."""
    label_counts = op.create_table(
        "label_counts",
        *_keys("selection_id", "name", "value"),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in _COUNTS),
        *(sa.Column(name, sa.Double, nullable=False) for name in _SUMS),
    )
    db, rows = op.get_bind(), []
    refused, versions = defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)
    for id_, outcome, hint, turns in db.execute(
        sa.text("SELECT selection_id, outcome, hint, traces FROM refusals")
    ):
        refused[id_].append((outcome, hint, "", turns))
    for id_, *row in db.execute(sa.text("SELECT selection_id, version, turns, unanswered FROM versions")):
        versions[id_].append(row)
    for id_, agent, valid in db.execute(sa.text("SELECT id, agent, valid FROM selections")).all():
        figures = figures_by_label(agent, [("eligible", "", "", valid), *refused[id_]])
        total = figures[EVERY_TURN]
        answered = max(1, total.turns - total.unanswered, sum(n - lost for _, n, lost in versions[id_]))
        for version, turns, lost in () if version_of(agent, "") else versions[id_]:
            share = round(valid * (turns - lost) / answered)
            figures["version", version] = Figures(turns, share, lost, weight=turns, valid_weight=share)
        rows += [
            {"selection_id": id_, "name": name, "value": value}
            | {c: getattr(one, c) for c in _COUNTS + _SUMS}
            for (name, value), one in figures.items()
            if one.turns > 0 or one.unread
        ]
    op.bulk_insert(label_counts, rows)
    op.drop_table("versions")


def _label_picks(op: Operations) -> None:
    pick_labels = op.create_table("pick_labels", *_keys("turn_id", "name", "value"))
    picks = op.get_bind().execute(sa.text("SELECT turn_id, agent, version FROM picks")).all()
    versions = {turn_id: version_of(agent, version) for turn_id, agent, version in picks}
    op.bulk_insert(
        pick_labels, [{"turn_id": t, "name": "version", "value": v} for t, v in versions.items() if v]
    )
    op.drop_column("picks", "version")


def _code_hints(op: Operations) -> None:
    old = op.get_bind().execute(sa.text("SELECT selection_id, outcome, hint, traces, example FROM refusals"))
    rows = [
        {"selection_id": id_, "outcome": outcome, "traces": turns, "example": example}
        | dict(zip(("hint_code", "hint_detail"), coded_hint(hint), strict=True))
        for id_, outcome, hint, turns, example in old
    ]
    op.drop_table("refusals")
    refusals = op.create_table(
        "refusals",
        *_keys("selection_id", "outcome", "hint_code", "hint_detail"),
        sa.Column("traces", sa.BigInteger, nullable=False),
        sa.Column("example", sa.Text, nullable=False),
    )
    op.bulk_insert(refusals, rows)

"""Turns, three judges, money and findings.

A trace of format 1 is one turn, whose ID is the trace's. The renames also fence off replicas of format 1
that are still running: they can publish, but every statement by which they would choose or send fails.
"""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations

from otel_eval_forwarder.ledger.migrations import format_2_tables
from otel_eval_forwarder.records.v1.sampling_pb2 import Decision

_RENAMED = {
    ("trace_id", "turn_id"): ("picks", "contents", "decisions", "scores", "evaluated"),
    ("round_id", "selection_id"): ("picks", "decisions", "batches"),
}
_INDEXES = {
    "ix_rounds_window_start": ("ix_selections_window_start", "selections", ["window_start"]),
    "ix_rounds_window_end": ("ix_selections_window_end", "selections", ["window_end"]),
    "ix_rounds_chosen_at": ("ix_selections_chosen_at", "selections", ["chosen_at"]),
    "rounds_by_agent": ("selections_by_agent", "selections", ["agent", "window_start"]),
    "rounds_by_agent_and_end": ("selections_by_agent_and_end", "selections", ["agent", "window_end"]),
    "ix_picks_round_id": ("ix_picks_selection_id", "picks", ["selection_id"]),
    "ix_batches_round_id": ("ix_batches_selection_id", "batches", ["selection_id"]),
}
# Each new column's type, and what the rows of format 1 get.
_TEXT, _COUNT, _FLAG = (sa.Text, ""), (sa.BigInteger, "0"), (sa.Boolean, sa.false())
_ADDED: dict[str, dict[str, tuple[Any, Any]]] = {
    "offers": {"user_id": _TEXT, "offered_at": (sa.Double, "0")},
    "selections": {"dry_run": _FLAG},
    "picks": {
        "trace_id": _TEXT,
        "many_turns": _FLAG,
        "skipped_delivery": _FLAG,
        "reason": _TEXT,
        "version": _TEXT,
        "user_id": _TEXT,
    },
    "spending": {"manual": _COUNT, "output_tokens": _COUNT},
    "batches": {
        "judge": (sa.Text, "traces"),
        "model": _TEXT,
        "evaluators": (sa.JSON, "{}"),
        "refused": (sa.JSON, "{}"),
        "input_tokens": _COUNT,
        "output_tokens": _COUNT,
    },
    "scores": {
        "judge": (sa.Text, "traces"),
        "model": _TEXT,
        "rubric_version": _TEXT,
        "input_tokens": (sa.BigInteger, None),
        "output_tokens": (sa.BigInteger, None),
    },
}


def upgrade(op: Operations) -> None:
    op.rename_table("rounds", "selections")
    for (old, new), tables in _RENAMED.items():
        for table in tables:
            op.alter_column(table, old, new_column_name=new)
    for old, index in _INDEXES.items():
        op.drop_index(old)
        op.create_index(*index)
    for table, columns in _ADDED.items():
        for name, (kind, default) in columns.items():
            op.add_column(table, sa.Column(name, kind, nullable=default is None, server_default=default))
    op.execute(
        "UPDATE selections SET dry_run = true "
        "WHERE id IN (SELECT selection_id FROM batches WHERE state = 'dry_run')"
    )
    _fill_picks(op)
    format_2_tables.metadata.create_all(op.get_bind())
    _key_refusals_by_hint(op)


def _fill_picks(op: Operations) -> None:
    op.execute("UPDATE picks SET trace_id = turn_id")
    op.create_index("ix_picks_trace_id", "picks", ["trace_id"])
    db = op.get_bind()
    rows = db.execute(sa.text("SELECT turn_id, decision FROM picks"))
    if reasons := [{"id": id_, "reason": Decision.FromString(bytes(record)).reason} for id_, record in rows]:
        db.execute(sa.text("UPDATE picks SET reason = :reason WHERE turn_id = :id"), reasons)


def _key_refusals_by_hint(op: Operations) -> None:
    op.rename_table("refusals", "old_refusals")
    op.create_table(
        "refusals",
        sa.Column("selection_id", sa.Text, primary_key=True),
        sa.Column("outcome", sa.Text, primary_key=True),
        sa.Column("traces", sa.BigInteger, nullable=False),
        sa.Column("example", sa.Text, nullable=False),
        sa.Column("hint", sa.Text, primary_key=True),
    )
    op.execute("INSERT INTO refusals SELECT round_id, outcome, traces, example, hint FROM old_refusals")
    op.drop_table("old_refusals")

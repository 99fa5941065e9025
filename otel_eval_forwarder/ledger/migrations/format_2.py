"""Format 2: turns, three judges, money and findings. The new tables are defined here as they were then.

A trace of format 1 is one turn, whose ID is the trace's.
"""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

from otel_eval_forwarder.records.v1.sampling_pb2 import Decision

metadata = MetaData()

Table(
    "alerts",
    metadata,
    Column("key", Text, primary_key=True),
    Column("title", Text, nullable=False),
    Column("text", Text, nullable=False),
    Column("page", Text, nullable=False),
    Column("finding_id", Text),
    Column("raised_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("due_at", Double),
)

Table(
    "assessments",
    metadata,
    Column("agent", Text, primary_key=True),
    Column("basis", Text, nullable=False),
    Column("worse_version", Text),
    Column("at", Double, nullable=False),
)

Table(
    "calls",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("evaluator", Text, primary_key=True),
    Column("batch_key", Text, nullable=False, index=True),
    Column("replica", Text, nullable=False),
    Column("process", Text, nullable=False),
    Column("lost_at", Double, nullable=False),
    Column("judgement", JSON),
    Column("reason", Text, nullable=False),
)

Table(
    "erasure_reports",
    metadata,
    Column("erasure_id", Text, primary_key=True),
    Column("replica", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("found", JSON, nullable=False),
)

Table(
    "erasures",
    metadata,
    Column("id", Text, primary_key=True),
    Column("at", Double, nullable=False, index=True),
    Column("kind", Text, nullable=False),
    Column("salt", Text, nullable=False),
    Column("digest", Text, nullable=False),
    Column("masked", JSON, nullable=False),
    Column("short_hash", BigInteger, nullable=False),
)

Table(
    "examples",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("agent", Text, nullable=False),
    Column("family", Text, nullable=False),
    Column("chosen_at", Double, nullable=False, index=True),
    Column("record", LargeBinary, nullable=False),
    Index("examples_by_family", "family", "chosen_at"),
)

Table(
    "finding_turns",
    metadata,
    Column("finding_id", Text, primary_key=True),
    Column("turn_id", Text, primary_key=True, index=True),
    Column("trace_id", Text, nullable=False),
    Column("version", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("failed", Boolean, nullable=False),
    Column("counted", Boolean, nullable=False),
    Column("quoted", Integer),
)

Table(
    "findings",
    metadata,
    Column("id", Text, primary_key=True),
    Column("agent", Text, nullable=False, index=True),
    Column("evaluator", Text),
    Column("label", Text, nullable=False),
    Column("tools", JSON, nullable=False),
    Column("version", Text, nullable=False),
    Column("first_seen", Double, nullable=False),
    Column("last_seen", Double, nullable=False),
    Column("failed", BigInteger, nullable=False),
    Column("judged", Integer, nullable=False),
    Column("others_failure_rate", Double),
    Column("traffic_share", Double, nullable=False),
    Column("hurt_per_day", Double, nullable=False),
    Column("opened_at", Double, nullable=False),
    Column("closed_at", Double),
    Column("dismissed_at", Double),
)

Table(
    "lineage",
    metadata,
    Column("id", Text, primary_key=True),
)

Table(
    "new_replicas",
    metadata,
    Column("replica", Text, primary_key=True),
    Column("started_at", Double, nullable=False),
)

Table(
    "pauses",
    metadata,
    Column("at", Double, primary_key=True),
    Column("reason", Text, nullable=False),
)

Table(
    "redaction_keys",
    metadata,
    Column("key", Text, primary_key=True),
    Column("place", Integer, nullable=False),
)

Table(
    "reference_samples",
    metadata,
    Column("selection_id", Text, primary_key=True),
    Column("agent", Text, nullable=False, index=True),
    Column("chosen_at", Double, nullable=False, index=True),
    Column("turns", Integer, nullable=False),
    Column("record", LargeBinary, nullable=False),
)

Table(
    "reviews",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("evaluator", Text, primary_key=True),
    Column("verdict", Text, nullable=False),
    Column("note", Text, nullable=False),
    Column("answer", Text, nullable=False),
    Column("reviewed_at", Double, nullable=False),
)

Table(
    "versions",
    metadata,
    Column("selection_id", Text, primary_key=True),
    Column("version", Text, primary_key=True),
    Column("turns", BigInteger, nullable=False),
    Column("unanswered", BigInteger, nullable=False),
)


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
    metadata.create_all(op.get_bind())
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

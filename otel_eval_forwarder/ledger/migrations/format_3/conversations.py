"""Whole conversations."""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.types import TypeEngine


def _columns(kind: type[TypeEngine[Any]], *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def upgrade(op: Operations) -> None:
    op.create_table(
        "conversations",
        sa.Column("id", sa.Text, primary_key=True),
        *_columns(sa.Text, "state", "agent", "family", "labels"),
        *_columns(sa.Integer, "depth", "halvings"),
        *_columns(sa.Double, "first_at", "last_at"),
        *_columns(sa.Integer, "turns"),
        *_columns(sa.BigInteger, "size"),
        *_columns(sa.Text, "obstacle"),
    )
    op.create_index("conversations_by_state", "conversations", ["state", "last_at"])
    op.create_table(
        "conversation_turns",
        sa.Column("turn_id", sa.Text, primary_key=True),
        sa.Column("subject_id", sa.Text, nullable=False, index=True),
        *_columns(sa.Text, "trace_id", "agent", "conversation_id", "user_id"),
        *_columns(sa.Double, "started_at", "settled_at"),
        *_columns(sa.Integer, "gap"),
        *_columns(sa.Text, "obstacle"),
        *_columns(sa.Integer, "size"),
        sa.Column("content", sa.LargeBinary),
    )
    op.create_table(
        "conversation_draws",
        sa.Column("family", sa.Text, primary_key=True),
        *_columns(sa.Integer, "halvings", "earlier"),
        *_columns(sa.Double, "earlier_until"),
    )
    op.create_table(
        "conversation_feeds",
        sa.Column("replica", sa.Text, primary_key=True),
        *_columns(sa.Double, "at", "complete_to"),
        *_columns(sa.Boolean, "busy"),
    )

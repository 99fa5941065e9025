"""Format 3 stores what defines a finding, what explains it, and why it closed.

A finding of format 2 has no definition yet. The next assessment makes one from its failing turns.
"""

from typing import Any

from alembic.operations import Operations
from sqlalchemy import JSON, Boolean, Column, Double, LargeBinary, Text, false


def upgrade(op: Operations) -> None:
    columns: list[Column[Any]] = [
        Column("also_fails", JSON, nullable=False, server_default="[]"),
        Column("level", Text, nullable=False, server_default="turn"),
        Column("cause", JSON),
        Column("record", LargeBinary, nullable=False, server_default=""),
        Column("causes", JSON, nullable=False, server_default="[]"),
        Column("reason", Text, nullable=False, server_default=""),
        Column("reason_turn_id", Text, nullable=False, server_default=""),
        Column("reason_share", Double, nullable=False, server_default="0"),
        Column("closing", Text),
    ]
    for column in columns:
        op.add_column("findings", column)
    op.add_column("finding_turns", Column("typicality", Double, nullable=False, server_default="0"))
    op.add_column("assessments", Column("undecided", Boolean, nullable=False, server_default=false()))
    op.execute("UPDATE findings SET closing = 'fixed' WHERE closed_at IS NOT NULL AND evaluator IS NOT NULL")
    op.execute("UPDATE findings SET closing = 'gone' WHERE closed_at IS NOT NULL AND evaluator IS NULL")
    op.execute("UPDATE assessments SET basis = ''")

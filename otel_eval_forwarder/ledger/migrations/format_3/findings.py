"""The findings of format 3."""

from alembic.operations import Operations
from sqlalchemy import Boolean, Column, false


def upgrade(op: Operations) -> None:
    op.add_column("assessments", Column("undecided", Boolean, nullable=False, server_default=false()))

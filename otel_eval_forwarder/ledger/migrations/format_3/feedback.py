"""Users' feedback, and unmet requests."""

import sqlalchemy as sa
from alembic.operations import Operations


def upgrade(op: Operations) -> None:
    op.create_table(
        "feedback",
        sa.Column("turn_id", sa.Text, primary_key=True),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("at", sa.BigInteger, nullable=False, index=True),
        sa.Column("labels", sa.Text, nullable=False),
        sa.Column("thumbs_down", sa.Boolean, nullable=False),
        sa.Column("counted_down", sa.Boolean),
        sa.Column("pending", sa.Boolean, nullable=False),
    )
    op.create_index("feedback_by_agent", "feedback", ["agent", "pending"])
    op.create_table(
        "unmet_requests",
        sa.Column("turn_id", sa.Text, primary_key=True),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("cause", sa.Text, nullable=False),
        sa.Column("at", sa.Double, nullable=False, index=True),
    )

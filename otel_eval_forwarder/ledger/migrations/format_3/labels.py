"""The labels of format 3."""

from alembic.operations import Operations


def upgrade(op: Operations) -> None:
    pass

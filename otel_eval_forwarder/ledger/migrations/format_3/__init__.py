"""Labels, criteria and jobs."""

from alembic.operations import Operations

from otel_eval_forwarder.ledger.migrations.format_3 import (
    conversations,
    criteria,
    feedback,
    findings,
    jobs,
    labels,
)


def upgrade(op: Operations) -> None:
    for part in (labels, criteria, jobs, findings, feedback, conversations):
        part.upgrade(op)

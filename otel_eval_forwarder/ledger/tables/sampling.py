"""What the sampler remembers of each agent."""

from sqlalchemy import Column, Double, LargeBinary, Table, Text

from otel_eval_forwarder.ledger.tables.base import metadata

# The sampler's fading memory of each agent's picks.
memories = Table(
    "memories",
    metadata,
    Column("agent", Text, primary_key=True),
    Column("updated_at", Double, nullable=False),
    Column("record", LargeBinary, nullable=False),
)

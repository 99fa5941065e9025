"""What the sampler remembers of each agent."""

from sqlalchemy import Column, Double, Index, Integer, LargeBinary, Table, Text

from otel_eval_forwarder.ledger.tables.base import metadata

# The sampler's fading memory of each agent's picks.
memories = Table(
    "memories",
    metadata,
    Column("agent", Text, primary_key=True),
    Column("updated_at", Double, nullable=False),
    Column("record", LargeBinary, nullable=False),
)

# Each recent pick as the learner reads it: hashes and numbers, and no text.
examples = Table(
    "examples",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("agent", Text, nullable=False),
    Column("family", Text, nullable=False),  # The agent's key without its version.
    Column("chosen_at", Double, nullable=False, index=True),
    Column("record", LargeBinary, nullable=False),  # A Candidate.
    Index("examples_by_family", "family", "chosen_at"),
)

# A uniform sample of the traffic of each recent selection.
reference_samples = Table(
    "reference_samples",
    metadata,
    Column("selection_id", Text, primary_key=True),
    Column("agent", Text, nullable=False, index=True),
    Column("chosen_at", Double, nullable=False, index=True),
    Column("turns", Integer, nullable=False),
    Column("record", LargeBinary, nullable=False),  # A ReferenceSample.
)

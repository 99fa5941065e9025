"""Runs and their scores."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, Table, Text

from otel_eval_forwarder.ledger.tables.base import metadata

# One attempt to have some picks judged. The key goes into the run's metadata.
batches = Table(
    "batches",
    metadata,
    Column("key", Text, primary_key=True),
    Column("selection_id", Text, nullable=False, index=True),
    Column("agent", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("note", Text, nullable=False, default=""),
    Column("replica", Text, nullable=False),
    Column("size", Integer, nullable=False),
    Column("created_at", Double, nullable=False, index=True),
    Column("due_at", Double, nullable=False),
    Column("unclear_until", Double, nullable=False, default=0),  # Until then, a run may yet be listed.
    Column("eval_id", Text),
    Column("run_id", Text),
    Column("report_url", Text),
    Column("tokens", BigInteger, nullable=False, default=0),
    Index("batches_by_state", "state", "due_at"),
)

scores = Table(
    "scores",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("evaluator", Text, primary_key=True),
    Column("verdict", Text, nullable=False),
    Column("score", Double),
    Column("reason", Text, nullable=False),  # The judge's words, which may quote the conversation.
    Column("scored_at", Double, nullable=False),
    Column("announced", Boolean, nullable=False, default=False, index=True),  # Sent as an OTLP event.
)

# Traces that a user's own `evaluate` had judged, which are then never picked.
evaluated = Table(
    "evaluated",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("at", Double, nullable=False),
)

evals = Table(
    "evals",
    metadata,
    Column("fingerprint", Text, primary_key=True),
    Column("eval_id", Text, nullable=False),
)

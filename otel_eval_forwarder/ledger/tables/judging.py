"""Runs, and the calls and evals behind them."""

from sqlalchemy import JSON, BigInteger, Column, Double, Index, Integer, Table, Text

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
    Column("judge", Text, nullable=False, default="traces"),
    Column("model", Text, nullable=False, default=""),
    Column("evaluators", JSON, nullable=False, default={}),  # Each one's rubric version.
    Column("refused", JSON, nullable=False, default={}),  # Why the judge would not take some of them.
    Column("tokens", BigInteger, nullable=False, default=0),  # All, which can be more than the next two.
    Column("input_tokens", BigInteger, nullable=False, default=0),
    Column("output_tokens", BigInteger, nullable=False, default=0),
    Index("batches_by_state", "state", "due_at"),
)

# The model calls of an open batch, each stored before it is made. They go when the batch ends.
calls = Table(
    "calls",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("evaluator", Text, primary_key=True),
    Column("batch_key", Text, nullable=False, index=True),
    Column("replica", Text, nullable=False),
    Column("process", Text, nullable=False),
    Column("lost_at", Double, nullable=False),  # When a call with no answer is given up.
    Column("judgement", JSON(none_as_null=True)),  # Without its reason. Null while it is on its way.
    Column("reason", Text, nullable=False, default=""),
)

# Turns that a user's own `evaluate` had judged, which are then never picked.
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

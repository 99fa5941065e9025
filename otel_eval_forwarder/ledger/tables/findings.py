"""Findings and alerts."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, Table, Text

from otel_eval_forwarder.ledger.tables.base import metadata

# A kind of request that fails, or an error that leaves turns unanswered.
findings = Table(
    "findings",
    metadata,
    Column("id", Text, primary_key=True),
    Column("agent", Text, nullable=False, index=True),  # Its key without the version.
    Column("evaluator", Text),  # Null for unanswered turns.
    Column("label", Text, nullable=False),  # Users' words, or the error's type. Empty once erased.
    Column("tools", JSON, nullable=False),
    Column("version", Text, nullable=False),
    Column("first_seen", Double, nullable=False),
    Column("last_seen", Double, nullable=False),
    Column("failed", BigInteger, nullable=False),
    Column("judged", Integer, nullable=False),
    Column("others_failure_rate", Double),
    Column("traffic_share", Double, nullable=False),
    Column("hurt_per_day", Double, nullable=False),
    Column("opened_at", Double, nullable=False),
    Column("closed_at", Double),
    Column("dismissed_at", Double),
)

# A finding's turns: the judged ones of its kind, or examples of the unanswered ones.
finding_turns = Table(
    "finding_turns",
    metadata,
    Column("finding_id", Text, primary_key=True),
    Column("turn_id", Text, primary_key=True, index=True),
    Column("trace_id", Text, nullable=False),
    Column("version", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("failed", Boolean, nullable=False),
    Column("counted", Boolean, nullable=False),  # False for those from before it began.
    Column("quoted", Integer),  # Its place among the examples that the label was made from.
)

# When each agent's findings were last made, and from what.
assessments = Table(
    "assessments",
    metadata,
    Column("agent", Text, primary_key=True),
    Column("basis", Text, nullable=False),  # Empty if they must be made again.
    Column("worse_version", Text),  # Its newest, if that is worse than the one before.
    Column("at", Double, nullable=False),
)

# Conditions that have been reported, or are yet to be. None holds a user's text.
alerts = Table(
    "alerts",
    metadata,
    Column("key", Text, primary_key=True),
    Column("title", Text, nullable=False),
    Column("text", Text, nullable=False),
    Column("page", Text, nullable=False),  # Relative to the dashboard.
    Column("finding_id", Text),
    Column("raised_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),  # After this, the same condition is news again.
    Column("due_at", Double),  # When it may next be sent. Null once it has been.
)

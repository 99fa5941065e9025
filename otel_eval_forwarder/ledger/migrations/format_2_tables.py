"""The tables that format 2 added, as they were then."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

metadata = MetaData()

Table(
    "alerts",
    metadata,
    Column("key", Text, primary_key=True),
    Column("title", Text, nullable=False),
    Column("text", Text, nullable=False),
    Column("page", Text, nullable=False),
    Column("finding_id", Text),
    Column("raised_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("due_at", Double),
)

Table(
    "assessments",
    metadata,
    Column("agent", Text, primary_key=True),
    Column("basis", Text, nullable=False),
    Column("worse_version", Text),
    Column("at", Double, nullable=False),
)

Table(
    "calls",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("evaluator", Text, primary_key=True),
    Column("batch_key", Text, nullable=False, index=True),
    Column("replica", Text, nullable=False),
    Column("process", Text, nullable=False),
    Column("lost_at", Double, nullable=False),
    Column("judgement", JSON),
    Column("reason", Text, nullable=False),
)

Table(
    "erasure_reports",
    metadata,
    Column("erasure_id", Text, primary_key=True),
    Column("replica", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("found", JSON, nullable=False),
)

Table(
    "erasures",
    metadata,
    Column("id", Text, primary_key=True),
    Column("at", Double, nullable=False, index=True),
    Column("kind", Text, nullable=False),
    Column("salt", Text, nullable=False),
    Column("digest", Text, nullable=False),
    Column("masked", JSON, nullable=False),
    Column("short_hash", BigInteger, nullable=False),
)

Table(
    "examples",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("agent", Text, nullable=False),
    Column("family", Text, nullable=False),
    Column("chosen_at", Double, nullable=False, index=True),
    Column("record", LargeBinary, nullable=False),
    Index("examples_by_family", "family", "chosen_at"),
)

Table(
    "finding_turns",
    metadata,
    Column("finding_id", Text, primary_key=True),
    Column("turn_id", Text, primary_key=True, index=True),
    Column("trace_id", Text, nullable=False),
    Column("version", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("failed", Boolean, nullable=False),
    Column("counted", Boolean, nullable=False),
    Column("quoted", Integer),
)

Table(
    "findings",
    metadata,
    Column("id", Text, primary_key=True),
    Column("agent", Text, nullable=False, index=True),
    Column("evaluator", Text),
    Column("label", Text, nullable=False),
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

Table(
    "lineage",
    metadata,
    Column("id", Text, primary_key=True),
)

Table(
    "new_replicas",
    metadata,
    Column("replica", Text, primary_key=True),
    Column("started_at", Double, nullable=False),
)

Table(
    "pauses",
    metadata,
    Column("at", Double, primary_key=True),
    Column("reason", Text, nullable=False),
)

Table(
    "redaction_keys",
    metadata,
    Column("key", Text, primary_key=True),
    Column("place", Integer, nullable=False),
)

Table(
    "reference_samples",
    metadata,
    Column("selection_id", Text, primary_key=True),
    Column("agent", Text, nullable=False, index=True),
    Column("chosen_at", Double, nullable=False, index=True),
    Column("turns", Integer, nullable=False),
    Column("record", LargeBinary, nullable=False),
)

Table(
    "reviews",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("evaluator", Text, primary_key=True),
    Column("verdict", Text, nullable=False),
    Column("note", Text, nullable=False),
    Column("answer", Text, nullable=False),
    Column("reviewed_at", Double, nullable=False),
)

Table(
    "versions",
    metadata,
    Column("selection_id", Text, primary_key=True),
    Column("version", Text, primary_key=True),
    Column("turns", BigInteger, nullable=False),
    Column("unanswered", BigInteger, nullable=False),
)

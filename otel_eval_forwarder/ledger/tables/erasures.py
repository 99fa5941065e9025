"""Erasures, which every replica must carry out, and the keys by which they find what is masked."""

from sqlalchemy import JSON, BigInteger, Column, Double, Integer, Table, Text

from otel_eval_forwarder.ledger.tables.base import metadata

# One purge. Its subject is stored in no readable form.
erasures = Table(
    "erasures",
    metadata,
    Column("id", Text, primary_key=True),
    Column("at", Double, nullable=False, index=True),
    Column("kind", Text, nullable=False),
    Column("salt", Text, nullable=False),
    Column("digest", Text, nullable=False),
    Column("masked", JSON, nullable=False),  # As redaction would store it, if that differs.
    Column("short_hash", BigInteger, nullable=False),  # As the sampler knows it.
)

# What an erasure found in one replica's files, or in the ledger.
erasure_reports = Table(
    "erasure_reports",
    metadata,
    Column("erasure_id", Text, primary_key=True),
    Column("replica", Text, primary_key=True),  # Empty for the ledger.
    Column("at", Double, nullable=False),
    Column("found", JSON, nullable=False),  # Only IDs.
)

# Replicas that began with an empty disk, and so have nothing for earlier erasures.
new_replicas = Table(
    "new_replicas",
    metadata,
    Column("replica", Text, primary_key=True),
    Column("started_at", Double, nullable=False),
)

# The first is in use. Any other is from a replica that first started while the ledger was away.
redaction_keys = Table(
    "redaction_keys",
    metadata,
    Column("key", Text, primary_key=True),
    Column("place", Integer, nullable=False),
)

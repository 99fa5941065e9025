"""The ledger's schema, the same in SQLite and PostgreSQL. Times are Unix seconds; trace IDs are hex."""

from enum import StrEnum

from sqlalchemy import (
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

VERSION = 1


class Kind(StrEnum):
    BASELINE = "baseline"
    DIVERSE = "diverse"


class PickState(StrEnum):
    CHOSEN = "chosen"
    DELIVERED = "delivered"
    WAITING = "waiting"
    SUBMITTING = "submitting"
    SUBMITTED = "submitted"
    SCORED = "scored"
    MISSING = "missing"
    FAILED = "failed"
    EXPIRED = "expired"
    DRY_RUN = "dry_run"


UNSENT = (PickState.CHOSEN, PickState.DELIVERED, PickState.WAITING)
UNFINISHED = (*UNSENT, PickState.SUBMITTING, PickState.SUBMITTED)


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    SKIPPED = "skipped"
    ERRORED = "errored"


metadata = MetaData()

schema_version = Table("schema_version", metadata, Column("version", Integer, nullable=False))

# Notes between replicas: who forwards until when, and when a flush was last asked for.
signals = Table(
    "signals",
    metadata,
    Column("name", Text, primary_key=True),
    Column("replica", Text, nullable=False),
    Column("at", Double, nullable=False),
)

# One replica's account of one agent and window. Once merged, the row stays without its record, so
# that publishing it again changes nothing.
publications = Table(
    "publications",
    metadata,
    Column("id", Text, primary_key=True),
    Column("agent", Text, nullable=False),
    Column("window_start", BigInteger, nullable=False),
    Column("window_end", BigInteger, nullable=False),
    Column("published_at", Double, nullable=False, index=True),
    Column("flushed", Boolean, nullable=False),
    Column("valid", BigInteger, nullable=False),
    Column("candidates", Integer, nullable=False),
    Column("merged", Boolean, nullable=False, default=False, index=True),
    Column("record", LargeBinary),
)

# The spans of each published candidate, until the merge.
offers = Table(
    "offers",
    metadata,
    Column("publication_id", Text, primary_key=True),
    Column("trace_id", Text, primary_key=True),
    Column("conversation_id", Text, nullable=False),
    Column("delivered", Boolean, nullable=False),
    Column("content", LargeBinary, nullable=False),
)

# One act of choosing for one agent. A window has one round, and one more for each flush. A round is
# the stratum of the pass rate: its baseline is a uniform draw from its `valid` traces.
rounds = Table(
    "rounds",
    metadata,
    Column("id", Text, primary_key=True),
    Column("agent", Text, nullable=False),
    Column("source", Text, nullable=False),  # "serve" or "backfill"
    Column("window_start", BigInteger, nullable=False, index=True),
    Column("window_end", BigInteger, nullable=False, index=True),
    Column("chosen_at", Double, nullable=False, index=True),
    Column("closes_window", Boolean, nullable=False),
    Column("received", BigInteger, nullable=False),
    Column("valid", BigInteger, nullable=False),
    Column("eligible", BigInteger, nullable=False),
    Column("unanswered", BigInteger, nullable=False),
    Column("chosen", Integer, nullable=False),
    Column("limited", Integer, nullable=False),  # Picks that the daily limit cut.
    Index("rounds_by_agent", "agent", "window_start"),
    Index("rounds_by_agent_and_end", "agent", "window_end"),
)

# A round's refused traces, by outcome.
refusals = Table(
    "refusals",
    metadata,
    Column("round_id", Text, primary_key=True),
    Column("outcome", Text, primary_key=True),
    Column("traces", BigInteger, nullable=False),
    Column("example", Text, nullable=False),  # A trace ID.
    Column("hint", Text, nullable=False),
)

# What became of each candidate that reached a merge, picks included.
decisions = Table(
    "decisions",
    metadata,
    Column("trace_id", Text, primary_key=True),
    Column("round_id", Text, nullable=False),
    Column("decided_at", Double, nullable=False, index=True),
    Column("record", LargeBinary, nullable=False),  # A Decision.
)

# The primary key is what keeps a trace from being chosen twice.
picks = Table(
    "picks",
    metadata,
    Column("trace_id", Text, primary_key=True),
    Column("round_id", Text, nullable=False, index=True),
    Column("agent", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("note", Text, nullable=False, default=""),  # Why it is in this state, and the fix.
    Column("changed_at", Double, nullable=False),  # When it entered this state.
    Column("due_at", Double, nullable=False),  # When the outbox next acts on it.
    Column("attempts", Integer, nullable=False, default=0),  # Runs that have named it.
    Column("batch_key", Text, index=True),
    Column("chosen_at", Double, nullable=False, index=True),
    Column("started_at", Double, nullable=False),
    Column("ended_at", Double, nullable=False),
    Column("conversation_id", Text, nullable=False),
    Column("agent_span_id", Text, nullable=False),
    Column("decision", LargeBinary, nullable=False),  # A Decision.
    Index("picks_by_state", "state", "due_at"),
    Index("picks_by_agent", "agent", "chosen_at"),
)

# All that the ledger holds of a pick's conversation. Purging or retention may remove it early.
contents = Table(
    "contents",
    metadata,
    Column("trace_id", Text, primary_key=True),
    Column("size", Integer, nullable=False),
    Column("user_text", Text, nullable=False),  # Its start, for lists.
    Column("content", LargeBinary, nullable=False),  # A packed Bundle.
)

# One attempt to have some picks judged. The key goes into the run's metadata.
batches = Table(
    "batches",
    metadata,
    Column("key", Text, primary_key=True),
    Column("round_id", Text, nullable=False, index=True),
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
    Column("trace_id", Text, primary_key=True),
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
    Column("trace_id", Text, primary_key=True),
    Column("at", Double, nullable=False),
)

evals = Table(
    "evals",
    metadata,
    Column("fingerprint", Text, primary_key=True),
    Column("eval_id", Text, nullable=False),
)

# What each UTC day has sent. A dry run keeps its own account, so it paces like a real one.
spending = Table(
    "spending",
    metadata,
    Column("day", Integer, primary_key=True),  # Days since 1970.
    Column("dry_run", Boolean, primary_key=True),
    Column("traces", BigInteger, nullable=False, default=0),
    Column("tokens", BigInteger, nullable=False, default=0),
)

# The sampler's fading memory of each agent's picks.
memories = Table(
    "memories",
    metadata,
    Column("agent", Text, primary_key=True),
    Column("updated_at", Double, nullable=False),
    Column("record", LargeBinary, nullable=False),
)

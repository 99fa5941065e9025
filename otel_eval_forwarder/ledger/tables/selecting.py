"""From shortlists to picks."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, Table, Text

from otel_eval_forwarder.ledger.tables.base import metadata
from otel_eval_forwarder.model.labels import Figures

# Notes between replicas: who forwards until when, and when a flush was last asked for.
signals = Table(
    "signals",
    metadata,
    Column("name", Text, primary_key=True),
    Column("replica", Text, nullable=False),
    Column("at", Double, nullable=False),
)

# This ledger's own ID, and those of the ledgers that were carried over into it.
lineage = Table("lineage", metadata, Column("id", Text, primary_key=True))

# At most one row. While it stands, nothing is sent to a judge.
pauses = Table(
    "pauses",
    metadata,
    Column("at", Double, primary_key=True),
    Column("reason", Text, nullable=False),
)

# One replica's account of one agent and window. Once merged, the row stays without its record, so
# that publishing it again changes nothing. This table and the next keep their SQL names, and
# gain only columns with defaults, so that a replica of the format before can still publish during an upgrade.
shortlists = Table(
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
    Column("publication_id", Text, primary_key=True, key="shortlist_id"),
    Column("trace_id", Text, primary_key=True, key="turn_id"),
    Column("conversation_id", Text, nullable=False),
    Column("user_id", Text, nullable=False, server_default=""),
    Column("offered_at", Double, nullable=False, server_default="0"),
    Column("delivered", Boolean, nullable=False, default=False),
    Column("content", LargeBinary, nullable=False),
)

# One act of choosing for one agent. A window has one, and one more for each flush and each request. It is
# the stratum of the pass rate: its baseline is a uniform draw from its `valid` turns.
selections = Table(
    "selections",
    metadata,
    Column("id", Text, primary_key=True),
    Column("agent", Text, nullable=False),
    Column("level", Text, nullable=False, default="turn"),  # Whether it chose turns or conversations.
    Column("source", Text, nullable=False),  # "serve", "request" or "backfill"
    Column("dry_run", Boolean, nullable=False, default=False),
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
    Index("selections_by_agent", "agent", "window_start"),
    Index("selections_by_agent_and_end", "agent", "window_end"),
)

# A selection's refused turns, by outcome and fix.
refusals = Table(
    "refusals",
    metadata,
    Column("selection_id", Text, primary_key=True),
    Column("outcome", Text, primary_key=True),
    Column("traces", BigInteger, nullable=False),
    Column("example", Text, nullable=False),  # A trace ID.
    Column("hint_code", Text, primary_key=True),
    Column("hint_detail", Text, primary_key=True),
)

# The `Figures` of a selection's turns under each label. The empty name and value stand for all of them.
label_counts = Table(
    "label_counts",
    metadata,
    Column("selection_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Text, primary_key=True),
    *(
        Column(name, BigInteger if kind is int else Double, nullable=False)
        for name, kind in Figures.__annotations__.items()
    ),
)

# The labels that each pick was counted under.
pick_labels = Table(
    "pick_labels",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Text, primary_key=True),
)

# What became of each candidate that reached a merge, picks included.
decisions = Table(
    "decisions",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("selection_id", Text, nullable=False),
    Column("decided_at", Double, nullable=False, index=True),
    Column("record", LargeBinary, nullable=False),  # A Decision.
)

# The primary key is what keeps a turn from being chosen twice.
picks = Table(
    "picks",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("trace_id", Text, nullable=False, index=True),
    Column("many_turns", Boolean, nullable=False, default=False),  # Whether its trace holds others.
    Column("skipped_delivery", Boolean, nullable=False, default=False),  # Its judge then needed none.
    Column("selection_id", Text, nullable=False, index=True),
    Column("agent", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("reason", Text, nullable=False, default=""),
    Column("weight", Double, nullable=False, default=1),  # The turns it stands for, if sampled upstream.
    Column("user_id", Text, nullable=False, default=""),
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
    Column("turn_id", Text, primary_key=True),
    Column("size", Integer, nullable=False),
    Column("user_text", Text, nullable=False),  # Its start, for lists.
    Column("content", LargeBinary, nullable=False),  # A packed Bundle.
)

# What each UTC day has sent. A dry run keeps its own account, so it paces like a real one.
spending = Table(
    "spending",
    metadata,
    Column("day", Integer, primary_key=True),  # Days since 1970.
    Column("dry_run", Boolean, primary_key=True),
    Column("traces", BigInteger, nullable=False, default=0),  # Turns that count against the daily limit.
    Column("manual", BigInteger, nullable=False, default=0),  # Turns that a user's own command had judged.
    Column("tokens", BigInteger, nullable=False, default=0),
    Column("output_tokens", BigInteger, nullable=False, default=0),  # A part of `tokens`.
)

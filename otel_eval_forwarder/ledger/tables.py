"""The ledger's schema, the same in SQLite and PostgreSQL. Times are Unix seconds; IDs are hex.

A `turn_id` column holds the subject's ID, which for a conversation is the conversation's.
"""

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

from otel_eval_forwarder.ledger.texts import PackedBundle, UserText
from otel_eval_forwarder.model.labels import Figures

VERSION = 3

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
    Column("content", PackedBundle, nullable=False),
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

# Each turn's latest feedback from its user. It often comes after the turn's selection.
feedback = Table(
    "feedback",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("agent", Text, nullable=False),
    Column("at", BigInteger, nullable=False, index=True),  # When the turn was counted.
    Column("labels", Text, nullable=False),  # A JSON array of pairs.
    Column("thumbs_down", Boolean, nullable=False),
    Column("counted_down", Boolean),  # The feedback as `label_counts` has it, or null.
    Column("pending", Boolean, nullable=False, default=True),  # Whether `label_counts` may lack a change.
    Index("feedback_by_agent", "agent", "pending"),
)

# The turns that were requested and could not be picked.
unmet_requests = Table(
    "unmet_requests",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("agent", Text, nullable=False),
    Column("cause", Text, nullable=False),
    Column("at", Double, nullable=False, index=True),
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
    Column("selection_id", Text, nullable=False, index=True),
    Column("agent", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("reason", Text, nullable=False, default=""),
    Column("weight", Double, nullable=False, default=1),  # The turns it stands for, if sampled upstream.
    Column("user_id", Text, nullable=False, default=""),
    Column("chosen_at", Double, nullable=False, index=True),
    Column("started_at", Double, nullable=False),
    Column("ended_at", Double, nullable=False),
    Column("conversation_id", Text, nullable=False),
    Column("agent_span_id", Text, nullable=False),
    Column("decision", LargeBinary, nullable=False),  # A Decision.
    Index("picks_by_agent", "agent", "chosen_at"),
)

# One subject to be scored, and the state of that work. Its criteria are fixed when a batch takes it.
jobs = Table(
    "jobs",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("command", Text, primary_key=True, default=""),  # The command that made it. Empty for a pick's.
    Column("selection_id", Text, nullable=False, index=True),  # Only jobs of one selection share a run.
    Column("agent", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("note_code", Text, nullable=False, default=""),  # Why it is in this state.
    Column("note_detail", Text, nullable=False, default=""),
    Column("created_at", Double, nullable=False),
    Column("changed_at", Double, nullable=False),  # When it entered this state.
    Column("due_at", Double, nullable=False),  # When it is next acted on.
    Column("refused_at", Double, nullable=False, default=0),  # When a run that was refused unbilled began.
    Column("attempts", Integer, nullable=False, default=0),  # Runs that have named it.
    Column("skipped_delivery", Boolean, nullable=False, default=False),  # Its judge then needed none.
    Column("batch_key", Text, index=True),
    Index("jobs_by_state", "state", "due_at"),
)

PICK_JOB = (jobs.c.turn_id == picks.c.turn_id) & (jobs.c.command == "")
"""Joins a pick to its job."""

# All that the ledger holds of a pick's conversation. Purging or retention may remove it early.
contents = Table(
    "contents",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("size", Integer, nullable=False),
    Column("user_text", UserText, nullable=False),  # Its start, for lists.
    Column("content", PackedBundle, nullable=False),
)

# Each drawn conversation, under the hash that is its subject's ID.
conversations = Table(
    "conversations",
    metadata,
    Column("id", Text, primary_key=True),
    Column("state", Text, nullable=False),
    Column("agent", Text, nullable=False),  # This and the next two are its latest readable turn's.
    Column("family", Text, nullable=False),
    Column("labels", Text, nullable=False),
    Column("depth", Integer, nullable=False),  # How many halvings of the draw it outlasts.
    Column("halvings", Integer, nullable=False),  # The most that were in force while it went on.
    Column("first_at", Double, nullable=False),
    Column("last_at", Double, nullable=False),  # When its latest turn settled.
    Column("turns", Integer, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("obstacle", Text, nullable=False),  # The `Hint` that says why its turns are not kept, if so.
    Index("conversations_by_state", "state", "last_at"),
)

# The turns of open conversations. Those of a picked one stay, without their content.
conversation_turns = Table(
    "conversation_turns",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("subject_id", Text, nullable=False, index=True),
    Column("trace_id", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("conversation_id", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("settled_at", Double, nullable=False),
    Column("gap", Integer, nullable=False, default=0),  # The turns before it that were given up.
    Column("obstacle", Text, nullable=False),  # The `Hint` that says why it came without content, if so.
    Column("size", Integer, nullable=False),
    Column("content", PackedBundle),
)

# How often the draw of an agent's conversations is halved. No row means that all are drawn.
conversation_draws = Table(
    "conversation_draws",
    metadata,
    Column("family", Text, primary_key=True),
    Column("halvings", Integer, nullable=False),
    Column("earlier", Integer, nullable=False),  # The halvings before the draw was last widened.
    Column("earlier_until", Double, nullable=False),
)

# How far each replica has handed over its conversations' turns.
conversation_feeds = Table(
    "conversation_feeds",
    metadata,
    Column("replica", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("complete_to", Double, nullable=False, default=0),
    Column("busy", Boolean, nullable=False),  # Whether it then held traces or turns.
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
    Column("cached_tokens", BigInteger, nullable=False, default=0),  # A part of the input.
    Column("unreported", BigInteger, nullable=False, default=0),  # Turns whose tokens are partly estimates.
)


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


# One attempt to have some jobs judged. The key goes into the run's metadata.
batches = Table(
    "batches",
    metadata,
    Column("key", Text, primary_key=True),
    Column("command", Text, nullable=False, default=""),  # The command that follows it. Empty for `serve`.
    Column("selection_id", Text, nullable=False, index=True),
    Column("agent", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("unlisted", Boolean, nullable=False, default=False),  # A poll has found some items missing.
    Column("replica", Text, nullable=False),
    Column("size", Integer, nullable=False),
    Column("created_at", Double, nullable=False, index=True),
    Column("due_at", Double, nullable=False),  # When it is next polled, or when it ended.
    Column("unclear_until", Double, nullable=False, default=0),  # Until then, a run may yet be listed.
    Column("run_id", Text),
    Column("report_url", Text),
    Column("judge", Text, nullable=False, default="traces"),
    Column("by_call", Boolean, nullable=False, default=False),
    Column("criteria", JSON, nullable=False, default={}),  # A CriteriaSet.
    Column("criteria_set_id", Text, nullable=False, default=""),
    Column("estimates", JSON, nullable=False, default={}),  # By subject and evaluator, while it is open.
    Column("reserved_input", BigInteger, nullable=False, default=0),
    Column("reserved_output", BigInteger, nullable=False, default=0),
    Column("input_tokens", BigInteger, nullable=False, default=0),
    Column("output_tokens", BigInteger, nullable=False, default=0),
    Column("cached_tokens", BigInteger, nullable=False, default=0),
    Column("measured", JSON(none_as_null=True)),  # What the judge reported, and the estimate for that work.
    Index("batches_by_state", "state", "due_at"),
)

# The model calls of an open batch, each stored before it is made. They go when the batch ends.
calls = Table(
    "calls",
    metadata,
    Column("batch_key", Text, primary_key=True),
    Column("turn_id", Text, primary_key=True),
    Column("evaluator", Text, primary_key=True),
    Column("replica", Text, nullable=False),
    Column("process", Text, nullable=False),
    Column("lost_at", Double, nullable=False),  # When a call with no answer is given up.
    Column("judgement", JSON(none_as_null=True)),  # Without its reason. Null while it is on its way.
    Column("reason", Text, nullable=False, default=""),
)

# A judge's failures in a row at one stage. The row goes when that stage works.
faults = Table(
    "faults",
    metadata,
    Column("judge", Text, primary_key=True),
    Column("stage", Text, primary_key=True),
    Column("since", Double, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("throttled", Boolean, nullable=False),
    Column("cause", Text, nullable=False),
    Column("server_said", Text, nullable=False),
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


# The fields of `model.criteria.Criteria`, with its ID and the time of its first use.
criteria = Table(
    "criteria",
    metadata,
    Column("id", Text, primary_key=True),
    Column("evaluator", Text, nullable=False),
    Column("judge", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("level", Text, nullable=False),
    Column("rubric_version", Text, nullable=False),
    Column("rubric", Text, nullable=False),
    Column("threshold", Double),
    Column("lower_is_better", Boolean, nullable=False),
    Column("complete", Boolean, nullable=False),
    Column("began_at", Double, nullable=False),
)

# The criteria that each agent's picks are judged by now: at most one for an evaluator and level.
agent_criteria = Table(
    "agent_criteria",
    metadata,
    Column("agent", Text, primary_key=True),
    Column("criteria_id", Text, primary_key=True),
)

scores = Table(
    "scores",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("criteria_id", Text, primary_key=True),
    Column("evaluator", Text, nullable=False),  # Repeats the criteria's, to save a join.
    Column("verdict", Text, nullable=False),
    Column("score", Double),
    Column("reason", UserText, nullable=False),  # The judge's words, which may quote the conversation.
    Column("scored_at", Double, nullable=False),
    Column("announced", Boolean, nullable=False, default=False, index=True),  # Sent as an OTLP event.
    Column("input_tokens", BigInteger),  # Null if the judge reports only the whole run's.
    Column("output_tokens", BigInteger),
)

# A person's answer to an evaluator's question. It holds for any judge, model and threshold that is asked the
# same question, and for no other wording of a rubric.
reviews = Table(
    "reviews",
    metadata,
    Column("turn_id", Text, primary_key=True),
    Column("evaluator", Text, primary_key=True),
    Column("rubric_version", Text, primary_key=True),
    Column("verdict", Text, nullable=False),
    Column("note", UserText, nullable=False),
    Column("answer", UserText, nullable=False),  # What the agent should have said.
    Column("reviewed_at", Double, nullable=False),
    Column("drawn", Boolean, nullable=False, default=False),  # Given blind, on a pick drawn at random.
)


# A kind of request or a cause that fails, or an error that leaves turns unanswered.
findings = Table(
    "findings",
    metadata,
    Column("id", Text, primary_key=True),
    Column("agent", Text, nullable=False, index=True),  # Its key without the version.
    Column("evaluator", Text),  # Null for unanswered turns.
    Column("also_fails", JSON, nullable=False),  # Other evaluators.
    Column("level", Text, nullable=False),
    Column("cause", JSON(none_as_null=True)),  # What its turns share, if they are no kind of request.
    Column("record", LargeBinary, nullable=False),  # A ReferenceSample of a kind's exemplars.
    Column("causes", JSON, nullable=False),  # What explains its failures.
    Column("label", UserText, nullable=False),  # Users' words, or the error's type. Empty once erased.
    Column("reason", UserText, nullable=False),  # A sentence of the judge's, from the next column's turn.
    Column("reason_turn_id", Text, nullable=False),
    Column("reason_share", Double, nullable=False),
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
    Column("closing", Text),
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
    Column("counted", Boolean, nullable=False),  # False outside the time and the versions in which it failed.
    Column("quoted", Integer),  # Null unless the label quotes it.
    Column("typicality", Double, nullable=False),
)

# When each agent's findings were last made, and from what.
assessments = Table(
    "assessments",
    metadata,
    Column("agent", Text, primary_key=True),
    Column("basis", Text, nullable=False),  # Empty if they must be made again.
    Column("worse_version", Text),  # Its newest, if that is worse than the one before.
    Column("undecided", Boolean, nullable=False, default=False),  # More baseline verdicts would settle that.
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

"""Criteria, the scores given under them, and people's reviews.

As in `picks`, `turn_id` holds the subject's ID, which for a conversation is the conversation's.
"""

from sqlalchemy import BigInteger, Boolean, Column, Double, Table, Text

from otel_eval_forwarder.ledger.tables.base import metadata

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
    Column("reason", Text, nullable=False),  # The judge's words, which may quote the conversation.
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
    Column("note", Text, nullable=False),
    Column("answer", Text, nullable=False),  # What the agent should have said.
    Column("reviewed_at", Double, nullable=False),
    Column("drawn", Boolean, nullable=False, default=False),  # Given blind, on a pick drawn at random.
)

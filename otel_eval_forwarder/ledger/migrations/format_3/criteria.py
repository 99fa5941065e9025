"""Format 3 stores criteria, keys scores by them, and keys reviews by the rubric's version.

Format 2 recorded a score's judge, model and rubric version, but neither its threshold nor the rubric's words.
Its criteria are therefore marked as incomplete.
"""

import hashlib
import json

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy import BigInteger, Boolean, Column, Double, MetaData, Table, Text

from otel_eval_forwarder.turns.agents import split_version

_metadata = MetaData()

_criteria = Table(
    "criteria",
    _metadata,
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

_agent_criteria = Table(
    "agent_criteria",
    _metadata,
    Column("agent", Text, primary_key=True),
    Column("criteria_id", Text, primary_key=True),
)

Table(
    "scores",
    _metadata,
    Column("turn_id", Text, primary_key=True),
    Column("criteria_id", Text, primary_key=True),
    Column("evaluator", Text, nullable=False),
    Column("verdict", Text, nullable=False),
    Column("score", Double),
    Column("reason", Text, nullable=False),
    Column("scored_at", Double, nullable=False),
    Column("announced", Boolean, nullable=False, index=True),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
)

Table(
    "reviews",
    _metadata,
    Column("turn_id", Text, primary_key=True),
    Column("evaluator", Text, primary_key=True),
    Column("rubric_version", Text, primary_key=True),
    Column("verdict", Text, nullable=False),
    Column("note", Text, nullable=False),
    Column("answer", Text, nullable=False),
    Column("reviewed_at", Double, nullable=False),
    Column("drawn", Boolean, nullable=False),
)

_OLD_SCORES_WITH_CRITERIA = (
    "old_scores s JOIN criteria c ON c.evaluator = s.evaluator AND c.judge = s.judge AND c.model = s.model "
    "AND c.rubric_version = s.rubric_version"
)


def upgrade(op: Operations) -> None:
    db = op.get_bind()
    op.drop_index("ix_scores_announced")
    op.rename_table("scores", "old_scores")
    op.rename_table("reviews", "old_reviews")
    _metadata.create_all(db)
    _fill_criteria(db)
    _fill_agent_criteria(db)
    op.execute(
        "INSERT INTO scores SELECT s.turn_id, c.id, s.evaluator, s.verdict, s.score, s.reason, s.scored_at, "
        f"s.announced, s.input_tokens, s.output_tokens FROM {_OLD_SCORES_WITH_CRITERIA}"
    )
    op.execute(
        "INSERT INTO reviews SELECT r.turn_id, r.evaluator, coalesce(s.rubric_version, ''), r.verdict, "
        "r.note, r.answer, r.reviewed_at, false FROM old_reviews r "
        "LEFT JOIN old_scores s ON s.turn_id = r.turn_id AND s.evaluator = r.evaluator"
    )
    op.drop_table("old_scores")
    op.drop_table("old_reviews")


def _fill_criteria(db: sa.Connection) -> None:
    unknown = {"level": "turn", "rubric": "", "lower_is_better": False, "complete": False}
    query = sa.text(
        "SELECT evaluator, judge, model, rubric_version, min(scored_at) AS began_at FROM old_scores "
        "GROUP BY evaluator, judge, model, rubric_version"
    )
    for row in db.execute(query).all():
        parts = [row.evaluator, row.judge, row.model, "turn", row.rubric_version, None]
        id_ = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
        db.execute(_criteria.insert().values(id=id_, **row._asdict(), **unknown))


def _fill_agent_criteria(db: sa.Connection) -> None:
    """An evaluator's current criteria are those that last scored any version of the agent."""
    query = sa.text(
        f"SELECT p.agent, c.evaluator, c.id FROM {_OLD_SCORES_WITH_CRITERIA} "
        "JOIN picks p ON p.turn_id = s.turn_id GROUP BY p.agent, c.evaluator, c.id ORDER BY max(s.scored_at)"
    )
    used = db.execute(query).all()
    latest = {(split_version(agent)[0], evaluator): id_ for agent, evaluator, id_ in used}
    for agent, id_ in {(agent, latest[split_version(agent)[0], evaluator]) for agent, evaluator, _ in used}:
        db.execute(_agent_criteria.insert().values(agent=agent, criteria_id=id_))

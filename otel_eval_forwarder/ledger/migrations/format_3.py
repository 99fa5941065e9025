"""Format 3: labels, criteria, jobs and conversations. The new tables are defined here as they were then."""

import hashlib
import json
from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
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
    false,
)
from sqlalchemy.types import TypeEngine

from otel_eval_forwarder.intake.migrations import coded_hint, figures_by_label, version_of
from otel_eval_forwarder.model.labels import EVERY_TURN, Figures
from otel_eval_forwarder.turns.agents import split_version


def upgrade(op: Operations) -> None:
    _add_labels(op)
    _add_criteria(op)
    _add_jobs(op)
    _redefine_findings(op)
    _add_feedback(op)
    _add_conversations(op)


# Counts by label in place of counts by version, hints as codes, and a level for each selection.


_COUNTS = (
    *("turns", "valid", "unanswered", "with_figures", "tool_errors", "cut_off", "with_tokens"),
    *("rated", "thumbs_down", "unread"),
)
_SUMS = ("weight", "valid_weight", "seconds", "seconds_squared", "tokens", "tokens_squared")


def _add_labels(op: Operations) -> None:
    op.add_column("selections", sa.Column("level", sa.Text, nullable=False, server_default="turn"))
    op.add_column("picks", sa.Column("weight", sa.Double, nullable=False, server_default="1"))
    _count_by_label(op)
    _label_picks(op)
    _code_hints(op)


def _keys(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text, primary_key=True) for name in names]


def _count_by_label(op: Operations) -> None:
    """Format 2 did not count a version's valid turns, so its answered turns share the selection's."""
    label_counts = op.create_table(
        "label_counts",
        *_keys("selection_id", "name", "value"),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in _COUNTS),
        *(sa.Column(name, sa.Double, nullable=False) for name in _SUMS),
    )
    db, rows = op.get_bind(), []
    refused, versions = defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)
    for id_, outcome, hint, turns in db.execute(
        sa.text("SELECT selection_id, outcome, hint, traces FROM refusals")
    ):
        refused[id_].append((outcome, hint, "", turns))
    for id_, *row in db.execute(sa.text("SELECT selection_id, version, turns, unanswered FROM versions")):
        versions[id_].append(row)
    for id_, agent, valid in db.execute(sa.text("SELECT id, agent, valid FROM selections")).all():
        figures = figures_by_label(agent, [("eligible", "", "", valid), *refused[id_]])
        total = figures[EVERY_TURN]
        answered = max(1, total.turns - total.unanswered, sum(n - lost for _, n, lost in versions[id_]))
        for version, turns, lost in () if version_of(agent, "") else versions[id_]:
            share = round(valid * (turns - lost) / answered)
            figures["version", version] = Figures(turns, share, lost, weight=turns, valid_weight=share)
        rows += [
            {"selection_id": id_, "name": name, "value": value}
            | {c: getattr(one, c) for c in _COUNTS + _SUMS}
            for (name, value), one in figures.items()
            if one.turns > 0 or one.unread
        ]
    op.bulk_insert(label_counts, rows)
    op.drop_table("versions")


def _label_picks(op: Operations) -> None:
    pick_labels = op.create_table("pick_labels", *_keys("turn_id", "name", "value"))
    picks = op.get_bind().execute(sa.text("SELECT turn_id, agent, version FROM picks")).all()
    versions = {turn_id: version_of(agent, version) for turn_id, agent, version in picks}
    op.bulk_insert(
        pick_labels, [{"turn_id": t, "name": "version", "value": v} for t, v in versions.items() if v]
    )
    op.drop_column("picks", "version")


def _code_hints(op: Operations) -> None:
    old = op.get_bind().execute(sa.text("SELECT selection_id, outcome, hint, traces, example FROM refusals"))
    rows = [
        {"selection_id": id_, "outcome": outcome, "traces": turns, "example": example}
        | dict(zip(("hint_code", "hint_detail"), coded_hint(hint), strict=True))
        for id_, outcome, hint, turns, example in old
    ]
    op.drop_table("refusals")
    refusals = op.create_table(
        "refusals",
        *_keys("selection_id", "outcome", "hint_code", "hint_detail"),
        sa.Column("traces", sa.BigInteger, nullable=False),
        sa.Column("example", sa.Text, nullable=False),
    )
    op.bulk_insert(refusals, rows)


# Format 3 stores criteria, keys scores by them, and keys reviews by the rubric's version.
#
# Format 2 recorded a score's judge, model and rubric version, but not its threshold or the rubric's words.
# Its criteria are therefore marked as incomplete.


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


def _add_criteria(op: Operations) -> None:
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


# Format 3 moves the state of the work from each pick to a job, and stores a batch's criteria whole.


_jobs_metadata = MetaData()

Table(
    "jobs",
    _jobs_metadata,
    Column("turn_id", Text, primary_key=True),
    Column("command", Text, primary_key=True),
    Column("selection_id", Text, nullable=False, index=True),
    *(Column(name, Text, nullable=False) for name in ("agent", "kind", "state", "note_code", "note_detail")),
    *(Column(name, Double, nullable=False) for name in ("created_at", "changed_at", "due_at", "refused_at")),
    Column("attempts", Integer, nullable=False),
    Column("skipped_delivery", Boolean, nullable=False),
    Column("batch_key", Text, index=True),
    Index("jobs_by_state", "state", "due_at"),
)

_calls = Table(
    "calls",
    _jobs_metadata,
    *(Column(name, Text, primary_key=True) for name in ("batch_key", "turn_id", "evaluator")),
    *(Column(name, Text, nullable=False) for name in ("replica", "process")),
    Column("lost_at", Double, nullable=False),
    Column("judgement", JSON(none_as_null=True)),
    Column("reason", Text, nullable=False),
)

Table(
    "faults",
    _jobs_metadata,
    *(Column(name, Text, primary_key=True) for name in ("judge", "stage")),
    Column("since", Double, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("throttled", Boolean, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("cause", "server_said")),
)

_COUNT = (BigInteger, "0")
_NEW_COLUMNS: dict[str, dict[str, tuple[Any, Any]]] = {
    "spending": {"cached_tokens": _COUNT, "unreported": _COUNT},
    "batches": {
        **dict.fromkeys(("command", "criteria_set_id"), (Text, "")),
        **dict.fromkeys(("reserved_input", "reserved_output", "cached_tokens"), _COUNT),
        **dict.fromkeys(("criteria", "estimates"), (JSON, "{}")),
        **dict.fromkeys(("by_call", "unlisted"), (Boolean, sa.false())),
        "measured": (JSON, None),
    },
}
# A note of format 2 is a sentence, which is kept as the detail of a code that adds no words.
_NOTE_CODE = "CASE WHEN note = '' THEN '' WHEN state = 'failed' THEN 'refused' ELSE 'other' END"


def _add_jobs(op: Operations) -> None:
    db = op.get_bind()
    calls = db.execute(sa.select(_calls)).mappings().all()
    op.drop_table("calls")
    _jobs_metadata.create_all(db)
    op.bulk_insert(_calls, list(map(dict, calls)))
    for table, columns in _NEW_COLUMNS.items():
        for name, (kind, default) in columns.items():
            op.add_column(table, Column(name, kind, nullable=default is None, server_default=default))
    op.execute(
        f"INSERT INTO jobs SELECT turn_id, '', selection_id, agent, kind, state, {_NOTE_CODE}, note, "
        "chosen_at, changed_at, due_at, 0, attempts, skipped_delivery, batch_key FROM picks"
    )
    op.drop_index("picks_by_state")
    op.drop_index("ix_picks_batch_key")
    for column in ("state", "note", "changed_at", "due_at", "attempts", "skipped_delivery", "batch_key"):
        op.drop_column("picks", column)
    _upgrade_batches(op)


def _upgrade_batches(op: Operations) -> None:
    db, old = op.get_bind(), ("eval_id", "model", "evaluators", "refused", "tokens")
    query = sa.text(f"SELECT key, judge, {', '.join(old)} FROM batches").columns(
        evaluators=JSON, refused=JSON
    )
    rows = [{"key": row.key, "criteria": json.dumps(_criteria_set(row))} for row in db.execute(query)]
    if rows:
        db.execute(sa.text("UPDATE batches SET criteria = :criteria WHERE key = :key"), rows)
    # Format 2 priced the tokens that were only in the total as input, and its days keep that cost.
    op.execute("UPDATE batches SET by_call = (judge = 'local'), input_tokens = tokens - output_tokens")
    for column in (*old, "note"):  # Each of its jobs has the note too.
        op.drop_column("batches", column)


def _criteria_set(batch: sa.Row[Any]) -> dict[str, Any]:
    shared = {"judge": batch.judge, "model": batch.model, "complete": False}
    by_evaluator = {
        name: {"evaluator": name, "rubric_version": version, **shared}
        for name, version in batch.evaluators.items()
    }
    return {
        "judge": batch.judge,
        "eval_id": batch.eval_id or "",
        "by_evaluator": by_evaluator,
        "refused": batch.refused,
    }


# Format 3 stores what defines a finding, what explains it, and why it closed.
#
# A finding of format 2 has no definition yet. The next assessment makes one from its failing turns.


def _redefine_findings(op: Operations) -> None:
    columns: list[Column[Any]] = [
        Column("also_fails", JSON, nullable=False, server_default="[]"),
        Column("level", Text, nullable=False, server_default="turn"),
        Column("cause", JSON),
        Column("record", LargeBinary, nullable=False, server_default=""),
        Column("causes", JSON, nullable=False, server_default="[]"),
        Column("reason", Text, nullable=False, server_default=""),
        Column("reason_turn_id", Text, nullable=False, server_default=""),
        Column("reason_share", Double, nullable=False, server_default="0"),
        Column("closing", Text),
    ]
    for column in columns:
        op.add_column("findings", column)
    op.add_column("finding_turns", Column("typicality", Double, nullable=False, server_default="0"))
    op.add_column("assessments", Column("undecided", Boolean, nullable=False, server_default=false()))
    op.execute("UPDATE findings SET closing = 'fixed' WHERE closed_at IS NOT NULL AND evaluator IS NOT NULL")
    op.execute("UPDATE findings SET closing = 'gone' WHERE closed_at IS NOT NULL AND evaluator IS NULL")
    op.execute("UPDATE assessments SET basis = ''")


# Users' feedback, and unmet requests.


def _add_feedback(op: Operations) -> None:
    op.create_table(
        "feedback",
        sa.Column("turn_id", sa.Text, primary_key=True),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("at", sa.BigInteger, nullable=False, index=True),
        sa.Column("labels", sa.Text, nullable=False),
        sa.Column("thumbs_down", sa.Boolean, nullable=False),
        sa.Column("counted_down", sa.Boolean),
        sa.Column("pending", sa.Boolean, nullable=False),
    )
    op.create_index("feedback_by_agent", "feedback", ["agent", "pending"])
    op.create_table(
        "unmet_requests",
        sa.Column("turn_id", sa.Text, primary_key=True),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("cause", sa.Text, nullable=False),
        sa.Column("at", sa.Double, nullable=False, index=True),
    )


# Whole conversations.


def _columns(kind: type[TypeEngine[Any]], *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _add_conversations(op: Operations) -> None:
    op.create_table(
        "conversations",
        sa.Column("id", sa.Text, primary_key=True),
        *_columns(sa.Text, "state", "agent", "family", "labels"),
        *_columns(sa.Integer, "depth", "halvings"),
        *_columns(sa.Double, "first_at", "last_at"),
        *_columns(sa.Integer, "turns"),
        *_columns(sa.BigInteger, "size"),
        *_columns(sa.Text, "obstacle"),
    )
    op.create_index("conversations_by_state", "conversations", ["state", "last_at"])
    op.create_table(
        "conversation_turns",
        sa.Column("turn_id", sa.Text, primary_key=True),
        sa.Column("subject_id", sa.Text, nullable=False, index=True),
        *_columns(sa.Text, "trace_id", "agent", "conversation_id", "user_id"),
        *_columns(sa.Double, "started_at", "settled_at"),
        *_columns(sa.Integer, "gap"),
        *_columns(sa.Text, "obstacle"),
        *_columns(sa.Integer, "size"),
        sa.Column("content", sa.LargeBinary),
    )
    op.create_table(
        "conversation_draws",
        sa.Column("family", sa.Text, primary_key=True),
        *_columns(sa.Integer, "halvings", "earlier"),
        *_columns(sa.Double, "earlier_until"),
    )
    op.create_table(
        "conversation_feeds",
        sa.Column("replica", sa.Text, primary_key=True),
        *_columns(sa.Double, "at", "complete_to"),
        *_columns(sa.Boolean, "busy"),
    )

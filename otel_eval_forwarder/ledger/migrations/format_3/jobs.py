"""Format 3 moves the state of the work from each pick to a job, and stores a batch's criteria whole."""

import json
from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Index, Integer, MetaData, Table, Text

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


def upgrade(op: Operations) -> None:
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

"""Reads this replica's intake from outside, while `serve` may be writing it."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otel_eval_forwarder import state
from otel_eval_forwarder.intake.store import FILE_NAME, VERSION

CANDIDATE = "candidate"  # The reason of a trace that waits in a pool.


@dataclass(frozen=True)
class Tally:
    agent: str
    outcome: str
    traces: int
    example: str
    """A trace ID, in hex."""
    hint: str


@dataclass(frozen=True)
class LocalDecision:
    agent: str
    outcome: str
    reason: str
    """A sampling reason, `CANDIDATE`, `intake.PUBLISHED`, or empty for a refusal."""
    hint: str
    decided_at: float
    content: bytes | None


def open_tallies(state_dir: Path) -> list[Tally]:
    """The counts of the current round, which the ledger does not have yet."""
    query = "SELECT agent, outcome, traces, lower(hex(example)), hint FROM tallies"
    return [Tally(*row) for row in _query(state_dir, query)]


def find_decision(state_dir: Path, trace_id: bytes) -> LocalDecision | None:
    query = """
        SELECT r.agent, outcome, CASE WHEN c.id IS NOT NULL AND publication IS NULL THEN ? ELSE reason END,
               hint, at, content
        FROM decisions JOIN rulings r ON ruling = r.id
        LEFT JOIN candidates c USING (trace_id) LEFT JOIN shortlisted USING (trace_id)
        WHERE trace_id = ?"""
    return next((LocalDecision(*row) for row in _query(state_dir, query, CANDIDATE, trace_id)), None)


def _query(state_dir: Path, query: str, *parameters: object) -> list[Any]:
    path = state_dir / FILE_NAME
    if not path.exists():
        return []
    try:
        with closing(state.read_only(path)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            state.check_version(path, version, VERSION)
            return db.execute(query, parameters).fetchall() if version else []
    except sqlite3.Error as error:
        raise state.failure(path, error) from None

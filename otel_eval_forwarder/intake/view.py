"""Reads this replica's intake from outside, while `serve` may be writing it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from otel_eval_forwarder import state
from otel_eval_forwarder.intake.decisions import UNKNOWN_SPAN
from otel_eval_forwarder.intake.file import FILE_NAME, FORMAT

CANDIDATE = "candidate"  # The reason of a turn that waits in a pool.
PUBLISHED = "published"  # The reason of a turn whose fate is in the ledger.

_TURNS = f"""
    SELECT p.agent, outcome, CASE WHEN c.id NOT NULL AND shortlist IS NULL THEN '{CANDIDATE}' ELSE reason END,
        hint_code, hint_detail, d.at, coalesce(c.content, held.content), turn_id,
        coalesce(later_turn_of, turn_id), iif(agent_span_id = :unknown, x'', agent_span_id), original
    FROM decisions d JOIN dispositions p ON disposition = p.id LEFT JOIN candidates c USING (turn_id)
    LEFT JOIN shortlisted USING (turn_id) LEFT JOIN held USING (turn_id)
    WHERE turn_id = :id OR later_turn_of = :id ORDER BY later_turn_of NOT NULL, d.id"""
_PLAIN = """
    SELECT agent, outcome, reason, hint_code, hint_detail, at, NULL, :id, :id, x'', NULL
    FROM plain_traces t JOIN dispositions p ON disposition = p.id
    WHERE instr(trace_ids, :id) % 16 = 1 ORDER BY t.id DESC LIMIT 1"""


@dataclass(frozen=True)
class OpenTally:
    agent: str
    outcome: str
    traces: int
    """Negative where it takes back what the ledger has counted."""
    example: str
    """A trace ID, in hex."""
    hint_code: str
    hint_detail: str


@dataclass(frozen=True)
class LocalDecision:
    agent: str
    outcome: str
    reason: str
    """A sampling reason, `CANDIDATE`, `PUBLISHED`, or empty for a refusal."""
    hint_code: str
    hint_detail: str
    decided_at: float
    content: bytes | None
    turn_id: bytes
    trace_id: bytes
    span_id: bytes
    original: bytes | None
    """The ID of the turn that a duplicate repeats."""


def open_tallies(state_dir: Path) -> list[OpenTally]:
    """The counts that the ledger does not have yet."""
    query = """SELECT agent, outcome, sum(sign * turns), lower(hex(max(example))), hint_code, hint_detail
               FROM tallies GROUP BY agent, outcome, hint_code, hint_detail HAVING sum(sign * turns)"""
    with _reading(state_dir) as db:
        return [OpenTally(*row) for row in db.execute(query)] if db else []


def find_decisions(state_dir: Path, turn_or_trace_id: bytes) -> list[LocalDecision]:
    """The decisions about a turn or about all of a trace's, earliest first."""
    named = {"id": turn_or_trace_id, "unknown": UNKNOWN_SPAN}
    with _reading(state_dir) as db:
        rows = (db.execute(_TURNS, named).fetchall() or db.execute(_PLAIN, named).fetchall()) if db else []
    return [LocalDecision(*row) for row in rows]


@contextmanager
def _reading(state_dir: Path) -> Iterator[sqlite3.Connection | None]:
    path = state_dir / FILE_NAME
    if not path.exists():
        yield None
        return
    try:
        with closing(state.read_only(path)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            state.check_version(path, version, FORMAT)
            if 0 < version < FORMAT:
                from otel_eval_forwarder.intake.migrations import upgrade_unused

                upgrade_unused(state_dir)
            yield db if version else None
    except sqlite3.Error as error:
        raise state.failure(path, error) from None

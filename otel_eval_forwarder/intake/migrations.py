"""The formats of `intake.db`, each as the step that leads to it."""

import sqlite3
import time
from functools import partial

from otel_eval_forwarder import state
from otel_eval_forwarder.intake.open_traces import packed_row
from otel_eval_forwarder.otlp.bundles import Fragment, Rejections, split, unpack
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.relay.queue import Queue
from otel_eval_forwarder.turns.dialects import may_matter

_FORMAT_1 = """
CREATE TABLE replica (id TEXT NOT NULL);
-- The windows that have been opened. The last is the current one.
CREATE TABLE windows (start INTEGER NOT NULL, "end" INTEGER NOT NULL, UNIQUE (start, "end"));
CREATE TABLE fragments (
    id INTEGER PRIMARY KEY, trace_id BLOB NOT NULL, items INTEGER NOT NULL, size INTEGER NOT NULL,
    digest INTEGER NOT NULL, content BLOB NOT NULL
);
CREATE TABLE parcels (id INTEGER PRIMARY KEY, trace_ids BLOB NOT NULL, content BLOB NOT NULL);
CREATE TABLE rulings (
    id INTEGER PRIMARY KEY, agent TEXT NOT NULL, outcome TEXT NOT NULL, reason TEXT NOT NULL,
    hint TEXT NOT NULL, UNIQUE (agent, outcome, reason, hint)
);
CREATE TABLE decisions (
    id INTEGER PRIMARY KEY, trace_id BLOB NOT NULL UNIQUE, ruling INTEGER NOT NULL, at INTEGER NOT NULL
);
CREATE TABLE tallies (
    agent TEXT NOT NULL, outcome TEXT NOT NULL, traces INTEGER NOT NULL, example BLOB NOT NULL,
    hint TEXT NOT NULL, PRIMARY KEY (agent, outcome)
);
-- In a pool, unless shortlisted.
CREATE TABLE candidates (
    id INTEGER PRIMARY KEY, trace_id BLOB NOT NULL UNIQUE, agent TEXT NOT NULL,
    conversation_id TEXT NOT NULL, delivered INTEGER NOT NULL, record BLOB NOT NULL, content BLOB NOT NULL
);
CREATE INDEX candidates_by_agent ON candidates (agent);
CREATE TABLE shortlisted (trace_id BLOB PRIMARY KEY, publication TEXT NOT NULL) WITHOUT ROWID;
CREATE INDEX shortlisted_by_publication ON shortlisted (publication);
CREATE TABLE publications (id TEXT NOT NULL UNIQUE, after_delivery INTEGER NOT NULL, record BLOB NOT NULL);
CREATE TABLE learned (agent TEXT PRIMARY KEY, at REAL NOT NULL, record BLOB NOT NULL);
CREATE TABLE undelivered (id INTEGER PRIMARY KEY AUTOINCREMENT, trace_id BLOB NOT NULL, content BLOB NOT NULL)
"""

# The large tables change in place, so that the step needs no room for a copy of them.
_FORMAT_2 = """
-- The spans of open traces. Only a dormant trace's row names it.
CREATE TABLE spans (id INTEGER PRIMARY KEY, trace_id BLOB, dormant_since REAL, content BLOB NOT NULL);
CREATE TABLE plain_spans (id INTEGER PRIMARY KEY, at REAL NOT NULL, content BLOB NOT NULL);
-- `id` counts traces: it is that of the row before, plus this row's number of them.
CREATE TABLE plain_traces (
    id INTEGER PRIMARY KEY, disposition INTEGER NOT NULL, at INTEGER NOT NULL, trace_ids BLOB NOT NULL
);
CREATE TABLE dispositions (
    id INTEGER PRIMARY KEY, agent TEXT NOT NULL, outcome TEXT NOT NULL, reason TEXT NOT NULL,
    hint TEXT NOT NULL, version TEXT NOT NULL, UNIQUE (agent, outcome, reason, hint, version)
);
INSERT INTO dispositions SELECT *, '' FROM rulings;
DROP TABLE rulings;

ALTER TABLE decisions RENAME COLUMN trace_id TO turn_id;
ALTER TABLE decisions RENAME COLUMN ruling TO disposition;
ALTER TABLE decisions ADD later_turn_of BLOB; -- Its trace's ID, unless that is its own.
ALTER TABLE decisions ADD agent_span_id BLOB; -- NULL if it is from format 1.
ALTER TABLE decisions ADD span_ids BLOB NOT NULL DEFAULT x'';
ALTER TABLE decisions ADD dropped BLOB NOT NULL DEFAULT x'';
ALTER TABLE decisions ADD parent_id BLOB NOT NULL DEFAULT x'';
ALTER TABLE decisions ADD reading INTEGER NOT NULL DEFAULT 0;
ALTER TABLE decisions ADD original BLOB; -- The turn that a duplicate repeats.
CREATE INDEX decisions_by_trace ON decisions (later_turn_of) WHERE later_turn_of IS NOT NULL;

ALTER TABLE tallies RENAME TO old_tallies;
-- A row with the sign -1 takes back what an earlier shortlist of that window counted.
CREATE TABLE tallies (
    window_start INTEGER NOT NULL, window_end INTEGER NOT NULL, agent TEXT NOT NULL, outcome TEXT NOT NULL,
    hint TEXT NOT NULL, version TEXT NOT NULL, sign INTEGER NOT NULL, turns INTEGER NOT NULL,
    example BLOB NOT NULL, PRIMARY KEY (window_start, window_end, agent, outcome, hint, version, sign)
);
INSERT INTO tallies SELECT start, "end", agent, outcome, hint, '', 1, traces, example
FROM old_tallies, (SELECT * FROM windows ORDER BY rowid DESC LIMIT 1);
DROP TABLE old_tallies;

ALTER TABLE candidates RENAME COLUMN trace_id TO turn_id;
ALTER TABLE candidates RENAME COLUMN delivered TO unused;
ALTER TABLE candidates ADD user_id TEXT NOT NULL DEFAULT '';
ALTER TABLE shortlisted RENAME COLUMN trace_id TO turn_id;
ALTER TABLE shortlisted RENAME COLUMN publication TO shortlist;
CREATE TABLE shortlists (place INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, record BLOB NOT NULL);
INSERT INTO shortlists SELECT rowid, id, record FROM publications;
DROP TABLE publications;

CREATE TABLE held (
    id INTEGER PRIMARY KEY, turn_id BLOB NOT NULL UNIQUE, trace_id BLOB NOT NULL, agent TEXT NOT NULL,
    conversation_id TEXT NOT NULL, user_id TEXT NOT NULL, at REAL NOT NULL, crashed INTEGER NOT NULL,
    content BLOB NOT NULL
);
CREATE INDEX held_by_kind ON held (crashed);
CREATE TABLE requests (
    trace_id BLOB NOT NULL, span_ids BLOB NOT NULL, at REAL NOT NULL, UNIQUE (trace_id, span_ids)
)
"""


def migrations(queue: Queue) -> list[state.Migration]:
    return [_FORMAT_1, partial(_to_format_2, queue)]


def _to_format_2(queue: Queue, db: sqlite3.Connection) -> None:
    """The queue is another file. It sends each span once, so after a kill this can be repeated."""
    undelivered = db.execute("SELECT trace_id, content FROM undelivered ORDER BY id")
    while some := undelivered.fetchmany(100):
        queue.deliver(some, bounded=False)
    handed_over = db.execute("SELECT trace_id FROM candidates WHERE delivered")
    queue.receipts.add({trace_id: "" for (trace_id,) in handed_over})
    state.run_script(db, _FORMAT_2)
    _move_open_traces(db)
    state.run_script(db, "DROP TABLE undelivered; DROP TABLE fragments; DROP TABLE parcels")


def _move_open_traces(db: sqlite3.Connection) -> None:
    db.create_function("may_matter", 1, lambda content: may_matter(unpack(content)))
    marked = "trace_id IN (SELECT trace_id FROM fragments WHERE may_matter(content))"
    db.execute(
        f"INSERT INTO plain_spans SELECT NULL, ?, content FROM fragments WHERE NOT {marked}", (time.time(),)
    )
    insert = "INSERT INTO spans (content) VALUES (?)"
    for trace_id, content in db.execute(f"SELECT trace_id, content FROM fragments WHERE {marked}"):
        db.execute(insert, (packed_row([Fragment.of(trace_id, unpack(content))]),))
    for ids, export in db.execute("SELECT trace_ids, content FROM parcels"):
        trace_ids = {ids[at : at + 16] for at in range(0, len(ids), 16)}
        parts = split(Signal.TRACES, unpack(export), Rejections())
        db.execute(insert, (packed_row([part for part in parts if part.trace_id in trace_ids]),))

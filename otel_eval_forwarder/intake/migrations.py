"""The formats of `intake.db`, each as the step that leads to it."""

import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from otel_eval_forwarder import state
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.intake.file import IntakeFile
from otel_eval_forwarder.intake.open_traces import packed_row
from otel_eval_forwarder.intake.tallies import SHORTLIST_FORMAT, as_records, by_label
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.labels import Figures, Label
from otel_eval_forwarder.otlp.bundles import Fragment, Rejections, split, unpack
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.records.v1.sampling_pb2 import Candidate, Learned
from otel_eval_forwarder.records.v1.shortlist_pb2 import Shortlist
from otel_eval_forwarder.relay.queue import Queue
from otel_eval_forwarder.sampling.choice import drawn_number
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.agents import split_version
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
-- `id` counts traces: it is that of the row before, plus this row's drawn_number of them.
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


_FORMAT_3 = """
CREATE TABLE drawn_turns (
    id INTEGER PRIMARY KEY AUTOINCREMENT, turn_id BLOB NOT NULL, trace_id BLOB NOT NULL, agent TEXT NOT NULL,
    conversation_id TEXT NOT NULL, user_id TEXT NOT NULL, subject_id BLOB NOT NULL, halvings INTEGER NOT NULL,
    started_at REAL NOT NULL, settled_at REAL NOT NULL, labels TEXT NOT NULL, replaces BLOB NOT NULL,
    obstacle TEXT NOT NULL, content BLOB NOT NULL
);

ALTER TABLE dispositions RENAME TO old_dispositions;
CREATE TABLE dispositions (
    id INTEGER PRIMARY KEY, agent TEXT NOT NULL, outcome TEXT NOT NULL, reason TEXT NOT NULL,
    hint_code TEXT NOT NULL, hint_detail TEXT NOT NULL,
    labels TEXT NOT NULL -- A JSON array of pairs.
);
CREATE INDEX dispositions_by_value ON dispositions (agent, outcome, reason, hint_code, hint_detail, labels);
INSERT INTO dispositions
SELECT id, agent, outcome, reason, hint_code(hint), hint_detail(hint),
    iif(version_of(agent, version) = '', '[]', json_array(json_array('version', version_of(agent, version))))
FROM old_dispositions;

ALTER TABLE decisions RENAME COLUMN reading TO provisional_digest;
ALTER TABLE decisions ADD measures BLOB;
-- Format 1 kept no span IDs.
UPDATE decisions SET agent_span_id = iif(
    disposition IN (SELECT id FROM dispositions WHERE outcome = 'no_agent_span'), x'', CAST('?' AS BLOB)
) WHERE agent_span_id IS NULL;

ALTER TABLE tallies RENAME TO old_tallies;
CREATE TABLE tallies (
    window_start INTEGER NOT NULL, window_end INTEGER NOT NULL, agent TEXT NOT NULL, outcome TEXT NOT NULL,
    hint_code TEXT NOT NULL, hint_detail TEXT NOT NULL, sign INTEGER NOT NULL, turns INTEGER NOT NULL,
    example BLOB NOT NULL,
    PRIMARY KEY (window_start, window_end, agent, outcome, hint_code, hint_detail, sign)
);
INSERT INTO tallies
SELECT window_start, window_end, agent, outcome, hint_code(hint), hint_detail(hint), sign, sum(turns),
    max(example)
FROM old_tallies GROUP BY 1, 2, 3, 4, 5, 6, 7;

CREATE TABLE label_counts (
    window_start INTEGER NOT NULL, window_end INTEGER NOT NULL, agent TEXT NOT NULL, sign INTEGER NOT NULL,
    name TEXT NOT NULL, value TEXT NOT NULL, turns INTEGER NOT NULL, valid INTEGER NOT NULL,
    unanswered INTEGER NOT NULL, weight REAL NOT NULL, valid_weight REAL NOT NULL,
    with_figures INTEGER NOT NULL DEFAULT 0, tool_errors INTEGER NOT NULL DEFAULT 0,
    cut_off INTEGER NOT NULL DEFAULT 0, seconds REAL NOT NULL DEFAULT 0,
    seconds_squared REAL NOT NULL DEFAULT 0, with_tokens INTEGER NOT NULL DEFAULT 0,
    tokens REAL NOT NULL DEFAULT 0, tokens_squared REAL NOT NULL DEFAULT 0, rated INTEGER NOT NULL DEFAULT 0,
    thumbs_down INTEGER NOT NULL DEFAULT 0, unread INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (window_start, window_end, agent, sign, name, value)
);

ALTER TABLE requests RENAME TO old_requests;
CREATE TABLE requests (
    trace_id BLOB NOT NULL, span_ids BLOB NOT NULL, judge INTEGER NOT NULL, thumbs_down INTEGER,
    expected INTEGER NOT NULL, at REAL NOT NULL, UNIQUE (trace_id, span_ids, judge)
);
INSERT INTO requests SELECT trace_id, span_ids, 1, NULL, 0, at FROM old_requests;

DROP TABLE old_requests;
DROP TABLE old_dispositions
"""
_LEAST_DRAWN = 9  # The smallest baseline and its spare draws, in format 1.


def migrations(queue: Queue, seed: int) -> list[state.Migration]:
    return [_FORMAT_1, partial(_to_format_2, queue), partial(_to_format_3, seed)]


def upgrade_unused(state_dir: Path) -> None:
    """Upgrade the file for a command that reads it before the new `serve` has started."""
    settings = Settings(state_dir=state_dir)
    try:
        with state.exclusive(state_dir), closing(Queue(settings, Metrics())) as queue:
            IntakeFile(state_dir, migrations(queue, settings.seed)).close()
    except state.StateInUseError:
        raise ForwarderError(
            f"{state_dir} is in use by an older otel-eval-forwarder. Upgrade `serve` first, or run this "
            "command from that release."
        ) from None


def _to_format_3(seed: int, db: sqlite3.Connection) -> None:
    db.create_function("hint_code", 1, lambda sentence: coded_hint(sentence)[0])
    db.create_function("hint_detail", 1, lambda sentence: coded_hint(sentence)[1])
    db.create_function("version_of", 2, version_of)
    state.run_script(db, _FORMAT_3)
    _count_by_label(db)
    _limit_old_draws(db, seed)


def _count_by_label(db: sqlite3.Connection) -> None:
    groups: defaultdict[tuple[int, int, str, int], list[Any]] = defaultdict(list)
    for start, end, agent, outcome, hint, version, sign, turns, _ in db.execute("SELECT * FROM old_tallies"):
        groups[start, end, agent, sign].append((outcome, hint, version, turns))
    insert = """INSERT INTO label_counts (window_start, window_end, agent, sign, name, value, turns, valid,
        unanswered, weight, valid_weight, unread) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"""
    for key, tallies in groups.items():
        for label, f in figures_by_label(key[2], tallies).items():
            db.execute(insert, (*key, *label, f.turns, f.valid, f.unanswered, f.turns, f.valid, f.unread))
    db.execute("DROP TABLE old_tallies")


def _limit_old_draws(db: sqlite3.Connection, seed: int) -> None:
    """Say how far the draw is complete in pools of format 1, whose other candidates are unusual turns."""
    pools: defaultdict[str, dict[int, Candidate]] = defaultdict(dict)
    pooled = "SELECT agent, id, record FROM candidates WHERE turn_id NOT IN (SELECT turn_id FROM shortlisted)"
    for agent, row, record in db.execute(pooled):
        pools[agent][row] = Candidate.FromString(record)
    learned = dict(db.execute("SELECT agent, record FROM learned"))
    for agent, pool in pools.items():
        has_all = len(pool) == Learned.FromString(learned.get(agent, b"")).valid
        if has_all or len(pool) < _LEAST_DRAWN or any(one.HasField("complete_to") for one in pool.values()):
            continue
        limit = sorted(drawn_number(one, seed) for one in pool.values())[_LEAST_DRAWN - 1]
        for row, candidate in pool.items():
            candidate.complete_to = limit
            db.execute("UPDATE candidates SET record = ? WHERE id = ?", (candidate.SerializeToString(), row))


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


def coded_hint(sentence: str) -> tuple[str, str]:
    """The code and detail of a hint of format 2. A sentence that nothing tests for is kept as text."""
    if sentence.startswith("The run paused for an approval or an outside tool."):
        return "paused", ""
    if crash := re.fullmatch(r"The agent failed with (.*) before it answered\. Look at .*", sentence):
        return "crashed", crash[1]
    return ("text", sentence) if sentence else ("", "")


def version_of(agent: str, service_version: str) -> str:
    """The label `version` of a turn of format 2."""
    return split_version(agent)[1] or service_version


def figures_by_label(agent: str, tallies: Iterable[tuple[str, str, str, int]]) -> dict[Label, Figures]:
    """Takes tallies of format 2: each an outcome, a hint, a `service.version` and a number of turns."""
    counted = []
    for outcome, hint, service_version, turns in tallies:
        if outcome in ("no_agent_span", "filtered") or coded_hint(hint)[0] == "paused":
            continue
        valid = turns * (outcome in ("eligible", "duplicate"))
        figures = Figures(turns, valid, turns * (outcome == "no_response"), weight=turns, valid_weight=valid)
        if outcome in ("no_content", "broken_session"):
            figures = Figures(unread=turns)
        version = version_of(agent, service_version)
        counted.append(((("version", version),) if version else (), figures))
    return by_label(counted)


def upgraded(shortlist: Shortlist) -> Shortlist:
    """The shortlist in today's format. Replicas of format 2 go on publishing during a rolling upgrade."""
    if shortlist.format:
        return shortlist
    for tallies, labels in (
        (shortlist.tallies, shortlist.labels),
        (shortlist.corrections, shortlist.label_corrections),
    ):
        for tally in tallies:
            tally.hint_code, tally.hint_detail = coded_hint(tally.format_2_hint)
        old = ((one.outcome, one.format_2_hint, one.format_2_version, one.traces) for one in tallies)
        labels.extend(as_records(figures_by_label(shortlist.agent, old)))
    shortlist.format = SHORTLIST_FORMAT
    return shortlist

"""The ordered migrations of a SQLite file."""

import sqlite3
from contextlib import closing

import pytest

from otel_eval_forwarder import state
from otel_eval_forwarder.errors import ForwarderError

FIRST = "CREATE TABLE notes (text TEXT); -- One note; no more.\nINSERT INTO notes VALUES ('a;b')"


def second(db):
    state.run_script(db, "ALTER TABLE notes ADD COLUMN size INTEGER; UPDATE notes SET size = length(text)")


def notes(directory, *migrations):
    with closing(state.open_sqlite(state.private_file(directory, "notes.db"), migrations)) as db:
        return db.execute("SELECT * FROM notes").fetchall()


def test_each_migration_runs_once_and_in_order(tmp_path):
    assert notes(tmp_path, FIRST) == [("a;b",)]
    assert notes(tmp_path, FIRST, second) == notes(tmp_path, FIRST, second) == [("a;b", 3)]
    assert notes(tmp_path / "new", FIRST, second) == [("a;b", 3)]


def test_a_migration_that_fails_halfway_leaves_the_older_format(tmp_path):
    def failing(db):
        second(db)
        raise sqlite3.OperationalError("database or disk is full")

    with pytest.raises(ForwarderError, match="disk is full"):
        notes(tmp_path, FIRST, failing)
    assert notes(tmp_path, FIRST) == [("a;b",)]


def test_a_newer_format_is_refused(tmp_path):
    notes(tmp_path, FIRST, second)
    with pytest.raises(ForwarderError, match="has format 2"):
        notes(tmp_path, FIRST)

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.counts import take_back
from otel_eval_forwarder.ledger.selections import SERVE, Selection, record_selection
from otel_eval_forwarder.model.outcomes import PAUSED
from otel_eval_forwarder.model.windows import Window
from otel_eval_forwarder.records.v1.shortlist_pb2 import Tally


def record(ledger, *tallies, start=0):
    with ledger.write() as db:
        selection = Selection("a", SERVE, Window(start, start + 10), tallies, [], [])
        record_selection(db, selection, now=start + 10, dry_run=False, replica="r")


def rows(ledger, table, *columns):
    with ledger.read() as db:
        return sorted(map(tuple, db.execute(table.select().with_only_columns(table.c[columns]))))


def test_each_fix_keeps_its_own_count_and_a_pause_is_not_unanswered(ledger):
    record(
        ledger,
        Tally(outcome="no_content", hint="one", traces=20, version="1"),
        Tally(outcome="no_content", hint="one", traces=10, version="2"),
        Tally(outcome="no_content", hint="other", traces=1),
        Tally(outcome="no_response", hint=PAUSED, traces=4, version="2"),
        Tally(outcome="no_response", hint="failed", traces=2, version="2"),
    )
    assert rows(ledger, tables.refusals, "traces", "hint") == [
        (1, "other"),
        (2, "failed"),
        (4, PAUSED),
        (30, "one"),
    ]
    assert rows(ledger, tables.selections, "received", "unanswered") == [(37, 2)]
    assert rows(ledger, tables.versions, "version", "turns", "unanswered") == [("2", 6, 2)]


def test_a_correction_comes_off_its_own_window_and_never_goes_below_zero(ledger):
    for start in (0, 10):
        record(
            ledger,
            Tally(outcome="no_response", hint="h", traces=2),
            Tally(outcome="eligible", traces=3),
            start=start,
        )
    with ledger.write() as db:
        take_back(
            db,
            "a",
            10,
            [Tally(outcome="no_response", hint="h", traces=5), Tally(outcome="eligible", traces=1)],
        )
    assert rows(ledger, tables.selections, "window_start", "received", "valid", "unanswered") == [
        (0, 5, 3, 2),
        (10, 2, 2, 0),
    ]
    assert rows(ledger, tables.refusals, "traces") == [(2,)]

from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.ledger.counts import take_back
from otel_eval_forwarder.ledger.selections import SERVE, Selection, record_selection
from otel_eval_forwarder.model.labels import MAX_VALUES
from otel_eval_forwarder.model.windows import Window
from otel_eval_forwarder.records.v1.shortlist_pb2 import LabelCount, Shortlist, Tally


def record(ledger, *tallies, start=0, labels=()):
    with ledger.write() as db:
        selection = Selection("a", SERVE, Window(start, start + 10), tallies, [], [], labels=labels)
        record_selection(db, selection, now=start + 10, dry_run=False, replica="r")


def rows(ledger, table, *columns):
    with ledger.read() as db:
        return sorted(map(tuple, db.execute(table.select().with_only_columns(table.c[columns]))))


def test_each_fix_keeps_its_own_count_and_a_pause_is_not_unanswered(ledger):
    record(
        ledger,
        Tally(outcome="no_content", hint_code="content_off", hint_detail="one", traces=20),
        Tally(outcome="no_content", hint_code="content_off", hint_detail="one", traces=10),
        Tally(outcome="no_content", hint_code="content_off", hint_detail="other", traces=1),
        Tally(outcome="no_response", hint_code="paused", traces=4),
        Tally(outcome="no_response", hint_code="crashed", hint_detail="KeyError", traces=2),
    )
    assert rows(ledger, tables.refusals, "traces", "hint_code", "hint_detail") == [
        (1, "content_off", "other"),
        (2, "crashed", "KeyError"),
        (4, "paused", ""),
        (30, "content_off", "one"),
    ]
    assert rows(ledger, tables.selections, "received", "unanswered") == [(37, 2)]


def test_replicas_counts_are_added_and_only_the_commonest_values_stay_apart(ledger):
    rare = [LabelCount(name="tier", value=f"t{n:03}", turns=1, seconds=2) for n in range(MAX_VALUES + 9)]
    record(ledger, labels=[*rare, *[LabelCount(name="tier", value="top", turns=7)] * 2])
    counted = {value: rest for value, *rest in rows(ledger, tables.label_counts, "value", "turns", "seconds")}
    assert (len(counted), counted["top"], counted["(other)"]) == (MAX_VALUES + 1, [14, 0], [10, 20])


def test_a_correction_comes_off_its_own_window_and_never_goes_below_zero(ledger):
    for start in (0, 10):
        tallies = Tally(outcome="no_response", traces=2), Tally(outcome="eligible", traces=3)
        labels = [LabelCount(name="model", value="m", turns=5, valid=3, unanswered=2)]
        record(ledger, *tallies, start=start, labels=labels)
    wrong = Shortlist(
        agent="a",
        window_start=10,
        corrections=[Tally(outcome="no_response", traces=5), Tally(outcome="eligible", traces=1)],
        label_corrections=[
            LabelCount(name="model", value="m", turns=1, valid=1),
            LabelCount(name="model", value="m", turns=3, unanswered=3),
        ],
    )
    with ledger.write() as db:
        take_back(db, wrong)
    assert rows(ledger, tables.selections, "window_start", "received", "valid", "unanswered") == [
        (0, 5, 3, 2),
        (10, 2, 2, 0),
    ]
    assert rows(ledger, tables.refusals, "traces") == [(2,)]
    assert rows(ledger, tables.label_counts, "turns", "valid", "unanswered") == [(4, 2, 2), (5, 3, 2)]

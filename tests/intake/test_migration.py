"""An `intake.db` that the release itself wrote opens whole."""

import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from otel_eval_forwarder import kill_points
from otel_eval_forwarder.intake.view import find_decisions, open_tallies
from otel_eval_forwarder.ledger import tables
from tests.support.released import released_python
from tests.support.replica import MIDNIGHT
from tests.support.traffic import agent_span, export, trace_id, traces

VALID = [0, 1, 2, *range(10, 15), *range(20, 25), 30]


@pytest.fixture(scope="module")
def written(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    python, variables = released_python(release)
    script = Path(__file__).with_name("write_format_1.py")
    subprocess.run([*python, script, folder / "state"], env=os.environ | variables, check=True, timeout=120)
    return folder / "state"


@pytest.fixture
def state(written, tmp_path):
    return shutil.copytree(written, tmp_path / "state")


def test_commands_read_it_before_it_is_migrated(state):
    assert {(one.outcome, one.traces) for one in open_tallies(state)} == {("eligible", 5), ("no_response", 1)}
    reasons = [[one.reason for one in find_decisions(state, trace_id(number))] for number in (1, 10, 20)]
    assert reasons == [["published"], ["candidate"], []]


@pytest.mark.parametrize("interrupted", [False, True])
def test_nothing_is_lost_or_counted_again(state, replica, monkeypatch, time, interrupted):
    def fail(name):
        if name == "migrating intake.db":
            raise KeyboardInterrupt

    if interrupted:
        with monkeypatch.context() as patched:
            patched.setattr(kill_points, "observers", [fail])
            with pytest.raises(KeyboardInterrupt):
                replica()
    sidecar = replica(budget=100)
    assert sidecar.queue.queued([trace_id(n) for n in VALID]).keys() == {trace_id(1), trace_id(2)}
    assert sidecar.queue.delivered([trace_id(n) for n in VALID]) == {trace_id(0)}
    sidecar.take(traces([0, 10, 15, 20, 30], end=MIDNIGHT))
    sidecar.close_window()
    assert sorted(pick.trace_id for pick in sidecar.picks) == sorted(trace_id(n).hex() for n in VALID)
    assert sum(selection.valid for selection in sidecar.selections) == len(VALID)
    assert {(one.outcome, one.traces) for one in sidecar.rows(tables.refusals)} == {
        ("no_response", 1),
        ("no_agent_span", 1),
    }


def test_a_session_goes_on_across_the_upgrade(state, replica):
    sidecar = replica(budget=100)
    sidecar.take(export([agent_span(10, text="And then?", span_id=b"2" * 8, end=MIDNIGHT + 600)]))
    assert len(find_decisions(state, trace_id(10))) == 2


def test_counts_hints_and_versions_of_format_2_are_kept_and_can_be_corrected(
    release_2, replica, tmp_path, time
):
    python, variables = released_python(release_2)
    script, state = Path(__file__).with_name("write_format_2.py"), tmp_path / "state"
    subprocess.run([*python, script, state], env=os.environ | variables, check=True, timeout=120)
    (crash,) = find_decisions(state, trace_id(3))
    assert (crash.hint_code, crash.hint_detail) == ("crashed", "TimeoutError")

    time.advance(900)
    sidecar = replica(budget=100)
    sidecar.take(export(agent_span(number, span_id=b"workflow") for number in (4, 12)) + traces([1, 10]))
    sidecar.close_window()
    assert {pick.trace_id for pick in sidecar.picks} == {trace_id(n).hex() for n in (1, 2, 4, 10, 12, 20)}
    refused, labelled = Counter(), Counter()
    for row in sidecar.rows(tables.refusals):
        refused[row.outcome, row.hint_code] += row.traces
    assert refused == {("no_response", "crashed"): 2, ("no_agent_span", "text"): 1, ("no_content", "text"): 1}
    for row in sidecar.rows(tables.label_counts):
        labelled.update({(row.value, "turns"): row.turns, (row.value, "unanswered"): row.unanswered})
    assert [labelled[version, "unanswered"] for version in ("", "1", "2")] == [2, 1, 1]
    assert [labelled[version, "turns"] for version in ("", "1", "2")] == [8, 3, 3]

"""Traces that hold many turns, or whose spans come slowly."""

from collections import Counter

import pytest

from otel_eval_forwarder.intake.view import find_decisions, open_tallies
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.turns.stored import stored_turn
from tests.support.replica import HOUR, NEVER_CALLED
from tests.support.traffic import ROOT, agent_span, child_span, export, sentence, span, trace_id, traces

REMOTE_PARENT = 0x300
CALL = '[{"role": "assistant", "parts": [{"type": "tool_call", "id": "1", "name": "look", "arguments": {}}]}]'


def remote(made):
    made.flags = REMOTE_PARENT
    return made


def turn(index, parent=b"p" * 8, agent="support", **options):
    """The spans of one turn of trace 1: its agent span comes last."""
    own, end = f"a{index:07}".encode(), 100 + 10 * index
    child = span(1, span_id=f"c{index:07}".encode(), parent=own, end=end)
    return [child, agent_span(1, agent, sentence(index), span_id=own, parent=parent, end=end, **options)]


def session_turn(index, **options):
    child, agent = turn(index, **options)
    return export([child, remote(agent)])


def requests_picked(sidecar):
    return sorted(
        stored_turn(bytes.fromhex(r.turn_id), r.content).user_text for r in sidecar.rows(tables.contents)
    )


def in_the_ledger(sidecar):
    counts = Counter(valid=sum(selection.valid for selection in sidecar.selections))
    for refusal in sidecar.rows(tables.refusals):
        counts[refusal.outcome] += refusal.traces
    assert counts.total() == sum(selection.received for selection in sidecar.selections)
    return +counts


@pytest.mark.parametrize("restarting", [False, True])
def test_a_session_s_turns_are_counted_and_picked_apart_however_often_they_are_resent(replica, restarting):
    sidecar = replica()
    for index in (0, 1, 0, 2, 3, 2):
        sidecar.take(session_turn(index))
        if restarting:
            sidecar.restart()
    sidecar.take(b"".join(map(session_turn, range(4))))
    sidecar.close_window()
    assert sidecar.counted == {("support", "eligible"): 4}
    assert requests_picked(sidecar) == sorted(map(sentence, range(4)))
    assert {(pick.trace_id, pick.many_turns) for pick in sidecar.picks} == {(trace_id(1).hex(), True)}
    assert len(find_decisions(sidecar.settings.state_dir, trace_id(1))) == 4


def test_the_next_turn_s_early_spans_stay_with_that_turn(replica):
    sidecar, (child, agent) = replica(), turn(1)
    sidecar.take(session_turn(0) + export([child]))
    assert (sidecar.counted.total(), sidecar.intake.open_traces) == (1, 1)
    sidecar.take(export([remote(agent)]))
    assert (sidecar.counted, sidecar.intake.open_traces) == ({("support", "eligible"): 2}, 0)


def test_turns_under_a_root_that_ended_long_ago_do_not_wait_for_it(replica):
    sidecar = replica()
    sidecar.take(export([span(1, "GET /socket"), *turn(0, ROOT)]))
    sidecar.take(export(turn(1, ROOT)))
    assert sidecar.counted == {("support", "eligible"): 2}


def test_a_job_with_more_spans_than_a_trace_may_hold(replica):
    sidecar = replica(max_trace_spans=40, budget=100)
    for index in range(60):
        assert not sidecar.send(export(turn(index, ROOT))).count
        sidecar.wait(1)
    sidecar.take(export([span(1, "job")]))
    sidecar.close_window()
    assert requests_picked(sidecar) == sorted(map(sentence, range(60)))


def test_a_job_that_passes_the_limit_in_one_export_keeps_its_agent_spans(replica):
    sidecar = replica(max_trace_spans=40, budget=100)
    assert sidecar.send(export(one for index in range(30) for one in turn(index, ROOT))).count
    sidecar.wait(300)
    sidecar.close_window()
    assert requests_picked(sidecar) == sorted(map(sentence, range(30)))


def test_where_nothing_is_delivered_the_first_turn_is_refused_with_the_second(replica):
    sidecar = replica(foundry_endpoint=NEVER_CALLED)
    for index in range(2):
        sidecar.take(session_turn(index))
    sidecar.close_window()
    assert (sidecar.picks, in_the_ledger(sidecar)) == ([], {"content_elsewhere": 2})


@pytest.mark.parametrize("pause", [400, HOUR + 5, 5 * HOUR])
def test_a_slow_run_is_read_again_and_its_count_corrected(replica, pause):
    sidecar = replica()
    sidecar.send(export([child_span(1)]))
    sidecar.wait(300)
    assert sidecar.counted == {("shop", "no_agent_span"): 1}
    sidecar.wait(pause - 300)
    sidecar.restart()
    sidecar.take(traces([1]))
    assert sidecar.counted == {("support", "eligible"): 1}
    sidecar.close_window()
    assert (in_the_ledger(sidecar), len(sidecar.picks)) == ({"valid": 1}, 1)
    assert open_tallies(sidecar.settings.state_dir) == []


@pytest.mark.parametrize("parent_is_remote", [False, True])
def test_a_sub_agent_that_ended_first_gives_way_to_its_caller(replica, parent_is_remote):
    sidecar, helper = replica(), agent_span(1, "helper", "Look it up.", span_id=b"h" * 8, parent=b"t" * 8)
    sidecar.send(export([remote(helper) if parent_is_remote else helper]))
    sidecar.wait(400)
    sidecar.take(export([span(1, "execute_tool ask", span_id=b"t" * 8, parent=ROOT), agent_span(1)]))
    sidecar.close_window()
    assert sidecar.counted == {("support", "eligible"): 1}
    assert [(pick.agent, pick.turn_id) for pick in sidecar.picks] == [("support", trace_id(1).hex())]


def test_a_sub_agent_that_ends_after_its_caller_is_no_turn(replica):
    sidecar = replica()
    sidecar.take(traces([1]))
    sidecar.send(export([agent_span(1, "helper", "Log it.", span_id=b"h" * 8, parent=ROOT)]))
    sidecar.wait(400)
    assert sidecar.counted == {("support", "eligible"): 1}


@pytest.mark.parametrize("pause", [20, 400])
def test_a_tool_loop_that_pauses_under_a_remote_parent(replica, pause):
    sidecar, first = replica(), turn(0, attributes={"gen_ai.output.messages": CALL})[1]
    result = '[{"role": "tool", "parts": [{"type": "tool_call_response", "id": "1", "response": "ok"}]}]'
    sidecar.send(export([remote(first)]))
    sidecar.wait(pause)
    sidecar.take(export([remote(turn(1, attributes={"gen_ai.input.messages": result})[1])]))
    sidecar.close_window()
    assert (sidecar.counted, requests_picked(sidecar)) == ({("support", "eligible"): 1}, [sentence(0)])


def test_a_root_that_comes_after_the_timeout_changes_no_count_and_frees_the_spans(replica):
    sidecar = replica(budget=0)
    sidecar.send(export(turn(0, ROOT)))
    sidecar.wait(300)
    assert sidecar.gauge("held_bytes") > 0
    sidecar.take(export([span(1, "POST /")]))
    assert (sidecar.counted, sidecar.gauge("held_bytes")) == ({("support", "eligible"): 1}, 0)
    assert sidecar.gauge("corrected_traces_total") == 0


def test_unfinished_traces_take_no_room_once_they_have_timed_out(replica):
    sidecar = replica(max_open_traces=40)
    for start in range(0, 200, 40):
        sidecar.send(export(map(child_span, range(start, start + 40))))
        sidecar.wait(300)
    kept = sidecar.gauge("held_bytes")
    sidecar.wait(HOUR)
    assert (sidecar.counted.total(), sidecar.gauge("held_bytes")) == (200, 0)
    assert 0 < kept < 15 * len(export([child_span(0)]))


def test_a_resent_export_does_not_count_against_a_trace_s_limits(replica):
    sidecar, children = replica(max_trace_spans=50), export(child_span(0, index) for index in range(2, 40))
    assert [sidecar.send(children).count for _ in range(3)] == [0, 0, 0]


@pytest.mark.parametrize("too_much", ["photo", "spans"])
def test_size_alone_refuses_nothing_when_the_sidecar_writes_the_copy(replica, too_much):
    sidecar = replica(
        max_trace_spans=20, max_trace_bytes=100_000, foundry_endpoint=NEVER_CALLED, judge="inline"
    )
    if too_much == "photo":
        sidecar.send(traces([1], attributes={"upload": "data:image/png;base64," + "iVBO" * 100_000}))
    else:
        sidecar.send(export([*(child_span(1, index) for index in range(2, 40)), agent_span(1)]))
    sidecar.wait(10)
    sidecar.close_window()
    assert requests_picked(sidecar) == [sentence(1)]

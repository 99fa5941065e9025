"""When a trace is decided, and that it is decided once."""

import pytest

from otel_eval_forwarder.intake import settling
from otel_eval_forwarder.ledger.tables import contents
from otel_eval_forwarder.otlp.bundles import unpack
from otel_eval_forwarder.turns.reader import read_turns
from otel_eval_forwarder.turns.trace import load
from tests.support.traffic import ROOT, agent_span, child_span, export, messages, span, trace_id, traces

ONE = {("support", "eligible"): 1}
REMOTE_PARENT = 0x300


def test_a_whole_trace_settles_once_it_is_quiet(replica):
    sidecar = replica()
    sidecar.send(traces([1]))
    sidecar.wait(9)
    sidecar.send(export([child_span(1)]))
    sidecar.wait(9)
    assert not sidecar.counted
    sidecar.wait(1)
    assert sidecar.counted == ONE


def test_children_wait_for_the_agent_span_of_a_long_run(replica):
    sidecar = replica()
    for index in range(2, 8):
        sidecar.send(export([child_span(1, index)]))
        sidecar.wait(200)
    sidecar.take(traces([1]))
    assert sidecar.counted == ONE


def test_a_handoff_with_a_minute_between_its_agents_is_one_trace(replica):
    sidecar = replica()
    sidecar.send(export([agent_span(1, "triage", answer="", span_id=b"a" * 8, parent=ROOT, end=100)]))
    sidecar.wait(60)
    sidecar.take(
        export([agent_span(1, "billing", span_id=b"b" * 8, parent=ROOT, end=160), span(1, "POST /")])
    )
    assert sidecar.counted == {("triage", "eligible"): 1}


def test_a_trace_whose_root_never_arrives_is_still_eligible(replica):
    sidecar = replica()
    sidecar.take(traces([1], parent=b"r" * 8))
    assert not sidecar.counted
    sidecar.wait(290)
    assert sidecar.counted == ONE


def test_a_remote_parent_is_not_waited_for(replica):
    sidecar, agent = replica(), agent_span(1, parent=b"r" * 8)
    agent.flags = REMOTE_PARENT
    sidecar.take(export([agent]))
    assert sidecar.counted == ONE


def test_a_client_s_and_a_server_s_agent_span_make_one_decision(replica):
    sidecar = replica()
    sidecar.send(export([agent_span(1, span_id=b"s" * 8, parent=ROOT)]))
    sidecar.take(traces([1]))
    sidecar.close_window()
    assert (sidecar.counted, len(sidecar.picks)) == (ONE, 1)


def test_a_trace_that_never_goes_quiet_settles_within_an_hour(replica):
    sidecar = replica(settle_seconds=100)
    for index in range(2, 46):
        sidecar.send(export([child_span(1, index)]))
        sidecar.wait(90)
    assert sidecar.counted.total() == 1


@pytest.mark.parametrize("late", [traces([1]), export([child_span(1)])], ids=["resent", "late"])
def test_a_span_after_the_decision_makes_no_second_one(replica, late):
    sidecar = replica()
    sidecar.take(traces([1]))
    sidecar.close_window()
    sidecar.restart()
    sidecar.send(late)
    sidecar.wait(600)
    sidecar.close_window()
    assert (sidecar.counted, len(sidecar.picks)) == (ONE, 1)


def test_a_restart_with_a_full_buffer_decides_each_trace_once(replica):
    sidecar = replica(budget=10)
    sidecar.take(traces(range(500)))
    sidecar.send(traces(range(500, 1000)))
    sidecar.restart()
    sidecar.take(traces(range(400, 700)))
    sidecar.close_window()
    assert sidecar.counted.total() == sidecar.selections[0].received == 1000
    assert len(sidecar.picks) == 10


def test_a_restart_changes_no_trace_s_chance_of_the_baseline(replica, tmp_path):
    steady, crashing = (replica(state_dir=tmp_path / name) for name in ("steady", "crashing"))
    for start in range(0, 1500, 300):
        crashing.send(traces(range(start, start + 300)))
        steady.take(traces(range(start, start + 300)))
        crashing.step()
        crashing.restart()
    steady.close_window()
    crashing.step()
    drawn = [{pick.trace_id for pick in one.picks if pick.kind == "baseline"} for one in (steady, crashing)]
    assert drawn[0] == drawn[1]
    assert len(drawn[0]) == 5


def test_how_spans_are_batched_changes_no_pick(replica, tmp_path):
    whole, apart, late = three = [replica(state_dir=tmp_path / name) for name in ("whole", "apart", "late")]
    said = {"gen_ai.output.messages": messages("assistant", "Here is how.")}
    agents = export(agent_span(n, end=100) for n in range(200))
    children = export(child_span(n, end=100, attributes=said) for n in range(200))
    whole.send(children + agents)
    for sidecar, parts in ((apart, (children, agents)), (late, (agents, children))):
        for part in parts:
            sidecar.send(part)
    whole.time.advance(10)
    for one in three:
        one.settle()
    whole.close_window()
    for one in three:
        one.step()
    picks = [{(pick.trace_id, pick.decision) for pick in one.picks} for one in three]
    assert picks[0] == picks[1] == picks[2]
    assert all(len(load(b"", unpack(row.content)).spans) == 2 for one in three for row in one.rows(contents))


def test_a_fault_in_reading_one_trace_costs_no_other(replica, monkeypatch, caplog):
    def faulty(trace, *rest):
        if trace == trace_id(0):
            raise KeyError("a prompt")
        return read_turns(trace, *rest)

    monkeypatch.setattr(settling, "read_turns", faulty)
    sidecar = replica()
    sidecar.take(traces([0, 1], answer=""))
    assert sidecar.counted == {("(unknown)", "broken_session"): 1, ("support", "no_response"): 1}
    assert ("KeyError" in caplog.text, "a prompt" in caplog.text) == (True, False)


def test_the_judge_s_own_traces_and_probes_can_be_filtered(replica):
    sidecar = replica(deny_agents="*-judge", exclude_attributes="url.path=/health*")
    sidecar.send(traces([1], "quality-judge") + traces([2], attributes={"url.path": "/healthz"}))
    sidecar.take(traces([3]))
    assert sidecar.counted == ONE | {("quality-judge", "filtered"): 1, ("support", "filtered"): 1}

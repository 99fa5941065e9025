"""Each limit, at it and past it."""

import json
import sys

import pytest

from otel_eval_forwarder.errors import StoreUnavailableError
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.otlp.bundles import Rejections, split
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.turns.judged import CUT_MARK
from otel_eval_forwarder.turns.stored import stored_turn
from tests.support.replica import NEVER_CALLED
from tests.support.sidecar import Sidecar
from tests.support.traffic import agent_span, child_span, export, messages, trace_id, traces

AS_SENT = {"foundry_endpoint": NEVER_CALLED}  # The sidecar writes no copy, so it cannot shorten one.


def children(count, start=2):
    return [child_span(0, index) for index in range(start, start + count)]


@pytest.mark.parametrize(("extra", "outcome"), [(0, "eligible"), (1, "too_large")])
def test_spans_in_a_trace(replica, extra, outcome):
    sidecar = replica(**AS_SENT, max_trace_spans=50)
    sidecar.send(export(children(49 + extra)))
    assert sidecar.send(traces([0])).count == extra
    sidecar.wait(300)
    assert sidecar.counted == {("support", outcome): 1}


@pytest.mark.parametrize(("extra", "outcome"), [(0, "eligible"), (1, "too_large")])
def test_bytes_in_a_trace(replica, extra, outcome):
    whole = export([*children(5), agent_span(0)])
    sidecar = replica(
        **AS_SENT, max_trace_bytes=len(split(Signal.TRACES, whole, Rejections())[0].bundle) - extra
    )
    assert ("MAX_TRACE_BYTES" in sidecar.send(whole).cause) == bool(extra)
    sidecar.wait(300)
    assert sidecar.counted == {("support", outcome): 1}


def test_a_trace_of_50_000_spans_is_bounded_and_the_small_ones_are_still_sampled(replica):
    sidecar, sizes = replica(**AS_SENT), []
    for part in range(10):
        sidecar.send(export([*children(5_000, 2 + 5_000 * part), agent_span(part + 1, "small")]))
        sizes.append(sidecar.intake.size)
    assert sizes[-1] < 1.1 * sizes[1]
    sidecar.send(traces([0], "huge"))
    sidecar.wait(300)
    sidecar.close_window()
    assert sidecar.counted == {("small", "eligible"): 10, ("huge", "too_large"): 1}
    assert len(sidecar.picks) == 10


@pytest.mark.parametrize("where", ["tool.call.result", "other"])
def test_megabytes_of_tool_output_are_accepted(replica, where):
    sidecar = replica()
    assert not sidecar.send(traces([1], attributes={f"gen_ai.{where}": "x" * 5_000_000})).count
    sidecar.wait(10)
    assert sidecar.counted == {("support", "eligible"): 1}


def test_open_traces(replica):
    sidecar = replica(max_open_traces=20)
    sidecar.send(traces(range(19)))
    sidecar.send(traces([19]))
    with pytest.raises(StoreUnavailableError, match="MAX_OPEN_TRACES"):
        sidecar.send(traces([20]))
    sidecar.take(export([child_span(3)]))  # An open trace can still be finished.
    sidecar.take(traces([20]))
    assert sidecar.counted.total() == 21


def test_intake_bytes(replica):
    sidecar = replica(max_intake_bytes=2_000)
    sidecar.send(traces(range(30)))
    with pytest.raises(StoreUnavailableError, match="MAX_INTAKE_BYTES"):
        sidecar.send(traces([30]))
    sidecar.wait(10)
    sidecar.close_window()
    sidecar.take(traces([30]))
    assert sidecar.counted.total() == 31


def test_exporters_are_pushed_back_while_settling_is_behind(replica, time):
    sidecar = replica()
    sidecar.send(traces([1]))
    time.advance(16)
    with pytest.raises(StoreUnavailableError, match="behind"):
        sidecar.send(traces([2]))
    sidecar.settle()
    sidecar.take(traces([2]))
    assert sidecar.counted.total() == 2


def test_agents_and_so_metric_labels(replica):
    sidecar = replica(max_agents=5, budget=2)
    for window in range(3):
        sidecar.take(export(agent_span(n, f"agent{n}") for n in range(100 * window, 100 * window + 40)))
        assert sidecar.counted["(other)", "eligible"] >= 35
        sidecar.close_window()
        assert len(sidecar.counted) <= 6
    assert (len(sidecar.selections), len(sidecar.picks)) == (3 * 6, 3 * (2 + 2))


def test_an_agent_past_the_limit_on_agents_keeps_a_budget_of_its_own(replica):
    sidecar = replica(max_agents=1, budget=5, agent_budgets="muted=0,small=1")
    for start, agent in enumerate(["first", "muted", "small:1", "small:2"]):
        sidecar.take(traces(range(100 * start, 100 * start + 10), agent))
    sidecar.close_window()
    assert {selection.agent: selection.chosen for selection in sidecar.selections} == {
        "first": 5,
        "muted": 0,
        "small": 1,
    }


def test_a_trace_that_was_being_read_at_two_deaths_is_set_aside(tmp_path):
    deadly = f"""
import os
from otel_eval_forwarder.cli import main
from otel_eval_forwarder.intake import settling
read, deadly = settling.read_turns, {trace_id(2)!r}
settling.read_turns = lambda one, *rest: os.kill(os.getpid(), 9) if one == deadly else read(one, *rest)
main()
"""
    with Sidecar(tmp_path, command=(sys.executable, "-c", deadly, "serve")) as sidecar:
        sidecar.send(traces([1, 2, 3]))
        assert [sidecar.process.wait(60), sidecar.launch().process.wait(60)] == [-9, -9]
        sidecar.start().settled(3)
        assert [sidecar.metric("traces_total", outcome=one) for one in ("eligible", "set_aside")] == [2, 1]
        assert f"{trace_id(2).hex()} is set aside" in sidecar.log


def test_a_long_result_loses_its_middle_and_the_turn_can_still_be_judged(replica):
    rows = [{"row": n} for n in range(300_000)]
    parts = [
        {"type": "tool_call_response", "id": "1", "response": one} for one in (rows, "é" * 10**6, {"a": 1})
    ]
    call = {"role": "assistant", "parts": [{"type": "tool_call", "id": "1", "name": "query"}]}
    output = [call, {"role": "tool", "parts": parts}, *json.loads(messages("assistant", "Done."))]
    sidecar = replica()
    assert not sidecar.send(traces([1], attributes={"gen_ai.output.messages": json.dumps(output)})).count
    sidecar.wait(10)
    sidecar.close_window()
    (stored,) = sidecar.rows(tables.contents)
    turn = stored_turn(trace_id(1), stored.content)
    table, text, small = (result.response for result in turn.results)
    assert (table[:12], table[-16:], CUT_MARK in table) == ('[{"row": 0},', '{"row": 299999}]', True)
    assert (set(text.replace(CUT_MARK + " ", "")), small, turn.answer) == ({"é"}, {"a": 1}, "Done.")


def test_values_in_a_trace(replica):
    sidecar, crowded = replica(), agent_span(1)
    crowded.attributes.add(key="other").value.string_value = "," * 1000
    crowded.attributes.extend([crowded.attributes[-1]] * 900)
    assert "400,000 events, attributes and JSON values" in sidecar.send(export([crowded])).cause
    sidecar.wait(300)
    assert sidecar.counted == {("support", "eligible"): 1}  # Its agent span's short attributes were kept.

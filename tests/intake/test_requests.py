"""Turns that must be judged whatever the sampler thinks."""

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from otel_eval_forwarder.errors import StoreUnavailableError
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.selection.requests import Requests
from tests.intake.test_turns import session_turn
from tests.support.sidecar import Sidecar, fetch, rows
from tests.support.traffic import ROOT, child_span, export, trace_id, traces, web_span

DOWN = {"user.feedback": "thumbs_down"}
RULE = {"always_judge": "user.feedback=*down", "budget": 0, "hold_seconds": 0}


def requested(sidecar):
    return sorted(pick.trace_id for pick in sidecar.picks if pick.reason == "requested")


def hexes(*numbers):
    return sorted(trace_id(number).hex() for number in numbers)


def results(sidecar, number):
    return [reply.result for reply in sidecar.chooser.judge(trace_id(number))]


def feedback_span(number, parent=b"", value="thumbs_down"):
    made = web_span(number, span_id=b"f" * 8, parent=parent)
    made.attributes.add(key="user.feedback").value.string_value = value
    return made


def feedback(number, form):
    if form == "log":
        logs = ExportLogsServiceRequest()
        record = logs.resource_logs.add().scope_logs.add().log_records.add(trace_id=trace_id(number))
        record.attributes.add(key="user.feedback").value.string_value = "thumbs_down"
        return logs.SerializeToString(), Signal.LOGS
    made = feedback_span(number if form != "link" else -1, ROOT if form == "child" else b"")
    if form == "link":
        made.links.add(trace_id=trace_id(number), span_id=ROOT)
    return export([made]), Signal.TRACES


def test_a_match_on_any_of_a_turn_s_spans_is_picked_at_once(replica):
    sidecar = replica(**RULE)
    sidecar.send(export([child_span(2, attributes=DOWN)]))
    sidecar.wait(400)
    sidecar.take(
        traces([1], attributes=DOWN) + traces([2, 3]) + traces([4], attributes={"user.feedback": "up"})
    )
    assert requested(sidecar) == hexes(1, 2)
    sidecar.wait(1)
    assert sidecar.gauge("held_bytes") == 0


@pytest.mark.parametrize(
    ("kind", "value", "typed"), [("double_value", 0.0, "0"), ("bool_value", False, "False")]
)
def test_a_number_or_a_boolean_matches_as_people_type_it(replica, kind, value, typed):
    sidecar = replica(always_judge=f"liked={typed}", budget=0)
    spans = [child_span(1), child_span(2)]
    for span, given in zip(spans, (value, not value), strict=True):
        setattr(span.attributes.add(key="liked").value, kind, given)
    sidecar.take(export(spans) + traces([1, 2]))
    assert requested(sidecar) == hexes(1)


@pytest.mark.parametrize("form", ["span", "child", "link", "log"])
@pytest.mark.parametrize("delay", [-5, 3, 500])
def test_feedback_that_comes_apart_from_its_turn_survives_a_crash(replica, form, delay):
    sidecar = replica(**RULE | {"hold_seconds": 600})
    first, second = [(traces([1, 2]), Signal.TRACES), feedback(1, form)][:: 1 if delay > 0 else -1]
    sidecar.send(*first)
    sidecar.wait(abs(delay))
    sidecar.send(*second)
    sidecar.restart()
    sidecar.wait(10)
    sidecar.send(*feedback(1, form))
    sidecar.wait(300)
    assert (requested(sidecar), sidecar.counted["support", "eligible"]) == (hexes(1), 2)


def test_feedback_asks_for_the_turn_that_it_is_under_or_else_the_latest(replica):
    sidecar = replica(**RULE | {"hold_seconds": 600})
    for index in range(3):
        sidecar.take(session_turn(index))
    for parent in (b"a0000000", b""):
        sidecar.take(export([feedback_span(1, parent)]))
    picked = {(bytes.fromhex(pick.agent_span_id), pick.many_turns) for pick in sidecar.picks}
    assert picked == {(b"a0000000", True), (b"a0000002", True)}


def test_a_request_outlasts_a_ledger_that_is_away_and_a_pool_that_is_closed(replica, monkeypatch):
    def away(*_):
        raise StoreUnavailableError("Away.")

    sidecar = replica(budget=1, baseline_share=0)
    sidecar.take(traces([1]))
    with monkeypatch.context() as patched:
        patched.setattr(Requests, "record", away)
        with pytest.raises(StoreUnavailableError):
            results(sidecar, 1)
    sidecar.restart()
    sidecar.close_window()
    assert requested(sidecar) == hexes(1)


def test_by_hand_each_fate_has_its_answer(replica):
    sidecar = replica(budget=0, hold_seconds=60, request_budget=2)
    sidecar.take(traces([0]))
    sidecar.wait(60)
    sidecar.take(traces([1, 2]) + traces([3], answer=""))
    sidecar.send(traces([4]) + export([child_span(5)]))
    asked = [result for number in (1, 1, 4, 2, 3, 0, 5, 6) for result in results(sidecar, number)]
    assert asked == [
        *("requested", "already_picked", "requested", "over_budget"),
        *("refused", "content_gone", "waiting", "not_seen"),
    ]
    assert "HOLD_SECONDS" in sidecar.chooser.judge(trace_id(0))[0].message
    assert requested(sidecar) == hexes(1, 4)


def test_held_turns_are_bounded_in_bytes_and_can_be_purged(replica):
    sidecar = replica(budget=0, hold_seconds=600, max_hold_bytes=3_000)
    for number in range(30):
        sidecar.take(traces([number]))
    assert 2_000 < sidecar.gauge("held_bytes") <= 3_000
    assert sidecar.purge("trace", trace_id(28).hex()).erased == 1
    assert [results(sidecar, number) for number in (0, 28, 29)] == [["content_gone"]] * 2 + [["requested"]]


def test_the_command_and_its_route(tmp_path):
    with Sidecar(tmp_path, budget=0, hold_seconds=600) as sidecar:
        sidecar.send(traces([1]))
        (reply,) = rows(sidecar.run("judge", trace_id(1).hex().upper(), "--json"))
        assert (reply["agent"], reply["result"]) == ("support", "requested")
        unknown = sidecar.run("judge", trace_id(2).hex())
        assert (unknown.returncode, "no agent's trace" in unknown.stdout) == (1, True)
        assert [
            fetch(f"http://{sidecar.admin}/judge", body)[0] for body in (b"[]", b'{"trace_id": "x"}')
        ] == [400, 400]

"""Traffic that is no agent's."""

import pytest

from otel_eval_forwarder.intake import plain
from otel_eval_forwarder.intake.view import find_decisions
from otel_eval_forwarder.ledger import tables
from otel_eval_forwarder.otlp.bundles import unpack
from tests.support.traffic import ROOT, agent_span, export, trace_id, traces, web_span

PLAIN, VALID = ("shop", "no_agent_span"), ("support", "eligible")


def web(numbers, **options):
    return export(web_span(number, **options) for number in numbers)


def test_each_is_counted_once_and_can_be_explained(replica):
    sidecar = replica()
    for export_ in (web(range(50), span_id=b"q" * 8, parent=ROOT), web(range(50)), web(range(25, 75))):
        sidecar.send(export_)
        sidecar.wait(200)
        sidecar.restart()
    sidecar.wait(300)
    sidecar.send(web(range(75)))
    sidecar.close_window()
    assert sidecar.counted == {PLAIN: 75}
    assert [one.outcome for one in find_decisions(sidecar.settings.state_dir, trace_id(7))] == [
        "no_agent_span"
    ]


def test_they_take_neither_an_agent_s_room_nor_its_retention(replica, monkeypatch):
    monkeypatch.setattr(plain, "_WAITING_TRACES", 100)
    sidecar = replica(max_open_traces=10, max_decisions=20, max_intake_bytes=50_000, max_agents=1, budget=0)
    sidecar.take(traces([0]))
    for start in range(1000, 3000, 100):
        sidecar.send(web(range(start, start + 100)))
    assert sidecar.intake.unready_reason() is None
    sidecar.take(traces([1]))
    sidecar.wait(300)
    sidecar.intake.tidy(sidecar.time.now)
    sidecar.take(traces([0, 1]))
    assert (sidecar.counted[VALID], sidecar.counted.total()) == (2, 2002)
    explained = [bool(find_decisions(sidecar.settings.state_dir, trace_id(n))) for n in (1000, 2999)]
    assert explained == [False, True]


def test_they_are_accepted_while_agents_exports_must_wait(replica):
    sidecar = replica(max_open_traces=1)
    sidecar.send(traces([1]))
    assert sidecar.intake.unready_reason()
    assert not sidecar.send(web([2])).count


@pytest.mark.parametrize("gap", [-400, -5, 0, 5, 400])
def test_an_agent_s_web_span_is_no_trace_of_its_own_whenever_it_comes(replica, gap):
    sidecar, parts = replica(), [export([agent_span(1, span_id=b"a" * 8, parent=ROOT)]), web([1, 2])]
    for part in [b"".join(parts)] if gap == 0 else parts[:: 1 if gap > 0 else -1]:
        sidecar.send(part)
        sidecar.wait(abs(gap))
    sidecar.wait(300)
    sidecar.close_window()
    assert sidecar.counted == {VALID: 1, PLAIN: 1}
    (stored,) = sidecar.rows(tables.contents)
    assert (b"url.path" in unpack(stored.content)) == (gap > -400)


def test_excluded_ones_are_counted_as_such(replica):
    sidecar = replica(exclude_attributes="url.path=/health*")
    sidecar.send(web(range(3)) + web(range(3, 8), path="/healthz"))
    sidecar.wait(300)
    assert sidecar.counted == {PLAIN: 3, ("shop", "filtered"): 5}


def test_with_deliver_all_they_are_queued_before_they_are_acknowledged(replica):
    sidecar = replica(deliver="all")
    sidecar.send(web(range(5)))
    assert len(sidecar.queue.queued([trace_id(n) for n in range(5)])) == 5

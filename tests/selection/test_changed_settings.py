"""A restart with other settings renews no budget, and buys nothing that they exclude."""

import pytest

from tests.support.replica import HOUR
from tests.support.traffic import trace_id, traces


@pytest.mark.parametrize(("before", "after"), [(24, 12), (1, 24), (24, 1)])
def test_another_window_length(replica, before, after):
    for place, hours in enumerate([before, after]):
        with replica(budget=15, window_seconds=hours * HOUR) as sidecar:
            sidecar.take(traces(range(100 * place, 100 * place + 50)))
            if place:
                sidecar.close_window()
                assert len(sidecar.picks) == 15
                sidecar.take(traces(range(500, 550)))
                sidecar.close_window()
                assert len(sidecar.picks) == 30


def test_an_agent_that_is_now_denied(replica):
    with replica() as sidecar:
        sidecar.take(traces(range(5), "private"))
        sidecar.take(traces(range(5, 8)))
    sidecar = replica(deny_agents="private")
    sidecar.close_window()
    assert [pick.agent for pick in sidecar.picks] == ["support"] * 3


def test_turns_that_are_now_excluded_leave_their_place_to_others(replica):
    with replica(budget=4) as sidecar:
        sidecar.take(traces(range(30), attributes={"tenant": "test"}))
        sidecar.take(traces(range(30, 34)))
    sidecar = replica(budget=4, exclude_attributes="tenant=test")
    sidecar.close_window()
    assert {pick.trace_id for pick in sidecar.picks} == {trace_id(n).hex() for n in range(30, 34)}

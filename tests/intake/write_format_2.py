"""Run by the release that wrote format 2: leaves counts, hints and versions at every stage."""

import sys

from tests.support.replica import Replica, Time
from tests.support.traffic import agent_span, request, web_span


def send(version, *spans):
    made = request(spans)
    made.resource_spans[0].resource.attributes.add(key="service.version").value.string_value = version
    sidecar.send(made.SerializeToString())


def settle(seconds):
    sidecar.time.advance(seconds)
    sidecar.settle()


def crashed(number, **options):
    return agent_span(number, answer="", attributes={"error.type": "TimeoutError"}, **options)


with Replica(Time(), state_dir=sys.argv[1], budget=100) as sidecar:
    send("1", agent_span(1), agent_span(2), crashed(3), crashed(4, parent=b"workflow"), web_span(5))
    settle(400)
    sidecar.intake.close_window(flushed=True)  # Its shortlists are not published.
    send("2", agent_span(10), crashed(11), crashed(12, parent=b"workflow"), agent_span(13, text=""))
    settle(400)
    send("2", agent_span(20))

"""The demo's story: a new version breaks one kind of request, and the sidecar finds out."""

import random
import time
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from otel_eval_forwarder.demo.script import BROKEN_TOPIC, SHOP_AGENT, Visit
from otel_eval_forwarder.demo.show import send_window
from otel_eval_forwarder.demo.stage import Stage
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.results.assessment import assess
from otel_eval_forwarder.results.comparison import worse_versions

_VISITS = 300  # In each window.
_SOUND_WINDOWS, _MOST_WINDOWS = 2, 20


class WindowCounts(NamedTuple):
    """Of the shop's agent."""

    version: int
    requests: int
    on_topic: int
    picks: int
    picks_on_topic: int


def roll_out(stage: Stage, ledger: Ledger, rng: random.Random) -> Iterator[dict[str, Visit]]:
    """Sends some windows of version 1, and then version 2's until the sidecar calls it worse."""
    for window in range(_MOST_WINDOWS):
        yield send_window(stage, _VISITS, 1 if window < _SOUND_WINDOWS else 2, rng)
        assess(ledger, time.time())
        with ledger.read() as db:
            if worse_versions(db):
                return


def counts(window: Mapping[str, Visit], judged: Container[str]) -> WindowCounts:
    own = {trace_id: visit for trace_id, visit in window.items() if visit.agent == SHOP_AGENT}
    sent = [visit.topic for visit in own.values()]
    picked = [visit.topic for trace_id, visit in own.items() if trace_id in judged]
    version = max(visit.version for visit in own.values())
    return WindowCounts(version, len(sent), sent.count(BROKEN_TOPIC), len(picked), picked.count(BROKEN_TOPIC))

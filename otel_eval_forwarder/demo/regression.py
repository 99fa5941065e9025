"""The demo's story: a new version breaks one kind of request, and the sidecar finds out."""

import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from otel_eval_forwarder.demo.script import BROKEN_TOPIC, SHOP_AGENT, Visit
from otel_eval_forwarder.demo.show import send_window
from otel_eval_forwarder.demo.stage import Stage
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.results.comparison import Comparison, compare
from otel_eval_forwarder.results.scope import NotFoundError

VISITS = 300  # In each window.
_MOST_WINDOWS = 20


@dataclass(frozen=True)
class Rollout:
    windows: int
    visits: int
    broken: int
    """The visits on the broken topic."""
    picks: int
    broken_picks: int
    comparison: Comparison | None


def roll_out(stage: Stage, ledger: Ledger, rng: random.Random) -> Iterator[Rollout]:
    """Sends version 2's traffic until the sidecar calls it worse. Yields how things stand in each window."""
    played: dict[str, Visit] = {}
    for windows in range(1, _MOST_WINDOWS + 1):
        played |= send_window(stage, VISITS, 2, rng)
        comparison = None
        with ledger.read() as db, suppress(NotFoundError):
            comparison = compare(db, SHOP_AGENT)
        own = {trace_id: visit.topic for trace_id, visit in played.items() if visit.agent == SHOP_AGENT}
        sent, picked = list(own.values()), [own[t] for t in stage.foundry.billed() if t in own]
        yield Rollout(
            windows, len(sent), sent.count(BROKEN_TOPIC), len(picked), picked.count(BROKEN_TOPIC), comparison
        )
        if comparison and comparison.conclusion == "worse" and comparison.only_new:
            return

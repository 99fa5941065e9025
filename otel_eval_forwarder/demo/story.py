"""The demo's story: a new version breaks one kind of request, and the sidecar finds out."""

import random
import statistics
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from otel_eval_forwarder.admin.client import post
from otel_eval_forwarder.demo.bookshop import (
    ADVISER_AGENT,
    BROKEN_TOPIC,
    JUNK,
    SHOP_AGENT,
    Visit,
    play,
    visits,
)
from otel_eval_forwarder.demo.stage import Stage
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.jobs import count_picks
from otel_eval_forwarder.ledger.states import UNFINISHED
from otel_eval_forwarder.results.assessment import assess
from otel_eval_forwarder.results.comparison import worse_versions

_DRAWS = 1_000


@dataclass(frozen=True)
class Contrast:
    """The shop agent's picks beside a random sample of the same size."""

    valid: list[Visit]
    picked: list[tuple[str, Visit]]
    """Each with its kind of pick."""
    drawn: list[Visit]
    usual_topics: float
    """The mean over many random samples."""


@dataclass(frozen=True)
class Repair:
    trace_id: str
    text: str


def send_window(stage: Stage, count: int, version: int, rng: random.Random) -> dict[str, Visit]:
    made = visits(count, version, rng)
    stage.next_window()
    played = play(made, str(stage.settings.grpc_address))
    post(stage.settings, "/flush")  # So that its verdicts are in before the next window's picks.
    return played


def all_judged(ledger: Ledger) -> bool:
    with ledger.read() as db:
        return not count_picks(db, UNFINISHED)


def topics(some: Iterable[Visit]) -> int:
    return len({visit.topic for visit in some} - {JUNK})


def contrast(stage: Stage, played: dict[str, Visit], rng: random.Random) -> Contrast:
    """The picks are those that the stand-in was asked to judge."""
    runs = sorted(stage.foundry.runs, key=lambda run: run.metadata["kind"])
    judged = [
        (run.metadata["kind"], played[trace_id])
        for run in runs
        for trace_id in run.trace_ids
        if trace_id in played
    ]
    picked = [(kind, visit) for kind, visit in judged if visit.agent == SHOP_AGENT]
    valid = [visit for visit in played.values() if visit.agent == SHOP_AGENT and visit.answer]
    samples = [rng.sample(valid, len(picked)) for _ in range(_DRAWS)]
    usual = statistics.fmean(map(topics, samples))
    return Contrast(valid, picked, min(samples, key=lambda drawn: abs(topics(drawn) - usual)), usual)


def repairs(stage: Stage, played: dict[str, Visit]) -> list[Repair]:
    """Traces sent with no messages on their agent span, in which the stand-in nonetheless found some."""
    judged = stage.foundry.billed()
    return [
        Repair(t, visit.text) for t, visit in played.items() if visit.agent == ADVISER_AGENT and t in judged
    ]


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

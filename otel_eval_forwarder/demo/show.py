"""One window of the demo, and what came of it."""

import random
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import func, select

from otel_eval_forwarder.demo.agent import play
from otel_eval_forwarder.demo.script import ADVISER_AGENT, JUNK, SHOP_AGENT, Visit, visits
from otel_eval_forwarder.demo.stage import Stage
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.tables import UNFINISHED, picks, selections

_SENDING_SECONDS = 3  # What a window must have left for all the traffic to settle in it.
_DRAWS = 1_000


@dataclass(frozen=True)
class Comparison:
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


def send_window(stage: Stage, count: int, rng: random.Random) -> dict[str, Visit]:
    seconds = stage.settings.window_seconds
    if (left := seconds - time.time() % seconds) < _SENDING_SECONDS:
        time.sleep(left)
    return play(visits(count, rng), str(stage.settings.grpc_address))


def all_judged(ledger: Ledger, sent: int) -> bool:
    with ledger.read() as db:
        received = db.scalar(select(func.sum(selections.c.received))) or 0
        return received >= sent and not db.scalar(select(func.count()).where(picks.c.state.in_(UNFINISHED)))


def topics(some: Iterable[Visit]) -> int:
    return len({visit.topic for visit in some} - {JUNK})


def compare(stage: Stage, played: dict[str, Visit], rng: random.Random) -> Comparison:
    """The picks are those that the stand-in was asked to judge."""
    runs = sorted(stage.foundry.runs, key=lambda run: run.metadata["kind"])
    judged = [(run.metadata["kind"], played[trace_id]) for run in runs for trace_id in run.trace_ids]
    picked = [(kind, visit) for kind, visit in judged if visit.agent == SHOP_AGENT]
    valid = [visit for visit in played.values() if visit.agent == SHOP_AGENT and visit.answer]
    samples = [rng.sample(valid, len(picked)) for _ in range(_DRAWS)]
    usual = statistics.fmean(map(topics, samples))
    return Comparison(valid, picked, min(samples, key=lambda drawn: abs(topics(drawn) - usual)), usual)


def repairs(stage: Stage, played: dict[str, Visit]) -> list[Repair]:
    """Traces sent with no messages on their agent span, in which the stand-in nonetheless found some."""
    judged = stage.foundry.billed()
    return [
        Repair(t, visit.text) for t, visit in played.items() if visit.agent == ADVISER_AGENT and t in judged
    ]

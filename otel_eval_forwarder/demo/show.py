"""The demo's first window, and what came of it."""

import random
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from otel_eval_forwarder.admin.client import post
from otel_eval_forwarder.demo.agent import play
from otel_eval_forwarder.demo.script import ADVISER_AGENT, JUNK, SHOP_AGENT, Visit, visits
from otel_eval_forwarder.demo.stage import Stage
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.picks import unfinished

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
        return not unfinished(db)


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

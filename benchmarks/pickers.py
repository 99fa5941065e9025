"""The ways of spending a budget that the scoreboard compares."""

import json
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from datasketch import MinHash

from benchmarks import textbook, traffic
from benchmarks.scenarios import Windows
from benchmarks.traffic import Request
from otel_eval_forwarder.intake.pools import Pools
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.records.v1.sampling_pb2 import PoolSnapshot
from otel_eval_forwarder.sampling.choice import split_budget
from otel_eval_forwarder.sampling.pool import Entry, Sampler
from otel_eval_forwarder.selection.learning import Experience, select
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.turns.summary import Summary

_HOUR = 3600
_AGENT = "support"


def at_random(windows: Windows, budget: int, rng: random.Random) -> list[Request]:
    return [one for window in windows for one in rng.sample(window, budget)]


def by_textbook(windows: Windows, budget: int, rng: random.Random) -> list[Request]:
    """In each window, drop exact duplicates, then go farthest-first over MinHash signatures of the words."""
    picks = []
    for window in windows:
        distinct = list({one.text: one for one in window}.values())
        rng.shuffle(distinct)
        words = [textbook.words(one.text) for one in distinct]
        signatures = np.array([signature.hashvalues for signature in MinHash.bulk(words, num_perm=128)])
        picks += [distinct[index] for index in textbook.farthest_first(signatures, budget)]
    return picks


def by_command(windows: Windows, budget: int) -> list[Request]:
    timed = [(one, traffic.EPOCH + _HOUR * (n + 0.5)) for n, window in enumerate(windows) for one in window]
    by_id = {one.trace_id: one for one, _ in timed}
    return [by_id[row["trace_id"]] for row in run_sample(traffic.encode(timed), f"--budget={budget}")]


def run_sample(export: bytes, *flags: str) -> list[dict[str, Any]]:
    """The `sample` command on an OTLP export, with hourly windows and default settings."""
    arguments = ["sample", "-", f"--window-seconds={_HOUR}", "--json", *flags]
    done = subprocess.run(
        [sys.executable, "-m", "otel_eval_forwarder", *arguments],
        input=export,
        env={name: value for name, value in os.environ.items() if not name.startswith(PREFIX)},
        capture_output=True,
    )
    if done.returncode:
        sys.exit(done.stderr.decode())
    return [json.loads(line) for line in done.stdout.splitlines()]


def by_fleet(windows: Windows, budget: int, replicas: int, rng: random.Random) -> Iterator[Request]:
    """Each replica publishes a shortlist, and one choice is made from them all."""
    settings = Settings(budget=budget)
    fleet = [Pools(settings).sampler for _ in range(replicas)]
    memory = b""
    for window in windows:
        # The nth replica gets an nth of the first one's traffic.
        routes = rng.choices(fleet, [1 / n for n in range(1, replicas + 1)], k=len(window))
        shortlists = [
            _shortlist(sampler, [one for one, route in zip(window, routes, strict=True) if route is sampler])
            for sampler in fleet
        ]
        quota = split_budget(budget, settings.baseline_share)
        choice = select(settings, shortlists, Experience(memory, [], []), quota)
        by_id = {one.trace_id: one for one in window}
        yield from (by_id[decision.turn_id.hex()] for decision in choice.decisions if decision.kind)
        memory = choice.memory


def _shortlist(sampler: Sampler, requests: list[Request]) -> PoolSnapshot:
    summaries = [
        Summary(
            turn_id=bytes.fromhex(one.trace_id),
            trace_id=bytes.fromhex(one.trace_id),
            agent=_AGENT,
            outcome=Outcome.ELIGIBLE,
            user_text=one.text,
        )
        for one in requests
    ]
    sampler.offer(_AGENT, [Entry(summary, size=2000) for summary in summaries])
    return sampler.drain(_AGENT, shortlist=True)

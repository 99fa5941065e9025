"""Whether findings name what is broken, and whether `compare` tells equal versions apart.

Each run is twelve windows of 500 turns, and version 2 starts with the seventh. The product's sampler picks 25
a window, and the agent is assessed and its versions are compared after each, as in `serve`. A judge fails 3%
of all answers at random. A finding names a topic if 70% of its examples are of it, and any other is false.
"""

import argparse
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks.traffic import Corpus, load_corpus, skewed
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.otlp.bundles import pack
from otel_eval_forwarder.results.assessment import assess
from otel_eval_forwarder.results.comparison import worse_versions
from otel_eval_forwarder.results.findings import Finding, findings
from otel_eval_forwarder.selection.offline import OfflineSampler
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.summary import Summary
from tests.results.history import HOUR, NOON
from tests.sampling.driving import scored

WINDOWS, SOUND_WINDOWS, TURNS = 12, 6, 500


@dataclass(frozen=True)
class Scenario:
    name: str
    corpus: str
    topics: int = 0
    """How many break, of those nearest to 2% of the traffic."""
    from_window: int = SOUND_WINDOWS
    until_window: int = WINDOWS
    tool_errors: float = 0
    """The share of turns with one. Four in five of them fail, whatever they ask."""


SCENARIOS = (
    Scenario("One topic breaks", "banking77", 1),
    Scenario("The same, in Japanese", "jsquad", 1),
    Scenario("Four break at once", "clinc150", 4),
    Scenario("Version 2 fixes a topic", "banking77", 1, from_window=0, until_window=SOUND_WINDOWS),
    Scenario("Equal versions, both with a broken topic", "banking77", 1, from_window=0),
    Scenario("Equal versions, whose tool errors fail", "clinc150", tool_errors=0.06),
)


@dataclass(frozen=True)
class Truth:
    summary: Summary
    failed: bool
    broken_topic: str | None


def make_traffic(scenario: Scenario, corpus: Corpus, rng: random.Random) -> dict[bytes, Truth]:
    """An answer is three other texts of the request's topic, so nothing in a turn shows that it fails."""
    requests = skewed({topic: texts[::2] for topic, texts in corpus.items()}, WINDOWS * TURNS, rng)
    counts = Counter(one.topic for one in requests)
    broken = sorted(counts, key=lambda topic: abs(counts[topic] - 0.02 * len(requests)))[: scenario.topics]
    turns = {}
    for place, one in enumerate(requests):
        turn_id, window, at = rng.randbytes(16), place // TURNS, NOON + (place + 0.5) * HOUR / TURNS
        topic = one.topic if one.topic in broken and window >= scenario.from_window else None
        summary = Summary(
            turn_id=turn_id,
            trace_id=turn_id,
            agent="shop:1" if window < SOUND_WINDOWS else "shop:2",
            labels=(("version", "1" if window < SOUND_WINDOWS else "2"),),
            outcome=Outcome.ELIGIBLE,
            user_text=one.text,
            answer=" ".join(rng.choices(corpus[one.topic][1::2], k=3)),
            tool_error=rng.random() < scenario.tool_errors,
            started_at=at - 1,
            ended_at=at,
        )
        failed = (bool(topic) and window < scenario.until_window) or rng.random() < (
            0.8 if summary.tool_error else 0.03
        )
        turns[turn_id] = Truth(summary, failed, topic)
    return turns


def serve(turns: dict[bytes, Truth]) -> tuple[list[Finding], bool]:
    """Every finding that was ever opened, and whether version 2 was ever called worse."""
    sampler = OfflineSampler(
        {key: (one.summary, pack(b"")) for key, one in turns.items()}, Settings(budget=25)
    )
    worse = False
    for (window,) in sampler.windows(HOUR):
        picked = [pick.summary.turn_id for pick in window.picks]
        sampler.learn(window, {turn_id: scored(judge=turns[turn_id].failed) for turn_id in picked})
        assess(sampler.ledger, window.window.end)
        with sampler.ledger.read() as db:
            worse |= bool(worse_versions(db))
    with sampler.ledger.read() as db:
        return findings(db, every=True), worse


def score(scenario: Scenario, corpus: Corpus, seed: int) -> Counter[str]:
    turns = make_traffic(scenario, corpus, random.Random(seed))
    found, worse = serve(turns)
    recent = Counter(one.broken_topic for one in list(turns.values())[SOUND_WINDOWS * TURNS :])
    named, sized, counts = set(), set(), Counter(broken=scenario.topics, worse=worse)
    for finding in found:
        if scenario.tool_errors and "tool fails" in (finding.cause or ""):
            counts["causes"] += 1
            continue
        topics = Counter(turns[bytes.fromhex(one)].broken_topic for one in finding.trace_ids)
        ((topic, examples),) = topics.most_common(1)
        if not topic or examples < 0.7 * topics.total():
            counts["false"] += 1
            continue
        counts["repeated"] += topic in named
        counts["closed"] += finding.state == "closed"
        named.add(topic)
        if 0.5 <= finding.traffic_share * recent.total() / recent[topic] <= 2:
            sized.add(topic)
    return counts + Counter(named=len(named), sized=len(sized))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpora", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=8)
    given = parser.parse_args()
    for scenario in SCENARIOS:
        corpus = load_corpus(given.corpora, scenario.corpus)
        total = sum((score(scenario, corpus, seed) for seed in range(given.seeds)), Counter())
        print(
            f"{scenario.name}: named {total['named']} of {total['broken']},",
            f"sized {total['sized']} within 2x, {total['false']} false, {total['repeated']} repeated,",
            f"{total['closed']} closed, {total['causes']} blame the tool;",
            f"worse in {total['worse']} of {given.seeds} runs",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""How many failures a fixed budget finds, and how soon a regression: the sampler against random sampling.

Run it from the repository's root: python -m benchmarks.failures --corpora DIR
It prints a Markdown table, and exits with 1 if a target is missed. docs/benchmarks.md describes the method.
"""

import argparse
import json
import math
import random
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean

from benchmarks import traffic
from benchmarks.traffic import Corpus
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.selection.offline import OfflineSampler
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.turns.summary import Summary
from tests.sampling.driving import scored

_BUDGET, _WINDOW, _SOUND_WINDOWS, _EXAMPLES = 25, 1000, 6, 5
_RANDOM_DRAWS = 50
_NOISE = 0.2  # The share of verdicts that fail when they are pure noise.
_TOPICS_KEPT = 0.9  # Of those reached without verdicts.


@dataclass(frozen=True)
class Answered:
    trace_id: str
    text: str
    answer: str
    passed: bool
    topic: str | None = None
    regressed: bool = False


Windows = list[list[Answered]]


def distinct_failures(picks: Iterable[list[Answered]]) -> int:
    return len({turn.text for window in picks for turn in window if not turn.passed})


def windows_to_examples(picks: Iterable[list[Answered]]) -> int:
    """From the regression's start until five different requests have shown it, or one more than there are."""
    shown, count = set[str](), 0
    for count, window in enumerate(picks, 1 - _SOUND_WINDOWS):
        shown |= {turn.text for turn in window if turn.regressed}
        if len(shown) >= _EXAMPLES:
            return count
    return count + 1


@dataclass(frozen=True)
class Trial:
    name: str
    build: Callable[[random.Random], Windows]
    target: float
    """The least factor by which the sampler beats random."""
    measure: Callable[[Iterable[list[Answered]]], int] = distinct_failures
    counts_topics: bool = False


def trials(corpora: Path) -> Iterator[Trial]:
    banking, clinc = (_halves(traffic.load_corpus(corpora, name)) for name in ("banking77", "clinc150"))
    recorded = [json.loads(line) for line in (corpora / "halueval.jsonl").read_bytes().splitlines()]
    yield Trial("banking77 router", partial(_routed, *banking, _router(banking[0])), 1.7, counts_topics=True)
    yield Trial("clinc150 router", partial(_routed, *clinc, _router(clinc[0])), 2.0, counts_topics=True)
    yield Trial("HaluEval", partial(_shuffled, recorded), 1.5)
    yield Trial("banking77 regression", partial(_regression, *banking), 2.0, windows_to_examples)
    yield Trial("clinc150 regression", partial(_regression, *clinc), 2.0, windows_to_examples)


def _halves(corpus: Corpus) -> tuple[Corpus, Corpus]:
    """What the agent knows, and what it is asked."""
    rng, known, asked = random.Random(0), {}, {}
    for topic, texts in corpus.items():
        mixed = rng.sample(texts, len(texts))
        known[topic], asked[topic] = mixed[: len(mixed) // 2], mixed[len(mixed) // 2 :]
    return known, asked


def _router(known: Corpus) -> Callable[[str], str]:
    """Naive Bayes over words."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w+", text.lower()))

    counts = {topic: Counter(w for text in texts for w in words(text)) for topic, texts in known.items()}
    vocabulary = set().union(*counts.values())
    totals = {topic: count.total() + 0.1 * len(vocabulary) for topic, count in counts.items()}

    @cache
    def route(text: str) -> str:
        seen = sorted(words(text) & vocabulary)
        return max(counts, key=lambda t: sum(math.log((counts[t][w] + 0.1) / totals[t]) for w in seen))

    return route


def _answer(texts: list[str], rng: random.Random) -> str:
    return "Thanks for asking. " + " ".join(rng.choices(texts, k=3))


def _windows(turns: list[Answered], size: int) -> Windows:
    return [turns[start : start + size] for start in range(0, len(turns) - size + 1, size)]


def _routed(known: Corpus, asked: Corpus, route: Callable[[str], str], rng: random.Random) -> Windows:
    turns = [
        Answered(r.trace_id, r.text, _answer(known[route(r.text)], rng), route(r.text) == r.topic, r.topic)
        for r in traffic.skewed(asked, 12 * _WINDOW, rng)
    ]
    return _windows(turns, _WINDOW)


def _shuffled(recorded: list[dict], rng: random.Random) -> Windows:
    rng.shuffle(rows := recorded.copy())
    return _windows([Answered(rng.randbytes(16).hex(), **row) for row in rows], 250)


def _regression(known: Corpus, asked: Corpus, rng: random.Random) -> Windows:
    requests = traffic.skewed(asked, 20 * _WINDOW, rng)
    counts = Counter(one.topic for one in requests)
    broken = min(counts, key=lambda topic: abs(counts[topic] - 0.02 * len(requests)))
    turns = []
    for place, one in enumerate(requests):
        regressed = one.topic == broken and place >= _SOUND_WINDOWS * _WINDOW
        passed = not regressed and rng.random() > 0.03
        turns.append(
            Answered(one.trace_id, one.text, _answer(known[one.topic], rng), passed, one.topic, regressed)
        )
    return _windows(turns, _WINDOW)


def by_sampler(windows: Windows, fails: Callable[[Answered], bool] | None) -> Iterator[list[Answered]]:
    """What `sample` does once it has read its files, with default settings."""
    by_id, turns = {}, {}
    for number, window in enumerate(windows):
        for one in window:
            by_id[turn_id := bytes.fromhex(one.trace_id)] = one
            ids, times = {"turn_id": turn_id, "trace_id": turn_id}, {"started_at": number, "ended_at": number}
            said = {"agent": "support", "user_text": one.text, "answer": one.answer}
            turns[turn_id] = Summary(outcome=Outcome.ELIGIBLE, **ids, **times, **said), b""
    replay = OfflineSampler(turns, Settings(budget=_BUDGET))
    for [sampled] in replay.windows(1):
        picks = {pick.summary.turn_id: by_id[pick.summary.turn_id] for pick in sampled.picks}
        if fails:
            replay.learn(sampled, {turn_id: scored(judge=fails(one)) for turn_id, one in picks.items()})
        yield list(picks.values())


def measure(trial: Trial, seeds: range) -> dict[str, float]:
    found = defaultdict(list)
    for seed in seeds:
        rng = random.Random(seed)
        windows = trial.build(rng)
        found["random"] += [
            trial.measure([rng.sample(w, _BUDGET) for w in windows]) for _ in range(_RANDOM_DRAWS)
        ]
        judges = {"sampler": lambda turn: not turn.passed}
        if trial.counts_topics:
            judges |= {"blind": None, "noise": lambda _, rng=rng: rng.random() < _NOISE}
        for name, fails in judges.items():
            picks = by_sampler(windows, fails)
            if trial.counts_topics:
                picks = list(picks)
                found[f"{name} topics"].append(len({turn.topic for window in picks for turn in window}))
            found[name].append(trial.measure(picks))
    return {name: fmean(values) for name, values in found.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpora", type=Path, required=True, help="The folder that holds the corpora.")
    parser.add_argument("--seeds", type=int, default=5, help="How many runs to average. Default: 5.")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="Run the kinds of traffic whose names contain this.")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be at least 1.")
    try:
        chosen = [trial for trial in trials(args.corpora) if args.only in trial.name]
    except OSError as error:
        parser.error(f"Cannot read {error.filename}: {error.strerror}. docs/benchmarks.md lists the corpora.")
    if not chosen:
        parser.error(f"No kind of traffic has {args.only!r} in its name.")

    print("| Traffic | Random | Sampler | Factor | Target | Without verdicts | Topics kept | With noise |")
    print("|---" * 8 + "|")
    met = 0
    for trial in chosen:
        found = measure(trial, range(args.first_seed, args.first_seed + args.seeds))
        factor = (found["sampler"] / found["random"]) ** (1 if trial.measure is distinct_failures else -1)
        meets, more = factor >= trial.target, [""] * 3
        if trial.counts_topics:
            kept = [found[f"{name} topics"] / found["blind topics"] for name in ("sampler", "noise")]
            meets &= kept[0] >= _TOPICS_KEPT
            more = [f"{found['blind'] / found['random']:.2f}", *(f"{share:.0%}" for share in kept)]
        met += meets
        cells = [f"{found['random']:.1f}", f"{found['sampler']:.1f}", f"{factor:.2f}"]
        row = [trial.name, *cells, f"{trial.target}{'' if meets else ' MISSED'}", *more]
        print(f"| {' | '.join(row)} |", flush=True)
    print(f"\n{met} of {len(chosen)} targets met.")
    return int(met < len(chosen))


if __name__ == "__main__":
    sys.exit(main())

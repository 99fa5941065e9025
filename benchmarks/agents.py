"""Failures found and findings named on real runs of tool-using agents, from WorkBench.

Run it from the repository's root: python -m benchmarks.agents --corpora DIR
It prints a Markdown table, and exits with 1 if a target is missed. docs/findings.md describes the method.
"""

import argparse
import gzip
import json
import random
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks import traffic
from benchmarks.pickers import run_sample

_WINDOWS, _TURNS, _HOUR = 8, 150, 3600
_STRONG, _WEAK, _WEAK_TURNS = "gpt-4", "mistral-8x7B", 22
_FAILING = 0.15  # The share of failures in the traffic on which the sampler is measured.


class Run(NamedTuple):
    model: str
    kind: str
    text: str
    steps: list[dict[str, Any]]
    answer: str
    passed: bool


def load(corpora: Path) -> list[Run]:
    rows = map(json.loads, gzip.decompress((corpora / "workbench.jsonl.gz").read_bytes()).splitlines())
    return [
        Run(row["version"].split("_")[0], *(row[name] for name in Run._fields[1:]))
        for row in rows
        if row["answer"] and not row["error"]
    ]


def replay(
    windows: list[list[Run]], rng: random.Random, *flags: str
) -> tuple[list[dict[str, Any]], dict[str, Run]]:
    """What `sample` prints when it learns the runs' verdicts, and the runs by trace ID."""
    runs, spans = {}, []
    for number, window in enumerate(windows):
        for place, run in enumerate(window):
            runs[trace_id := rng.randbytes(16).hex()] = run
            end = traffic.EPOCH + _HOUR * (number + (place + 0.5) / len(window))
            spans.append(traffic.tool_run(trace_id, run.model, run.text, run.steps, run.answer, end))
    with tempfile.TemporaryDirectory() as folder:
        verdicts = Path(folder, "verdicts.jsonl")
        verdicts.write_text(
            "\n".join(json.dumps({"trace_id": t, "passed": r.passed}) for t, r in runs.items())
        )
        return run_sample(traffic.export(spans), f"--verdicts={verdicts}", *flags), runs


def failure_factor(runs: list[Run], rng: random.Random) -> float:
    passed, failed = ([run for run in runs if run.passed is wanted] for wanted in (True, False))
    turns = passed + rng.sample(failed, round(len(passed) * _FAILING / (1 - _FAILING)))
    rng.shuffle(turns)
    picks, sent = replay([turns[start::_WINDOWS] for start in range(_WINDOWS)], rng, "--budget=10")
    return fmean(not sent[pick["trace_id"]].passed for pick in picks) / (1 - len(passed) / len(turns))


def broken_kinds(runs: list[Run], rates: dict[str, float], rng: random.Random) -> tuple[int, int]:
    """How many of three broken kinds are named, and how many findings are false."""
    broken = rng.sample([kind for kind, rate in rates.items() if rate <= 0.1], 3)
    pool = [run for run in runs if run.model == _STRONG and (rates[run.kind] >= 0.5 or run.kind in broken)]
    found, sent = replay([rng.sample(pool, _TURNS) for _ in range(_WINDOWS)], rng, "--findings")
    named, false = set(), 0
    for finding in found:
        kinds = Counter(sent[trace_id].kind for trace_id in finding["trace_ids"])
        named |= {kind for kind in broken if kinds[kind] >= 0.7 * kinds.total()}
        false += 2 * sum(count for kind, count in kinds.items() if rates[kind] >= 0.7) > kinds.total()
    return len(named), false


def names_weak_model(runs: list[Run], rates: dict[str, float], rng: random.Random) -> bool:
    strong, weak = ([r for r in runs if r.model == m and rates[r.kind] >= 0.5] for m in (_STRONG, _WEAK))
    windows = [
        rng.sample(strong, _TURNS - _WEAK_TURNS) + rng.sample(weak, _WEAK_TURNS) for _ in range(_WINDOWS)
    ]
    found, _ = replay([rng.sample(window, _TURNS) for window in windows], rng, "--findings")
    return any(finding["labels"].get("model") == _WEAK for finding in found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpora", type=Path, required=True, help="The folder that holds the corpora.")
    parser.add_argument("--seeds", type=int, default=10, help="How many runs to make. Default: 10.")
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be at least 1.")
    try:
        runs = load(args.corpora)
    except OSError as error:
        parser.error(f"Cannot read {error.filename}: {error.strerror}. docs/benchmarks.md lists the corpora.")
    verdicts = defaultdict(list)
    for run in runs:
        if run.model == _STRONG:
            verdicts[run.kind].append(run.passed)
    rates = {kind: fmean(some) for kind, some in sorted(verdicts.items())}

    seeds, count = range(args.first_seed, args.first_seed + args.seeds), args.seeds
    factor = fmean(failure_factor(runs, random.Random(seed)) for seed in seeds)
    named, false = map(sum, zip(*(broken_kinds(runs, rates, random.Random(s)) for s in seeds), strict=True))
    causes = sum(names_weak_model(runs, rates, random.Random(seed)) for seed in seeds)
    rows = [
        ("Failures picked, as a factor of random's", f"{factor:.2f}", "1.9", factor >= 1.9),
        ("Broken kinds named", f"{named} of {3 * count}", "70%", named >= 0.7 * 3 * count),
        ("False findings", f"{false} in {count} runs", "0.2 a run", false <= 0.2 * count),
        ("Weak model named", f"{causes} of {count}", "80%", causes >= 0.8 * count),
    ]
    print("| Measure | Result | Target |\n|---|---|---|")
    for name, result, target, met in rows:
        print(f"| {name} | {result} | {target}{'' if met else ' MISSED'} |")
    return int(not all(met for *_, met in rows))


if __name__ == "__main__":
    sys.exit(main())

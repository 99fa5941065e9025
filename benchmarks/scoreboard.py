"""How many distinct topics a fixed budget reaches: the sampler against random and textbook sampling.

Run it from the repository's root: python -m benchmarks.scoreboard --corpora DIR
It prints a Markdown table, and exits with 1 if a target is missed. docs/benchmarks.md describes the method.
"""

import argparse
import random
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from benchmarks.pickers import at_random, by_command, by_fleet, by_textbook
from benchmarks.scenarios import Scenario, scenarios

# Of the budget. The random baseline draws its share of junk too.
_MOST_JUNK = 0.05


def measure(scenario: Scenario, seeds: range) -> tuple[dict[str, float], dict[str, float]]:
    """For each way of picking, the mean topics reached and the mean junk picked."""
    topics, junk = defaultdict(list), defaultdict(list)
    for seed in seeds:
        rng = random.Random(seed)
        windows = scenario.build(rng)
        picks = {
            "all": [one for window in windows for one in window],
            "random": at_random(windows, scenario.budget, rng),
            "textbook": by_textbook(windows, scenario.budget, rng),
            "sampler": by_command(windows, scenario.budget),
        }
        if scenario.replicas > 1:
            picks["one process"] = picks["sampler"]
            picks["sampler"] = list(by_fleet(windows, scenario.budget, scenario.replicas, rng))
        if len(picks["sampler"]) > scenario.budget * len(windows):
            sys.exit(f"{scenario.name}: the sampler overspent, with {len(picks['sampler'])} picks.")
        for picker, picked in picks.items():
            topics[picker].append(scenario.topics(picked))
            junk[picker].append(sum(one.topic is None for one in picked))
    return {p: fmean(found) for p, found in topics.items()}, {p: fmean(found) for p, found in junk.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpora", type=Path, required=True, help="The folder that holds the corpora.")
    parser.add_argument("--seeds", type=int, default=10, help="How many runs to average. Default: 10.")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="Run the scenarios whose names contain this.")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be at least 1.")
    try:
        chosen = [scenario for scenario in scenarios(args.corpora) if args.only in scenario.name]
    except OSError as error:
        parser.error(f"Cannot read {error.filename}: {error.strerror}. docs/benchmarks.md lists the corpora.")
    if not chosen:
        parser.error(f"No scenario's name contains {args.only!r}.")

    print("| Traffic | Random | Textbook | Sampler | Ratio | Target |\n|---|---|---|---|---|---|")
    met = 0
    for scenario in chosen:
        topics, junk = measure(scenario, range(args.first_seed, args.first_seed + args.seeds))
        ratio = topics["sampler"] / max(topics[scenario.reference], 0.1)
        meets = ratio >= scenario.target and junk["sampler"] <= _MOST_JUNK * scenario.budget
        met += meets
        cells = [
            f"{topics[picker]:.1f}" + (f" ({junk[picker]:.1f})" if junk["all"] else "")
            for picker in ("random", "textbook", "sampler")
        ]
        verdict = f"{scenario.target:.2f}{'' if meets else ' MISSED'}"
        row = [scenario.name, *cells, f"{ratio:.2f} × {scenario.reference}", verdict]
        print(f"| {' | '.join(row)} |", flush=True)
    print(f"\n{met} of {len(chosen)} targets met.")
    return int(met < len(chosen))


if __name__ == "__main__":
    sys.exit(main())

"""`make fuzz`: gives the project's own parsers damaged recordings, and lists each distinct fault once."""

import argparse
import itertools
import logging
import random
import sys
import time
import traceback
from collections import Counter

from tests.fuzz.targets import TARGETS

SLOW_SECONDS = 2  # An ordinary input takes milliseconds.


def fuzz(name, first, seconds):
    """Returns how many distinct faults it found."""
    TARGETS[name](random.Random("Loads the recordings."))
    results, faults, deadline = Counter(), set(), time.process_time() + seconds
    for seed in itertools.count(first):
        if (began := time.process_time()) > deadline:
            break
        try:
            results[TARGETS[name](random.Random(seed))] += 1
            fault = "slow" if time.process_time() - began > SLOW_SECONDS else ""
        except Exception as error:  # noqa: BLE001 (Finding these is the point.)
            frames = traceback.extract_tb(error.__traceback__)
            place = next((f for f in reversed(frames) if "/otel_eval_forwarder/" in f.filename), frames[-1])
            fault = f"{type(error).__name__} at {place.filename}:{place.lineno}"
        if fault and fault not in faults:
            faults.add(fault)
            print(f"{fault}. See it again: python -m tests.fuzz {name} --replay {seed}", flush=True)
    print(f"{name}: seeds {first} to {seed - 1}, {dict(results)}, {len(faults)} distinct faults.", flush=True)
    return len(faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", choices=TARGETS, help="Default: each in turn.")
    parser.add_argument("--seconds", type=float, default=60, help="Of CPU time, for each target.")
    parser.add_argument("--first-seed", type=int, default=random.randrange(10**9), help="Default: any.")
    parser.add_argument("--replay", type=int, metavar="SEED", help="Run that one input, with its traceback.")
    options = parser.parse_args()
    logging.disable()  # Libraries complain of each odd attribute.
    names = [options.target] if options.target else list(TARGETS)
    if options.replay is not None:
        print(*(TARGETS[name](random.Random(options.replay)) for name in names))
    elif sum(fuzz(name, options.first_seed, options.seconds) for name in names):
        sys.exit(1)


main()

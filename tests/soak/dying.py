"""`serve`, with a `kill -9` at the Nth time that it reaches a kill point: `dying.py NAME N`.

A kill at a random moment seldom lands inside a transaction of a few milliseconds.
"""

import itertools
import os
import signal
import sys

from otel_eval_forwarder import kill_points
from otel_eval_forwarder.cli import main

place, last, visits = sys.argv[1], int(sys.argv[2]), itertools.count(1)


def die(name):
    if name == place and next(visits) == last:
        os.kill(os.getpid(), signal.SIGKILL)


kill_points.observers.append(die)
sys.argv[1:] = ["serve"]
main()

"""`serve`, with a `kill -9` right after the Nth return of one function: `dying.py OWNER NAME N`.

A kill at a random moment seldom lands inside a transaction of a few milliseconds.
"""

import itertools
import os
import pkgutil
import signal
import sys

from otel_eval_forwarder.cli import main

owner, name, last = pkgutil.resolve_name(f"otel_eval_forwarder.{sys.argv[1]}"), sys.argv[2], int(sys.argv[3])
original, calls = getattr(owner, name), itertools.count(1)


def fatal(*arguments, **keywords):
    result = original(*arguments, **keywords)
    if next(calls) == last:
        os.kill(os.getpid(), signal.SIGKILL)
    return result


setattr(owner, name, fatal)
sys.argv[1:] = ["serve"]
main()

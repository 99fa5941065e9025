"""What each stage's wiring is given, and what it gives back."""

import random
import threading
from collections.abc import Callable
from dataclasses import dataclass

from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.relay.queue import Queue
from otel_eval_forwarder.settings import Settings


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    ledger: Ledger
    queue: Queue
    metrics: Metrics
    replica: str
    clock: Callable[[], float]
    rng: random.Random
    stopping: threading.Event


@dataclass(frozen=True)
class Step:
    """A piece of background work, repeated in a thread of its own."""

    name: str
    run: Callable[[], object]
    seconds: float = 0.5
    leader_only: bool = True
    """Whether, in a fleet, only the replica with the lease runs it."""

"""Takes picks from `waiting` to their end. `ledger/batches.py` has the states and their invariants."""

import random
import threading
from collections.abc import Callable

from otel_eval_forwarder.judging.following import Follower
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.judging.outbox import Outbox
from otel_eval_forwarder.judging.sending import RunSender
from otel_eval_forwarder.ledger.calls import Caller
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.waiting import Only
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.settings import Settings


class Dispatcher:
    """Any number may run on one ledger, and any may be killed at any point."""

    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        metrics: Metrics,
        judges: Judges,
        *,
        replica: str,
        clock: Callable[[], float],
        rng: random.Random,
        stopping: threading.Event,
    ) -> None:
        self._outbox = Outbox(settings, ledger, metrics, judges, Caller(replica), clock, rng, stopping)
        self._follower, self._sender = Follower(self._outbox), RunSender(self._outbox)

    def step(self, only_selections: Only = None) -> None:
        """Do what is due. A judge's failures are stored and backed off from; only the ledger's are raised."""
        if self._outbox.settings.sending:
            self._follower.step(only_selections)  # First, so that the token limit sees the latest use.
            self._sender.step(only_selections)

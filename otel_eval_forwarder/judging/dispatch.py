"""Takes picks from `waiting` to their end. `batches.py` has the states and their invariants."""

import random
import threading
from collections.abc import Callable, Collection

from sqlalchemy import exists, select, true

from otel_eval_forwarder.judging.following import Follower
from otel_eval_forwarder.judging.forwarding import Context
from otel_eval_forwarder.judging.foundry.client import Foundry
from otel_eval_forwarder.judging.sending import Sender
from otel_eval_forwarder.ledger.batches import OPEN
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.tables import batches, picks
from otel_eval_forwarder.ledger.waiting import is_due
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.settings import Settings


class Dispatcher:
    """Any number may run on one ledger, and any may be killed at any point."""

    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        metrics: Metrics,
        foundry: Foundry,
        *,
        replica: str,
        clock: Callable[[], float],
        rng: random.Random,
        stopping: threading.Event,
    ) -> None:
        self._context = Context(settings, ledger, metrics, foundry, replica, clock, rng, stopping)
        self._follower, self._sender = Follower(self._context), Sender(self._context)

    def step(self, only_selections: Collection[str] | None = None) -> None:
        """Do what is due. Azure's failures are stored and backed off from; only the ledger's are raised."""
        context, now = self._context, self._context.clock()
        if not context.settings.sending:
            return
        my_batches = true() if only_selections is None else batches.c.selection_id.in_(only_selections)
        my_picks = true() if only_selections is None else picks.c.selection_id.in_(only_selections)
        followed = exists().where(batches.c.state.in_(OPEN), batches.c.due_at <= now, my_batches)
        with context.ledger.read() as db:
            follow, send = db.execute(select(followed, exists().where(is_due(now), my_picks))).one()
        if follow and not self._follower.pause.active:  # First, so that the token limit sees the latest use.
            self._follower.step(my_batches)
        if send and not self._sender.pause.active:
            self._sender.step(my_picks)

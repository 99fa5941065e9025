"""Sees a backfill's picks through the same outbox as `serve`'s."""

import random
import threading
import time
from collections.abc import Iterator, Sequence

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.judging.arrival import Arrivals
from otel_eval_forwarder.judging.dispatch import Dispatcher
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.ledger.backfills import BACKFILL, BackfillProgress, progress_of
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.states import UNFINISHED, UNSENT, PickState
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.settings import Settings

_STEP_SECONDS = 0.25
_PATIENT_POLLS = 4
_LEAST_PATIENCE = 5


def forward(
    ledger: Ledger, settings: Settings, judges: Judges, selection_ids: Sequence[str], *, wait: bool
) -> Iterator[BackfillProgress]:
    """Runs until each pick is in a run or, with `wait`, has its end. A sidecar may do some of the steps."""
    metrics, rng, stopping = Metrics(), random.Random(), threading.Event()
    arrivals = Arrivals(settings, ledger, metrics, None, None, clock=time.time, rng=rng)
    dispatcher = Dispatcher(
        settings, ledger, metrics, judges, replica=BACKFILL, clock=time.time, rng=rng, stopping=stopping
    )
    patience = max(_LEAST_PATIENCE, _PATIENT_POLLS * settings.poll_seconds)
    moved_at = time.monotonic()
    while True:
        arrivals.step(selection_ids)
        dispatcher.step(selection_ids)
        with ledger.read() as db:
            progress = progress_of(db, selection_ids, time.time())
        yield progress
        if not progress.count(*(UNFINISHED if wait else (*UNSENT, PickState.SUBMITTING))):
            return
        if progress.retrying or progress.count(PickState.SUBMITTING, PickState.SUBMITTED):
            moved_at = time.monotonic()
        elif time.monotonic() - moved_at > patience:
            causes = " ".join(note for state, note in progress.notes if state in UNSENT)
            raise ForwarderError(
                f"{progress.count(*UNSENT)} pick(s) could not be sent. {causes} They stay in the outbox, "
                "where `serve` or the next `backfill` takes them up."
            )
        time.sleep(_STEP_SECONDS)

"""Wires the driver to the judges, for `serve` and for commands."""

import logging
import random
import threading
import time
from collections.abc import Iterator, Sequence

from otel_eval_forwarder.app.runtime import Runtime, Step
from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError
from otel_eval_forwarder.judging.arrival import Arrivals
from otel_eval_forwarder.judging.driver import Dispatcher
from otel_eval_forwarder.judging.judge import Judge
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.ledger import evals
from otel_eval_forwarder.ledger.backfills import BACKFILL, BackfillProgress, progress_of
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.states import UNFINISHED, UNSENT, PickState
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.settings import Settings

log = logging.getLogger(__name__)


def judging_steps(runtime: Runtime) -> list[Step]:
    settings, ledger = runtime.settings, runtime.ledger
    judges = Judges(settings, ledger, runtime.clock)
    _authenticate(judges, ledger)
    dispatcher = Dispatcher(
        settings,
        ledger,
        runtime.metrics,
        judges,
        replica=runtime.replica,
        clock=runtime.clock,
        rng=runtime.rng,
        stopping=runtime.stopping,
    )
    steps = [Step("dispatch", dispatcher.step)]
    if judges.current.reads_insights:
        from otel_eval_forwarder.app.delivery import arrival_step  # It loads Azure Monitor's libraries.

        steps.append(arrival_step(runtime, judges.credential))
    if settings.judge == "local":
        steps.append(Step("drain", lambda: _drain(judges.current, runtime.stopping), leader_only=False))
    return steps


def _drain(judge: Judge, stopping: threading.Event) -> None:
    """A stop waits for this step, and so for the model calls that are already paid for."""
    stopping.wait()
    judge.close()


def _authenticate(judges: Judges, ledger: Ledger) -> None:
    """A set-up that has never worked stops the start. One that has must outlast an outage of Entra."""
    try:
        judges.authenticate()
    except ForwarderError as error:
        if not _has_worked(ledger):
            raise
        log.error("%s Picks wait until there is one.", error)


def _has_worked(ledger: Ledger) -> bool:
    try:
        with ledger.read() as db:
            return evals.any_known(db)
    except StoreUnavailableError:
        return True


# Sees a backfill's picks through the same outbox as `serve`'s.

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

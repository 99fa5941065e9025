"""Wires the driver to the judges, for `serve` and for commands."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from otel_eval_forwarder.app.runtime import Runtime, Step
from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError, UsageError
from otel_eval_forwarder.judging.arrival import Arrivals
from otel_eval_forwarder.judging.command import SEARCH_SECONDS, Command
from otel_eval_forwarder.judging.driver import Driver
from otel_eval_forwarder.judging.judges import Judges, check_settings
from otel_eval_forwarder.judging.picks import Picks
from otel_eval_forwarder.ledger import jobs
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.jobs import JobCounts, JobFilter
from otel_eval_forwarder.ledger.judges import has_evals
from otel_eval_forwarder.ledger.selections import BACKFILL
from otel_eval_forwarder.ledger.states import UNFINISHED, UNSENT, JobState
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.settings import PREFIX, Settings

log = logging.getLogger(__name__)

_LONGEST_POLL_SECONDS = 10  # For a command, which someone is watching.
_STEP_SECONDS = 0.25
_PATIENT_POLLS = 4
_LEAST_PATIENCE = 5


def judging_steps(runtime: Runtime) -> list[Step]:
    judges = Judges(runtime.settings, runtime.ledger, runtime.clock)
    _authenticate(judges)
    driver = Driver(
        judges,
        Picks(judges),
        runtime.metrics,
        replica=runtime.replica,
        rng=runtime.rng,
        stopping=runtime.stopping,
    )
    steps = [Step("dispatch", driver.step)]
    if runtime.settings.judge_kind.reads_insights:
        from otel_eval_forwarder.app.delivery import arrival_step  # It loads Azure Monitor's libraries.

        steps.append(arrival_step(runtime, judges.credential))
    if judges.current.capacity.by_call:
        steps.append(Step("drain", lambda: _drain(judges, runtime.stopping), leader_only=False))
    return steps


def _drain(judges: Judges, stopping: threading.Event) -> None:
    """A stop waits for this step, and so for the model calls that are already paid for."""
    stopping.wait()
    judges.current.close()


def _authenticate(judges: Judges) -> None:
    """A set-up that has never worked stops the start. One that has must outlast an outage of Entra."""
    try:
        judges.current.authenticate()
    except ForwarderError as error:
        if not _has_worked(judges.ledger):
            raise
        log.error("%s Picks wait until there is one.", error)


def _has_worked(ledger: Ledger) -> bool:
    try:
        with ledger.read() as db:
            return has_evals(db)
    except StoreUnavailableError:
        return True


@contextmanager
def open_command(
    settings: Settings, tell: Callable[[str], None], *, has_trace_ids: bool = False
) -> Iterator[Command]:
    """Lets a user's own command have subjects judged.

    Unless they are in Application Insights (`has_trace_ids`), an inline run stands in for a trace run. A
    failure of the judge is raised only on leaving, so that the scores so far can be printed first.
    """
    if settings.dry_run:
        raise UsageError(f"{PREFIX}DRY_RUN is set, so nothing is judged.")
    if not settings.sending:
        raise UsageError(
            f"There is no judge. Set {PREFIX}JUDGE=local with {PREFIX}JUDGE_URL and {PREFIX}JUDGE_MODEL, "
            "or set FOUNDRY_PROJECT_ENDPOINT and FOUNDRY_MODEL_NAME."
        )
    inline = settings.judge_kind.reads_insights and not has_trace_ids
    settings = settings.model_copy(
        update={
            "judge": "inline" if inline else settings.judge,
            "poll_seconds": min(settings.poll_seconds, _LONGEST_POLL_SECONDS),
            "reconcile_seconds": min(settings.reconcile_seconds, SEARCH_SECONDS),
            "ingestion_delay_seconds": settings.ingestion_delay_seconds if has_trace_ids else 0,
        }
    )
    if not has_trace_ids:
        check_settings(settings)
    with closing(Ledger(settings)) as ledger, closing(Judges(settings, ledger, ledger.now)) as judges:
        yield (command := Command(judges, tell))
    if command.failure:
        raise command.failure


def forward(judges: Judges, selection_ids: Sequence[str], *, wait: bool) -> Iterator[JobCounts]:
    """Drive a backfill's picks until each is in a run or, with `wait`, has ended. A sidecar may help."""
    settings, ledger, metrics, rng = judges.settings, judges.ledger, Metrics(), random.Random()
    arrivals = Arrivals(settings, ledger, metrics, None, None, clock=ledger.now, rng=rng)
    driver = Driver(judges, Picks(judges), metrics, replica=BACKFILL, rng=rng, stopping=threading.Event())
    patience = max(_LEAST_PATIENCE, _PATIENT_POLLS * settings.poll_seconds)
    moved_at = time.monotonic()
    while True:
        arrivals.step(selection_ids)
        driver.step(selection_ids)
        with ledger.read() as db:
            counts = jobs.counts(db, JobFilter(selection_ids=selection_ids), ledger.now())
        yield counts
        if not counts.count(*(UNFINISHED if wait else (*UNSENT, JobState.SUBMITTING))):
            return
        if counts.retrying or counts.count(JobState.SUBMITTING, JobState.SUBMITTED):
            moved_at = time.monotonic()
        elif time.monotonic() - moved_at > patience:
            causes = " ".join(note for state, note in counts.notes if state in UNSENT)
            raise ForwarderError(
                f"{counts.count(*UNSENT)} pick(s) could not be sent. {causes} They wait until `serve` or the "
                "next `backfill` takes them up."
            )
        time.sleep(_STEP_SECONDS)

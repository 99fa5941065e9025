"""The background steps that have the picks judged."""

import logging
import threading

from otel_eval_forwarder.app.runtime import Runtime, Step
from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError
from otel_eval_forwarder.judging.dispatch import Dispatcher
from otel_eval_forwarder.judging.judge import Judge
from otel_eval_forwarder.judging.judges import Judges
from otel_eval_forwarder.ledger import evals
from otel_eval_forwarder.ledger.database import Ledger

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

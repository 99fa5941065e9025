"""The background steps that talk to Azure. Its libraries are loaded only if the settings call for them."""

import logging

from sqlalchemy import select

from otel_eval_forwarder.app.delivery import arrival_step
from otel_eval_forwarder.app.runtime import Runtime, Step
from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError
from otel_eval_forwarder.judging.dispatch import Dispatcher
from otel_eval_forwarder.judging.foundry.client import Foundry, connect
from otel_eval_forwarder.judging.foundry.credential import Credential
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.tables import evals

log = logging.getLogger(__name__)


def judging_steps(runtime: Runtime) -> list[Step]:
    settings, ledger, metrics = runtime.settings, runtime.ledger, runtime.metrics
    credential = Credential()
    foundry = connect(settings, credential)
    _authenticate(foundry, ledger)
    dispatcher = Dispatcher(
        settings,
        ledger,
        metrics,
        foundry,
        replica=runtime.replica,
        clock=runtime.clock,
        rng=runtime.rng,
        stopping=runtime.stopping,
    )
    return [arrival_step(runtime, credential), Step("dispatch", dispatcher.step)]


def _authenticate(foundry: Foundry, ledger: Ledger) -> None:
    """A set-up that has never worked stops the start. One that has must outlast an outage of Entra."""
    try:
        foundry.authenticate()
    except ForwarderError as error:
        if not _has_worked(ledger):
            raise
        log.error("%s Picks wait until there is one.", error)


def _has_worked(ledger: Ledger) -> bool:
    try:
        with ledger.read() as db:
            return db.scalar(select(evals.c.eval_id).limit(1)) is not None
    except StoreUnavailableError:
        return True

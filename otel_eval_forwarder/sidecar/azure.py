"""The background steps that talk to Azure. Its libraries are loaded only if the settings call for them."""

import logging
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from sqlalchemy import select

from otel_eval_forwarder.appinsights.delivery import Deliverer
from otel_eval_forwarder.appinsights.queries import Logs
from otel_eval_forwarder.errors import ForwarderError, StoreUnavailableError
from otel_eval_forwarder.foundry.client import Foundry, connect
from otel_eval_forwarder.foundry.credential import Credential
from otel_eval_forwarder.outbox.arrival import Arrivals
from otel_eval_forwarder.outbox.dispatch import Dispatcher
from otel_eval_forwarder.sidecar.delivering import DeliveryQueue
from otel_eval_forwarder.sidecar.local import Local
from otel_eval_forwarder.store.ledger import Ledger
from otel_eval_forwarder.store.tables import evals

log = logging.getLogger(__name__)


@dataclass
class AzureSteps:
    queue: DeliveryQueue | None = None
    outbox: dict[str, Callable[[], object]] = field(default_factory=dict)
    """For the replica that forwards."""


def azure_steps(local: Local, ledger: Ledger, stopping: threading.Event) -> AzureSteps:
    settings, metrics, clock, rng = local.settings, local.metrics, local.clock.now, random.Random()
    credential, steps = Credential(), AzureSteps()
    deliverer = Deliverer(settings, credential) if settings.deliver != "off" else None
    if deliverer and settings.deliver == "all":
        steps.queue = DeliveryQueue(local, deliverer, rng, stopping)
    if settings.sending:
        foundry = connect(settings, credential)
        _authenticate(foundry, ledger)
        logs = Logs(settings, credential) if settings.appinsights_resource_id else None
        steps.outbox["arrive"] = Arrivals(
            settings, ledger, metrics, deliverer, logs, clock=clock, rng=rng, stopping=stopping
        ).step
        steps.outbox["dispatch"] = Dispatcher(
            settings,
            ledger,
            metrics,
            foundry,
            replica=local.intake.replica,
            clock=clock,
            rng=rng,
            stopping=stopping,
        ).step
    return steps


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

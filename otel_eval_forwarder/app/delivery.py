"""Wires the queue to its destinations, and picks to the queue. Their libraries load only if needed."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from otel_eval_forwarder.app.runtime import Runtime, Step
from otel_eval_forwarder.appinsights.queries import Logs
from otel_eval_forwarder.errors import describe
from otel_eval_forwarder.judging.arrival import Arrivals, PickDelivery
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.relay.exporter import Destination, Exporter
from otel_eval_forwarder.relay.queue import APPINSIGHTS, SCORES
from otel_eval_forwarder.relay.senders import ToBackend, sender_for
from otel_eval_forwarder.relay.targets import Target, relay_target, results_target

if TYPE_CHECKING:
    from azure.core.credentials import TokenCredential

log = logging.getLogger(__name__)

_SEND_SECONDS = 0.25
_REPORT_SECONDS = 1


def arrival_step(runtime: Runtime, credential: "TokenCredential") -> Step:
    settings = runtime.settings
    arrivals = Arrivals(
        settings,
        runtime.ledger,
        runtime.metrics,
        _pick_delivery(runtime),
        Logs(settings, credential) if settings.appinsights_resource_id else None,
        clock=runtime.clock,
        rng=runtime.rng,
    )
    return Step("arrive", arrivals.step)


class Exporters:
    """One exporter for each destination that is set."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._picks = runtime, _pick_delivery(runtime)
        self._exporters: list[Exporter] = []
        self.steps = list[Step]()
        settings = runtime.settings
        for signal in Signal if settings.relay_endpoint else ():
            self._add_backend(signal, relay_target(settings))
        if settings.results_endpoint:
            self._add_backend(SCORES, results_target(settings))
        if settings.deliver == "all" or self._picks:
            self._add("deliver", _to_appinsights(runtime))
        if self._picks:
            self.steps.append(Step("receipts", self._picks.report, leader_only=False))

    def drain(self, seconds: float) -> bool:
        """Send what can be sent in that time, and log what stays on disk. Returns whether nothing does."""
        deadline, late = time.monotonic() + seconds, threading.Event()
        _run_until(deadline, [partial(exporter.drain, late) for exporter in self._exporters])
        late.set()
        if self._picks:  # Unreported, the fleet would deliver the picks again.
            _run_until(max(deadline, time.monotonic() + _REPORT_SECONDS), [self._picks.report])
        left = +self._runtime.queue.waiting
        for destination, count in left.items():
            what = (
                "trace(s) for Application Insights"
                if destination == APPINSIGHTS
                else f"export(s) of {destination} for the relay"
            )
            log.warning(
                "%d %s stay in %s until the next start.", count, what, self._runtime.settings.state_dir
            )
        return not left

    def _add_backend(self, name: str, target: Target) -> None:
        self._add("relay", ToBackend(self._runtime.queue, name, sender_for(target), self._runtime.metrics))

    def _add(self, name: str, destination: Destination) -> None:
        runtime = self._runtime
        exporter = Exporter(runtime.queue, destination, clock=runtime.clock, rng=runtime.rng)
        self._exporters.append(exporter)
        self.steps.append(
            Step(name, partial(exporter.run, runtime.stopping), _SEND_SECONDS, leader_only=False)
        )


def _pick_delivery(runtime: Runtime) -> PickDelivery | None:
    settings = runtime.settings
    wanted = settings.deliver != "off" and settings.judge_kind.reads_insights and settings.sending
    return PickDelivery(settings, runtime.ledger, runtime.queue, runtime.clock) if wanted else None


def _to_appinsights(runtime: Runtime) -> Destination:
    from otel_eval_forwarder.appinsights.ingestion import Deliverer
    from otel_eval_forwarder.judging.foundry.credential import Credential
    from otel_eval_forwarder.relay.delivery import ToAppInsights

    settings, credential = runtime.settings, Credential()
    logs = Logs(settings, credential) if settings.appinsights_resource_id else None
    return ToAppInsights(runtime.queue, Deliverer(settings, credential), logs, settings, runtime.metrics)


def _run_until(deadline: float, jobs: Iterable[Callable[[], None]]) -> None:
    """Run each job in a daemon thread, so that a call that hangs cannot hold up the stop."""

    def run(job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:  # noqa: BLE001 (The stop must go on.)
            log.error("The queue could not be drained. %s", describe(error))

    threads = [threading.Thread(target=run, args=(job,), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))

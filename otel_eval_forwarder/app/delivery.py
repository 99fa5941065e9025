"""With DELIVER=all, sends every settled trace on to Application Insights, oldest first."""

import random
import threading

from otel_eval_forwarder.app.runtime import Runtime, Step
from otel_eval_forwarder.appinsights.copies import deliver_traces
from otel_eval_forwarder.appinsights.delivery import Deliverer
from otel_eval_forwarder.appinsights.queries import Logs
from otel_eval_forwarder.intake.local import Local
from otel_eval_forwarder.judging.arrival import Arrivals
from otel_eval_forwarder.judging.foundry.credential import Credential
from otel_eval_forwarder.otlp.backoff import Backoff

_BATCH = 128, 2**20  # Traces, and their stored bytes.
_LONGEST_PAUSE_SECONDS = 60


def arrival_step(runtime: Runtime, credential: Credential) -> Step:
    settings = runtime.settings
    deliverer = Deliverer(settings, credential) if settings.deliver != "off" else None
    logs = Logs(settings, credential) if settings.appinsights_resource_id else None
    arrivals = Arrivals(
        settings,
        runtime.ledger,
        runtime.metrics,
        deliverer,
        logs,
        clock=runtime.clock,
        rng=runtime.rng,
        stopping=runtime.stopping,
    )
    return Step("arrive", arrivals.step)


def delivery_queue(runtime: Runtime, local: Local) -> "DeliveryQueue":
    return DeliveryQueue(local, Deliverer(runtime.settings, Credential()), runtime.rng, runtime.stopping)


class DeliveryQueue:
    def __init__(
        self, local: Local, deliverer: Deliverer, rng: random.Random, stopping: threading.Event
    ) -> None:
        self._local, self._deliverer, self._stopping = local, deliverer, stopping
        self._backoff = Backoff(rng, _LONGEST_PAUSE_SECONDS)
        self._due_at = local.clock.elapsed()
        self._turn = threading.Lock()

    def step(self) -> None:
        while not self._stopping.is_set() and self.send_batch():
            pass

    def send_batch(self) -> bool:
        """Returns whether to go on."""
        local = self._local
        with self._turn:
            if local.clock.elapsed() < self._due_at:
                return False
            with local.changing() as intake:
                queued = intake.undelivered.oldest(*_BATCH)
            if not queued:
                return False
            batch = [(one.trace_id, one.content) for one in queued]
            failures = deliver_traces(self._deliverer, local.settings, local.metrics, batch)
            again = {trace_id: error for trace_id, error in failures.items() if error.retryable}
            if any(one.trace_id not in again for one in queued):
                # The service works, so those that failed go to the back, where they hold nothing up.
                self._backoff.reset()
                with local.changing() as intake:
                    intake.undelivered.delete([one.row for one in queued if one.trace_id not in again])
                    intake.undelivered.postpone([one.row for one in queued if one.trace_id in again])
            if again:
                asked = max(error.retry_after or 0 for error in again.values())
                self._due_at = local.clock.elapsed() + self._backoff.failed(asked)
            return not again
